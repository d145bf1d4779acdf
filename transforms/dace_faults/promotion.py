"""Gives operations and their results the types that NumPy gives them.

DaCe sums and averages in the type of the elements, raises integers to powers in float64, makes a product unsigned if
one factor is, leaves comparisons and augmented assignments to C's conversions, and never widens a variable.
"""

import ast
import re
from typing import Any

import dace
import numpy as np
from dace.properties import CodeBlock
from dace.sdfg import nodes

from libnodes.errors import InputError
from transforms.dace_faults import arithmetic, means, statements
from transforms.dace_faults.operators import is_boolean
from transforms.dace_faults.reductions import Reduction, reductions_of
from transforms.dace_faults.source import Source
from transforms.dace_faults.temporaries import Temporaries, is_number

_LABELS = r"_[A-Za-z]+_|_numpy_\w+_|__(max|min)2|(strided_)?augassign_\d+_\d+"
_CAST = re.compile(r"dace\.(bool_?|u?int\d+|float\d+|complex\d+)")
#: By the class of an operator or the name of a function. The others take the common type of their operands.
_UFUNCS: dict[Any, np.ufunc] = {
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Pow: np.power,
    "PyMod": np.mod,
    "py_floor": np.floor_divide,
    "abs": np.absolute,
}


def follow_numpy(sdfg: dace.SDFG, source: Source) -> None:
    averages = means.divide_exactly(sdfg, source)
    found = (_Operation.of(state, tasklet) for tasklet, state in statements.tasklets(sdfg, _LABELS))
    operations = [operation for operation in found if operation is not None]
    reductions = [r for r in reductions_of(sdfg) if is_number(r.types[0]) and r.types[0] == r.types[1]]
    if not operations and not reductions and not source.functions:
        return
    temporaries, seen = Temporaries(sdfg, source), -1
    for nested, name in averages:
        temporaries.widen_symbol(nested, name, np.dtype(np.float64))
    while seen != temporaries.changes:
        seen = temporaries.changes
        for reduction in reductions:
            temporaries.change((reduction.state.sdfg, reduction.result.data), _result_of(reduction))
        for operation in operations:
            operation.promote(temporaries)
        temporaries.follow_moves()
        temporaries.follow_symbols()
    for operation in operations:
        operation.write()
    temporaries.widen_unsigned_symbols()
    for reduction in reductions:
        is_count = reduction.kind == dace.ReductionType.Sum and reduction.types[1] == dace.bool_
        if is_count and reduction.result.desc(reduction.state.sdfg).transient:
            raise InputError(
                f"DaCe would sum the booleans of {reduction.operand.data} as a boolean. Convert them first, with "
                ".astype(np.int64)."
            )


def _result_of(reduction: Reduction) -> np.dtype:
    dtype = reduction.types[0].as_numpy_dtype()
    if reduction.kind in (dace.ReductionType.Logical_And, dace.ReductionType.Logical_Or):
        return np.dtype(bool)
    accumulates = reduction.kind in (dace.ReductionType.Sum, dace.ReductionType.Product)
    return np.zeros(0, dtype).sum().dtype if accumulates else dtype


def _slots(value: Any) -> list[tuple[Any, Any]]:
    """Where the operands of an operation stand, each as a node and its field or as a list and a position."""
    if isinstance(value, ast.BinOp):
        return [(value, "left"), (value, "right")]
    if isinstance(value, ast.UnaryOp) and not isinstance(value.op, ast.Not):
        return [(value, "operand")]
    if isinstance(value, ast.Compare) and len(value.ops) == 1:
        return [(value, "left"), (value.comparators, 0)]
    if isinstance(value, ast.IfExp):
        return [(value, "body"), (value, "orelse")]
    if isinstance(value, ast.Call) and ast.unparse(value.func) in ("max", "min", *_UFUNCS):
        return [(value.args, at) for at in range(len(value.args))]
    return []


def _cast(dtype: np.dtype, value: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(ast.Name("dace"), "bool_" if dtype == np.bool_ else dtype.name), [value], [])


class _Operation:
    """A tasklet of the parser that applies one operator or function."""

    def __init__(self, state: dace.SDFGState, tasklet: nodes.Tasklet, tree: ast.Module, assignment: ast.Assign) -> None:
        self.state, self.tasklet, self.tree, self.assignment = state, tasklet, tree, assignment
        self.value: Any = assignment.value
        self.target = (state.sdfg, statements.edge_on(state, tasklet, "__out").data.data)
        #: Symbols that simplification has put in the place of scalars.
        self._elements = {n for e in state.sdfg.all_interstate_edges() for n in e.data.assignments} & {
            *state.sdfg.symbols
        }
        self.operands, casts = list[ast.expr](), set[np.dtype]()
        for holder, place in _slots(self.value):
            operand = holder[place] if isinstance(holder, list) else getattr(holder, place)
            if isinstance(operand, ast.Call) and (cast := _CAST.fullmatch(ast.unparse(operand.func))):
                operand = operand.args[0]
                casts.add(np.dtype(cast[1]))
            self.operands.append(operand)
        self.given = list(map(self._type_of, self.operands))
        typed = casts or {dtype for dtype in self.given if isinstance(dtype, np.dtype)}
        #: The type in which the tasklet computes as it stands, if it is not left to C's conversions.
        self.parsed = typed.pop() if len(typed) == 1 else None
        self.has_casts = bool(casts)
        self.owns_target = "augassign" not in tasklet.label and self._target_type() in (self.parsed, *self.given[:1])

    @classmethod
    def of(cls, state: dace.SDFGState, tasklet: nodes.Tasklet) -> "_Operation | None":
        tree = ast.parse(tasklet.code.as_string)
        assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
        descs = [state.sdfg.arrays[edge.data.data] for edge in state.all_edges(tasklet) if edge.data.data]
        if not assignments or tasklet.out_connectors.keys() != {"__out"} or not _slots(assignments[-1].value):
            return None
        if not all(is_number(desc.dtype) for desc in descs):
            return None
        operation = cls(state, tasklet, tree, assignments[-1])
        return None if any(dtype is None for dtype in operation.given) else operation

    def _target_type(self) -> np.dtype:
        return self.target[0].arrays[self.target[1]].dtype.as_numpy_dtype()

    def _type_of(self, operand: ast.expr) -> Any:
        """A NumPy type, the value of a literal, or None if it is not known."""
        sdfg, parts = self.state.sdfg, list(ast.walk(operand))
        functions = {part.func for part in parts if isinstance(part, ast.Call)}
        names = {part.id for part in parts if isinstance(part, ast.Name) and part not in functions}
        whole = operand.value if isinstance(operand, ast.Subscript) else operand
        if isinstance(whole, ast.Name) and whole.id in self.tasklet.in_connectors:
            return sdfg.arrays[statements.edge_on(self.state, self.tasklet, whole.id).data.data].dtype.as_numpy_dtype()
        if not names and not functions:
            return eval(ast.unparse(operand), {})
        if is_boolean(operand, sdfg.symbols):
            return np.dtype(bool)
        if names & {*self.tasklet.in_connectors, "dace", "math"}:
            return None
        types = [sdfg.symbols.get(name, dace.int64).type for name in names]
        types += [type(part.value) for part in parts if isinstance(part, ast.Constant) and type(part.value) is not int]
        is_rounded = any(ast.unparse(function) in ("ceiling", "floor") for function in functions)
        types += [float for part in parts if isinstance(part, ast.Div) and not is_rounded]
        return np.result_type(*types, 0 if names and names <= self._elements else np.int32)

    def _types(self) -> tuple[np.dtype, np.dtype]:
        """The type that NumPy computes in, and that of its result."""
        types = list(map(self._type_of, self.operands))
        is_data = [
            bool(self.tasklet.in_connectors.keys() & set(re.findall(r"\w+", ast.unparse(o)))) for o in self.operands
        ]
        held = [dtype for dtype, holds in zip(types, is_data, strict=True) if holds]
        common = np.result_type(
            *(held if held and np.result_type(*held).kind == "f" and self._is_real(types) else types)
        )
        if common.kind in "iu" and any(
            type(n) is int and not np.iinfo(common).min <= n <= np.iinfo(common).max for n in types
        ):
            common = np.result_type(common, np.int64)
        key = (
            ast.unparse(self.value.func) if isinstance(self.value, ast.Call) else type(getattr(self.value, "op", None))
        )
        if key is ast.Pow and common.kind in "biu" and self._may_be_a_fraction(types[1], is_data):
            common = np.dtype(np.float64)
        if key in _UFUNCS and common.kind != "c":
            common, *_, result = _UFUNCS[key].resolve_dtypes((*[common] * len(types), None))
            return common, result
        return common, np.dtype(bool) if isinstance(self.value, ast.Compare) else np.abs(
            common.type()
        ).dtype if key == "abs" else common

    @staticmethod
    def _is_real(types: list[Any]) -> bool:
        return np.result_type(*types).kind != "c"

    def _may_be_a_fraction(self, exponent: Any, is_data: list[bool]) -> bool:
        """A negative power of Python's integers is one. NumPy allows none."""
        if not isinstance(exponent, np.dtype):
            return exponent < 0
        return not is_data[0] and statements.map_around(self.state, self.tasklet) is None

    def _is_right(self, common: np.dtype) -> bool:
        """Whether the tasklet as it stands computes in ``common``, or in a float that is wider."""
        types = list(map(self._type_of, self.operands))
        if self.parsed is None or list(map(repr, types)) != list(map(repr, self.given)):
            return False
        if self.has_casts:
            return self.parsed == common or self.parsed.kind == common.kind == "f"
        return self.parsed == common and (
            common.name in ("int32", "int64", "float64") or len(set(map(repr, types))) == 1
        )

    def promote(self, temporaries: Temporaries) -> None:
        common, result = self._types()
        if self.owns_target and not self._is_right(common):
            temporaries.change(self.target, result)
        elif not self.owns_target:
            temporaries.hold(self.target, result)

    def write(self) -> None:
        common, result = self._types()
        operator, value = getattr(self.value, "op", None), self.value
        is_power = isinstance(operator, ast.Pow) and common.kind in "iu"
        wraps = result.kind in "biu" and result.itemsize < 4 and self._target_type() != result
        if self._is_right(common) and not (is_power or wraps):
            return
        operands = [_cast(common, operand) for operand in self.operands]
        for (holder, place), operand in zip(_slots(value), operands, strict=True):
            holder.__setitem__(place, operand) if isinstance(holder, list) else setattr(holder, place, operand)
        self.assignment.value = _cast(result, arithmetic.call("power", *operands) if is_power else value)
        self.tasklet.code = CodeBlock(ast.unparse(self.tree))
