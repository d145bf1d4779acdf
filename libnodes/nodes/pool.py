"""Maximum and average pooling."""

from collections.abc import Sequence

import dace.library
from dace import properties

from libnodes import expression
from libnodes.codegen.generated import generated
from libnodes.codegen.vendor import VendorExpansion
from libnodes.environments import CuDNN, OneDNN, Tiled
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Shape, Size
from libnodes.formulas.space import RESULT, Operand, Operands, output_axes
from libnodes.gradients.backward import Backward
from libnodes.nodes.window import Windowed

#: A kernel of no more taps keeps its length, which is then known even where that of the input is open.
_FEW_TAPS = 16


class _VendorPool(VendorExpansion):
    function = "pool"
    tensors = ("_x", RESULT)

    @classmethod
    def arguments(cls, node: "Pool", operands: Operands) -> list[str]:
        return [node.window_cpp(operands), f"shoal::Pooling::{node.mode}"]

    @classmethod
    def limit(cls, node: "Pool", operands: Operands) -> str | None:
        rank, reach = len(node.strides), node.reach(operands)
        if rank > 3:
            return "it has more than three spatial dimensions"
        pads = [
            *zip(node.pads[:rank], node.spans(operands), strict=True),
            *zip(reach, node.spans(operands), strict=True),
        ]
        if any((expression.index(pad) >= span) is expression.TRUE for pad, span in pads):
            return "a window lies wholly in the padding"
        if any(dilation != 1 for dilation in node.dilations):
            return "its window is dilated"
        ends = zip(reach, node.pads[rank:], strict=True)
        if (
            node.mode == "average_with_padding"
            and expression.all_of(expression.index(far) <= pad for far, pad in ends) is not expression.TRUE
        ):
            return "a window may reach past the padding, and so average fewer elements"
        return None


@dace.library.expansion
class ExpandPoolTiled(_VendorPool):
    environments = [Tiled]
    types = (*_VendorPool.types, "int8", "uint8")

    @classmethod
    def limit(cls, node: "Pool", operands: Operands) -> str | None:
        return None if node.mode == "max" and len(node.strides) <= 3 else "it is no maximum over up to three dimensions"


@dace.library.node
class Pool(Windowed):
    """The maximum or the average of each window of ``_x`` (batch, channels, space...).

    Padding is left out, except that the mode ``average_with_padding`` counts it as zeros.
    """

    # On a GPU the generated kernel is faster than cuDNN's.
    implementations = {
        "tiled": ExpandPoolTiled,
        "oneDNN": _VendorPool.using(OneDNN, "Pool"),
        **generated("Pool"),
        "cuDNN": _VendorPool.using(CuDNN, "Pool"),
    }
    keeps_range = True
    channels_last = ("_x", RESULT)

    mode = properties.Property(dtype=str, default="max", choices=["max", "average", "average_with_padding"])
    kernel_shape = properties.ShapeProperty(default=())

    def __init__(
        self,
        mode: str,
        kernel_shape: Sequence[int],
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[Size] = (),
        origin: str = "",
    ) -> None:
        super().__init__(origin)
        self.mode, self.kernel_shape = mode, tuple(kernel_shape)
        self.set_window(len(kernel_shape), strides, dilations, pads)

    def kernel(self, operands: Operands) -> Shape:
        """Without the places that lie past the padding in every window. Some global pools have thousands of those."""
        rank, found = len(self.strides), []
        for dim, (taps, extent) in enumerate(
            zip(map(sizes.plain, self.kernel_shape), operands["_x"].shape[2:], strict=True)
        ):
            padded = extent + self.pads[dim] + sizes.maximum(self.pads[rank + dim], 0)
            most = sizes.maximum(sizes.ceil_div(padded, self.dilations[dim]), 1)
            found.append(sizes.minimum(taps, most) if sizes.guess(taps, 1) > _FEW_TAPS else taps)
        return tuple(found)

    def define(self, operands: Operands) -> Expr:
        x = operands["_x"]
        kernel, at, inside = self.window(operands)
        element = x[(*output_axes(2), *at)]
        if self.mode == "max":
            lowest = expression.identity("max", element.dtype)
            return expression.reduce("max", kernel, expression.select(inside, element, lowest))
        counted = inside
        if self.mode == "average_with_padding":
            ends = zip(at, x.shape[2:], self.pads[len(kernel) :], strict=True)
            counted = expression.all_of(expression.index(position) < n + pad for position, n, pad in ends)
        total = expression.reduce("add", kernel, expression.select(inside, element, 0))
        return total / expression.reduce("add", kernel, expression.cast(counted, element.dtype))

    def gradient(self, operands: Operands, dy: Operand, s: Backward) -> dict[str, Expr]:
        """As in PyTorch, the first of a window's equal maxima gets it all."""
        if self.mode != "max":
            return super().gradient(operands, dy, s)
        kernel, at, inside = self.window(operands)
        element, count = operands["_x"][(*output_axes(2), *at)], sizes.product(kernel.values())
        kind = "uint8" if sizes.is_static(count) and count < 256 else "int64"
        number = expression.cast(expression.index(sizes.position(list(kernel.values()), kernel)), kind)
        largest = s.compute(dy.shape, lambda *_: self.define(operands))  # the result may be stored rounded
        is_maximum = expression.select(inside, expression.equal(element, s.whole(largest)), False)
        first = s.compute(
            dy.shape, lambda *_: expression.reduce("min", kernel, expression.select(is_maximum, number, count))
        )
        chosen = expression.select(expression.equal(s.whole(first), number), element, 0)
        return s.through(expression.reduce("add", kernel, chosen), operands, dy)
