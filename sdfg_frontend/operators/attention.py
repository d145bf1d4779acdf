"""Attention and rotary position embeddings."""

import math

from libnodes import Attention, Softmax, expression
from libnodes.expression import Expr, call, cast, equal, index, select
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from sdfg_frontend.importing import known
from sdfg_frontend.importing.builder import Builder, repeated
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators.matmuls import matmul
from sdfg_frontend.operators.shapes import concat


def split_heads(g: Builder, x: Tensor, heads: int) -> Tensor:
    """(batch, tokens, heads * depth) as (batch, heads, tokens, depth)."""
    if x.rank == 4:
        return x
    g.require(x.rank == 3 and heads > 0, "it needs four dimensions, or three and the number of heads")
    return g.transpose(g.reshape(x, [*x.shape[:2], heads, sizes.floor_div(x.shape[2], heads)]), [0, 2, 1, 3])


def join_heads(g: Builder, x: Tensor) -> Tensor:
    return g.reshape(g.transpose(x, [0, 2, 1, 3]), [x.shape[0], x.shape[2], x.shape[1] * x.shape[3]])


@lowering("Attention", since=23)
def attention(
    g: Builder,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Tensor, ...]:
    """``softmax_precision`` is not followed downward: nothing is computed in less than 32 bits."""
    q = split_heads(g, queries, q_num_heads)
    k, v = (split_heads(g, x, kv_num_heads) for x in (keys, values))
    g.require((past_keys is None) == (past_values is None), "it needs both past keys and past values, or neither")
    if past_keys is not None and past_values is not None:
        k, v = concat(g, past_keys, k, axis=2), concat(g, past_values, v, axis=2)
    (batch, heads, count, depth), (groups, length) = q.shape, k.shape[1:3]
    g.require_shape(k, [batch, groups, length, depth], "the tensor of keys")
    g.require_shape(v, [batch, groups, length, v.shape[3]], "the tensor of values")
    g.require((index(groups) > 0) & equal(index(heads) % groups, 0), f"{heads} heads do not share {groups} evenly")
    scale = 1 / math.sqrt(known.static(g, depth) or 1) if scale is None else scale
    shape, wide = [batch, heads, count, length], dtypes.widened(q.dtype)
    past = 0 if past_keys is None else past_keys.shape[2]
    is_plain = not any(g.wanted[3:]) and k.size != 0 and q.size != 0 and v.dtype == q.dtype
    is_triangle = bool(is_causal) and is_plain and past == 0 and lengths is None
    reach = -1 if is_triangle else 0 if is_causal else right_window_size
    bias = _bias(g, shape, wide, mask, lengths, past, left_window_size, reach)
    stages: list[Tensor] = []
    if is_plain:
        inputs = {"_q": q, "_k": k, "_v": v} | ({} if bias is None else {"_mask": bias})
        node = Attention(scale, is_triangle, "none" if bias is None else "masked", g.name)
        node.softcap = float(softcap)
        y = g.add(node, inputs, [*shape[:3], v.shape[3]], q.dtype)
    else:
        y, stages = _in_stages(g, q, k, v, bias, scale, softcap)
        g.require(0 <= qk_matmul_output_mode < 4, f"there is no output mode {qk_matmul_output_mode}")
        stages = [g.elementwise(lambda value: value, stages[qk_matmul_output_mode], dtype=q.dtype)]
    return y if queries.rank == 4 else join_heads(g, y), k, v, *stages


def _bias(
    g: Builder,
    shape: list[Size],
    dtype: str,
    mask: Tensor | None,
    lengths: Tensor | None,
    past: Size,
    left: int,
    right: int,
) -> Tensor | None:
    """What is added to the scores, with the size 1 wherever it does not vary."""
    has_window = left >= 0 or right >= 0
    if mask is None and lengths is None and not has_window:
        return None
    own: list[Size] = [shape[0] if lengths else 1, 1, shape[2] if has_window else 1]
    if lengths is not None:
        g.require_shape(lengths, shape[:1], "the list of lengths")
    if mask is not None:
        g.require(0 < mask.rank <= 4, f"the mask has the shape {list(mask.shape)}")
        mask = g.reshape(mask, [*[1] * (4 - mask.rank), *mask.shape])
        g.require(index(mask.shape[3]) <= shape[3], f"the mask is longer than the {shape[3]} keys")
        g.require_broadcast(mask, [*shape[:3], mask.shape[3]])
        own = [mine if its == 1 else full for mine, its, full in zip(own, mask.shape, shape, strict=False)]

    def element(b: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        value, is_seen = expression.literal(0, dtype), expression.TRUE
        position = i + (past if lengths is None else lengths[b] - shape[2])
        if lengths is not None:
            is_seen &= j < lengths[b]
        if left >= 0:
            is_seen &= position - j <= left
        if right >= 0:
            is_seen &= j - position <= right
        if mask is not None:
            given = repeated(mask, [*own, mask.shape[3]], (b, h, i, j))
            is_seen &= expression.TRUE if sizes.same(mask.shape[3], shape[3]) else j < mask.shape[3]
            value = select(given, value, -math.inf) if mask.dtype == "bool" else cast(given, dtype)
        return select(is_seen, value, -math.inf)

    return g.compute([*own, shape[3]], element)


def _in_stages(
    g: Builder, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, softcap: float
) -> tuple[Tensor, list[Tensor]]:
    """The result, and the scores as they are after the matmul, the cap, the bias and the softmax."""
    (batch, heads, _, depth), length, wide = q.shape, k.shape[2], dtypes.widened(q.dtype)
    share = sizes.floor_div(heads, k.shape[1])
    keys = g.compute([batch, heads, depth, length], lambda b, h, d, t: k[b, h // share, t, d])
    values = g.compute([batch, heads, *v.shape[2:]], lambda b, h, t, e: cast(v[b, h // share, t, e], wide))
    scores = matmul(g, g.elementwise(lambda value: value * scale, q, dtype=wide), keys)
    capped = g.elementwise(lambda s: softcap * call("tanh", s / softcap), scores) if softcap else scores
    biased = capped if bias is None else g.elementwise(Expr.__add__, capped, bias)
    weights = g.add(Softmax(3, origin=g.name), {"_x": biased}, biased.shape, wide)
    if bias is not None:
        largest = g.compute([*bias.shape[:3], 1], lambda *at: g.reduce("max", [length], lambda t: bias[(*at[:3], t)]))
        weights = g.elementwise(lambda w, top: select(equal(top, -math.inf), 0, w), weights, largest)
    y = g.elementwise(lambda value: value, matmul(g, weights, values), dtype=q.dtype)
    return y, [scores, capped, biased, weights]


@lowering("RotaryEmbedding", since=23)
def rotary_embedding(
    g: Builder,
    given: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    x = split_heads(g, given, num_heads)
    batch, _, count, depth = x.shape
    half = sizes.floor_div(rotary_embedding_dim or depth, 2)
    g.require(
        equal(2 * half, rotary_embedding_dim or depth) & (index(2 * half) <= depth), "it cannot pair the features"
    )
    g.require_shape(sines, cosines.shape, "the table of sines")
    g.require(cosines.rank == (3 if positions is None else 2), f"its tables have the shape {list(cosines.shape)}")
    g.require(equal(cosines.shape[-1], half), f"its tables need {half} columns, but have {cosines.shape[-1]}")
    g.require_broadcast(positions or cosines, [batch, count] if positions else [batch, count, half])

    def element(b: Expr, h: Expr, t: Expr, d: Expr) -> Expr:
        pair, is_first = (d // 2, equal(d % 2, 0)) if interleaved else (d % half, d < half)
        if positions is None:
            cos, sin = (repeated(table, [batch, count, table.shape[2]], (b, t, pair)) for table in (cosines, sines))
        else:
            row = repeated(positions, [batch, count], (b, t))
            is_valid = expression.within(row, 0, cosines.shape[0])
            cos, sin = (g.check(is_valid, table[row, pair], "a position is out of range") for table in (cosines, sines))
        distance = 1 if interleaved else half
        turned = select(is_first, -x[b, h, t, d + distance], x[b, h, t, d - distance])
        rotated = cos * x[b, h, t, d] + sin * turned
        return rotated if sizes.same(2 * half, depth) else select(d < 2 * half, rotated, x[b, h, t, d])

    y = g.compute(x.shape, element, x.dtype)
    return y if given.rank == 4 else join_heads(g, y)
