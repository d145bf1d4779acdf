"""Attention with packed weights, padding masks and caches, and rotary embeddings."""

import math
from collections.abc import Sequence

from libnodes import expression
from libnodes.expression import Expr, cast, equal, index, select, within
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from sdfg_frontend.importing import known
from sdfg_frontend.importing.builder import Builder, repeated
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


@microsoft("GroupQueryAttention")
def group_query_attention(
    g: Builder,
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    past_keys: Tensor | None,
    past_values: Tensor | None,
    lasts: Tensor,
    longest: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    positions: Tensor | None = None,
    score_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    scale: float = 0.0,
    softcap: float = 0.0,
    smooth_softmax: int = -1,
) -> tuple[Tensor, ...]:
    """``lasts`` has the place of each sequence's last token, and ``longest`` the length of the longest sequence.

    The new keys go where a sequence's past ends. In a first prompt, shorter sequences are padded on the right.
    """
    require_floats(g, queries, keys, values, past_keys, past_values, cosines, sines, score_bias, sinks)
    g.require(queries.rank == 3, "its queries need three dimensions")
    g.require((keys is None) == (values is None), "it needs both keys and values, or neither")
    g.require((past_keys is None) == (past_values is None), "it needs both past keys and past values, or neither")
    counts = [num_heads, kv_num_heads, kv_num_heads]
    g.require(min(counts) > 0, "it needs at least one head of each kind")
    widths = [n * sizes.floor_div(queries.shape[2], sum(counts)) for n in counts]
    given = [queries, keys, values] if keys and values else pieces(g, queries, 2, widths)
    q, k, v = (split_heads(g, x, n) for x, n in zip(given, counts, strict=True))
    batch, _, count, depth = q.shape
    ends, total = g.reshape(lasts, [batch]), g.size(cast(longest.item(), "int64"))
    held = past_keys.shape[2] if past_keys and past_keys.rank == 4 else 0
    length = g.shortened(sizes.maximum(total, held))

    def end_of(b: Expr) -> Expr:
        return cast(ends[b], "int64") + 1

    def first_of(b: Expr) -> Expr:
        first = select(equal(total, count), 0, end_of(b) - count)
        is_valid = within(first, 0, held + 1) & within(end_of(b), 1, total + 1) & (index(count) <= total)
        return g.check(is_valid, first, "the length of a sequence does not fit its past and its new tokens")

    firsts = g.compute([batch], first_of)
    if do_rotary:
        g.require(bool(cosines and sines and cosines.rank == 2), "do_rotary needs tables of cosines and sines")
        assert cosines and sines
        # ONNX Runtime gives padding the position 1.
        rows = positions or g.compute([batch, count], lambda b, t: select(firsts[b] + t < end_of(b), firsts[b] + t, 1))
        options = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * known.static(g, cosines.shape[1])}
        q, k = (rotary_embedding(g, x, cosines, sines, rows, **options) for x in (q, k))

    def cached(past: Tensor | None, new: Tensor) -> Tensor:
        g.require_shape(new, [batch, kv_num_heads, count, depth], "the tensor of keys or values")
        g.require_shape(past or new, [batch, kv_num_heads, held if past else count, depth], "its past")

        def element(b: Expr, h: Expr, t: Expr, d: Expr) -> Expr:
            later = select(within(t - firsts[b], 0, count), new[b, h, t - firsts[b], d], 0)
            return select(t < firsts[b], past[b, h, t, d], later) if past else later

        return g.compute([batch, kv_num_heads, length, depth], element, new.dtype)

    k, v = cached(past_keys, k), cached(past_values, v)
    has_sink, zero = bool(sinks) or smooth_softmax == 1, expression.literal(0, dtypes.widened(q.dtype))
    if score_bias:
        g.require_broadcast(score_bias, [batch, num_heads, count, total])
    g.require_shape(sinks or ends, [num_heads if sinks else batch], "its list of sinks")

    def bias(b: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        is_seen = (j <= firsts[b] + i) & (j < end_of(b))
        is_seen &= firsts[b] + i - j < local_window_size if local_window_size >= 0 else expression.TRUE
        given = repeated(score_bias, [batch, num_heads, count, total], (b, h, i, j)) if score_bias else zero
        value = select(is_seen, given, -math.inf)
        return select(j < length, value, sinks[h] if sinks else zero) if has_sink else value

    # A sink is one more key, which is zero, as its value is.
    sink = [g.full([batch, kv_num_heads, 1, depth], 0, q.dtype)] * has_sink
    mask = g.compute([batch, num_heads if sinks or score_bias else 1, count, length + len(sink)], bias)
    all_keys, all_values = (concat(g, x, *sink, axis=2) if sink else x for x in (k, v))
    return join_heads(g, attention(g, q, all_keys, all_values, mask, scale=scale or None, softcap=softcap)[0]), k, v
