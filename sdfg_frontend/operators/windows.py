"""Convolution and pooling."""

from collections.abc import Sequence
from typing import Any

from libnodes import Conv, Pool, expression
from libnodes.expression import Expr, call, equal, index, select
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators.reductions import reduce_max, reduce_mean

Ints = Sequence[int]


class Geometry:
    """The attributes that all windows share, with their defaults filled in, and the spatial shape of the result."""

    def __init__(
        self,
        g: Builder,
        x: Tensor,
        kernel: Sequence[Size],
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        dilations: Ints = (),
        pads: Ints = (),
        strides: Ints = (),
    ) -> None:
        rank = len(kernel)
        g.require(rank == x.rank - 2 > 0, f"the kernel {list(kernel)} does not suit an input of shape {list(x.shape)}")
        g.require(auto_pad in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad cannot be {auto_pad!r}")
        self.kernel, self.strides, self.dilations = kernel, strides or (1,) * rank, dilations or (1,) * rank
        self.pads: list[Size] = list(pads) if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
        for name, values in (("kernel", kernel), ("strides", self.strides), ("dilations", self.dilations)):
            are_positive = len(values) == rank and expression.all_of(index(value) > 0 for value in values)
            g.require(are_positive, f"{name} must be {rank} positive numbers, not {list(values)}")
        g.require(len(self.pads) == 2 * rank and min(self.pads) >= 0, f"pads must be {2 * rank} numbers from 0 up")

        self.shape: list[Size] = []
        for dim, (extent, stride) in enumerate(zip(x.shape[2:], self.strides, strict=True)):
            span = (kernel[dim] - 1) * self.dilations[dim] + 1
            if auto_pad.startswith("SAME"):
                count = sizes.ceil_div(extent, stride)
                total = sizes.maximum((count - 1) * stride + span - extent, 0)
                self.pads[dim] = sizes.floor_div(total + int(auto_pad == "SAME_LOWER"), 2)
                self.pads[rank + dim] = total - self.pads[dim]
            else:
                slack = extent + self.pads[dim] + self.pads[rank + dim] - span
                rounds_up = bool(ceil_mode) and auto_pad != "VALID" and stride > 1
                count = (sizes.ceil_div if rounds_up else sizes.floor_div)(slack, stride) + 1
                if rounds_up:  # but no window may start after the input
                    count = sizes.minimum(count, sizes.ceil_div(extent + self.pads[dim], stride))
                g.require(index(count) > 0, f"a window of {span} does not fit into the padded size {slack + span}")
            self.shape.append(count)


@lowering("Conv")
def conv(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    **window: Any,
) -> Tensor:
    geometry = Geometry(g, x, w.shape[2:], **window)
    filters, group_size = w.shape[:2]
    g.require_shape(w, [filters, group_size, *(kernel_shape or w.shape[2:])], "the weight")
    fits = group > 0 and equal(x.shape[1], group_size * group) & equal(index(filters) % group, 0)
    g.require(fits, f"weights of shape {list(w.shape)} in {group} groups do not suit {x.shape[1]} channels")
    inner, edges = g.computed.get(("zeros around", x), (x, {}))
    if min(edges, default=0) >= 2 and inner.size != 0:  # a Pad before it, as TensorFlow's models have, costs nothing
        more = (edges.get(dim, (0, 0))[side] for side in (0, 1) for dim in range(2, x.rank))
        x, geometry.pads = inner, [a + b for a, b in zip(geometry.pads, more, strict=True)]
    inputs = {"_x": x, "_w": w}
    if bias is not None:
        g.require_shape(bias, [filters], "the bias")
        inputs["_bias"] = bias
    shape = [x.shape[0], filters, *geometry.shape]
    if x.size == 0:
        return g.compute(shape, lambda n, m, *at: expression.literal(0, x.dtype) if bias is None else bias[m], x.dtype)
    return g.add(Conv(x.rank - 2, geometry.strides, geometry.dilations, geometry.pads, g.name), inputs, shape, x.dtype)


def _pool(g: Builder, x: Tensor, mode: str, geometry: Geometry) -> Tensor:
    g.require(expression.all_of(index(n) > 0 for n in x.shape[2:]), f"it cannot pool the empty shape {list(x.shape)}")
    node = Pool(mode, geometry.kernel, geometry.strides, geometry.dilations, geometry.pads, g.name)
    return g.add(node, {"_x": x}, [*x.shape[:2], *geometry.shape], x.dtype)


@lowering("AveragePool")
def average_pool(g: Builder, x: Tensor, *, kernel_shape: Ints, count_include_pad: int = 0, **window: Any) -> Tensor:
    geometry = Geometry(g, x, kernel_shape, **window)
    counts_padding = count_include_pad and any(pad != 0 for pad in geometry.pads)
    return _pool(g, x, "average_with_padding" if counts_padding else "average", geometry)


@lowering("MaxPool")
def max_pool(g: Builder, x: Tensor, *, kernel_shape: Ints, storage_order: int = 0, **window: Any) -> tuple[Tensor, ...]:
    geometry = Geometry(g, x, kernel_shape, **window)
    y = _pool(g, x, "max", geometry)
    return (y, _places_of_maxima(g, x, y, geometry, storage_order)) if any(g.wanted[1:]) else (y,)


def _places_of_maxima(g: Builder, x: Tensor, y: Tensor, geometry: Geometry, column_major: int) -> Tensor:
    """The flat index in ``x`` of the first element of each window that equals the maximum."""
    space = x.shape[2:]
    row_steps = sizes.dense_strides(space)
    steps = sizes.dense_strides(space[::-1])[::-1] if column_major else row_steps

    def first(n: Expr, c: Expr, *at: Expr) -> Expr:
        def candidate(*k: Expr) -> Expr:
            parts = zip(at, k, geometry.strides, geometry.dilations, geometry.pads, strict=False)
            place = [o * stride + i * dilation - pad for o, i, stride, dilation, pad in parts]
            inside = expression.all_of(map(expression.within, place, [0] * len(space), space))
            value, last = x[(n, c, *place)], sizes.product(space) - 1
            is_maximum = equal(value, y[(n, c, *at)]) | call("is_nan", value)
            return select(inside, select(is_maximum, sum(map(Expr.__mul__, place, row_steps)), last), last)

        return g.reduce("min", geometry.kernel, candidate)

    def element(n: Expr, c: Expr, *at: Expr) -> Expr:
        found = first(n, c, *at)
        if column_major:
            found = sum(
                (found // old % extent * new for old, extent, new in zip(row_steps, space, steps, strict=True)),
                index(0),
            )
        return (n * x.shape[1] + c) * sizes.product(space) + found

    return g.compute(y.shape, element)


@lowering("GlobalAveragePool")
def global_average_pool(g: Builder, x: Tensor) -> Tensor:
    return reduce_mean(g, x, axes=range(2, x.rank), noop_with_empty_axes=1)


@lowering("GlobalMaxPool")
def global_max_pool(g: Builder, x: Tensor) -> Tensor:
    return reduce_max(g, x, axes=range(2, x.rank), noop_with_empty_axes=1)


@lowering("GlobalLpPool", since=2)
def global_lp_pool(g: Builder, x: Tensor, *, p: int = 2) -> Tensor:
    def element(n: Expr, c: Expr, *_: Expr) -> Expr:
        total = g.reduce("add", x.shape[2:], lambda *at: call("pow", call("abs", x[(n, c, *at)]), p))
        return call("pow", total, 1 / p)

    return g.compute([*x.shape[:2], *[1] * (x.rank - 2)], element, x.dtype)


@lowering("LpPool", since=2)
def lp_pool(g: Builder, x: Tensor, *, kernel_shape: Ints, p: int = 2, **window: Any) -> Tensor:
    geometry = Geometry(g, x, kernel_shape, **window)

    def element(n: Expr, c: Expr, *at: Expr) -> Expr:
        def term(*k: Expr) -> Expr:
            parts = zip(at, k, geometry.strides, geometry.dilations, geometry.pads, strict=False)
            place = [o * stride + i * dilation - pad for o, i, stride, dilation, pad in parts]
            inside = expression.all_of(map(expression.within, place, [0] * len(place), x.shape[2:]))
            return select(inside, call("pow", call("abs", x[(n, c, *place)]), p), 0)

        return call("pow", g.reduce("add", kernel_shape, term), 1 / p)

    return g.compute([*x.shape[:2], *geometry.shape], element, x.dtype)
