"""Elementwise arithmetic, with broadcasting."""

import dataclasses
import functools
from functools import partial

from libnodes.expression import Expr, call, cast, equal
from libnodes.formulas import dtypes
from libnodes.formulas.space import axes_in
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators import float8
from sdfg_frontend.reading.loading import FLOAT8, dtype_name

_MOST_OPERANDS = 32


def primitive(name: str, g: Builder, *operands: Tensor) -> Tensor:
    return g.elementwise(partial(call, name), *operands)


def folded(name: str, g: Builder, *operands: Tensor, dtype: str | None = None) -> Tensor:
    """In parts, so that no formula gets too deep."""
    dtype = dtype or operands[0].dtype
    while len(operands) > _MOST_OPERANDS:
        operands = (
            folded(name, g, *operands[:_MOST_OPERANDS], dtype=dtypes.widened(dtype)),
            *operands[_MOST_OPERANDS:],
        )
    return g.elementwise(lambda *values: functools.reduce(partial(call, name), values), *operands, dtype=dtype)


for _op_type in ("Abs", "Neg", "Sign", "Sqrt", "Exp", "Log", "Erf", "Floor", "Ceil"):
    lowering(_op_type, since=6)(partial(primitive, _op_type.lower()))
for _since, _op_types in {
    7: ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
    9: ("Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
    29: ("Log1p", "Expm1"),
}.items():
    for _op_type in _op_types:
        lowering(_op_type, _since)(partial(primitive, _op_type.lower()))
lowering("Round", since=11)(partial(primitive, "rint"))
for _op_type in ("Add", "Sub", "Mul"):
    lowering(_op_type, since=7)(partial(primitive, _op_type.lower()))
for _op_type, _name in {"Sum": "add", "Max": "max", "Min": "min"}.items():
    lowering(_op_type, since=6)(partial(folded, _name))


@lowering("Mean", since=6)
def mean(g: Builder, *operands: Tensor) -> Tensor:
    dtype = operands[0].dtype
    total = folded("add", g, *operands, dtype=dtypes.widened(dtype))
    return g.elementwise(lambda value: value / len(operands), total, dtype=dtype)


def _divide(name: str, g: Builder, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in dtypes.FLOATS:
        return primitive(name, g, a, b)
    message = "an integer is divided by zero"

    def element(x: Expr, y: Expr) -> Expr:
        if y.op == "index" and not y.is_constant and not axes_in(y.value):  # a size, so the quotient may be one too
            g.require(~equal(y, 0), message)
            return call(name, x, y)
        return g.check(~equal(y, 0), call(name, x, y), message)

    return g.elementwise(element, a, b)


lowering("Div", since=7)(partial(_divide, "div"))


@lowering("Mod", since=10)
def mod(g: Builder, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return _divide("trunc_mod" if fmod else "floor_mod", g, a, b)


@lowering("Reciprocal", since=6)
def reciprocal(g: Builder, x: Tensor) -> Tensor:
    return g.elementwise(lambda value: 1 / value, x)


@lowering("Pow", since=7)
def power(g: Builder, base: Tensor, exponent: Tensor) -> Tensor:
    def element(x: Expr, y: Expr) -> Expr:
        if y.is_constant and y.value in (1, 2, 3):
            return functools.reduce(partial(call, "mul"), [x] * int(y.value))
        is_integer = x.dtype in dtypes.INTEGERS and y.dtype in dtypes.INTEGERS
        common = x.dtype if x.dtype == y.dtype else "int64" if is_integer else "float64"
        return call("pow", cast(x, common), cast(y, common))

    return g.elementwise(element, base, exponent)


@lowering("Cast", since=6)
def convert(g: Builder, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """``round_mode`` concerns float8e8m0 only."""
    if to in FLOAT8:
        return float8.rounded(g, x.shape, lambda *at: x[at], to, bool(saturate))
    return converted(g, dataclasses.replace(x, float8=None) if x.float8 else x, dtype_name(to, "Its result"))


@lowering("CastLike", since=15)
def convert_like(g: Builder, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return converted(g, x, like.dtype)


def converted(g: Builder, x: Tensor, dtype: str) -> Tensor:
    return x if dtype == x.dtype else g.elementwise(lambda value: cast(value, dtype), x, dtype=dtype)
