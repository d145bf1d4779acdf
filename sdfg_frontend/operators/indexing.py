"""Operators that pick elements by indices held in tensors."""

from libnodes import expression
from libnodes.expression import Expr, cast, equal, index, select
from libnodes.formulas.sizes import Size
from sdfg_frontend.importing import known
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators.shapes import replaced


def from_front(position: Expr, extent: Size) -> tuple[Expr, Expr]:
    """An index that may count from the back as one that does not, and whether it is in range."""
    position = cast(position, "int64")
    return select(position < 0, position + extent, position), expression.within(position, -extent, extent)


def out_of_range(x: Tensor, dim: int) -> str:
    return f"an index is out of range for dimension {dim}, which has the size {x.shape[dim]}"


def require_inside(g: Builder, x: Tensor, indices: Tensor, dim: int) -> None:
    """For operators that take their position in all dimensions but ``dim`` from that in ``indices``."""
    pairs = (pair for d, pair in enumerate(zip(indices.shape, x.shape, strict=False)) if d != dim)
    fits = indices.rank == x.rank and expression.all_of(index(own) <= full for own, full in pairs)
    g.require(fits, f"indices of shape {list(indices.shape)} do not suit data of shape {list(x.shape)}")


@lowering("Gather")
def gather(g: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    dim = x.axis(axis)
    end = dim + indices.rank

    def element(*at: Expr) -> Expr:
        position, is_valid = from_front(indices[at[dim:end]], x.shape[dim])
        if indices.is_known and indices.size == 1:  # then it is a mere slice
            g.require(is_valid, out_of_range(x, dim))
            is_valid = expression.TRUE
        return g.check(is_valid, x[(*at[:dim], position, *at[end:])], out_of_range(x, dim))

    return g.compute([*x.shape[:dim], *indices.shape, *x.shape[dim + 1 :]], element, x.dtype)


@lowering("GatherElements", since=11)
def gather_elements(g: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    dim = x.axis(axis)
    require_inside(g, x, indices, dim)

    def element(*at: Expr) -> Expr:
        position, is_valid = from_front(indices[at], x.shape[dim])
        return g.check(is_valid, x[replaced(at, dim, position)], out_of_range(x, dim))

    return g.compute(indices.shape, element, x.dtype)


@lowering("GatherND", since=11)
def gather_nd(g: Builder, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    g.require(0 <= batch_dims < min(x.rank, indices.rank), f"it cannot have {batch_dims} batch dimensions")
    depth, outer = known.static(g, indices.shape[-1]), indices.rank - 1
    fits = batch_dims + depth <= x.rank and expression.all_of(map(equal, x.shape[:batch_dims], indices.shape))
    g.require(fits, f"indices of shape {list(indices.shape)} do not suit data of shape {list(x.shape)}")

    def element(*at: Expr) -> Expr:
        found = [from_front(indices[(*at[:outer], n)], x.shape[batch_dims + n]) for n in range(depth)]
        value = x[(*at[:batch_dims], *(position for position, _ in found), *at[outer:])]
        for dim, (_, is_valid) in enumerate(found, batch_dims):
            value = g.check(is_valid, value, out_of_range(x, dim))
        return value

    return g.compute([*indices.shape[:-1], *x.shape[batch_dims + depth :]], element, x.dtype)


@lowering("OneHot", since=9)
def one_hot(g: Builder, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    g.require(depth.size == 1, "its depth must be a scalar")
    g.require_shape(values, [2], "the pair of values")
    dim, (count,) = indices.axis(axis, extra=1), known.extents(g, depth)

    def element(*at: Expr) -> Expr:
        position = cast(indices[(*at[:dim], *at[dim + 1 :])], "int64")
        position = from_front(position, count)[0] if g.opset >= 11 else position
        return select(equal(position, at[dim]), values[1], values[0])

    return g.compute([*indices.shape[:dim], count, *indices.shape[dim:]], element, values.dtype)
