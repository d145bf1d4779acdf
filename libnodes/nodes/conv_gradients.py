"""The gradients of a convolution's input and of its weights."""

import dataclasses
from typing import Any

import dace.library
from dace import properties

from libnodes import expression
from libnodes.codegen.generated import generated
from libnodes.codegen.vendor import VendorExpansion
from libnodes.environments import CuDNN, OneDNN
from libnodes.expression import Expr
from libnodes.formulas.sizes import Shape, Size
from libnodes.formulas.space import RESULT, Axis, Operands, places
from libnodes.gradients.derivatives import Reversal
from libnodes.gradients.transposition import over_result, solved
from libnodes.nodes.contraction import OnTensorCores
from libnodes.nodes.window import Windowed


@properties.make_properties
class ConvGradient(OnTensorCores, Windowed):
    """The gradient of one operand of a convolution, from its other operand and the gradient ``_dy`` of its result."""

    #: The convolution's connector for which this node's result stands.
    of: str

    def __init__(self, conv: Any) -> None:
        super().__init__(conv.origin)
        self.set_window(len(conv.strides), conv.strides, conv.dilations, conv.pads)

    def forward(self, operands: Operands) -> Operands:
        """The convolution's operands."""
        return {**operands, RESULT: operands["_dy"], self.of: dataclasses.replace(operands[RESULT], connector=self.of)}

    def kernel(self, operands: Operands) -> Shape:
        return operands["_w"].shape[2:]

    def define(self, operands: Operands) -> Expr:
        dy, reversal = operands["_dy"], Reversal([self.of])
        terms = reversal.terms(self.correlation(self.forward(operands)), dy[places(dy.shape)])
        total = expression.literal(0, dy.dtype)
        for term in terms:  # there is none if all windows lie in the padding
            found = solved(over_result(term, dy.shape, reversal.new_axis), operands[RESULT].shape, reversal.new_axis)
            assert found is not None
            total = expression.reduce("add", found.axes, found.guarded(found.weight))
        return total

    def cut(self, operands: Operands, axis: Axis, start: Size, stop: Size) -> None:
        return None


class _VendorGradient(VendorExpansion):
    function = "conv_gradient"

    @classmethod
    def arguments(cls, node: ConvGradient, operands: Operands) -> list[str]:
        which = "input" if node.of == "_x" else "weights"
        return [node.window_cpp(node.forward(operands)), node.options_cpp(), f"shoal::Gradient::{which}"]

    @classmethod
    def limit(cls, node: ConvGradient, operands: Operands) -> str | None:
        return node.vendor_limit()


def _expansions(name: str, tensors: tuple[str, ...]) -> dict[str, type]:
    return {
        "cuDNN": _VendorGradient.using(CuDNN, name, tensors=tensors),
        "oneDNN": _VendorGradient.using(OneDNN, name, tensors=tensors),
        **generated(name),
    }


@dace.library.node
class ConvInputGradient(ConvGradient):
    implementations = _expansions("ConvInputGradient", (RESULT, "_w", "_dy"))
    channels_last, of = ("_w", "_dy", RESULT), "_x"


@dace.library.node
class ConvWeightGradient(ConvGradient):
    implementations = _expansions("ConvWeightGradient", ("_x", RESULT, "_dy"))
    channels_last, of = ("_x", "_dy", RESULT), "_w"
