"""Random operators. Each number is a hash of the call's seed, the node and the element's place."""

import math
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from libnodes import expression
from libnodes.expression import Expr, call, cast, index, literal, select
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators.ordering import accumulated
from sdfg_frontend.reading.loading import dtype_name

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def _mixed(state: Expr, count: Size | Expr) -> Expr:
    """Number ``count`` of the SplitMix64 stream that starts at ``state``."""
    bits = state + (cast(index(count), "uint64") + 1) * _GOLDEN_RATIO
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ call("shift_right", bits, shift)) * np.uint64(factor)
    return bits ^ call("shift_right", bits, 31)


def _uniforms(g: Builder, shape: Sequence[Size], seed: float | None) -> Callable[[Sequence[Expr]], Expr]:
    """Gives the number in [0, 1) for an index. With a ``seed``, it is the same in every call."""
    if seed is not None:
        state = literal(zlib.crc32(repr(seed).encode()), "uint64")
    else:
        if g.seed is None:
            g.seed = g.new_tensor("seed", [], "uint64")
            g.declare(g.seed).transient = False
        state = _mixed(g.seed.item(), zlib.crc32(g.label("stream").encode()))
    for step in g.steps:
        state = _mixed(state, step)

    def draw(at: Sequence[Expr]) -> Expr:
        bits = _mixed(state, sizes.position(shape, at))
        return cast(call("shift_right", bits, 11), "float64") * 2.0**-53

    return draw


@lowering("RandomUniform")
def uniform(
    g: Builder, *, shape: Sequence[Size], dtype: Any = 1, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Tensor:
    draw, name = _uniforms(g, shape, seed), dtype if isinstance(dtype, str) else dtype_name(dtype, "Its result")
    # Only as many bits as the type holds, so that nothing rounds up to the upper bound.
    levels = 2.0 ** {"bfloat16": 8, "float16": 11, "float32": 24}.get(name, 53)
    return g.compute(shape, lambda *at: low + (high - low) * (call("floor", draw(at) * levels) / levels), name)


@lowering("RandomNormal")
def normal(
    g: Builder,
    *,
    shape: Sequence[Size],
    dtype: Any = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    draw, name = _uniforms(g, [*shape, 2], seed), dtype if isinstance(dtype, str) else dtype_name(dtype, "Its result")

    def element(*at: Expr) -> Expr:
        radius = call("sqrt", -2 * call("log1p", -draw([*at, index(0)])))
        return mean + scale * radius * call("cos", 2 * math.pi * draw([*at, index(1)]))

    return g.compute(shape, element, name)


def _like(function: Callable[..., Tensor], g: Builder, x: Tensor, *, dtype: int = 0, **attributes: Any) -> Tensor:
    return function(g, shape=x.shape, dtype=dtype or x.dtype, **attributes)


lowering("RandomUniformLike")(partial(_like, uniform))
lowering("RandomNormalLike")(partial(_like, normal))


@lowering("Bernoulli", since=15)
def bernoulli(g: Builder, chances: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    draw, name = _uniforms(g, chances.shape, seed), dtype_name(dtype, "Its result") if dtype else chances.dtype
    return g.compute(chances.shape, lambda *at: draw(at) < cast(chances[at], "float64"), name)


@lowering("Multinomial", since=7)
def multinomial(
    g: Builder, logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    g.require(logits.rank == 2 and index(logits.shape[1]) > 0, "it needs a matrix with at least one class")
    batch, classes = logits.shape
    totals = accumulated("log_add_exp", g, g.elementwise(lambda value: value, logits, dtype="float64"), axis=1)
    draw = _uniforms(g, [batch, sample_size], seed)
    levels = g.compute([batch, sample_size], lambda n, i: call("log1p", -draw([n, i])) + totals[n, classes - 1])
    return g.compute(
        levels.shape,
        lambda n, i: g.reduce("add", [classes], lambda c: cast(totals[n, c] < levels[n, i], "int64")),
        dtype_name(dtype, "Its result"),
    )


@lowering("Dropout", since=7)
def dropout(
    g: Builder,
    x: Tensor,
    given_ratio: Tensor | None = None,
    training: Tensor | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    is_training = expression.FALSE if training is None else training.item()
    if is_training is expression.FALSE:
        return x, g.full(x.shape, 1, "bool" if g.opset >= 10 else x.dtype)
    share = select(
        is_training, ratio if given_ratio is None else cast(given_ratio.item(), "float64"), literal(0, "float64")
    )
    share = g.check((share >= 0) & (share < 1), share, "its ratio must be at least 0 and below 1")
    draw = _uniforms(g, x.shape, seed)
    kept = g.compute(x.shape, lambda *at: draw(at) >= share)
    return g.elementwise(lambda v, stays: select(stays, v / cast(1 - share, v.dtype), 0), x, kept), kept
