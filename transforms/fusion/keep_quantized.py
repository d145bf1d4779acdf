"""Has matmuls and convolutions work on quantized operands as they are, where folding would make floats of them."""

import copy
import math
from collections.abc import MutableMapping

import numpy as np

from libnodes import Conv, Gemm, Operator, Reshape, expression
from libnodes.expression import Expr, cast, load
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.space import axes_in, output_axes
from libnodes.nodes.contraction import Contraction
from libnodes.nodes.conv import GROUP_FILTERS
from libnodes.nodes.quantized_gemm import BITS, QuantizedGemm, place_in_word
from libnodes.operator import set_constant
from transforms.base import GraphPass
from transforms.fusion.constant_values import ConstantValues
from transforms.fusion.quantized_values import LARGEST, Quantized
from transforms.graph import Access, Graph

#: Ranks share a sum out by blocks, so none should be long.
_LONGEST_BLOCK = 128
#: An instruction for bytes takes this many channels at a time.
_CHANNELS = 4
#: Bytes are about three times as fast as floats, so more groups than this are joined only if they are tiny.
_MOST_JOINED = 2
#: No sum of this many products overflows int32, or is rounded in float32.
_MOST_TERMS, _MOST_FLOAT_TERMS = 2**31 // LARGEST**2, 2**24 // LARGEST**2


class KeepQuantized(GraphPass):
    """Turns each matmul with a quantized matrix into a :class:`QuantizedGemm`, and adds its weights to ``weights``.

    If the other factor is quantized too, and has one scale, the products are summed as integers and scaled afterwards.
    So are those of a convolution. Integer sums that have no kernel are done in floats that hold them exactly, unless a
    lower ``precision`` would round those. Run it before the passes that fuse anything into these nodes.

    :param on_gpu: A GPU has no kernels for integer sums, so only matmuls whose other factor is not quantized change.
    """

    def __init__(
        self, weights: MutableMapping[str, np.ndarray], precision: str | None = None, on_gpu: bool = False
    ) -> None:
        self._weights, self._precision, self._on_gpu = weights, precision, on_gpu
        #: The nodes and classes to leave alone, since a recipe has choices for them as they are.
        self.spared: set[str] = set()

    def rewrite(self, graph: Graph) -> int:
        count = 0
        for node in graph.operators():
            is_spared = not self.spared.isdisjoint((node.origin, type(node).__name__))
            if isinstance(node, Gemm | Conv) and _is_plain(graph, node) and not is_spared:
                site = _Site(graph, node, self._weights)
                if self._on_gpu:
                    count += isinstance(node, Gemm) and not site.x and site.pack()
                    continue
                is_kept = site.pack() if isinstance(node, Gemm) else site.narrow_filters()
                count += is_kept or (self._precision is None and site.sum_in_floats())
        return count


def _is_plain(graph: Graph, node: Contraction) -> bool:
    """Whether nothing is fused into it, and nobody chose its expansion."""
    y, more = graph.result(node), node.in_connectors.keys() - {"_x", "_w", *["_bias"] * isinstance(node, Conv)}
    is_supported = graph.dtype(y) in ("int32", "float32", *dtypes.HALVES) and not graph.is_constant(y)
    return is_supported and not more and node.activation == "none" and not node.implementation


class _Site:
    """One node, and the ways to rewrite it. Each says whether it did."""

    def __init__(self, graph: Graph, node: Contraction, weights: MutableMapping[str, np.ndarray]) -> None:
        self.graph, self.node, self.weights = graph, node, weights
        self.inputs, self.y = graph.inputs(node), graph.result(node)
        self.x, self.w = (Quantized.behind(graph, self.inputs[connector]) for connector in ("_x", "_w"))
        self.shape = graph.shape(self.inputs["_w"])
        self.is_narrow = bool(self.x and _is_uniform(self.x.scale) and self.x.narrow() is not None)

    def pack(self) -> bool:
        if len(self.shape) != 2 or not (found := self._values()):
            return False
        (whole, scales), (length, columns), graph = found, self.shape, self.graph
        is_exact = self.is_narrow and (scales is None or (len(scales) == 1 and length <= _MOST_TERMS))
        block = math.gcd(length if scales is None else length // len(scales), _LONGEST_BLOCK)
        if (scales is None and not is_exact) or not (packed := _packed(whole.reshape(-1, block, columns))):
            return False
        bits, words, offsets = packed
        x, inputs = self._whole("_x", "int16") if is_exact else self.inputs["_x"], {"_w": self._constant(words)}
        if offsets.ndim:
            inputs["_offsets"] = self._constant(offsets)
        if scales is not None and not is_exact:
            inputs["_scales"] = self._constant(scales.repeat(len(words) // len(scales), 0))
        blocks = graph.new_array(x, [*graph.shape(x)[:-1], len(words), block], graph.dtype(x))
        inputs["_x"] = graph.add(Reshape(self.node.origin), {"_x": x}, blocks)
        node = QuantizedGemm(bits, 0 if offsets.ndim else int(offsets), self.node.origin)
        return self._replace(node, inputs, "int32" if is_exact else None, scales if is_exact else None)

    def narrow_filters(self) -> bool:
        channels = self.graph.shape(self.inputs["_x"])[1]
        if not self.is_narrow or not sizes.is_static(channels) or not (found := self._values()):
            return False
        whole, scales = found
        if scales is not None:
            scales = scales.repeat(len(whole) // len(scales), 0).reshape(len(whole), -1)
            if (scales != scales[:, :1]).any() or whole[0].size > _MOST_TERMS:
                return False
        groups = int(channels) // whole.shape[1]
        is_depthwise = groups == len(whole) == channels
        if not (joined := 1 if is_depthwise else _groups_to_join(groups, len(whole) // groups, whole.shape[1])):
            return False
        x, whole = self._whole("_x", "int16"), _in_wider_groups(whole, groups, joined)
        if not is_depthwise and (more := -whole.shape[1] % _CHANNELS):
            x, whole = self._widened(x, more), np.pad(whole, [(0, more * (dim == 1)) for dim in range(whole.ndim)])
        inputs = {"_x": x, "_w": self._constant(whole)}
        return self._replace(self._bare(), inputs, "int32", None if scales is None else scales[:, 0])

    def sum_in_floats(self) -> bool:
        if self.graph.dtype(self.y) != "int32" or not (self.is_narrow and self.w and self.w.narrow() is not None):
            return False
        terms = self.shape[-2] if isinstance(self.node, Gemm) else sizes.product(self.shape[1:])
        real = "float32" if sizes.is_static(terms) and terms <= _MOST_FLOAT_TERMS else "float64"
        if real == "float64" and isinstance(self.node, Conv):  # which has no kernel either
            return False
        return self._replace(self._bare(), {c: self._whole(c, real) for c in ("_x", "_w")}, real, None)

    def _values(self) -> tuple[np.ndarray, np.ndarray | None] | None:
        if not self.w or not self.graph.is_constant(self.inputs["_w"]):
            return None
        return self.w.values(ConstantValues(self.graph, self.weights, None), self.shape)

    def _bare(self) -> Operator:
        bare = copy.deepcopy(self.node)
        bare.remove_in_connector("_bias")
        return bare

    def _whole(self, connector: str, dtype: str) -> Access:
        like, found = self.inputs[connector], self.x if connector == "_x" else self.w
        body = found.narrow() if found else None
        assert found and body is not None
        result = self.graph.new_array(like, self.graph.shape(like), dtype)
        return self.graph.add_compute(cast(body, dtype), found.arrays.values(), result, self.node.origin)

    def _widened(self, x: Access, more: int) -> Access:
        """With that many ``more`` channels, of zeros."""
        batch, channels, *space = self.graph.shape(x)
        at = output_axes(2 + len(space))
        body = expression.select(expression.index(at[1]) < channels, load(x.data, at, "int16"), 0)
        wide = self.graph.new_array(x, [batch, channels + more, *space], "int16")
        return self.graph.add_compute(body, [x], wide, self.node.origin)

    def _constant(self, value: np.ndarray) -> Access:
        access = self.graph.new_array(self.inputs["_w"], value.shape, value.dtype.name)
        self.graph.desc(access).transient, self.weights[access.data] = False, value
        set_constant(self.graph.desc(access), True)
        return access

    def _replace(self, node: Operator, inputs: dict[str, Access], sums: str | None, scales: np.ndarray | None) -> bool:
        """``node`` gives sums of the type ``sums``, which lack the bias and both factors' scales."""
        graph, y, bias = self.graph, self.y, self.inputs.get("_bias")
        if (sums or graph.dtype(y)) == graph.dtype(y) and bias is None:
            graph.add(node, inputs, y)
        else:
            arrays = [graph.add(node, inputs, graph.new_array(y, graph.shape(y), sums or graph.dtype(y)))]
            at, real = output_axes(len(graph.shape(y))), dtypes.widened(graph.dtype(y))
            body, channel = cast(load(arrays[0].data, at, graph.dtype(arrays[0])), real), [at[self.node.channel_dim]]
            if scales is not None and self.x and self.x.scale is not None:
                arrays += [steps := self._constant(scales.ravel()), *self.x.arrays.values()]
                body *= self.x.scale * load(steps.data, channel, "float32")
            if bias is not None:
                arrays.append(bias)
                body += load(bias.data, channel, graph.dtype(bias))
            graph.add_compute(body, arrays, y, node.origin)
        graph.remove(self.node)
        return True


def _groups_to_join(groups: int, filters: int, channels: int) -> int | None:
    """The fewest that together fill the kernel's vectors, unless their zeros would cost more than integers save."""
    counts = (count for count in range(1, groups) if groups % count == 0)
    count = next((n for n in counts if n * filters % GROUP_FILTERS == 0 and n * channels % _CHANNELS == 0), groups)
    return count if count <= _MOST_JOINED or count * channels <= GROUP_FILTERS else None


def _in_wider_groups(whole: np.ndarray, groups: int, joined: int) -> np.ndarray:
    """Each filter gets zeros for the channels of the groups that its own is ``joined`` with."""
    parts = whole.reshape(groups // joined, joined, len(whole) // groups, 1, *whole.shape[1:])
    is_own = np.eye(joined, dtype=whole.dtype).reshape(joined, 1, joined, *[1] * (whole.ndim - 1))
    return (parts * is_own).reshape(len(whole), -1, *whole.shape[2:])


def _is_uniform(scale: Expr | None) -> bool:
    return scale is None or not any(part.op == "index" and axes_in(part.value) for part in expression.walk(scale))


def _packed(whole: np.ndarray) -> tuple[int, np.ndarray, np.ndarray] | None:
    """The fewest bits for blocks of the shape (B, S, N), their words, and one offset or one for each block."""
    offsets = whole.min(1)
    span = (whole.max(1) - offsets).max()
    if not (bits := next((n for n in BITS if span < 2**n and whole.shape[1] * n % 32 == 0), None)):
        return None
    if whole.max() - offsets.min() < 2**bits:
        offsets = np.asarray(offsets.min())
    words, each = np.zeros((len(whole), whole.shape[1] * bits // 32, whole.shape[2]), np.uint32), 32 // bits
    for number in range(each):
        codes = whole[:, number::each] - (offsets[:, None] if offsets.ndim else offsets)
        words |= codes.astype(np.uint32) << place_in_word(number, bits).value
    return bits, words, offsets
