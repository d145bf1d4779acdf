"""Activations."""

from functools import partial

import numpy as np

from libnodes.expression import Expr, call, cast, identity, select
from libnodes.formulas import dtypes
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators.arithmetic import primitive

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)

for _op_type, _name in {"Relu": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh", "HardSwish": "hard_swish"}.items():
    lowering(_op_type, since=6)(partial(primitive, _name))


@lowering("LeakyRelu", since=6)
def leaky_relu(g: Builder, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return g.elementwise(lambda v: call("leaky_relu", v, alpha), x)


@lowering("PRelu", since=7)
def prelu(g: Builder, x: Tensor, slope: Tensor) -> Tensor:
    return g.elementwise(partial(call, "leaky_relu"), x, slope)


@lowering("ThresholdedRelu", since=10)
def thresholded_relu(g: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return g.elementwise(lambda v: select(v > alpha, v, 0), x)


@lowering("Shrink", since=9)
def shrink(g: Builder, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    def element(value: Expr) -> Expr:
        v = value if value.dtype in dtypes.FLOATS else cast(value, "float64")
        return select(v < -lambd, v + bias, select(v > lambd, v - bias, 0))

    return g.elementwise(element, x)


@lowering("Elu", since=6)
def elu(g: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return selu(g, x, alpha=alpha, gamma=1.0)


@lowering("Selu", since=6)
def selu(g: Builder, x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return g.elementwise(lambda v: gamma * select(v < 0, alpha * call("expm1", v), v), x)


@lowering("Celu", since=12)
def celu(g: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return g.elementwise(lambda v: select(v < 0, alpha * call("expm1", v / alpha), v), x)


@lowering("HardSigmoid", since=6)
def hard_sigmoid(g: Builder, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return g.elementwise(lambda v: call("clip", alpha * v + beta, 0, 1), x)


def softplus_of(v: Expr) -> Expr:
    return call("relu", v) + call("log1p", call("exp", -call("abs", v)))


@lowering("Softplus")
def softplus(g: Builder, x: Tensor) -> Tensor:
    return g.elementwise(softplus_of, x)


@lowering("Softsign")
def softsign(g: Builder, x: Tensor) -> Tensor:
    return g.elementwise(lambda v: v / (1 + call("abs", v)), x)


@lowering("Mish", since=18)
def mish(g: Builder, x: Tensor) -> Tensor:
    return g.elementwise(lambda v: v * call("tanh", softplus_of(v)), x)


@lowering("Gelu", since=20)
def gelu(g: Builder, x: Tensor, *, approximate: str = "none") -> Tensor:
    g.require(approximate in ("none", "tanh"), f"there is no approximation {approximate!r}")
    return primitive("gelu" if approximate == "none" else "gelu_tanh", g, x)


@lowering("Swish", since=24)
def swish(g: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return g.elementwise(lambda v: call("swish", v) if alpha == 1 else v * call("sigmoid", alpha * v), x)


@lowering("Clip", since=6)
def clip_by_attributes(
    g: Builder, x: Tensor, *, min: float = -_LARGEST_FLOAT32, max: float = _LARGEST_FLOAT32
) -> Tensor:
    return g.elementwise(lambda v: call("clip", v, min, max), x)


@lowering("Clip", since=11)
def clip(g: Builder, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    def element(v: Expr) -> Expr:
        bounds = (
            identity("max", v.dtype) if low is None else low.item(),
            identity("min", v.dtype) if high is None else high.item(),
        )
        return call("clip", v, *bounds)

    return g.elementwise(element, x)
