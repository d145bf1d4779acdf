"""Weights of 2, 4 or 8 bits, in blocks that share a scale."""

from collections.abc import Sequence

from libnodes.expression import Expr, call, cast, index, within
from libnodes.formulas import sizes
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators.indexing import from_front, out_of_range
from sdfg_frontend.operators.matmuls import matmul
from sdfg_frontend.operators.microsoft.domain import microsoft, plus, require_floats
from sdfg_frontend.operators.shapes import replaced

_FP4 = [value / 12 for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
#: What the 16 codes of bitsandbytes stand for: FP4, and the normal distribution's quantiles of NF4.
_CODES = (
    [*_FP4, *(-value for value in _FP4)],
    [
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
)


def _field(packed: Tensor, at: Sequence[Expr], bits: int, is_reversed: bool = False) -> Expr:
    """An element of a tensor whose bytes hold several along its last dimension, from their lowest bits on."""
    each = 8 // bits
    if each == 1:
        return cast(packed[at], "int64")
    place = each - 1 - at[-1] % each if is_reversed else at[-1] % each
    return call("shift_right", cast(packed[(*at[:-1], at[-1] // each)], "int64"), place * bits) & (2**bits - 1)


@microsoft("MatMulNBits")
def matmul_in_blocks(
    g: Builder,
    x: Tensor,
    weights: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """``accuracy_level`` allows less than the input's precision, which Shoal keeps."""
    require_floats(g, x, scales, bias)
    g.require(not weight_prepacked, "its weights are laid out for ONNX Runtime's kernels. Build it without prepacking")
    g.require(bits in (2, 4, 8) and weights.dtype == "uint8", "it needs bytes of 2, 4 or 8-bit weights")
    g.require(block_size > 0 and block_size % 8 == 0, f"it cannot have blocks of {block_size}")
    blocks = sizes.ceil_div(K, block_size)
    rows, steps = g.reshape(weights, [N, blocks * block_size * bits // 8]), g.reshape(scales, [N, blocks])
    is_packed = zeros is not None and zeros.dtype == "uint8"
    offsets = zeros and g.reshape(zeros, [N, sizes.ceil_div(blocks * bits, 8) if is_packed else blocks])
    g.require(groups is None or (groups.rank == 1 and index(groups.size) >= K), "it needs a group for each row")

    def weight(k: Expr, n: Expr) -> Expr:
        block, real = cast(groups[k], "int64") if groups else k // block_size, steps[0, 0].dtype
        zero = offsets and (cast(_field(offsets, (n, block), bits), real) if is_packed else offsets[n, block])
        value = (cast(_field(rows, (n, k), bits), real) - (zero if offsets else 2 ** (bits - 1))) * steps[n, block]
        return g.check(within(block, 0, blocks), value, "a group is out of range") if groups else value

    return plus(g, matmul(g, x, g.compute([K, N], weight, x.dtype)), bias)


@microsoft("MatMulBnb4")
def matmul_in_codes(
    g: Builder,
    x: Tensor,
    weights: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Tensor:
    require_floats(g, x, scales)
    g.require(quant_type in (0, 1) and weights.dtype == "uint8" and block_size > 0, "it needs bytes of FP4 or NF4")
    codes = g.constant(_CODES[quant_type], scales.dtype)
    packed, steps = g.reshape(weights, [(N * K + 1) // 2]), g.reshape(scales, [sizes.ceil_div(N * K, block_size)])
    w = g.compute(
        [N, K], lambda n, k: codes[_field(packed, [n * K + k], 4, True)] * steps[(n * K + k) // block_size], x.dtype
    )
    return matmul(g, x, g.transpose(w, [1, 0]) if transB else w)


@microsoft("GatherBlockQuantized")
def gather_in_blocks(
    g: Builder,
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    require_floats(g, scales)
    g.require(table.was_4_bit or (table.dtype == "uint8" and bits in (2, 4, 8)), "it needs 2, 4 or 8-bit integers")
    g.require(block_size > 0 and indices.dtype in ("int32", "int64"), "it needs a block size and integer indices")
    dim, blocked, middle = table.axis(gather_axis), table.axis(quantize_axis), 0 if table.was_4_bit else 2 ** (bits - 1)
    bits = 8 if table.was_4_bit else bits
    shape = replaced(table.shape, table.rank - 1, table.shape[-1] * 8 // bits)
    g.require_shape(scales, replaced(shape, blocked, sizes.ceil_div(shape[blocked], block_size)), "its scales")
    if zeros:
        g.require(zeros.dtype == table.dtype, "its zero points need the type of its table")
        g.require_shape(zeros, [*scales.shape[:-1], sizes.ceil_div(scales.shape[-1] * bits, 8)], "its zero points")

    def element(*at: Expr) -> Expr:
        position, is_valid = from_front(indices[at[dim : dim + indices.rank]], shape[dim])
        place = [*at[:dim], position, *at[dim + indices.rank :]]
        block = replaced(place, blocked, place[blocked] // block_size)
        centered = _field(table, place, bits) - (_field(zeros, block, bits) if zeros else middle)
        return g.check(is_valid, cast(centered, scales[block].dtype) * scales[block], out_of_range(table, dim))

    return g.compute([*shape[:dim], *indices.shape, *shape[dim + 1 :]], element, scales.dtype)
