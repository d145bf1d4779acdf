"""Normalizations, softmax and dropout."""

from collections.abc import Sequence
from functools import partial

from libnodes import dtypes, expression
from libnodes.expression import Expr, call, cast, equal, select
from sdfg_frontend import known
from sdfg_frontend.builder import Builder
from sdfg_frontend.operators.reductions import Reduction
from sdfg_frontend.registry import lowering
from sdfg_frontend.tensor import Tensor


@lowering("BatchNormalization", since=7)
def batch_normalization(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    channels = x.shape[1:2] if spatial else x.shape[1:]
    for what, tensor in {"scale": scale, "bias": bias, "mean": mean, "variance": variance}.items():
        g.require_shape(tensor, channels or [1], f"its {what}")
    wide = dtypes.widened(x.dtype)
    running: tuple[Tensor, ...] = ()
    if training_mode:
        r = Reduction(g, x, [0, *range(2, x.rank)], keepdims=0)
        old = (mean, variance)
        mean = r.result(lambda at: r.fold("add", at) / r.count, wide)
        variance = r.result(lambda at: r.fold("add", at, lambda v, *_: (v - mean[at]) * (v - mean[at])) / r.count, wide)
        running = tuple(
            g.elementwise(lambda before, now: before * momentum + cast(now, before.dtype) * (1 - momentum), *pair)
            for pair in zip(old, (mean, variance), strict=True)
        )
    factor = g.elementwise(
        lambda s, v: cast(s, "float64") / call("sqrt", cast(v, "float64") + epsilon), scale, variance, dtype=wide
    )

    def element(*at: Expr) -> Expr:
        c = at[1 : 1 + len(channels)] or (0,)
        return (x[at] - cast(mean[c], wide)) * factor[c] + cast(bias[c], wide)

    return g.compute(x.shape, element, x.dtype), *running


@lowering("LRN")
def lrn(g: Builder, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    g.require(size > 0 and x.rank > 1, "it needs a positive size and an input with channels")

    def element(n: Expr, c: Expr, *at: Expr) -> Expr:
        def square(k: Expr) -> Expr:
            neighbour = c + k - (size - 1) // 2
            value = x[(n, neighbour, *at)]
            return select(expression.within(neighbour, 0, x.shape[1]), value * value, 0)

        return x[(n, c, *at)] / call("pow", bias + alpha / size * g.reduce("add", [size], square), beta)

    return g.compute(x.shape, element, x.dtype)


def _softmax(g: Builder, x: Tensor, dims: Sequence[int], logarithm: bool) -> Tensor:
    r, wide = Reduction(g, x, dims), dtypes.widened(x.dtype)
    largest = r.result(lambda at: r.fold("max", at))
    total = r.result(lambda at: r.fold("add", at, lambda v, *_: call("exp", v - largest[at])), wide)
    if logarithm:
        return g.elementwise(lambda v, top, whole: v - top - call("log", whole), x, largest, total)
    return g.elementwise(lambda v, top, whole: call("exp", v - top) / whole, x, largest, total)


def _over_trailing_axes(logarithm: bool, g: Builder, x: Tensor, *, axis: int = 1) -> Tensor:
    return _softmax(g, x, range(x.axis(axis), x.rank), logarithm)


def _over_one_axis(logarithm: bool, g: Builder, x: Tensor, *, axis: int = -1) -> Tensor:
    return _softmax(g, x, [axis], logarithm)


for _op_type, _logarithm in (("Softmax", False), ("LogSoftmax", True)):
    lowering(_op_type)(partial(_over_trailing_axes, _logarithm))
    lowering(_op_type, since=13)(partial(_over_one_axis, _logarithm))


@lowering("Dropout", since=7)
def dropout(
    g: Builder,
    x: Tensor,
    ratio_input: Tensor | None = None,
    training: Tensor | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> tuple[Tensor, ...]:
    if training is not None:
        keeps_all = ~known.elements(training)[0]
        if ratio_input is not None and keeps_all is not expression.TRUE:
            keeps_all = equal(known.elements(ratio_input)[0], 0)
        g.require(keeps_all is expression.TRUE, "it is random in training mode. Export the model in evaluation mode")
    if not any(g.wanted[1:]):
        return (x,)
    mask_type = "bool" if g.opset >= 10 else x.dtype
    return x, g.compute(x.shape, lambda *at: expression.literal(1, mask_type), mask_type)
