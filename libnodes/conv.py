"""Convolution."""

from collections.abc import Sequence

import dace.library

from libnodes import dtypes, expression, sizes
from libnodes.contraction import Contraction
from libnodes.environments import CuDNN, OneDNN, Tiled, Tuned
from libnodes.expression import Expr
from libnodes.pure import pure_expansion
from libnodes.sizes import Shape, Size
from libnodes.space import RESULT, Operands, output_axes, reduction_axes
from libnodes.vendor import VendorExpansion
from libnodes.window import Windowed


class _VendorConv(VendorExpansion):
    function = "conv"
    tensors = ("_x", "_w", "_bias", "_residual", RESULT)

    @classmethod
    def arguments(cls, node: "Conv", operands: Operands) -> list[str]:
        return [node.window_cpp(operands), node.options_cpp()]

    @classmethod
    def limit(cls, node: "Conv", operands: Operands) -> str | None:
        if len(node.strides) > 3:
            return "it has more than three spatial dimensions"
        return "it has negative padding" if any(sizes.is_static(pad) and pad < 0 for pad in node.pads) else None


@dace.library.expansion
class ExpandConvTiled(_VendorConv):
    environments = [Tiled]
    types = ("float32",)

    @classmethod
    def limit(cls, node: "Conv", operands: Operands) -> str | None:
        x, w = operands["_x"], operands["_w"]
        if len(node.strides) != 2 or node.dilations[1] != 1 or not sizes.same(x.shape[1], w.shape[1]):
            return "it is grouped, dilated along lines, or not two-dimensional"
        if not (w.constant and sizes.is_static(w.shape[0]) and w.shape[0] % 16 == 0):
            return "its filters are not constants, or their number is no multiple of 16"
        if node.activation not in ("none", "relu", "clip"):
            return f"it ends in {node.activation}"
        return super().limit(node, operands)


@dace.library.expansion
class ExpandConvOneDNN(_VendorConv):
    environments = [OneDNN]


@dace.library.expansion
class ExpandConvCuDNN(_VendorConv):
    environments = [CuDNN]


@dace.library.expansion
class ExpandConvTuned(_VendorConv):
    environments = [Tuned]
    types = dtypes.HALVES


ExpandConvPure = pure_expansion("ExpandConvPure")


@dace.library.node
class Conv(Contraction, Windowed):
    """Correlates ``_x`` (batch, channels, space...) with ``_w`` (filters, channels per group, kernel...).

    The number of groups follows from those shapes. Padding is zero.
    """

    implementations = {
        "tuned": ExpandConvTuned,
        "cuDNN": ExpandConvCuDNN,
        "tiled": ExpandConvTiled,
        "oneDNN": ExpandConvOneDNN,
        "pure": ExpandConvPure,
    }
    default_implementation = None
    channels_last = ("_x", "_w", "_residual", RESULT)
    channel_dim, weight_channel_dim = 1, 0

    def __init__(
        self,
        rank: int,
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[Size] = (),
        origin: str = "",
    ) -> None:
        """``rank`` counts the spatial dimensions."""
        super().__init__(origin)
        self.set_window(rank, strides, dilations, pads)

    def kernel(self, operands: Operands) -> Shape:
        return operands["_w"].shape[2:]

    def products(self, operands: Operands) -> Expr:
        x, w = operands["_x"], operands["_w"]
        kernel, at, inside = self.window(operands)
        n, m = output_axes(2)
        (c,) = reduction_axes(1, first=len(kernel))
        filters, group_size = w.shape[:2]
        if sizes.same(x.shape[1], group_size):
            channel = c
        elif group_size == 1 and sizes.same(x.shape[1], filters):
            channel = m
        else:
            channel = sizes.floor_div(m, sizes.floor_div(filters * group_size, x.shape[1])) * group_size + c
        term = expression.select(inside, x[(n, channel, *at)], 0) * w[(m, 0 if channel is m else c, *kernel)]
        return expression.reduce("add", kernel | ({} if channel is m else {c: group_size}), term)
