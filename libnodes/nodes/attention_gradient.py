"""The gradients of attention in one node, for cuDNN's fused backward kernel."""

import dace.library
from dace import properties

from libnodes import expression
from libnodes.codegen import emit
from libnodes.codegen.generated import generated
from libnodes.codegen.vendor import VendorExpansion
from libnodes.environments import CuDNNAttention
from libnodes.expression import Expr, call, cast, index, select
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operands, output_axes, reduction_axes
from libnodes.operator import Operator

#: The compute capabilities for which cuDNN's engine without atomics has been checked.
ARCHITECTURES = ("90",)


def is_fusable(*depths: Size) -> bool:
    """Whether the fused kernels take heads of these sizes."""
    return all(sizes.is_static(depth) and depth % 8 == 0 and 0 < depth <= 128 for depth in depths)


@dace.library.expansion
class ExpandAttentionGradientCuDNN(VendorExpansion):
    environments = [CuDNNAttention]
    function = "gradient"
    tensors = ("_q", "_k", "_v", "_mask", "_dy", RESULT)
    mixed = tensors[:-1]
    types = dtypes.HALVES

    @classmethod
    def arguments(cls, node: "AttentionGradient", operands: Operands) -> list[str]:
        return [emit.literal(node.scale, "float64")]

    @classmethod
    def limit(cls, node: "AttentionGradient", operands: Operands) -> str | None:
        if dace.Config.get("compiler", "cuda", "cuda_arch") not in ARCHITECTURES:
            return "it needs a GPU of compute capability 9.0"
        return None if is_fusable(operands["_q"].shape[3]) else "the size of a head is no multiple of 8 up to 128"


@dace.library.node
class AttentionGradient(Operator):
    """The gradients of ``_q``, ``_k`` and ``_v`` in :class:`libnodes.Attention`, one after another along dimension 2.

    ``_q`` and the result's gradient ``_dy`` have the shape (B, H, S, D), and ``_k`` and ``_v`` (B, H, T, D). ``_mask``
    is optional, has the shape (B or 1, H or 1, S, T), and a finite number in each row.
    """

    implementations = {"cuDNN": ExpandAttentionGradientCuDNN, **generated("AttentionGradient")}

    scale = properties.Property(dtype=float, default=1.0)

    def __init__(self, scale: float, origin: str = "") -> None:
        super().__init__(origin)
        self.scale = float(scale)

    def define(self, operands: Operands) -> Expr:
        q, k, v, dy = (operands[name] for name in ("_q", "_k", "_v", "_dy"))
        (_, _, queries, depth), keys = q.shape, k.shape[2]
        (b, h, row, column), (other, t, compared, d) = output_axes(4), reduction_axes(4)

        def score(query: Size, key: Size) -> Expr:
            found = expression.reduce("add", {d: depth}, q[b, h, query, d] * k[b, h, key, d]) * self.scale
            if mask := operands.get("_mask"):
                at = (0 if n == 1 else i for i, n in zip((b, h, query, key), mask.shape, strict=True))
                found += cast(mask[tuple(at)], found.dtype)
            return found

        def power(query: Size, key: Size) -> Expr:
            return call("exp", score(query, key) - expression.reduce("max", {compared: keys}, score(query, compared)))

        def weight(query: Size, key: Size) -> Expr:
            return power(query, key) / expression.reduce("add", {t: keys}, power(query, t))

        def d_weight(query: Size, key: Size) -> Expr:
            return expression.reduce("add", {d: depth}, dy[b, h, query, d] * v[b, h, key, d])

        def d_product(query: Size, key: Size) -> Expr:
            terms = (power(query, t) * d_weight(query, t), power(query, t))
            weighted, total = (expression.reduce("add", {t: keys}, term) for term in terms)
            return weight(query, key) * (d_weight(query, key) - weighted / total) * self.scale

        dq = expression.reduce("add", {other: keys}, d_product(row, other) * k[b, h, other, column])
        dk = expression.reduce("add", {other: queries}, d_product(other, row - queries) * q[b, h, other, column])
        dv = expression.reduce("add", {other: queries}, weight(other, row - queries - keys) * dy[b, h, other, column])
        return select(index(row) < queries, dq, select(index(row) < queries + keys, dk, dv))
