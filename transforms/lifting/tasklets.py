"""Reads the Python of a tasklet or a condition as formulas, with the types that the generated C++ would give it."""

import ast
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from libnodes import expression
from libnodes.expression import Expr, call, select
from libnodes.formulas import dtypes
from transforms.lifting.statement import UnliftableError

#: The types that statements have. C++ computes with fp16 and bf16 in other ways than formulas do.
TYPES = tuple(name for name in (*dtypes.ALL, *dtypes.COMPLEX) if name not in dtypes.HALVES)

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.BitAnd: "bit_and",
    ast.BitOr: "bit_or",
    ast.BitXor: "bit_xor",
}
_SHIFTS = {ast.LShift: "shift_left", ast.RShift: "shift_right"}
_COMPARISONS: dict[type, Callable[[Expr, Expr], Expr]] = {
    ast.Lt: lambda a, b: a < b,
    ast.LtE: lambda a, b: a <= b,
    ast.Gt: lambda a, b: a > b,
    ast.GtE: lambda a, b: a >= b,
    ast.Eq: expression.equal,
    ast.NotEq: lambda a, b: ~expression.equal(a, b),
}
_OF_COMPLEX = {"sqrt", "exp", "log", "sin", "cos"}
_OF_FLOATS = {
    *_OF_COMPLEX,
    *("tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("expm1", "log1p", "log2", "log10", "erf", "floor", "ceil"),
}
_OF_REALS = {"numpy_maximum": "max", "numpy_minimum": "min", "numpy_remainder": "floor_mod", "numpy_power": "pow"}
_OF_INTEGERS = {
    **dict.fromkeys(("int_floor", "py_floor", "numpy_floor_divide"), "floor_div"),
    **dict.fromkeys(("PyMod", "Mod"), "floor_mod"),
    **{name: name.lower() for name in ("max", "min", "Max", "Min")},
}
_LARGEST_MULTIPLIED_POWER = 8


class Value(NamedTuple):
    """A formula, and its type in C++. Arithmetic on sizes stays symbolic, whichever type they have."""

    formula: Expr
    dtype: str

    @classmethod
    def of(cls, formula: Expr) -> "Value":
        return cls(formula, formula.dtype)

    def to(self, dtype: str) -> Expr:
        return expression.cast(self.formula, dtype)


class Code:
    """``name`` gives the value of a variable, and ``element`` that of an array at some indices."""

    def __init__(self, name: Callable[[str], Value], element: Callable[[str, Sequence[Expr]], Expr]) -> None:
        self._name, self._element = name, element
        self._assigned: dict[str, Value] = {}

    def run(self, body: Sequence[ast.stmt], outputs: Mapping[str, Expr]) -> dict[str, Expr]:
        """The new value of each of ``outputs``, which holds their old ones."""
        self._types = {name: old.dtype for name, old in outputs.items()}
        self._run(body, outputs)
        if self._assigned.keys() & outputs.keys() != outputs.keys():
            raise UnliftableError
        return {name: self._assigned[name].formula for name in outputs}

    def _run(self, body: Sequence[ast.stmt], outputs: Mapping[str, Expr]) -> None:
        for line in body:
            if isinstance(line, ast.If):
                condition, before, branches = self.value(line.test).to("bool"), self._assigned, []
                for branch in (line.body, line.orelse):
                    self._assigned = dict(before)
                    self._run(branch, outputs)
                    branches.append(self._assigned)
                self._assigned = {}
                for name in {**branches[0], **branches[1]}:
                    a, b = (
                        found[name].to(self._types[name]) if name in found else outputs.get(name) for found in branches
                    )
                    if a is not None and b is not None:
                        self._assigned[name] = Value.of(select(condition, a, b))
            elif isinstance(line, ast.Assign) and len(line.targets) == 1 and isinstance(line.targets[0], ast.Name):
                value, name = self.value(line.value), line.targets[0].id
                self._assigned[name] = Value.of(value.to(self._types.setdefault(name, value.dtype)))
            else:
                raise UnliftableError

    def value(self, node: Any) -> Value:
        match node:
            case ast.Constant(value=bool() | int() | float() | complex() as number):
                dtype = "int32" if type(number) is int and number < 2**31 else np.asarray(number).dtype.name
                if dtype in ("uint64", "object"):
                    raise UnliftableError
                return Value(expression.literal(number, "int64" if dtype == "int32" else dtype), dtype)
            case ast.Name(id=name):
                return self._assigned.get(name) or self._name(name)
            case ast.Subscript(value=ast.Name(id=name), slice=indices):
                found = map(self.value, indices.elts if isinstance(indices, ast.Tuple) else [indices])
                return Value.of(self._element(name, [_of_kind(index, "iu").to("int64") for index in found]))
            case ast.UnaryOp(op=ast.Not()):
                return Value.of(~self.value(node.operand).to("bool"))
            case ast.UnaryOp(op=ast.USub()):
                return _applied("neg", self.value(node.operand))
            case ast.UnaryOp(op=ast.Invert()):
                return _applied("bit_not", _of_kind(self.value(node.operand), "iu"))
            case ast.BinOp(op=ast.FloorDiv()):
                return _called("int_floor", [self.value(node.left), self.value(node.right)])
            case ast.BinOp(op=ast.Pow()):
                return _power(self.value(node.left), self.value(node.right))
            case ast.BinOp(op=op) if type(op) in _OPERATORS:
                return _applied(_OPERATORS[type(op)], self.value(node.left), self.value(node.right))
            case ast.BinOp(op=op) if type(op) in _SHIFTS:
                dtype = _common(left := _of_kind(self.value(node.left), "biu"))
                return Value.of(call(_SHIFTS[type(op)], left.to(dtype), self.value(node.right).to(dtype)))
            case ast.Compare(ops=[op], comparators=[right]) if type(op) in _COMPARISONS:
                values = self.value(node.left), self.value(right)
                if not isinstance(op, ast.Eq | ast.NotEq):
                    _of_kind(Value(values[0].formula, _common(*values)), "iuf")
                return Value.of(_COMPARISONS[type(op)](*_converted(*values)))
            case ast.BoolOp():
                return Value.of(functools.reduce(functools.partial(_joined, node.op), map(self._truth, node.values)))
            case ast.IfExp():
                a, b = self.value(node.body), self.value(node.orelse)
                if a.dtype == b.dtype and a.formula.dtype == b.formula.dtype:
                    return Value(select(self._truth(node.test), a.formula, b.formula), a.dtype)
                return Value(select(self._truth(node.test), *_converted(a, b)), _common(a, b))
            case ast.Call(keywords=[]) if node.args:
                return _called(ast.unparse(node.func), list(map(self.value, node.args)))
        raise UnliftableError

    def _truth(self, node: ast.expr) -> Expr:
        return self.value(node).to("bool")


def resolved(wcr: str, old: Expr, new: Expr) -> Expr:
    """The value of a conflict resolution."""
    function: Any = ast.parse(wcr, mode="eval").body
    values = {parameter.arg: Value.of(value) for parameter, value in zip(function.args.args, (old, new), strict=True)}

    def unknown(*arguments: Any) -> Any:
        raise UnliftableError

    return Code(lambda name: values.get(name) or unknown(), unknown).value(function.body).formula


def _joined(op: ast.boolop, a: Expr, b: Expr) -> Expr:
    """``b`` may load from outside an array where ``a`` settles the matter."""
    return select(a, b, expression.FALSE) if isinstance(op, ast.And) else select(a, expression.TRUE, b)


def _of_kind(value: Value, kinds: str) -> Value:
    if np.dtype(value.dtype).kind not in kinds:
        raise UnliftableError
    return value


def _common(*values: Value) -> str:
    """The type to which C++ converts operands."""
    types = [np.dtype(value.dtype) for value in values]
    if inexact := [dtype for dtype in types if dtype.kind in "fc"]:
        return str(np.result_type(*inexact).name)
    return str(max([np.dtype("int32"), *types], key=lambda dtype: (dtype.itemsize, dtype.kind == "u")).name)


def _converted(*values: Value) -> list[Expr]:
    dtype = _common(*values)
    are_sizes = dtype == "int32" and all(value.formula.dtype == "int64" for value in values)
    return [value.to("int64" if are_sizes else dtype) for value in values]


def _applied(op: str, *values: Value) -> Value:
    """NumPy rounds each product, so that ``x * x - y * y`` is never negative for equal numbers."""
    dtype, operands = _common(*values), _converted(*values)
    result = call("rounded_mul" if op == "mul" and dtype in dtypes.FLOATS else op, *operands)
    # As a size, a remainder by zero is its dividend. A symbol of any sign may be an element, for which it is zero.
    if op in ("floor_mod", "trunc_mod") and result.op == "index" and not operands[1].is_constant:
        symbols = (symbol for x in operands for symbol in getattr(x.value, "free_symbols", ()))
        if not all(symbol.is_nonnegative for symbol in symbols):
            result = select(expression.equal(operands[1], 0), 0, result)
    return Value(result, dtype)


def _power(base: Value, exponent: Value) -> Value:
    if (dtype := _common(base, exponent)) in dtypes.INTEGERS:
        raise UnliftableError
    x, power = base.to(dtype), exponent.formula.value if exponent.formula.is_constant else None
    if power is not None and power in range(1, _LARGEST_MULTIPLIED_POWER + 1):
        return functools.reduce(functools.partial(_applied, "mul"), [Value.of(x)] * int(power.real))
    if dtype in dtypes.COMPLEX:
        raise UnliftableError
    return Value.of(call("sqrt", x) if power == 0.5 else 1 / x if power == -1 else call("pow", x, exponent.to(dtype)))


def _called(function: str, values: list[Value]) -> Value:
    name, first = function.removeprefix("math."), values[0]
    if (dtype := function.removeprefix("dace.").rstrip("_")) in TYPES and function != "bool" and len(values) == 1:
        return Value.of(first.to(dtype))
    kind = np.dtype(dtype := _common(*values)).kind
    if name in (_OF_COMPLEX if kind == "c" else _OF_FLOATS) and len(values) == 1 + (name == "atan2"):
        is_exact = any(value.dtype not in (*dtypes.FLOATS, *dtypes.COMPLEX) for value in values)
        return Value.of(call(name, *(value.to("float64" if is_exact else dtype) for value in values)))
    if len(values) == 1:
        if kind == "c" and name in ("abs", "real", "imag", "conj"):
            found = Value.of(first.formula if name == "real" else call(name, first.formula))
            return found if name == "conj" else Value.of(found.to(np.finfo(dtype).dtype.name))
        if name == "abs" or (name == "numpy_rint" and kind == "f"):
            return _applied(name.removeprefix("numpy_"), first)
    elif name in _OF_INTEGERS and kind in "iu":
        return functools.reduce(functools.partial(_applied, _OF_INTEGERS[name]), values)
    elif name in _OF_REALS and kind != "c":
        return _applied(_OF_REALS[name], *values)
    elif name in ("numpy_builtin_max", "numpy_builtin_min") and kind != "c":
        a, b = _converted(*values)
        return Value(select(b > a if name.endswith("max") else b < a, b, a), dtype)
    raise UnliftableError
