"""Has matmuls read quantized weights as they are, where folding would make floats of them."""

import math
from collections.abc import MutableMapping

import numpy as np

from libnodes import Gemm, Operator, Reshape, expression
from libnodes.expression import Expr
from libnodes.formulas import dtypes
from libnodes.formulas.space import axes_in, output_axes
from libnodes.nodes.quantized_gemm import BITS, QuantizedGemm, place_in_word
from libnodes.operator import set_constant
from transforms.base import GraphPass
from transforms.fusion.constant_values import ConstantValues
from transforms.fusion.quantized_values import LARGEST, Quantized
from transforms.graph import Access, Graph

#: Ranks share a sum out by blocks, so none should be long.
_LONGEST_BLOCK = 128
#: No sum of this many products overflows int32.
_MOST_TERMS = 2**31 // LARGEST**2


class KeepQuantized(GraphPass):
    """Turns each matmul with a quantized matrix into a :class:`QuantizedGemm`, and adds its weights to ``weights``.

    If the other factor is quantized too, and has one scale, the products are summed as integers and scaled afterwards.
    Run it before the passes that fuse anything into matmuls.
    """

    def __init__(self, weights: MutableMapping[str, np.ndarray]) -> None:
        self._weights = weights

    def rewrite(self, graph: Graph) -> int:
        values = ConstantValues(graph, self._weights, None)
        return sum(self._replace(graph, node, values) for node in graph.operators() if _is_plain(graph, node))

    def _replace(self, graph: Graph, node: Operator, values: ConstantValues) -> bool:
        x, w, y = graph.inputs(node)["_x"], graph.inputs(node)["_w"], graph.result(node)
        if not (stored := Quantized.behind(graph, w)) or not (found := stored.values(values, graph.shape(w))):
            return False
        (whole, scales), length = found, graph.shape(w)[0]
        given = Quantized.behind(graph, x)
        narrow = given.narrow() if given and _is_uniform(given.scale) else None
        if scales is not None and (len(scales) > 1 or length > _MOST_TERMS):
            narrow = None
        block = math.gcd(length if scales is None else length // len(scales), _LONGEST_BLOCK)
        if (narrow is None and scales is None) or not (packed := _packed(whole.reshape(-1, block, whole.shape[1]))):
            return False
        bits, words, offsets = packed
        inputs = {"_w": self._constant(graph, w, words)}
        if offsets.ndim:
            inputs["_offsets"] = self._constant(graph, w, offsets)
        result = y
        if given and narrow is not None:
            x = graph.add_compute(narrow, given.arrays.values(), graph.new_array(x, graph.shape(x), "int16"), node.origin)
            if scales is not None and given.scale is not None:
                result = graph.new_array(y, graph.shape(y), "int32")
                steps, at = self._constant(graph, w, scales[0]), output_axes(len(graph.shape(y)))
                factor = given.scale * expression.load(steps.data, at[-1:], "float32")
                body = expression.cast(expression.load(result.data, at, "int32"), "float32") * factor
                graph.add_compute(body, [result, steps, *given.arrays.values()], y, node.origin)
        elif scales is not None:
            inputs["_scales"] = self._constant(graph, w, scales.repeat(len(words) // len(scales), 0))
        blocks = graph.new_array(x, [*graph.shape(x)[:-1], len(words), block], graph.dtype(x))
        inputs["_x"] = graph.add(Reshape(node.origin), {"_x": x}, blocks)
        graph.add(QuantizedGemm(bits, 0 if offsets.ndim else int(offsets), node.origin), inputs, result)
        graph.remove(node)
        return True

    def _constant(self, graph: Graph, like: Access, value: np.ndarray) -> Access:
        access = graph.new_array(like, value.shape, value.dtype.name)
        graph.desc(access).transient, self._weights[access.data] = False, value
        set_constant(graph.desc(access), True)
        return access


def _is_plain(graph: Graph, node: Operator) -> bool:
    """Whether it is a bare matmul with a constant matrix, for which nobody chose an expansion."""
    if not isinstance(node, Gemm) or node.activation != "none" or node.in_connectors.keys() != {"_x", "_w"}:
        return False
    w, y = graph.inputs(node)["_w"], graph.result(node)
    is_supported = graph.dtype(y) in ("int32", "float32", *dtypes.HALVES) and len(graph.shape(w)) == 2
    return is_supported and not node.implementation and graph.is_constant(w) and not graph.is_constant(y)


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
