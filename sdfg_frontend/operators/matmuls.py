"""Matmuls."""

from libnodes import Gemm
from libnodes.expression import Expr, cast, equal
from libnodes.formulas import dtypes, sizes
from sdfg_frontend.importing.builder import Builder, repeated
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor


@lowering("MatMul")
def matmul(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    mismatch = f"the shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied"
    g.require(a.rank > 0 and b.rank > 0, mismatch)
    x = a if a.rank > 1 else g.reshape(a, [1, *a.shape])
    w = b if b.rank > 1 else g.reshape(b, [*b.shape, 1])
    g.require(equal(x.shape[-1], w.shape[-2]), mismatch)
    batch = g.broadcast(x.shape[:-2], w.shape[:-2])

    def with_plain_batch(t: Tensor) -> Tensor:
        """The node broadcasts only those sizes that are known to be 1."""
        pairs = zip(t.shape[-3::-1], batch[::-1], strict=False)
        is_plain = all(own == 1 or sizes.same(own, full) for own, full in pairs)
        return t if is_plain else g.expand(t, [*batch, *t.shape[-2:]])

    shape = [*batch, x.shape[-2], w.shape[-1]]
    if x.size == 0 or w.size == 0:
        y = g.full(shape, 0, a.dtype)
    else:
        y = g.add(Gemm(g.name), {"_x": with_plain_batch(x), "_w": with_plain_batch(w)}, shape, a.dtype)
    return g.reshape(y, [*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ())])


@lowering("Gemm", since=7)
def gemm(
    g: Builder,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    are_matrices = b.rank == 2 and (a.rank == 2 or g.opset >= 29)
    g.require(are_matrices, f"it needs two matrices, but has the shapes {list(a.shape)} and {list(b.shape)}")
    if transA and a.rank > 1:
        a = g.transpose(a, [*range(a.rank - 2), a.rank - 1, a.rank - 2])
    y = matmul(g, a, g.transpose(b, [1, 0]) if transB else b)

    def scaled(value: Expr, factor: float) -> Expr:
        if factor == 1:
            return value
        return value * factor if value.dtype in dtypes.FLOATS else cast(cast(value, "float64") * factor, value.dtype)

    if c is None or beta == 0:
        return y if alpha == 1 else g.elementwise(lambda product: scaled(product, alpha), y)
    g.require_broadcast(c, y.shape)
    return g.compute(y.shape, lambda *at: scaled(y[at], alpha) + scaled(repeated(c, y.shape, at), beta), y.dtype)
