"""Fused activations, norms and products. They are taken apart, and Shoal's passes fuse them in their own way."""

from collections.abc import Sequence
from typing import Any

from libnodes.expression import Expr, cast, equal, within
from sdfg_frontend.importing import registry
from sdfg_frontend.importing.builder import Builder, repeated
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators import activations
from sdfg_frontend.operators.matmuls import gemm, matmul
from sdfg_frontend.operators.microsoft.domain import microsoft, plus, require_floats
from sdfg_frontend.operators.normalization import normalized
from sdfg_frontend.operators.windows import conv

#: The activations that may be fused, with the names of their parameters in order.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
#: In this opset, all of those take their parameters as attributes.
_OPSET = 10


@microsoft("Gelu")
@microsoft("BiasGelu")
def gelu(g: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    require_floats(g, x, bias)
    return activations.gelu(g, plus(g, x, bias))


@microsoft("FastGelu")
def fast_gelu(g: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    require_floats(g, x, bias)
    return activations.gelu(g, plus(g, x, bias), approximate="tanh")


@microsoft("QuickGelu")
def quick_gelu(g: Builder, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    require_floats(g, x)
    return activations.swish(g, x, alpha=alpha)


@microsoft("SimplifiedLayerNormalization", domain="")
def simplified_norm(
    g: Builder, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    require_floats(g, x)
    return normalized(g, x, x.axis(axis), epsilon, False, scale)


def _skip_norm(g: Builder, total: Tensor, epsilon: float, centered: bool, *affine: Tensor | None) -> tuple:
    g.require(not any(g.wanted[1:3]), "Shoal does not give its mean and its deviation")
    return normalized(g, total, total.axis(-1), epsilon, centered, *affine), None, None, total


@microsoft("SkipLayerNormalization")
def skip_norm(
    g: Builder,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple:
    require_floats(g, x, skip, scale, shift, bias)
    return _skip_norm(g, plus(g, x, bias, skip), epsilon, True, scale, shift)


@microsoft("SkipSimplifiedLayerNormalization")
def skip_simplified_norm(
    g: Builder, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple:
    require_floats(g, x, skip, scale, bias)
    return _skip_norm(g, plus(g, x, bias, skip), epsilon, False, scale)


@microsoft("EmbedLayerNormalization")
def embed_norm(
    g: Builder,
    tokens: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,
) -> tuple[Tensor, ...]:
    require_floats(g, word_table, position_table, segment_table, scale, shift)
    g.require(tokens.rank == word_table.rank == 2, "it needs a matrix of tokens and one of embeddings")
    g.require((segments is None) == (segment_table is None), "it needs both segments and their table, or neither")
    width = word_table.shape[1]
    lookups = [(tokens, word_table), (positions, position_table), (segments, segment_table)]
    for ids, table in lookups:
        g.require_broadcast(ids or tokens, tokens.shape)
        g.require_shape(table := table or word_table, [table.shape[0], width], "a table")

    def element(b: Expr, t: Expr, d: Expr) -> Expr:
        def entry(ids: Tensor | None, table: Tensor) -> Expr:
            row = t if ids is None else cast(repeated(ids, tokens.shape, (b, t)), "int64")
            return g.check(within(row, 0, table.shape[0]), table[row, d], "an index is out of range for its table")

        first, *others = (entry(ids, table) for ids, table in lookups if table)
        return sum(others, first)

    total = g.compute([*tokens.shape, width], element, word_table.dtype)
    lengths = g.full(tokens.shape[:1], 0, "int32")
    if mask is not None:
        g.require_shape(mask, tokens.shape, "the mask")
        lengths = g.compute(
            tokens.shape[:1], lambda b: g.reduce("add", tokens.shape[1:], lambda t: cast(equal(mask[b, t], 1), "int32"))
        )
    return normalized(g, total, 2, epsilon, True, scale, shift), lengths, total


@microsoft("FusedMatMul")
@microsoft("TransposeMatMul")
def fused_matmul(
    g: Builder,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, swaps: int, has_batch_inside: int) -> Tensor:
        order = list(range(x.rank))
        order = [*order[1:-1], 0, order[-1]] if has_batch_inside and x.rank > 2 else order
        return g.transpose(x, [*order[:-2], *order[-2:][:: -1 if swaps else 1]])

    require_floats(g, a, b)
    y = matmul(g, arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return y if alpha == 1 else g.elementwise(lambda value: value * alpha, y)


def _activated(g: Builder, x: Tensor, name: str, parameters: dict[str, float]) -> Tensor:
    if not name:
        return x
    lower = registry.find("", name, _OPSET)
    g.require(name in _ACTIVATIONS, f"Shoal does not support its activation {name!r}")
    assert lower
    return lower(g, x, **parameters)


@microsoft("FusedConv")
def fused_conv(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Tensor:
    require_floats(g, x, w, bias, residual)
    parameters = dict(zip(_ACTIVATIONS.get(activation, ()), activation_params, strict=False))
    return _activated(g, plus(g, conv(g, x, w, bias, **window), residual), activation, parameters)


@microsoft("FusedGemm")
def fused_gemm(
    g: Builder, a: Tensor, b: Tensor, c: Tensor | None = None, *, activation: str = "", **attributes: Any
) -> Tensor:
    require_floats(g, a, b, c)
    own = [name for name in attributes if name.startswith("activation_")]
    parameters = {name.removeprefix("activation_"): attributes.pop(name) for name in own}
    return _activated(g, gemm(g, a, b, c, **attributes), activation, parameters)
