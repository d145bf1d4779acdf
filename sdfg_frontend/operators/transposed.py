"""Operators that add overlapping windows back into an image."""

from collections.abc import Sequence

from libnodes import expression
from libnodes.expression import Expr, equal, index, select
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from sdfg_frontend.importing import known
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators.arithmetic import converted
from sdfg_frontend.operators.matmuls import matmul
from sdfg_frontend.operators.windows import Geometry, Ints


def _overlap(
    g: Builder, windows: Tensor, at: Sequence[Expr], strides: Ints, dilations: Ints, pads: Sequence[Size]
) -> Expr:
    """The sum of what ``windows`` (batch, channels, kernel..., positions...) put on the pixel ``at``."""
    rank = len(strides)
    kernel, counts = windows.shape[2 : 2 + rank], windows.shape[2 + rank :]
    # Without gaps in the kernel, only each stride-th of its positions can reach a pixel.
    jumps = [stride if dilation == 1 else 1 for stride, dilation in zip(strides, dilations, strict=True)]

    def term(*taps: Expr) -> Expr:
        cells, places, reaches = [], [], expression.TRUE
        for dim, tap in enumerate(taps):
            padded = at[2 + dim] + pads[dim]
            cell = padded % jumps[dim] + tap * jumps[dim]
            start = padded - cell * dilations[dim]
            place = padded // strides[dim] - tap if dilations[dim] == 1 else start // strides[dim]
            reaches &= (cell < kernel[dim]) & expression.within(place, 0, counts[dim])
            reaches &= expression.TRUE if dilations[dim] == 1 else equal(start % strides[dim], 0)
            cells.append(cell)
            places.append(place)
        return select(reaches, windows[(*at[:2], *cells, *places)], 0)

    return g.reduce("add", list(map(sizes.ceil_div, kernel, jumps)), term)


@lowering("Col2Im", since=18)
def col2im(
    g: Builder, x: Tensor, image: Tensor, block: Tensor, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> Tensor:
    known.together(image, block)
    g.require(x.rank == 3, f"its input has the shape {list(x.shape)}")
    kernel = known.extents(g, block)
    shape = [x.shape[0], sizes.floor_div(x.shape[1], sizes.product(kernel)), *known.extents(g, image)]
    geometry = Geometry(g, Tensor("", tuple(shape), x.dtype), kernel, dilations=dilations, pads=pads, strides=strides)
    g.require_shape(x, [shape[0], shape[1] * sizes.product(kernel), sizes.product(geometry.shape)], "its input")
    windows = g.reshape(x, [*shape[:2], *kernel, *geometry.shape])
    return g.compute(
        shape, lambda *at: _overlap(g, windows, at, geometry.strides, geometry.dilations, geometry.pads), x.dtype
    )


@lowering("ConvTranspose")
def conv_transpose(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """One matmul gives each input pixel's window, and then the windows are added up."""
    g.require(x.rank == w.rank > 2, f"weights of shape {list(w.shape)} do not suit an input of shape {list(x.shape)}")
    g.require(auto_pad in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad cannot be {auto_pad!r}")
    (batch, channels, *space), (_, each, *kernel), rank = x.shape, w.shape, x.rank - 2
    g.require_shape(w, [channels, each, *(kernel_shape or kernel)], "the weight")
    g.require(group > 0 and equal(index(channels) % group, 0), f"{channels} channels do not make {group} groups")
    strides, dilations, extras = strides or [1] * rank, dilations or [1] * rank, output_padding or [0] * rank
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
    are_valid = len(strides) == len(dilations) == len(extras) == rank and len(pads) == 2 * rank
    g.require(are_valid and min(*strides, *dilations) > 0, f"its attributes do not suit {rank} spatial dimensions")
    if bias is not None:
        g.require_shape(bias, [each * group], "the bias")

    shape, before = [batch, each * group], []
    for dim, extent in enumerate(space):
        full = strides[dim] * (extent - 1) + extras[dim] + (kernel[dim] - 1) * dilations[dim] + 1
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[dim - rank] if output_shape else extent * strides[dim]
            before.append(sizes.floor_div(sizes.maximum(full - wanted, 0) + int(auto_pad != "SAME_UPPER"), 2))
        else:
            wanted = full - pads[dim] - pads[rank + dim]
            before.append(pads[dim])
        shape.append(g.size(index(wanted)))

    wide, depth = dtypes.widened(x.dtype), sizes.floor_div(channels, group)
    filters = g.transpose(g.reshape(converted(g, w, wide), [group, depth, each * sizes.product(kernel)]), [0, 2, 1])
    product = matmul(g, filters, g.reshape(converted(g, x, wide), [batch, group, depth, sizes.product(space)]))
    windows = g.reshape(product, [*shape[:2], *kernel, *space])

    def element(*at: Expr) -> Expr:
        total = _overlap(g, windows, at, strides, dilations, before)
        return total if bias is None else total + bias[at[1]]

    return g.compute(shape, element, x.dtype)
