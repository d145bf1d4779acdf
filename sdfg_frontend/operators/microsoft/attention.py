"""Attention with packed weights, padding masks and caches, and rotary embeddings."""

import math
from collections.abc import Sequence

from libnodes import expression
from libnodes.expression import Expr, cast, equal, select
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from sdfg_frontend.importing import known
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators.attention import attention, join_heads, rotary_embedding, split_heads
from sdfg_frontend.operators.matmuls import matmul
from sdfg_frontend.operators.microsoft.domain import microsoft, plus, require_floats
from sdfg_frontend.operators.microsoft.quantized import integer_product_as_float
from sdfg_frontend.operators.shapes import concat
from sdfg_frontend.operators.slices import pieces

_FILTER = -10000.0


@microsoft("RotaryEmbedding")
def rotary(
    g: Builder,
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Tensor:
    require_floats(g, x, cosines, sines)
    g.require(x.rank in (3, 4) and cosines.rank == 2, "it needs three or four dimensions, and tables of two")
    g.require(scale == 1 and not is_packed_batching, "Shoal does not support its scale or packed batches")
    if x.rank == 3 and not rotary_embedding_dim:
        num_heads = known.static(g, x.shape[2]) // (2 * known.static(g, cosines.shape[1]))
    rows = positions
    if positions.rank < 2:  # that of the first token
        rows = g.compute([1, x.shape[-2]], lambda _, t: cast(positions.item(), "int64") + t)
    options = {"interleaved": interleaved, "num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary_embedding(g, x, cosines, sines, rows, **options)


def _attend(
    g: Builder,
    heads: Sequence[Tensor],
    padding: Tensor | None,
    bias: Tensor | None,
    past: Size,
    is_causal: int,
    scale: float,
    hidden: float,
) -> Tensor:
    """``padding`` has each sequence's end, its ends and then its starts, or a flag for each key or pair.

    ``hidden`` is added to the scores that it leaves out.
    """
    q, k, v = heads
    (batch, _, count, _), length, wide = q.shape, k.shape[2], dtypes.widened(q.dtype)
    mask, rows = None, count if padding and padding.rank == 3 else 1
    if padding is not None:
        g.require(padding.dtype in dtypes.INTEGERS and 0 < padding.rank < 4, "it needs integers in up to 3 dimensions")
        if padding.rank == 1:
            g.require(equal(padding.size, batch) | equal(padding.size, 2 * batch), "its lengths do not fit the batch")
        else:
            g.require_shape(padding, [batch, *[count] * (padding.rank - 2), length], "its mask")

        def element(b: Expr, _: Expr, i: Expr, j: Expr) -> Expr:
            if padding.rank > 1:
                is_seen = padding[(b, j) if padding.rank == 2 else (b, i, j)] > 0
            else:
                start = select(equal(padding.size, batch), 0, cast(padding[b + batch], "int64"))
                is_seen = (start <= j) & (j < cast(padding[b], "int64"))
            return select(is_seen, expression.literal(0, wide), hidden)

        mask = g.compute([batch, 1, rows, length], element)
    if bias is not None:
        g.require_broadcast(bias, [*q.shape[:3], length])
        mask = bias if mask is None else g.elementwise(lambda a, b: a + b, mask, bias)
    if is_causal and past != 0:
        ahead = g.compute([count, length], lambda i, j: select(j <= i + past, expression.literal(0, wide), -math.inf))
        mask, is_causal = ahead if mask is None else g.elementwise(lambda a, b: a + b, ahead, mask), 0
    return join_heads(g, attention(g, q, k, v, mask, is_causal=is_causal, scale=scale or None)[0])


def _self_attention(
    g: Builder,
    packed: Tensor,
    padding: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _FILTER,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> tuple[Tensor | None, ...]:
    g.require(not (do_rotary or past_present_share_buffer), "Shoal does not support do_rotary or a shared buffer in it")
    g.require(packed.rank == 3, "its input needs three dimensions")
    widths = qkv_hidden_sizes or [sizes.floor_div(packed.shape[2], 3)] * 3
    q, k, v = (split_heads(g, part, num_heads) for part in pieces(g, packed, 2, widths))
    before: Size = 0
    if past is not None:
        g.require(past.rank == 5, "its past needs five dimensions")
        old = [g.reshape(half, past.shape[1:]) for half in pieces(g, past, 0, [1, 1])]
        k, v, before = concat(g, old[0], k, axis=2), concat(g, old[1], v, axis=2), past.shape[3]
    y = _attend(g, (q, k, v), padding, bias, before, unidirectional, scale, mask_filter_value)
    return y, concat(g, *(g.reshape(x, [1, *x.shape]) for x in (k, v)), axis=0) if any(g.wanted[1:]) else None


@microsoft("Attention")
def packed_attention(
    g: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    shared_length: Tensor | None = None,
    **attributes: int,
) -> tuple[Tensor | None, ...]:
    require_floats(g, x, weights, bias, past, score_bias)
    return _self_attention(g, plus(g, matmul(g, x, weights), bias), padding, past, score_bias, **attributes)  # type: ignore[arg-type]


@microsoft("QAttention")
def quantized_attention(
    g: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    padding: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: int,
) -> tuple[Tensor | None, ...]:
    packed = integer_product_as_float(g, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(g, packed, padding, past, None, **attributes)  # type: ignore[arg-type]


@microsoft("MultiHeadAttention")
def multi_head_attention(
    g: Builder,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _FILTER,
) -> tuple[Tensor, ...]:
    """Keys and values that are split into heads already have their bias too."""
    require_floats(g, *(parts := [queries, keys, values]), bias, score_bias, past_keys, past_values)
    g.require(queries.rank == 3 and keys.rank == values.rank, "it needs queries of three dimensions")
    g.require((past_keys is None) == (past_values is None), "it needs both past keys and past values, or neither")
    if bias is not None:
        width = queries.shape[2]
        shares = pieces(g, bias, 0, [width, width, bias.size - 2 * width])
        parts = [plus(g, x, share) if x.rank == 3 else x for x, share in zip(parts, shares, strict=True)]
    q, k, v = (split_heads(g, x, num_heads) for x in parts)
    before: Size = 0
    if past_keys and past_values:
        k, v, before = concat(g, past_keys, k, axis=2), concat(g, past_values, v, axis=2), past_keys.shape[2]
    g.require(not unidirectional or equal(before + q.shape[2], k.shape[2]), "it needs a new key for each query")
    return _attend(g, (q, k, v), padding, score_bias, before, unidirectional, scale, mask_filter_value), k, v
