"""Softmax."""

from collections.abc import Sequence
from typing import Any

import dace.library
from dace import properties

from libnodes import expression
from libnodes.codegen import emit
from libnodes.codegen.vendor import VendorExpansion
from libnodes.environments import Rows
from libnodes.expression import Expr, call, cast, equal, select
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operand, Operands, output_axes, reduction_axes
from libnodes.gradients.backward import Backward
from libnodes.nodes.staged import Staged, Stages, in_stages


class _InRows(VendorExpansion):
    function = "softmax"
    tensors = ("_x", RESULT)
    types = ("float32",)

    @classmethod
    def arguments(cls, node: "Softmax", operands: Operands) -> list[str]:
        return [str(node.axis), emit.literal(node.logarithm, "bool")]

    @classmethod
    def limit(cls, node: "Softmax", operands: Operands) -> str | None:
        is_innermost = all(operands[name].strides[node.axis] == 1 for name in cls.tensors)
        return None if is_innermost else "its axis is not the innermost in memory"


@dace.library.node
class Softmax(Staged):
    """The softmax of ``_x`` along ``axis``, or its logarithm."""

    implementations = {"rows": _InRows.using(Rows, "Softmax"), **in_stages("Softmax")}

    axis = properties.Property(dtype=int, default=0, desc="Counted from the front")
    logarithm = properties.Property(dtype=bool, default=False)

    def __init__(self, axis: int, logarithm: bool = False, origin: str = "") -> None:
        super().__init__(origin)
        self.axis, self.logarithm = axis, logarithm

    def expand(self, state_or_sdfg: Any, state_or_impl: Any = None, **kwargs: Any) -> str:
        """Only SelectExpansions or the user chooses ``rows``, so a graph that was expanded first still suits a GPU."""
        is_open = isinstance(state_or_sdfg, dace.SDFGState) and not (state_or_impl or self.implementation)
        is_deferred = is_open and self.choose_expansion(state_or_sdfg) == "rows"
        return super().expand(state_or_sdfg, "pure" if is_deferred else state_or_impl, **kwargs)

    def _along(self, at: Sequence[Size], position: Size) -> tuple:
        return (*at[: self.axis], position, *at[self.axis + 1 :])

    def _largest(self, x: Operand, at: Sequence[Size]) -> Expr:
        (r,) = reduction_axes(1, first=1)
        return expression.reduce("max", {r: x.shape[self.axis]}, x[self._along(at, r)])

    def _total(self, x: Operand, at: Sequence[Size], largest: Expr) -> Expr:
        """The sum of powers. For the logarithm it is less 1, so that the tiny terms beside that one are not lost."""
        (r,) = reduction_axes(1)
        axes, shifted = {r: x.shape[self.axis]}, x[self._along(at, r)] - largest
        if not self.logarithm:
            return expression.reduce("add", axes, call("exp", shifted))
        ones = expression.reduce("add", axes, cast(equal(shifted, 0), shifted.dtype))
        return expression.reduce("add", axes, select(equal(shifted, 0), 0, call("exp", shifted))) + (ones - 1)

    def _element(self, shifted: Expr, total: Expr) -> Expr:
        return shifted - call("log1p", total) if self.logarithm else call("exp", shifted) / total

    def define(self, operands: Operands) -> Expr:
        x = operands["_x"]
        at = tuple(output_axes(len(x.shape)))
        largest = self._largest(x, at)
        return self._element(x[at] - largest, self._total(x, at, largest))

    def stages(self, operands: Operands, s: Stages) -> None:
        x = operands["_x"]
        rows = self._along(x.shape, 1)
        largest = s.compute(rows, lambda *at: self._largest(x, at))
        total = s.compute(rows, lambda *at: self._total(x, at, largest[at]))
        s.finish(lambda *at: self._element(x[at] - largest[self._along(at, 0)], total[self._along(at, 0)]))

    def gradient(self, operands: Operands, dy: Operand, s: Backward) -> dict[str, Expr]:
        y, (r,) = operands[RESULT], reduction_axes(1)

        def row_total(*at: Size) -> Expr:
            place = self._along(at, r)
            return expression.reduce("add", {r: y.shape[self.axis]}, dy[place] * (1 if self.logarithm else y[place]))

        total = s.whole(s.compute(self._along(y.shape, 1), row_total))
        value, own = s.whole(y), s.whole(dy)
        return {"_x": own - call("exp", value) * total if self.logarithm else value * (own - total)}
