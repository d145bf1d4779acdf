"""Comparisons, logic and operations on bits."""

from functools import partial

from libnodes import expression
from libnodes.expression import Expr, call, select
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators.arithmetic import primitive


def _compare(name: str, step: int, g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return g.elementwise(lambda *values: call(name, *values[::step]), a, b, dtype="bool")


lowering("Equal", since=7)(partial(_compare, "equal", 1))
lowering("Less", since=7)(partial(_compare, "less", 1))
lowering("Greater", since=7)(partial(_compare, "less", -1))
lowering("LessOrEqual", since=12)(partial(_compare, "less_equal", 1))
lowering("GreaterOrEqual", since=12)(partial(_compare, "less_equal", -1))
for _op_type in ("And", "Or", "Xor", "Not"):
    lowering(_op_type, since=1 if _op_type == "Not" else 7)(partial(primitive, f"bit_{_op_type.lower()}"))
    lowering(f"Bitwise{_op_type}", since=18)(partial(primitive, f"bit_{_op_type.lower()}"))


@lowering("Where", since=9)
def where(g: Builder, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return g.elementwise(select, condition, a, b, dtype=a.dtype)


@lowering("IsNaN", since=9)
def is_nan(g: Builder, x: Tensor) -> Tensor:
    return g.elementwise(partial(call, "is_nan"), x, dtype="bool")


@lowering("IsInf", since=10)
def is_inf(g: Builder, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    def element(v: Expr) -> Expr:
        signs = (expression.literal(bool(detects), "bool") for detects in (detect_negative, detect_positive))
        return call("is_inf", v) & select(v < 0, *signs)

    return g.elementwise(element, x, dtype="bool")


@lowering("BitShift", since=11)
def bit_shift(g: Builder, x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    g.require(direction in ("LEFT", "RIGHT"), f"there is no direction {direction!r}")
    return primitive(f"shift_{direction.lower()}", g, x, amount)
