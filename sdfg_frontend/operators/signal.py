"""Fourier transforms and mel filters."""

from libnodes import expression
from libnodes.expression import Expr, call, cast, equal, index, select
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.nodes.spectrum import Spectrum, rotation
from sdfg_frontend.importing import known
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators.arithmetic import converted
from sdfg_frontend.operators.matmuls import matmul
from sdfg_frontend.reading.loading import dtype_name

#: Up to this length, a transform is a product with a constant matrix.
_LONGEST_BY_MATRIX = 1024


def _transformed(g: Builder, x: Tensor, count: Size, inverse: bool) -> Tensor:
    """The first ``count`` frequencies of ``x`` (rows, length, 1 or 2), as (rows, count, 2)."""
    rows, length, parts = x.shape
    if not sizes.is_static(length) or length > _LONGEST_BY_MATRIX:
        return g.add(Spectrum(inverse, g.name), {"_x": x}, [rows, count, 2], x.dtype)
    table = g.compute([length, parts, 2], lambda i, p, q: rotation(i, length, inverse, p, q), x.dtype)
    matrix = g.compute([length, parts, count, 2], lambda i, p, k, q: table[i * k % length, p, q])
    product = matmul(g, g.reshape(x, [rows, length * parts]), g.reshape(matrix, [length * parts, 2 * count]))
    return g.reshape(product, [rows, count, 2])


def _parts(g: Builder, x: Tensor) -> int:
    parts = known.static(g, x.shape[-1])
    g.require(x.rank >= 2 and parts in (1, 2), f"the last size of {list(x.shape)} must be 1 if real or 2 if complex")
    return parts


@lowering("DFT", since=17)
def dft(
    g: Builder,
    x: Tensor,
    given_length: Tensor | None = None,
    given_axis: Tensor | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    known.together(given_length, given_axis)
    dim = x.axis(known.numbers(g, given_axis)[0] if given_axis else -2 if g.opset >= 20 else axis)
    parts, is_half = _parts(g, x), bool(inverse and onesided)
    g.require(dim < x.rank - 1, "its axis must not be the last")
    own, others = x.shape[dim], [*x.shape[:dim], *x.shape[dim + 1 : -1]]
    length = known.extents(g, given_length)[0] if given_length else 2 * (own - 1) if is_half else own
    g.require(index(length) > 0, "its length must be positive")
    half = sizes.floor_div(length, 2) + 1

    def sample(*at: Expr) -> Expr:
        *place, i, part = at
        is_mirrored = i >= (half if is_half else length)
        i = select(is_mirrored, length - i, i) if is_half else i
        value = select(i < own, x[(*place[:dim], i, *place[dim:], part)], 0)
        return select(is_mirrored & (part > 0), -value, value) if is_half else value

    rows = g.reshape(g.compute([*others, length, parts], sample), [sizes.product(others), length, parts])
    count = half if onesided and not inverse else length
    y = g.reshape(_transformed(g, rows, count, bool(inverse)), [*others, count, 2])

    def element(*at: Expr) -> Expr:
        value = y[(*at[:dim], *at[dim + 1 : -1], at[dim], at[-1])]
        return value / length if inverse else value

    return g.compute([*others[:dim], count, *others[dim:], 1 if is_half else 2], element, x.dtype)


@lowering("STFT", since=17)
def stft(
    g: Builder,
    x: Tensor,
    given_step: Tensor,
    window: Tensor | None = None,
    given_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    known.together(given_step, given_length)
    x = g.reshape(x, [*x.shape, 1]) if x.rank == 2 else x
    g.require(x.rank == 3, f"its signal has the shape {list(x.shape)}")
    (batch, total, _), parts, step = x.shape, _parts(g, x), known.numbers(g, given_step)[0]
    length = known.extents(g, given_length)[0] if given_length else window.size if window else total
    g.require(
        step > 0 and expression.within(length, 1, total + 1), f"frames of {length} do not fit into {total} samples"
    )
    if window is not None:
        g.require_shape(window, [length], "the window")

    def sample(n: Expr, frame: Expr, i: Expr, part: Expr) -> Expr:
        value = x[n, frame * step + i, part]
        return value if window is None else value * window[i]

    frames, count = sizes.floor_div(total - length, step) + 1, sizes.floor_div(length, 2) + 1 if onesided else length
    rows = g.reshape(g.compute([batch, frames, length, parts], sample), [batch * frames, length, parts])
    return converted(g, g.reshape(_transformed(g, rows, count, False), [batch, frames, count, 2]), x.dtype)


@lowering("MelWeightMatrix", since=17)
def mel_weight_matrix(
    g: Builder, bins: Tensor, given_length: Tensor, rate: Tensor, low: Tensor, high: Tensor, *, output_datatype: int = 1
) -> Tensor:
    known.together(bins, given_length)
    (count,), (length,) = known.extents(g, bins), known.extents(g, given_length)

    def edge(n: Expr) -> Expr:
        first, last = (call("log1p", cast(hertz.item(), "float64") / 700) for hertz in (low, high))
        hertz = 700 * call("expm1", first + cast(n, "float64") * (last - first) / (count + 2))
        return call("floor", hertz * (length + 1) / cast(rate.item(), "float64"))

    edges = g.compute([count + 2], edge)

    def element(row: Expr, n: Expr) -> Expr:
        at, left, peak, right = cast(row, "float64"), edges[n], edges[n + 1], edges[n + 2]
        slope = select(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
        return select(equal(at, peak), 1, select((at > left) & (at < right), slope, 0))

    return g.compute([sizes.floor_div(length, 2) + 1, count], element, dtype_name(output_datatype, "Its result"))
