"""Resize and Upsample, one axis at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from libnodes import expression
from libnodes.expression import Expr, call, cast, equal, index, literal, select
from libnodes.formulas import dtypes
from libnodes.formulas.sizes import Size
from sdfg_frontend.importing import known
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators.shapes import replaced

_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_ROUNDINGS = {
    "round_prefer_floor": lambda x: call("ceil", x - 0.5),
    "round_prefer_ceil": lambda x: call("floor", x + 0.5),
    "floor": lambda x: call("floor", x),
    "ceil": lambda x: call("ceil", x),
}


def _real(value: Size | Expr) -> Expr:
    return cast(index(value), "float64")


def cubic_weight(distance: Expr, a: float) -> Expr:
    d = call("abs", distance)
    return select(
        d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, select(d < 2, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a, 0)
    )


@dataclass
class _Axis:
    """The scale is ``up / down``. Dividing last keeps positions exact that are whole or halfway."""

    dim: int
    old: Size
    new: Size
    up: Expr
    down: Expr
    region: tuple[Expr, Expr]
    #: Whether the scale was given as a float32.
    is_rounded: bool

    def source(self, i: Expr, mode: str) -> Expr:
        """Where the result's position ``i`` lies in the input."""
        x, last, gaps = _real(i), _real(self.old - 1), _real(self.new - 1)
        if mode == "align_corners":
            return select(gaps > 0, x * last / gaps, 0)
        if mode == "tf_crop_and_resize":
            start, end = self.region
            return select(gaps > 0, start * last + x * (end - start) * last / gaps, (start + end) * last / 2)
        scaled = (x if mode == "asymmetric" else x + 0.5) * self.down / self.up
        if self.is_rounded:  # 3.5 / 0.7 must give 5
            scaled = cast(cast(scaled, "float32"), "float64")
        if mode in ("asymmetric", "tf_half_pixel_for_nn"):
            return scaled
        position = scaled - 0.5
        if mode == "half_pixel_symmetric":
            return position + (_real(self.old) - _real(self.new) * self.down / self.up) / 2
        return select(gaps > 0, position, 0) if mode == "pytorch_half_pixel" else position


def _axes(
    g: Builder,
    x: Tensor,
    dims: Sequence[int],
    roi: Tensor | None,
    scales: Tensor | None,
    sizes: Tensor | None,
    policy: str,
) -> list[_Axis]:
    scales, sizes = (None if t is None or t.size == 0 else t for t in (scales, sizes))
    g.require((scales is None) != (sizes is None), "it needs either scales or sizes")
    g.require(policy in ("stretch", "not_larger", "not_smaller"), f"there is no policy {policy!r}")
    g.require(len(set(dims)) == len(dims), "its axes repeat")
    olds, one = [x.shape[dim] for dim in dims], literal(1, "float64")
    if scales is not None:
        g.require_shape(scales, [len(dims)], "the list of scales")
        factors = known.elements(g, scales)
        g.require(expression.all_of(factor > 0 for factor in factors), "its scales must be positive")
        ratios = [(cast(factor, "float64"), one) for factor in factors]
        news = [_scaled(g, old, factor) for old, factor in zip(olds, factors, strict=True)]
    else:
        assert sizes is not None
        g.require_shape(sizes, [len(dims)], "the list of sizes")
        news = known.extents(g, sizes)
        ratios = [(_real(new), _real(old)) for new, old in zip(news, olds, strict=True)]
        if policy != "stretch":
            scale = ratios[0][0] / ratios[0][1]
            for up, down in ratios[1:]:
                scale = call("min" if policy == "not_larger" else "max", scale, up / down)
            ratios, news = [(scale, one)] * len(dims), [g.size(cast(scale * _real(old) + 0.5, "int64")) for old in olds]
    regions = [(literal(0, "float64"), one)] * len(dims)
    if roi is not None:
        g.require_shape(roi, [2 * len(dims)], "the region")
        regions = [(cast(roi[n], "float64"), cast(roi[len(dims) + n], "float64")) for n in range(len(dims))]
    parts = zip(dims, olds, news, ratios, regions, strict=True)
    return [_Axis(dim, old, new, *ratio, region, scales is not None) for dim, old, new, ratio, region in parts]


def _scaled(g: Builder, old: Size, factor: Expr) -> Size:
    if factor.is_constant and math.isfinite(factor.value):
        up, down = factor.value.as_integer_ratio()
        if down <= 64:
            return g.size(index(old * up) // down)
    # In float32, as the model's scale is: 10 * 0.7 must give 7.
    return g.size(cast(cast(index(old), "float32") * factor, "int64"))


@lowering("Resize", since=11)
def resize(
    g: Builder,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    coordinates, is_crop = coordinate_transformation_mode, coordinate_transformation_mode == "tf_crop_and_resize"
    g.require(coordinates in _COORDINATES, f"there is no coordinate transformation {coordinates!r}")
    g.require(mode in ("nearest", "linear", "cubic"), f"there is no mode {mode!r}")
    g.require(nearest_mode in _ROUNDINGS or (g.opset < 11), f"there is no rounding {nearest_mode!r}")
    dims = [x.axis(axis) for axis in axes or range(x.rank)]
    found = _axes(g, x, dims, roi if is_crop else None, scales, sizes, keep_aspect_ratio_policy)
    found = [axis for axis in found if is_crop or axis.up is not axis.down]
    y = x
    for axis in found:
        g.require((index(axis.old) > 0) | equal(axis.new, 0), "it cannot enlarge an empty dimension")
        positions = g.compute([axis.new], lambda i, axis=axis: axis.source(i, coordinates))
        if mode == "nearest":
            y = _nearest(g, y, axis, positions, nearest_mode)
        else:
            y = _interpolated(
                g, y, axis, positions, None if mode == "linear" else cubic_coeff_a, antialias, exclude_outside
            )

    def element(*at: Expr) -> Expr:
        value = y[at]
        if mode != "nearest" and x.dtype not in dtypes.FLOATS and found:
            value = call("clip", call("rint", value), dtypes.lowest(x.dtype), dtypes.highest(x.dtype))
        for axis in found if is_crop else ():
            position = axis.source(at[axis.dim], coordinates)
            value = select((position >= 0) & (position <= _real(axis.old - 1)), value, extrapolation_value)
        return value

    return y if y.dtype == x.dtype and not is_crop else g.compute(y.shape, element, x.dtype)


def _clamped(position: Expr, extent: Size) -> Expr:
    return call("max", call("min", position, extent - 1), 0)


def _nearest(g: Builder, x: Tensor, axis: _Axis, positions: Tensor, rounding: str) -> Tensor:
    def rounded(position: Expr) -> Expr:
        if g.opset < 11:
            return select(axis.up < axis.down, call("ceil", position), call("floor", position))
        return _ROUNDINGS[rounding](position)

    places = g.elementwise(
        lambda position: _clamped(cast(rounded(position), "int64"), axis.old), positions, dtype="int64"
    )
    dim = axis.dim
    return g.compute(replaced(x.shape, dim, axis.new), lambda *at: x[replaced(at, dim, places[at[dim]])], x.dtype)


def _interpolated(
    g: Builder, x: Tensor, axis: _Axis, positions: Tensor, cubic: float | None, antialias: int, exclude_outside: int
) -> Tensor:
    dim, radius = axis.dim, 1 if cubic is None else 2
    squeeze = call("min", axis.up / axis.down, 1) if antialias else literal(1, "float64")
    reach = g.size(cast(call("ceil", radius / select(squeeze > 0, squeeze, 1)), "int64"))
    wide = dtypes.widened(x.dtype) if x.dtype in dtypes.FLOATS else "float64"

    def tap(i: Expr, n: Expr) -> Expr:
        return cast(call("floor", positions[i]), "int64") + n + 1 - reach

    def raw(i: Expr, n: Expr) -> Expr:
        distance = (_real(tap(i, n)) - positions[i]) * squeeze
        weight = call("max", 1 - call("abs", distance), 0) if cubic is None else cubic_weight(distance, cubic)
        return select(expression.within(tap(i, n), 0, axis.old), weight, 0) if exclude_outside else weight

    def weight(i: Expr, n: Expr) -> Expr:
        total = g.reduce("add", [2 * reach], lambda m: raw(i, m))
        return raw(i, n) / select(equal(total, 0), 1, total)

    weights = g.compute([axis.new, 2 * reach], weight if antialias or exclude_outside else raw, wide)
    places = g.compute([axis.new, 2 * reach], lambda i, n: _clamped(tap(i, n), axis.old))

    def element(*at: Expr) -> Expr:
        i = at[dim]
        return g.reduce("add", [2 * reach], lambda n: weights[i, n] * cast(x[replaced(at, dim, places[i, n])], wide))

    return g.compute(replaced(x.shape, dim, axis.new), element)


@lowering("Upsample", since=7)
@lowering("Resize", since=10)
def upsample(g: Builder, x: Tensor, given: Tensor | None = None, *, scales: Any = (), mode: str = "nearest") -> Tensor:
    factors = g.constant(scales, "float32") if given is None else given
    return resize(g, x, None, factors, mode=mode, coordinate_transformation_mode="asymmetric")
