"""Layer normalization and RMS normalization."""

from collections.abc import Callable, Sequence

import dace.library
from dace import properties

from libnodes import expression
from libnodes.codegen import emit
from libnodes.codegen.vendor import VendorExpansion
from libnodes.environments import Fused, Rows
from libnodes.expression import Expr, call, cast
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operand, Operands, output_axes, reduction_axes
from libnodes.gradients.backward import Backward
from libnodes.nodes.staged import Staged, Stages, in_stages

#: What a block of the GPU holds in its registers, and what the CPU sums accurately in float32.
_WIDEST_ROW = 16384


class _InOnePass(VendorExpansion):
    function = "layer_norm"
    tensors = ("_x", "_scale", "_bias", RESULT)
    mixed = ("_x", "_scale", "_bias")

    @classmethod
    def arguments(cls, node: "LayerNorm", operands: Operands) -> list[str]:
        return [f"{{{node.axis}, {emit.literal(node.epsilon, 'float64')}, {emit.literal(node.centered, 'bool')}}}"]

    @classmethod
    def limit(cls, node: "LayerNorm", operands: Operands) -> str | None:
        width = sizes.product(operands["_x"].shape[node.axis :])
        return None if sizes.is_static(width) and width <= _WIDEST_ROW else f"a row may be longer than {_WIDEST_ROW}"


@dace.library.node
class LayerNorm(Staged):
    """``(_x - mean) / sqrt(variance + epsilon) * _scale + _bias``, over the dimensions from ``axis`` on.

    ``_scale`` and ``_bias`` are optional, and have the shape of those dimensions. A node that is not ``centered``
    takes the mean to be zero, which is RMS normalization. The operands' types may differ.
    """

    implementations = {
        "fused": _InOnePass.using(Fused, "LayerNorm"),
        "rows": _InOnePass.using(Rows, "LayerNorm"),
        **in_stages("LayerNorm"),
    }

    axis = properties.Property(dtype=int, default=0, desc="Counted from the front")
    epsilon = properties.Property(dtype=float, default=1e-5)
    centered = properties.Property(dtype=bool, default=True)

    def __init__(self, axis: int, epsilon: float, centered: bool = True, origin: str = "") -> None:
        super().__init__(origin)
        self.axis, self.epsilon, self.centered = axis, float(epsilon), centered

    def _average(self, x: Operand, at: Sequence[Size], term: Callable[[Expr], Expr], first_axis: int = 0) -> Expr:
        extents = x.shape[self.axis :]
        axes = reduction_axes(len(extents), first_axis)
        total = expression.reduce("add", dict(zip(axes, extents, strict=True)), term(x[(*at[: self.axis], *axes)]))
        return total / sizes.product(extents)

    def _mean(self, x: Operand, at: Sequence[Size]) -> Expr:
        return self._average(x, at, lambda value: value, first_axis=len(x.shape))

    def _factor(self, x: Operand, at: Sequence[Size], mean: Expr | None) -> Expr:
        def square(value: Expr) -> Expr:
            return value * value if mean is None else (value - mean) * (value - mean)

        return 1 / call("sqrt", self._average(x, at, square) + self.epsilon)

    def _element(self, operands: Operands, at: tuple, mean: Expr | None, factor: Expr) -> Expr:
        value = (operands["_x"][at] if mean is None else operands["_x"][at] - mean) * factor
        if "_scale" in operands:
            value *= cast(operands["_scale"][at[self.axis :]], value.dtype)
        if "_bias" in operands:
            value += cast(operands["_bias"][at[self.axis :]], value.dtype)
        return value

    def define(self, operands: Operands) -> Expr:
        x = operands["_x"]
        at = tuple(output_axes(len(x.shape)))
        mean = self._mean(x, at) if self.centered else None
        return self._element(operands, at, mean, self._factor(x, at, mean))

    def _for_each_row(self, x: Operand, s: Backward, value: Expr) -> Expr:
        """``value``, which is the same all along a row of ``x``, computed once for each."""
        stored = s.compute(x.shape[: self.axis] or (1,), lambda *at: value)
        return stored[tuple(output_axes(self.axis)) or (0,)]

    def _statistics(self, x: Operand, s: Backward) -> tuple[Expr | None, Expr]:
        at = output_axes(len(x.shape))
        mean = self._for_each_row(x, s, self._mean(x, at)) if self.centered else None
        return mean, self._for_each_row(x, s, self._factor(x, at, mean))

    def stages(self, operands: Operands, s: Stages) -> None:
        mean, factor = self._statistics(operands["_x"], s)
        s.finish(lambda *at: self._element(operands, at, mean, factor))

    def gradient(self, operands: Operands, dy: Operand, s: Backward) -> dict[str, Expr]:
        x = operands["_x"]
        at, (mean, factor) = tuple(output_axes(len(x.shape))), self._statistics(x, s)
        found = s.through(self._element(operands, at, mean, factor), operands, dy)
        if "_x" in found:  # so far it takes the mean and the factor for constants
            extents = x.shape[self.axis :]
            axes = reduction_axes(len(extents))
            along = dict(zip(map(str, at[self.axis :]), axes, strict=True))

            def average(value: Expr) -> Expr:
                total = expression.reduce(
                    "add", dict(zip(axes, extents, strict=True)), expression.rewrite(value, along)
                )
                return self._for_each_row(x, s, total / sizes.product(extents))

            normal, direct = self._element({"_x": x}, at, mean, factor), found["_x"]
            found["_x"] = direct - normal * average(direct * normal) - (average(direct) if self.centered else 0)
        return found
