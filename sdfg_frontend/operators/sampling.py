"""Operators that read an image between its pixels, and the rest of object detection."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from libnodes import Routine, expression
from libnodes.expression import Expr, call, cast, equal, index, literal, select
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor, pick
from sdfg_frontend.operators.matmuls import matmul
from sdfg_frontend.operators.ordering import accumulated
from sdfg_frontend.operators.resize import cubic_weight
from sdfg_frontend.operators.windows import Geometry

#: The pixels that contribute along one axis, each with its weight.
Taps = list[tuple[Expr, Expr]]


def _whole(position: Expr) -> Expr:
    """A whole number as an index. What is too large for one, or NaN, becomes an index outside any image."""
    return select(call("abs", position) < 2.0**62, cast(position, "int64"), -(2**62))


def _linear_taps(position: Expr) -> Taps:
    low = call("floor", position)
    return [(_whole(low), 1 - (position - low)), (_whole(low) + 1, position - low)]


def _terms(taps: Sequence[Taps], pixel: Callable[..., Expr]) -> list[Expr]:
    return [
        functools.reduce(Expr.__mul__, (weight for _, weight in corner), pixel(*(i for i, _ in corner)))
        for corner in itertools.product(*taps)
    ]


def _or_zero(x: Tensor, n: Expr, c: Expr, *at: Expr) -> Expr:
    return select(expression.all_of(map(expression.within, at, [0] * len(at), x.shape[2:])), x[(n, c, *at)], 0)


def _clamped(i: Expr, extent: Size) -> Expr:
    return call("max", call("min", i, extent - 1), 0)


def _require_pixels(g: Builder, x: Tensor) -> None:
    g.require(expression.all_of(index(n) > 0 for n in x.shape[2:]), f"it cannot sample the empty shape {list(x.shape)}")


@lowering("GridSample", since=16)
def grid_sample(
    g: Builder, x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    rank, mode = x.rank - 2, mode.removeprefix("bi")
    g.require(mode in ("nearest", "linear", "cubic"), f"there is no mode {mode!r}")
    g.require(padding_mode in ("zeros", "border", "reflection"), f"there is no padding mode {padding_mode!r}")
    g.require(rank > 0 and grid.rank == x.rank, "its input and its grid must have one rank, of at least 3")
    g.require_shape(grid, [x.shape[0], *grid.shape[1:-1], rank], "the grid")
    _require_pixels(g, x)
    wide = dtypes.widened(x.dtype) if x.dtype in dtypes.FLOATS else "float64"

    def reflected(i: Expr, extent: Size) -> Expr:
        period = sizes.maximum(2 * extent - 2 * bool(align_corners), 1)
        return call("min", i % period, period - int(not align_corners) - i % period)

    def taps(given: Expr, extent: Size) -> Taps:
        position = (given + 1) / 2 * (extent - 1) if align_corners else ((given + 1) * extent - 1) / 2
        if mode != "cubic" and padding_mode == "border":
            position = call("clip", position, 0, extent - 1)
        if mode == "nearest":
            if padding_mode == "reflection":  # first, since a tie rounds differently in the mirror
                low, span = (0, extent - 1) if align_corners else (-0.5, extent)
                folded = (position - low) % sizes.maximum(2 * span, 1)
                position = call("clip", low + call("min", folded, 2 * span - folded), 0, extent - 1)
            return [(_whole(call("rint", position)), literal(1, wide))]
        if mode == "linear":
            return _linear_taps(position)
        first = call("floor", position)
        return [(_whole(first) + n, cubic_weight(position - first - n, -0.75)) for n in range(-1, 3)]

    def element(n: Expr, c: Expr, *at: Expr) -> Expr:
        def pixel(*place: Expr) -> Expr:
            if padding_mode == "zeros":
                return cast(_or_zero(x, n, c, *place), wide)
            return cast(x[(n, c, *map(_clamped if padding_mode == "border" else reflected, place, x.shape[2:]))], wide)

        found = [taps(cast(grid[(n, *at, rank - 1 - dim)], wide), x.shape[2 + dim]) for dim in range(rank)]
        return functools.reduce(Expr.__add__, _terms(found, pixel))

    return g.compute([*x.shape[:2], *grid.shape[1:-1]], element, x.dtype)


@lowering("DeformConv", since=19)
def deform_conv(
    g: Builder,
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    **window: Any,
) -> Tensor:
    geometry, (batch, channels), (filters, depth, *kernel) = Geometry(g, x, w.shape[2:], **window), x.shape[:2], w.shape
    rank, area, space = len(kernel), sizes.product(kernel), geometry.shape
    divides = equal(index(filters) % group, 0) & equal(index(channels) % offset_group, 0)
    g.require(min(group, offset_group) > 0 and divides & equal(channels, depth * group), "its groups do not fit")
    g.require_shape(offsets, [batch, offset_group * area * rank, *space], "the tensor of offsets")
    for tensor, shape, what in (
        (mask, [batch, offset_group * area, *space], "the mask"),
        (bias, [filters], "the bias"),
    ):
        if tensor is not None:
            g.require_shape(tensor, shape, what)

    def sample(n: Expr, c: Expr, k: Expr, *at: Expr) -> Expr:
        cell, found = c // sizes.floor_div(channels, offset_group) * area + k, []
        for dim, step in enumerate(sizes.dense_strides(kernel)):
            start = (
                at[dim] * geometry.strides[dim] + k // step % kernel[dim] * geometry.dilations[dim] - geometry.pads[dim]
            )
            shift = offsets[(n, cell * rank + dim, *at)]
            found.append(_linear_taps(cast(start, shift.dtype) + shift))
        value = functools.reduce(Expr.__add__, _terms(found, functools.partial(_or_zero, x, n, c)))
        return value if mask is None else value * mask[(n, cell, *at)]

    columns = g.compute([batch, channels, area, *space], sample, x.dtype)
    y = matmul(
        g,
        g.reshape(w, [group, sizes.floor_div(filters, group), depth * area]),
        g.reshape(columns, [batch, group, depth * area, sizes.product(space)]),
    )
    y = g.reshape(y, [batch, filters, *space])
    return y if bias is None else g.compute(y.shape, lambda *at: y[at] + bias[at[1]], x.dtype)


def _most(g: Builder, counts: Tensor) -> Size:
    """The largest of ``counts``, which bounds a loop whose length differs between regions."""
    return g.size(g.compute([], lambda: call("max", g.reduce("max", counts.shape, lambda *at: counts[at]), 0)).item())


@lowering("RoiAlign", since=10)
def roi_align(
    g: Builder,
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    coordinates = coordinate_transformation_mode or ("half_pixel" if g.opset >= 16 else "output_half_pixel")
    g.require(coordinates in ("half_pixel", "output_half_pixel"), f"there is no transformation {coordinates!r}")
    g.require(x.rank == 4 and mode in ("avg", "max"), "it needs images, and the mode avg or max")
    g.require_shape(images, [regions.shape[0]], "the list of batch indices")
    g.require_shape(regions, [images.size, 4], "the list of regions")
    _require_pixels(g, x)
    bins, shift, wide = (output_height, output_width), 0.5 * (coordinates == "half_pixel"), dtypes.widened(x.dtype)

    def edges(r: Expr, dim: int) -> tuple[Expr, Expr]:
        """The region's start, and the size of a bin."""
        start, end = (regions[r, n - dim] * spatial_scale - shift for n in (1, 3))
        return start, (end - start if shift else call("max", end - start, 1)) / bins[dim]

    def count(r: Expr, dim: int) -> Expr:
        if sampling_ratio > 0:
            return index(sampling_ratio)
        found = call("ceil", edges(r, dim)[1])
        return g.check(found < 2**20, cast(call("max", found, 0), "int64"), "a region is too large or not a number")

    most = [
        sampling_ratio if sampling_ratio > 0 else _most(g, g.compute(images.shape, functools.partial(count, dim=d)))
        for d in (0, 1)
    ]

    def element(r: Expr, c: Expr, *at: Expr) -> Expr:
        def sample(*place: Expr) -> Expr:
            found, is_inside = [], expression.TRUE
            for dim, extent in enumerate(x.shape[2:]):
                start, size = edges(r, dim)
                fraction = (cast(place[dim], wide) + 0.5) * size / cast(count(r, dim), wide)
                position = start + cast(at[dim], wide) * size + fraction
                is_inside &= (position >= -1) & (position <= extent)
                found.append([(_clamped(i, extent), w) for i, w in _linear_taps(call("clip", position, 0, extent - 1))])
            value = functools.reduce(functools.partial(call, op), _terms(found, lambda *i: x[(images[r], c, *i)]))
            is_used = (place[0] < count(r, 0)) & (place[1] < count(r, 1))
            return select(is_used, select(is_inside, value, 0), expression.identity(op, wide))

        op, samples = "add" if mode == "avg" else "max", count(r, 0) * count(r, 1)
        total = g.reduce(op, most, sample)
        value = select(samples > 0, total / cast(samples, wide) if mode == "avg" else total, 0)
        return g.check(expression.within(images[r], 0, x.shape[0]), value, "a batch index is out of range")

    return g.compute([images.size, x.shape[1], *bins], element, x.dtype)


@lowering("MaxRoiPool")
def max_roi_pool(
    g: Builder, x: Tensor, regions: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    g.require(x.rank == 4 and len(pooled_shape) == 2, "it needs images, and a pooled shape of two sizes")
    g.require_shape(regions, [regions.shape[0], 5], "the list of regions")

    def bounds(r: Expr, dim: int, i: Expr) -> list[Expr]:
        scaled = (regions[r, n - dim] * spatial_scale for n in (2, 4))
        start, end = (call("sign", value) * call("floor", call("abs", value) + 0.5) for value in scaled)
        size, position = call("max", end - start + 1, 1) / pooled_shape[dim], cast(i, start.dtype)
        ends = call("floor", position * size), call("ceil", (position + 1) * size)
        return [_clamped(_whole(start + edge), x.shape[2 + dim] + 1) for edge in ends]

    def length(dim: int, r: Expr, i: Expr) -> Expr:
        return bounds(r, dim, i)[1] - bounds(r, dim, i)[0]

    most = [_most(g, g.compute([regions.shape[0], pooled_shape[d]], functools.partial(length, d))) for d in (0, 1)]

    def element(r: Expr, c: Expr, i: Expr, j: Expr) -> Expr:
        (top, bottom), (left, right), image = bounds(r, 0, i), bounds(r, 1, j), _whole(regions[r, 0])
        lowest = expression.identity("max", x.dtype)
        largest = g.reduce(
            "max",
            most,
            lambda a, b: select((top + a < bottom) & (left + b < right), x[image, c, top + a, left + b], lowest),
        )
        value = select((top < bottom) & (left < right), largest, 0)
        return g.check(expression.within(image, 0, x.shape[0]), value, "a batch index is out of range")

    return g.compute([regions.shape[0], x.shape[1], *pooled_shape], element, x.dtype)


@lowering("NonMaxSuppression", since=10)
def non_max_suppression(
    g: Builder,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    lowest: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    g.require(scores.rank == 3, f"its scores have the shape {list(scores.shape)}")
    batch, classes, count = scores.shape
    g.require_shape(boxes, [batch, count, 4], "the tensor of boxes")
    if most is None or scores.size == 0:
        return g.full([0, 3], 0, "int64")

    def corner(n: Expr, i: Expr, side: Expr) -> Expr:
        a, b = boxes[n, i, side % 2], boxes[n, i, side % 2 + 2]
        low, high = (a - b / 2, a + b / 2) if center_point_box else (call("min", a, b), call("max", a, b))
        return select(side < 2, low, high)

    def eligible(score: Expr) -> Expr:
        return score if lowest is None else select(score > lowest.item(), score, float("nan"))

    inputs = {
        "_0_scores": g.elementwise(eligible, scores),
        "_1_boxes": g.compute(boxes.shape, corner),
        "_2_most": g.reshape(most, []),
        "_3_overlap": g.constant(0, "float32") if overlap is None else g.reshape(overlap, []),
    }
    rows = batch * classes
    kept = g.add(Routine("choose_boxes", [rows, count, classes], origin=g.name), inputs, [rows, count + 1], "int64")
    starts = accumulated("add", g, g.compute([rows + 1], lambda row: select(row > 0, kept[row - 1, count], 0)))
    total = g.size(starts[rows])
    owners = g.add(Routine("locate", [total, rows], origin=g.name), {"_offsets": starts}, [total], "int64")

    def element(i: Expr, column: Expr) -> Expr:
        return pick((owners[i] // classes, owners[i] % classes, kept[owners[i], i - starts[owners[i]]]), column)

    return g.compute([total, 3], element)
