"""Operators that rearrange elements by their position."""

import functools
import itertools
from collections.abc import Sequence

from libnodes import expression
from libnodes.expression import Expr, call, equal, index, select
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from sdfg_frontend.importing import known
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor, Value

#: DaCe's time grows with the cube of a node's operands, so many are joined in groups of this size first.
_GROUP = 32


@lowering("Identity")
def identity(g: Builder, x: Value) -> Value:
    return x


@lowering("Reshape", since=5)
def reshape(g: Builder, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    asked = known.elements(g, shape)
    extents: list[Size] = []
    for dim, n in enumerate(asked):
        own = x.shape[dim] if dim < x.rank and not allowzero else None
        if n.is_constant:
            g.require(
                n.value != 0 or allowzero != 0 or own is not None, f"{asked} copies a size that {list(x.shape)} lacks"
            )
            extents.append(own if n.value == 0 and own is not None else n.value)
        elif n.op == "index":  # at run time it must not take on one of the special meanings
            extents.append(g.size(n))
            if own is not None and not sizes.same(n.value, own):
                g.require(~equal(n, 0) | equal(own, 0), f"the size {n} must not be zero")
        else:
            extents.append(_resolved(g, x, asked, dim, allowzero))
    if -1 in extents:
        others = sizes.product(n for n in extents if n != -1)
        g.require(extents.count(-1) == 1 and others != 0, f"the size for -1 in {asked} cannot be worked out")
        extents[extents.index(-1)] = sizes.floor_div(x.size, others)
    return g.reshape(x, extents)


def _resolved(g: Builder, x: Tensor, asked: Sequence[Expr], dim: int, allowzero: int) -> Size:
    """One size of a shape in which any may turn out to be 0 or -1."""
    copied = [n if allowzero or d >= x.rank else select(equal(n, 0), x.shape[d], n) for d, n in enumerate(asked)]
    others = functools.reduce(Expr.__mul__, copied[:dim] + copied[dim + 1 :], index(1))
    return g.size(select(equal(copied[dim], -1) & (others > 0), index(x.size) // others, copied[dim]))


@lowering("Flatten")
def flatten(g: Builder, x: Tensor, *, axis: int = 1) -> Tensor:
    split = axis if axis == x.rank else x.axis(axis)
    return g.reshape(x, [sizes.product(x.shape[:split]), sizes.product(x.shape[split:])])


@lowering("Squeeze")
def squeeze(g: Builder, x: Tensor, axes_input: Tensor | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    dims = {x.axis(axis) for axis in (axes if axes_input is None else known.numbers(g, axes_input))}
    if not dims and (axes_input is None or axes_input.size == 0):
        g.require(
            not sizes.names(*x.shape) & g.running,
            "without axes, the rank of its result depends on data, as a size of its input is only found in the run. "
            "Name the axes to remove, as in x.squeeze(1), or reshape to [-1] instead",
        )
        dims = {dim for dim, extent in enumerate(x.shape) if known.number(g, equal(extent, 1))}
    for dim in dims:
        g.require(equal(x.shape[dim], 1), f"dimension {dim} of the shape {list(x.shape)} is not 1")
    kept = [dim for dim in range(x.rank) if dim not in dims]
    return g.compute(
        [x.shape[dim] for dim in kept],
        lambda *at: x[[at[kept.index(d)] if d in kept else 0 for d in range(x.rank)]],
        x.dtype,
    )


@lowering("Unsqueeze")
def unsqueeze(g: Builder, x: Tensor, axes_input: Tensor | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    axes = axes if axes_input is None else known.numbers(g, axes_input)
    dims = {x.axis(axis, extra=len(axes)) for axis in axes}
    g.require(len(dims) == len(axes), f"the axes {list(axes)} repeat")
    extents = iter(x.shape)
    shape = [1 if dim in dims else next(extents) for dim in range(x.rank + len(dims))]
    return g.compute(shape, lambda *at: x[[i for dim, i in enumerate(at) if dim not in dims]], x.dtype)


@lowering("Transpose")
def transpose(g: Builder, x: Tensor, *, perm: Sequence[int] = ()) -> Tensor:
    return g.transpose(x, perm or range(x.rank)[::-1])


def replaced(at: Sequence, dim: int, value: Expr | Size) -> list:
    return [*at[:dim], value, *at[dim + 1 :]]


@lowering("Concat", since=4)
def concat(g: Builder, *parts: Tensor, axis: int) -> Tensor:
    first = parts[0]
    dim = first.axis(axis)
    for part in parts[1:]:
        g.require(part.rank == first.rank, f"the shapes {list(first.shape)} and {list(part.shape)} differ in rank")
        g.require_shape(part, replaced(first.shape, dim, part.shape[dim]), "one of its inputs")
    parts = tuple(part for part in parts if part.shape[dim] != 0) or (first,)
    if len(parts) == 1:
        return parts[0]
    if len(parts) > 2 * _GROUP:
        groups = (parts[start : start + _GROUP] for start in range(0, len(parts), _GROUP))
        return concat(g, *(concat(g, *group, axis=axis) for group in groups), axis=axis)
    starts = list(itertools.accumulate((part.shape[dim] for part in parts), initial=0))

    def among(low: int, high: int, at: Sequence[Expr]) -> Expr:
        if high - low == 1:
            return parts[low][replaced(at, dim, at[dim] - starts[low])]
        middle = (low + high) // 2
        return select(at[dim] < starts[middle], among(low, middle, at), among(middle, high, at))

    return g.compute(replaced(first.shape, dim, starts[-1]), lambda *at: among(0, len(parts), at), first.dtype)


@lowering("Pad", since=2)
def pad_by_attributes(
    g: Builder, x: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Tensor:
    return _pad(g, x, range(x.rank), pads, mode, expression.literal(value, x.dtype))


@lowering("Pad", since=11)
def pad(
    g: Builder,
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    known.together(pads, axes)
    dims = range(x.rank) if axes is None else [x.axis(axis) for axis in known.numbers(g, axes)]
    fill = expression.literal(0, x.dtype) if value is None or value.size == 0 else value.item()
    return _pad(g, x, dims, known.integers(g, pads), mode, fill)


def _pad(g: Builder, x: Tensor, dims: Sequence[int], pads: Sequence[Size], mode: str, fill: Expr) -> Tensor:
    g.require(mode in ("constant", "edge", "reflect", "wrap"), f"there is no mode {mode!r}")
    g.require(len(pads) == 2 * len(dims), f"it needs {2 * len(dims)} pads, but has {list(pads)}")
    edges = {dim: pair for dim, *pair in zip(dims, pads, pads[len(dims) :], strict=False) if pair != [0, 0]}
    shape = [extent + sum(edges.get(dim, ())) for dim, extent in enumerate(x.shape)]
    g.require(
        expression.all_of(index(n) >= 0 for n in shape), f"the pads {list(pads)} remove more than {list(x.shape)}"
    )

    def element(*at: Expr) -> Expr:
        place, inside = list(at), expression.TRUE
        for dim, (before, after) in edges.items():
            # Negative pads crop first, and the rest of the padding repeats only what is left.
            start = sizes.maximum(-before, 0)
            length = x.shape[dim] - start - sizes.maximum(-after, 0)
            i = at[dim] - before - start
            if mode == "constant":
                inside &= expression.within(i, 0, length)
            else:
                g.require((index(length) > 0) | equal(shape[dim], 0), f"an empty dimension has no {mode} padding")
                i = _folded_back(i, length, mode)
            place[dim] = start + i
        return select(inside, x[place], fill)

    padded = g.compute(shape, element, x.dtype)
    if (
        mode == "constant"
        and fill.is_constant
        and fill.value == 0
        and sizes.is_static(*pads)
        and min(pads, default=0) >= 0
    ):
        g.computed["zeros around", padded] = x, edges
    return padded


def _folded_back(i: Expr, length: Size, mode: str) -> Expr:
    if mode == "edge":
        return call("max", call("min", i, length - 1), 0)
    period = sizes.maximum(length if mode == "wrap" else 2 * length - 2, 1)
    return i % period if mode == "wrap" else call("min", i % period, period - i % period)
