"""Matmuls in which each row chooses its matrix, as the tokens of a mixture of experts do."""

import dace.library

from libnodes import expression
from libnodes.codegen.generated import generated
from libnodes.codegen.vendor import VendorExpansion
from libnodes.environments import Rows
from libnodes.expression import Expr, cast
from libnodes.formulas import sizes
from libnodes.formulas.space import RESULT, Operands, output_axes, reduction_axes
from libnodes.operator import Operator


@dace.library.expansion
class ExpandRoutedGemmRows(VendorExpansion):
    environments = [Rows]
    function = "routed_gemm"
    tensors = ("_x", "_w", "_routes", RESULT)
    mixed = ("_x", "_w", "_routes")

    @classmethod
    def arguments(cls, node: "RoutedGemm", operands: Operands) -> list[str]:
        return []

    @classmethod
    def limit(cls, node: "RoutedGemm", operands: Operands) -> str | None:
        return None if sizes.same(operands["_w"].strides[2], 1) else "the rows of its weights have gaps"


@dace.library.node
class RoutedGemm(Operator):
    """Multiplies each row of ``_x`` by the transpose of the matrix of ``_w`` whose number is in ``_routes``.

    The shapes are ``_x`` (T, J, K) or (T, 1, K), ``_w`` (E, N, K), ``_routes`` (T, J) and ``_y`` (T, J, N). The routes
    are int32, and must lie between 0 and E - 1.
    """

    implementations = {"rows": ExpandRoutedGemmRows, **generated("RoutedGemm")}

    def define(self, operands: Operands) -> Expr:
        x, w, (t, j, n), (k,) = operands["_x"], operands["_w"], output_axes(3), reduction_axes(1)
        weight = w[cast(operands["_routes"][t, j], "int64"), n, k]
        return expression.reduce("add", {k: x.shape[2]}, x[t, 0 if x.shape[1] == 1 else j, k] * weight)
