"""Normalizations and softmax."""

from collections.abc import Callable, Sequence
from functools import partial

from libnodes import LayerNorm, Softmax, expression
from libnodes.expression import Expr, call, cast, equal, select
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators.arithmetic import converted
from sdfg_frontend.operators.reductions import Reduction, arg_max
from sdfg_frontend.reading.loading import dtype_name


def _moments(r: Reduction) -> tuple[Tensor, Tensor]:
    wide = dtypes.widened(r.x.dtype)
    mean = r.result(lambda at: r.fold("add", at) / r.count, wide)

    def variance(at: Sequence[Expr]) -> Expr:
        centre = call("detach", mean[at])  # the deviations sum to zero, and with them the mean's gradient here
        return r.fold("add", at, lambda v, *_: (v - centre) * (v - centre)) / r.count

    return mean, r.result(variance, wide)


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

    def moved(before: Tensor, now: Tensor, factor: Callable[[str], Expr | int] = lambda dtype: 1) -> Tensor:
        return g.elementwise(
            lambda a, b: a * momentum + cast(b, a.dtype) * factor(a.dtype) * (1 - momentum), before, now
        )

    if training_mode or mean in g.statistics:
        r = Reduction(g, x, [0, *range(2, x.rank)] if spatial else [0], keepdims=0)
        old = (mean, variance)
        mean, variance = (g.reshape(moment, mean.shape) for moment in _moments(r))
        running = (moved(old[0], mean), moved(old[1], variance))
        if old[0] in g.statistics:
            g.require(g.region is g.sdfg, "its statistics cannot be learned inside a branch or a loop. Freeze them")

            def unbiased(dtype: str) -> Expr:
                return expression.literal(r.count, dtype) / expression.literal(sizes.maximum(r.count - 1, 1), dtype)

            g.statistics[old[0]] = moved(g.statistics[old[0]], mean)
            g.statistics[old[1]] = moved(g.statistics[old[1]], variance, unbiased)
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


def softmax(g: Builder, x: Tensor, dim: int, logarithm: bool = False) -> Tensor:
    return g.add(Softmax(dim, logarithm, g.name), {"_x": x}, x.shape, x.dtype)


def _hardmax(g: Builder, x: Tensor, dim: int) -> Tensor:
    if x.size == 0:
        return x
    place = arg_max(g, x, axis=dim)
    return g.compute(x.shape, lambda *at: equal(place[at], at[dim]), x.dtype)


def _over_trailing_axes(function: Callable[..., Tensor], g: Builder, x: Tensor, *, axis: int = 1) -> Tensor:
    dim = x.axis(axis)
    return g.reshape(function(g, g.reshape(x, [*x.shape[:dim], sizes.product(x.shape[dim:])]), dim), x.shape)


def _over_one_axis(function: Callable[..., Tensor], g: Builder, x: Tensor, *, axis: int = -1) -> Tensor:
    return function(g, x, x.axis(axis))


_ALONG_AN_AXIS: dict[str, Callable[..., Tensor]] = {
    "Softmax": softmax,
    "LogSoftmax": partial(softmax, logarithm=True),
    "Hardmax": _hardmax,
}
for _op_type, _function in _ALONG_AN_AXIS.items():
    lowering(_op_type)(partial(_over_trailing_axes, _function))
    lowering(_op_type, since=13)(partial(_over_one_axis, _function))


def normalized(
    g: Builder,
    x: Tensor,
    dim: int,
    epsilon: float,
    centered: bool,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    given = {connector: t for connector, t in (("_scale", scale), ("_bias", bias)) if t is not None}
    dtype, inner = (scale or x).dtype, x.shape[dim:]
    for tensor in given.values():
        g.require_broadcast(tensor, x.shape)
    node = LayerNorm(dim, epsilon, centered, g.name)
    if all(extent == 1 for t in given.values() for extent in t.shape[: -len(inner)]):
        fitted = {name: g.expand(g.reshape(t, t.shape[-len(inner) :]), inner) for name, t in given.items()}
        return g.add(node, {"_x": x, **fitted}, x.shape, dtype)
    y = g.add(node, {"_x": x}, x.shape, dtypes.widened(dtype))
    return g.elementwise(lambda v, factor, *shift: sum(shift, v * factor), y, *given.values(), dtype=dtype)


@lowering("LayerNormalization", since=17)
def layer_normalization(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    y = normalized(g, x, x.axis(axis), epsilon, True, scale, bias)
    if not any(g.wanted[1:]):
        return (y,)
    r, dtype = Reduction(g, x, range(x.axis(axis), x.rank)), dtype_name(stash_type, "Its statistics")
    mean, variance = _moments(r)
    return y, converted(g, mean, dtype), g.elementwise(lambda v: 1 / call("sqrt", v + epsilon), variance, dtype=dtype)


@lowering("RMSNormalization", since=23)
def rms_normalization(
    g: Builder, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return normalized(g, x, x.axis(axis), epsilon, False, scale)


def _in_groups(
    g: Builder, x: Tensor, scale: Tensor, bias: Tensor, groups: Size, epsilon: float, each: Size = 1
) -> Tensor:
    """Normalizes groups of channels. ``each`` consecutive channels share a scale and a bias."""
    for what, tensor in {"scale": scale, "bias": bias}.items():
        g.require_shape(tensor, [sizes.floor_div(x.shape[1], each)], f"its {what}")
    grouped = g.reshape(x, [x.shape[0], groups, sizes.floor_div(x.shape[1], groups), *x.shape[2:]])
    node = LayerNorm(2, epsilon, origin=g.name)
    y = g.reshape(g.add(node, {"_x": grouped}, grouped.shape, dtypes.widened(x.dtype)), x.shape)
    return g.compute(x.shape, lambda *at: y[at] * scale[at[1] // each] + bias[at[1] // each], x.dtype)


@lowering("InstanceNormalization", since=6)
def instance_normalization(g: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    g.require(x.rank > 2, "its input needs a batch, channels and more")
    return _in_groups(g, x, scale, bias, x.shape[1], epsilon)


@lowering("GroupNormalization", since=18)
def group_normalization(
    g: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    g.require(x.rank > 1 and num_groups > 0, "it needs channels and a positive number of groups")
    each = 1 if g.opset >= 21 else sizes.floor_div(x.shape[1], num_groups)
    return _in_groups(g, x, scale, bias, num_groups, epsilon, each)


@lowering("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    g: Builder, x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    mean, variance = _moments(Reduction(g, x, axes or range(x.rank)))
    return g.elementwise(lambda v, m, square: (v - m) / (call("sqrt", square) + epsilon), x, mean, variance)


@lowering("LpNormalization")
def lp_normalization(g: Builder, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    g.require(p in (1, 2), "p must be 1 or 2")
    r = Reduction(g, x, [axis])
    total = r.result(
        lambda at: r.fold("add", at, lambda v, *_: call("abs", v) if p == 1 else v * v), dtypes.widened(x.dtype)
    )
    return g.elementwise(lambda v, t: select(equal(t, 0), 0, v / (t if p == 1 else call("sqrt", t))), x, total)
