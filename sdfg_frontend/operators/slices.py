"""Operators that cut, repeat or reorder a tensor along its axes."""

import itertools
from collections.abc import Sequence

from libnodes import expression
from libnodes.expression import Expr, call, cast, equal, index, select
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from sdfg_frontend.importing import known
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators.shapes import replaced

#: Exporters write "to the end" as a number at least this far from zero.
_FAR = 2**31 - 1


@lowering("Slice")
def slice_by_attributes(
    g: Builder, x: Tensor, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = ()
) -> Tensor:
    return _slice(g, x, list(map(index, starts)), list(map(index, ends)), axes, ())


@lowering("Slice", since=10)
def slice_by_inputs(
    g: Builder, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    known.together(starts, ends, axes, steps)
    dims, strides = (() if t is None else known.numbers(g, t) for t in (axes, steps))
    return _slice(g, x, known.elements(g, starts), known.elements(g, ends), dims, strides)


def _slice(
    g: Builder, x: Tensor, starts: Sequence[Expr], ends: Sequence[Expr], axes: Sequence[int], steps: Sequence[int]
) -> Tensor:
    dims, steps = [x.axis(axis) for axis in axes or range(len(starts))], steps or [1] * len(starts)
    g.require(
        len(starts) == len(ends) == len(set(dims)) == len(dims) == len(steps), "it needs each bound once per axis"
    )
    g.require(0 not in steps, "a step is zero")
    shape, firsts, strides = list(x.shape), [0] * x.rank, [1] * x.rank
    for dim, start, end, step in zip(dims, starts, ends, steps, strict=True):
        extent, back = x.shape[dim], int(step < 0)
        # Backward, positions run from -1. They are kept one higher here, so that they are sizes.
        first = _clamped(g, start, extent, back, sizes.minimum(1, extent) if back else 0)
        stop = _clamped(g, end, extent, back, 0)
        span = first - stop if back else stop - first
        span = span if g.is_natural(span) else sizes.maximum(span, 0)
        step = max(min(step, 2**48), -(2**48))
        shape[dim], firsts[dim], strides[dim] = sizes.ceil_div(span, abs(step)), first - back, step
    return part(g, x, shape, firsts, strides)


def _clamped(g: Builder, position: Expr, extent: Size, shift: int, lowest: Size) -> Size:
    """``position`` counted from the front, plus ``shift``, between ``lowest`` and ``extent``."""
    if position.is_constant and abs(position.value) >= _FAR and not sizes.is_static(extent):
        if abs(position.value) < 2**62:
            g.require(index(extent) < abs(position.value), f"the size {extent} is too large")
        return extent if position.value > 0 else lowest
    if position.is_constant:
        position = index(max(min(position.value, 2**62), -(2**62)))
    if position.op == "index" and g.is_natural(position.value):
        wanted = position.value + shift
        return wanted if g.is_natural(extent - wanted) else sizes.minimum(wanted, extent)
    if (position < 0) is expression.TRUE:
        wanted = position.value + extent + shift
        return wanted if g.is_natural(wanted - lowest) else sizes.maximum(wanted, lowest)
    position = call("min", position, extent)
    return g.size(call("min", call("max", select(position < 0, position + extent, position) + shift, lowest), extent))


def part(g: Builder, x: Tensor, shape: Sequence[Size], firsts: Sequence[Size], steps: Sequence[int] = ()) -> Tensor:
    steps = steps or [1] * x.rank
    if sizes.same_shape(shape, x.shape) and all(step == 1 for step in steps):
        return x
    return g.compute(shape, lambda *at: x[[i * s + f for i, f, s in zip(at, firsts, steps, strict=True)]], x.dtype)


def pieces(g: Builder, x: Tensor, dim: int, lengths: Sequence[Size]) -> list[Tensor]:
    fits = equal(sum(lengths), x.shape[dim]) & expression.all_of(index(length) >= 0 for length in lengths)
    g.require(fits, f"the size {x.shape[dim]} cannot be split into {list(lengths)}")
    starts = itertools.accumulate(lengths, initial=0)
    return [
        part(g, x, replaced(x.shape, dim, length), replaced([0] * x.rank, dim, start))
        for start, length in zip(starts, lengths, strict=False)
    ]


@lowering("Split", since=2)
def split(
    g: Builder,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axis: int = 0,
    split: Sequence[int] = (),
    num_outputs: int = 0,
) -> tuple[Tensor, ...]:
    dim, count = x.axis(axis), len(g.wanted)
    lengths = list(split) if given is None else known.extents(g, given)
    if not lengths and num_outputs:
        each = sizes.ceil_div(x.shape[dim], num_outputs)
        lengths = [*[each] * (num_outputs - 1), x.shape[dim] - each * (num_outputs - 1)]
    lengths = lengths or [sizes.floor_div(x.shape[dim], count)] * count
    g.require(len(lengths) == count, f"it has {count} outputs for {len(lengths)} pieces")
    return tuple(pieces(g, x, dim, lengths))


@lowering("Expand", since=8)
def expand(g: Builder, x: Tensor, shape: Tensor) -> Tensor:
    return g.expand(x, g.broadcast(x.shape, known.extents(g, shape)))


@lowering("Tile", since=6)
def tile(g: Builder, x: Tensor, repeats: Tensor) -> Tensor:
    counts = known.extents(g, repeats)
    g.require(len(counts) == x.rank, f"it needs {x.rank} repeats, but has {counts}")
    return g.compute(
        [extent * count for extent, count in zip(x.shape, counts, strict=True)],
        lambda *at: x[[i if count == 1 else i % n for i, n, count in zip(at, x.shape, counts, strict=True)]],
        x.dtype,
    )


@lowering("Trilu", since=14)
def trilu(g: Builder, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    g.require(x.rank >= 2, "it needs a matrix")
    diagonal = index(0) if k is None else k.item()

    def element(*at: Expr) -> Expr:
        return select(at[-1] - at[-2] >= diagonal if upper else at[-1] - at[-2] <= diagonal, x[at], 0)

    return g.compute(x.shape, element, x.dtype)


@lowering("ReverseSequence", since=10)
def reverse_sequence(g: Builder, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    g.require(x.rank >= 2 and {batch_axis, time_axis} == {0, 1}, "its two axes must be 0 and 1")
    g.require_shape(lengths, [x.shape[batch_axis]], "the list of lengths")

    def element(*at: Expr) -> Expr:
        length, t = cast(lengths[at[batch_axis]], "int64"), at[time_axis]
        value = x[replaced(at, time_axis, select(t < length, length - 1 - t, t))]
        return g.check(expression.within(length, 0, x.shape[time_axis] + 1), value, "a length is out of range")

    return g.compute(x.shape, element, x.dtype)


def _blocks(g: Builder, x: Tensor, blocksize: int, mode: str) -> None:
    g.require(x.rank == 4 and blocksize > 0, "it needs four dimensions and a positive block size")
    g.require(mode in ("DCR", "CRD"), f"there is no mode {mode!r}")


@lowering("DepthToSpace")
def depth_to_space(g: Builder, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _blocks(g, x, blocksize, mode)
    (batch, depth, height, width), area = x.shape, blocksize**2
    channels = sizes.floor_div(depth, area)
    g.require(equal(channels * area, depth), f"{depth} channels do not fill blocks of {area}")

    def element(n: Expr, c: Expr, i: Expr, j: Expr) -> Expr:
        cell = i % blocksize * blocksize + j % blocksize
        return x[n, cell * channels + c if mode == "DCR" else c * area + cell, i // blocksize, j // blocksize]

    return g.compute([batch, channels, height * blocksize, width * blocksize], element, x.dtype)


@lowering("SpaceToDepth")
def space_to_depth(g: Builder, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _blocks(g, x, blocksize, mode)
    (batch, channels, *space), area = x.shape, blocksize**2
    g.require(expression.all_of(equal(index(n) % blocksize, 0) for n in space), f"{blocksize} does not divide {space}")

    def element(n: Expr, d: Expr, i: Expr, j: Expr) -> Expr:
        cell, c = (d // channels, d % channels) if mode == "DCR" else (d % area, d // area)
        return x[n, c, i * blocksize + cell // blocksize, j * blocksize + cell % blocksize]

    return g.compute([batch, channels * area, *(sizes.floor_div(n, blocksize) for n in space)], element, x.dtype)
