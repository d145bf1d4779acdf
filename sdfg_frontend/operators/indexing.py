"""Operators that pick elements by indices held in tensors."""

from libnodes import expression
from libnodes.expression import Expr, cast, select
from libnodes.sizes import Size
from sdfg_frontend.builder import Builder
from sdfg_frontend.registry import lowering
from sdfg_frontend.tensor import Tensor


def from_front(position: Expr, extent: Size) -> tuple[Expr, Expr]:
    """An index that may count from the back as one that does not, and whether it is in range."""
    position = cast(position, "int64")
    return select(position < 0, position + extent, position), expression.within(position, -extent, extent)


@lowering("Gather")
def gather(g: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    dim = x.axis(axis)
    end = dim + indices.rank

    def element(*at: Expr) -> Expr:
        position, is_valid = from_front(indices[at[dim:end]], x.shape[dim])
        message = f"an index is out of range for dimension {dim}, which has the size {x.shape[dim]}"
        return g.check(is_valid, x[(*at[:dim], position, *at[end:])], message)

    return g.compute([*x.shape[:dim], *indices.shape, *x.shape[dim + 1 :]], element, x.dtype)
