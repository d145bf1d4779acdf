"""Batched matrix products."""

import dace.library

from libnodes import dtypes, expression
from libnodes.contraction import Contraction
from libnodes.environments import CuBLASLt, OneDNN, Tuned
from libnodes.expression import Expr
from libnodes.pure import pure_expansion
from libnodes.space import RESULT, Operand, Operands, output_axes, reduction_axes
from libnodes.vendor import VendorExpansion


class _VendorGemm(VendorExpansion):
    function = "gemm"
    tensors = ("_x", "_w", "_bias", "_residual", RESULT)

    @classmethod
    def arguments(cls, node: "Gemm", operands: Operands) -> list[str]:
        return [node.options_cpp()]


@dace.library.expansion
class ExpandGemmOneDNN(_VendorGemm):
    environments = [OneDNN]


@dace.library.expansion
class ExpandGemmCuBLASLt(_VendorGemm):
    environments = [CuBLASLt]
    types = (*VendorExpansion.types, "float64")


@dace.library.expansion
class ExpandGemmTuned(_VendorGemm):
    environments = [Tuned]
    types = dtypes.HALVES


ExpandGemmPure = pure_expansion("ExpandGemmPure")


@dace.library.node
class Gemm(Contraction):
    """Multiplies ``_x`` (..., M, K) by ``_w`` (..., K, N).

    Batch dimensions that are missing or of size 1 broadcast, as in NumPy. To transpose an operand, swap its strides.
    """

    implementations = {
        "tuned": ExpandGemmTuned,
        "cuBLASLt": ExpandGemmCuBLASLt,
        "oneDNN": ExpandGemmOneDNN,
        "pure": ExpandGemmPure,
    }
    default_implementation = None
    channel_dim, weight_channel_dim = -1, -1

    def products(self, operands: Operands) -> Expr:
        x, w = operands["_x"], operands["_w"]
        *batch, m, n = output_axes(len(operands[RESULT].shape))
        (k,) = reduction_axes(1)

        def batch_of(operand: Operand) -> list:
            pairs = zip(reversed(batch), reversed(operand.shape[:-2]), strict=False)
            return [0 if extent == 1 else axis for axis, extent in pairs][::-1]

        return expression.reduce("add", {k: x.shape[-1]}, x[(*batch_of(x), m, k)] * w[(*batch_of(w), k, n)])
