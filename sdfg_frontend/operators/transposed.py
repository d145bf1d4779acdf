"""Operators that add overlapping windows back into an image."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import sympy

from libnodes import Conv, expression
from libnodes.expression import Expr, equal, index, select
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from sdfg_frontend.importing import known
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor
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


class _Line:
    """One dimension. The kernel's cell ``j`` takes the input's pixel ``i`` to ``stride * i + dilation * j - pad``.

    The cells that reach one pixel are ``period`` apart, and their inputs ``gap``. The first of them is its *phase*.
    """

    def __init__(self, kernel: Size, stride: int, dilation: int, extent: Size, pad: Size, wanted: Size) -> None:
        self.kernel, self.extent, self.pad, self.unit = kernel, extent, pad, math.gcd(stride, dilation)
        self.period, self.gap = stride // self.unit, dilation // self.unit
        past_the_last = sizes.plain(sympy.expand(pad + wanted - 1 - stride * (extent - 1)))
        self.overhang = sizes.maximum(sizes.floor_div(past_the_last, stride), 0)

    def kinds(self) -> list["_Phases"]:
        """The first phases have one cell more than the others."""
        if not sizes.is_static(self.kernel):
            return [_Phases(self, 0, self.period, sizes.ceil_div(self.kernel, self.period))]
        taps, longer = divmod(self.kernel, self.period)
        found = [_Phases(self, 0, longer, taps + 1), _Phases(self, longer, self.period - longer, taps)]
        return [part for part in found if part.count and part.taps]


@dataclass(frozen=True)
class _Phases:
    """``count`` phases from ``first`` on, with ``taps`` cells each."""

    line: _Line
    first: int
    count: int
    taps: Size

    @property
    def span(self) -> Size:
        return (self.taps - 1) * self.line.gap

    @property
    def skipped(self) -> Size:
        """The first windows, which the pad removes."""
        line = self.line
        unused = sizes.ceil_div(sizes.floor_div(line.pad, line.unit) - (line.period - 1) * line.gap, line.period)
        return sizes.minimum(sizes.maximum(unused, 0), self.span)

    def cell(self, phase: Expr, tap: Expr) -> Expr:
        return self.first + phase + (self.taps - 1 - tap) * self.line.period

    def locate(self, pixel: Expr) -> tuple[Expr, Expr, Expr]:
        """Whether a pixel of the result has one of these phases, which one, and its window."""
        line = self.line
        position = (pixel + line.pad) // line.unit
        phase = position * pow(line.gap, -1, line.period) % line.period
        window = position // line.period if line.gap == 1 else (position - phase * line.gap) // line.period
        conditions = [equal((pixel + line.pad) % line.unit, 0)]
        conditions += [phase >= self.first] * (self.first > 0)
        conditions += [phase < self.first + self.count] * (self.first + self.count < line.period)
        conditions += [window >= 0 if min(line.gap, line.period) > 1 else (index(line.pad) >= 0) | (window >= 0)]
        return expression.all_of(conditions), phase - self.first, window - self.skipped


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
    """Pixels that lie a stride apart meet the same cells of the kernel, so they come from a plain convolution."""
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

    def without_input(n: Expr, c: Expr, *at: Expr) -> Expr:
        return expression.literal(0, x.dtype) if bias is None else bias[c]

    if x.size == 0 or w.size == 0:
        return g.compute(shape, without_input, x.dtype)
    lines = list(map(_Line, kernel, strides, dilations, space, before, shape[2:]))
    kinds = list(itertools.product(*(line.kinds() for line in lines)))
    results = [_convolved(g, x, w, bias, group, kind) for kind in kinds]

    def element(n: Expr, c: Expr, *at: Expr) -> Expr:
        value = without_input(n, c)
        for kind, result in zip(kinds, results, strict=True):
            conditions, phases, places = zip(*map(_Phases.locate, kind, at), strict=True)
            own = (0, c) if group == 1 else (c // each, c % each)
            channel = sizes.position([group, *(part.count for part in kind), each], [own[0], *phases, own[1]])
            value = select(expression.all_of(conditions), result[(n, channel, *places)], value)
        return value

    return g.compute(shape, element, x.dtype)


def _convolved(g: Builder, x: Tensor, w: Tensor, bias: Tensor | None, group: int, kind: Sequence[_Phases]) -> Tensor:
    """The results for one kind of phases in each dimension. The channels run over groups, phases and filters."""
    each, depth, counts = w.shape[1], sizes.floor_div(w.shape[0], group), [part.count for part in kind]

    def weight(own_group: Expr, *at: Expr) -> Expr:
        phases, (m, c), taps = at[: len(kind)], at[len(kind) : len(kind) + 2], at[len(kind) + 2 :]
        cells = list(map(_Phases.cell, kind, phases, taps))
        exists = (i < k for i, k in zip(cells, w.shape[2:], strict=True) if not sizes.is_static(k))
        return select(expression.all_of(exists), w[(own_group * depth + c, m, *cells)], 0)

    filters, taps = sizes.product([group, *counts, each]), [part.taps for part in kind]
    weights = g.compute([group, *counts, each, depth, *taps], weight, w.dtype)
    inputs = {"_x": x, "_w": g.reshape(weights, [filters, depth, *taps])}
    if bias is not None:
        repeated = g.compute([group, *counts, each], lambda *at: bias[at[0] * each + at[-1]], bias.dtype)
        inputs["_bias"] = g.reshape(repeated, [filters])
    pads = [*(part.span - part.skipped for part in kind), *(part.line.overhang for part in kind)]
    node = Conv(len(kind), (), [part.line.gap for part in kind], pads, g.name)
    extents = (sizes.natural(part.line.extent + part.line.overhang - part.skipped) for part in kind)
    return g.add(node, inputs, [x.shape[0], filters, *extents], x.dtype)
