"""Gives operations and their results the types that NumPy gives them.

DaCe sums and averages in the type of the elements, raises integers to powers in float64, makes a product unsigned if
one factor is and a negation signed, leaves comparisons and augmented assignments to C's conversions, and never widens
a variable.
"""

import ast
import re
from typing import Any

import dace
import numpy as np
from dace.properties import CodeBlock
from dace.sdfg import nodes

from libnodes.errors import InputError
from transforms.dace_faults import arithmetic, fractions, means, statements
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
    floats = means.divide_exactly(sdfg, source)
    floats += fractions.compute_in_floats(sdfg, source, rf"{_LABELS}|assign_\d+_\d+")
    elements = {
        nested: {name for edge in nested.all_interstate_edges() for name in edge.data.assignments}
        for nested in sdfg.all_sdfgs_recursive()
    }
    found = (_Operation.of(state, node, elements[state.sdfg]) for node, state in statements.tasklets(sdfg, _LABELS))
    operations = [operation for operation in found if operation is not None]
    reductions = [r for r in reductions_of(sdfg) if is_number(r.types[0]) and r.types[0] == r.types[1]]
    if not operations and not reductions and not source.functions:
        return
    temporaries, seen = Temporaries(sdfg, source), -1
    for nested, name in floats:
        if name in nested.arrays:
            temporaries.hold((nested, name), np.dtype(np.float64), "a float literal")
        else:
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
    """Where the operands of an operation stand, each as a table or a list and a place in it."""
    if isinstance(value, ast.BinOp):
        return [(vars(value), "left"), (vars(value), "right")]
    if isinstance(value, ast.UnaryOp) and not isinstance(value.op, ast.Not):
        return [(vars(value), "operand")]
    if isinstance(value, ast.Compare) and len(value.ops) == 1:
        return [(vars(value), "left"), (value.comparators, 0)]
    if isinstance(value, ast.IfExp):
        return [(vars(value), "body"), (vars(value), "orelse")]
    if isinstance(value, ast.Call) and ast.unparse(value.func) in ("max", "min", *_UFUNCS):
        return [(value.args, at) for at in range(len(value.args))]
    return []


def cast(dtype: np.dtype, value: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(ast.Name("dace"), "bool_" if dtype == np.bool_ else dtype.name), [value], [])


def type_cast_to(node: ast.AST) -> np.dtype | None:
    found = _CAST.fullmatch(ast.unparse(node.func)) if isinstance(node, ast.Call) else None
    return np.dtype(found[1]) if found else None


class _Operation:
    """A tasklet of the parser that applies one operator or function."""

    def __init__(
        self,
        state: dace.SDFGState,
        tasklet: nodes.Tasklet,
        tree: ast.Module,
        assignment: ast.Assign,
        elements: set[str],
    ) -> None:
        self.state, self.tasklet, self.tree, self.assignment = state, tasklet, tree, assignment
        self.value: Any = assignment.value
        self.target = (state.sdfg, statements.edge_on(state, tasklet, "__out").data.data)
        self._elements = elements
        self.operands, casts = list[ast.expr](), set[np.dtype]()
        for holder, place in _slots(self.value):
            operand = holder[place]
            if (dtype := type_cast_to(operand)) is not None:
                operand = operand.args[0]
                casts.add(dtype)
            self.operands.append(operand)
        self.given = list(map(self._type_of, self.operands))
        typed = casts or {dtype for dtype in self.given if isinstance(dtype, np.dtype)}
        #: The type in which the tasklet computes as it stands, if it is not left to C's conversions.
        self.parsed = typed.pop() if len(typed) == 1 else None
        self.has_casts = bool(casts)
        own_types = [self.parsed, *self.given[:1]]
        if self._negates_unsigned():
            own_types.append(np.dtype(self.given[0].name.removeprefix("u")))
        self.owns_target = "augassign" not in tasklet.label and self._target_type() in own_types

    @classmethod
    def of(cls, state: dace.SDFGState, tasklet: nodes.Tasklet, elements: set[str]) -> "_Operation | None":
        """``elements`` are the symbols that simplification has put in the place of scalars."""
        tree = ast.parse(tasklet.code.as_string)
        assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
        descs = [state.sdfg.arrays[edge.data.data] for edge in state.all_edges(tasklet) if edge.data.data]
        if not assignments or tasklet.out_connectors.keys() != {"__out"} or not _slots(assignments[-1].value):
            return None
        if not all(is_number(desc.dtype) for desc in descs):
            return None
        operation = cls(state, tasklet, tree, assignments[-1], elements)
        return None if any(dtype is None for dtype in operation.given) else operation

    def _negates_unsigned(self) -> bool:
        return isinstance(getattr(self.value, "op", None), ast.USub) and np.result_type(self.given[0]).kind == "u"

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
        common, value = self._common_type(), self.value
        key = ast.unparse(value.func) if isinstance(value, ast.Call) else type(getattr(value, "op", None))
        if key is ast.Pow and common.kind in "biu" and self._may_be_a_fraction():
            common = np.dtype(np.float64)
        if key in _UFUNCS and (common.kind != "c" or key == "abs"):
            common, *_, result = _UFUNCS[key].resolve_dtypes((*[common] * len(self.operands), None))
            return common, result
        return common, np.dtype(bool) if isinstance(value, ast.Compare) else common

    def _common_type(self) -> np.dtype:
        """Beside an array of floats, a symbol counts as one of Python's numbers does."""
        types = list(map(self._type_of, self.operands))
        common, held = np.result_type(*types), [self._type_of(o) for o in self.operands if self._is_data(o)]
        if common.kind == "f" and held and np.result_type(*held).kind == "f":
            return np.result_type(*held)
        literals = [number for number in types if type(number) is int and common.kind in "iu"]
        fits = all(np.iinfo(common).min <= number <= np.iinfo(common).max for number in literals)
        return common if fits else np.result_type(common, np.int64)

    def _is_data(self, operand: ast.expr) -> bool:
        return not statements.names_in(operand).isdisjoint(self.tasklet.in_connectors)

    def _may_be_a_fraction(self) -> bool:
        """A negative power of Python's integers is one. NumPy allows none."""
        base, exponent = self.operands
        if not isinstance(number := self._type_of(exponent), np.dtype):
            return number < 0
        return not self._is_data(base) and statements.map_around(self.state, self.tasklet) is None

    def _is_right(self, common: np.dtype) -> bool:
        """Whether the tasklet as it stands computes in ``common``, or in a float that is wider."""
        types = [repr(self._type_of(operand)) for operand in self.operands]
        if self.parsed is None or types != list(map(repr, self.given)) or self._negates_unsigned():
            return False
        if self.has_casts:
            return self.parsed == common or self.parsed.kind == common.kind == "f"
        takes_literals = common.name in ("int32", "int64", "float64")
        return self.parsed == common and (takes_literals or len(set(types)) == 1)

    def promote(self, temporaries: Temporaries) -> None:
        common, result = self._types()
        if self.owns_target and not self._is_right(common):
            temporaries.change(self.target, result)
        elif not self.owns_target:
            temporaries.hold(self.target, result, self.tasklet)

    def write(self) -> None:
        common, result = self._types()
        operator, value = getattr(self.value, "op", None), self.value
        is_power = isinstance(operator, ast.Pow) and common.kind in "iu"
        wraps = result.kind in "biu" and result.itemsize < 4 and self._target_type() != result
        # Such a symbol is widened afterwards.
        names = statements.names_in(value) & self._elements
        wraps |= any(self.state.sdfg.symbols.get(name) == dace.uint32 for name in names)
        if self._is_right(common) and not (is_power or wraps):
            return
        operands = [cast(common, operand) for operand in self.operands]
        for (holder, place), operand in zip(_slots(value), operands, strict=True):
            holder[place] = operand
        self.assignment.value = cast(result, arithmetic.call("power", *operands) if is_power else value)
        self.tasklet.code = CodeBlock(ast.unparse(self.tree))
