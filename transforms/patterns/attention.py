"""Finds attention where it is spelled out."""

from dataclasses import dataclass, field
from typing import TypeGuard

import numpy as np
from dace import properties, symbolic

from libnodes import Attention, Compute, Gemm, Softmax, expression
from libnodes.expression import Expr, select
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import output_axes
from transforms.base import GraphPass
from transforms.graph import Access, Graph
from transforms.patterns.matching import Reader

#: Adding any plausible score to a number below this leaves it as it is.
_ABSORBING = -1e30
_MOST_STEPS = 8


@properties.make_properties
class RecognizeAttention(GraphPass):
    """Turns matmul, scales, masks, softmax and matmul into one :class:`Attention` node.

    Scales may be on the queries, the keys or the scores. A mask may be added, or chosen in place of a score if it is
    the lowest float32 or thereabouts; the scores that such a mask hides are taken to be finite. Nothing else may use
    the scores or the weights. Casts between float types may lie anywhere.

    Run it after :class:`RecognizeNorms` and before :class:`FoldScales`.
    """

    shares_keys = properties.Property(
        dtype=bool, default=True, desc="Whether keys and values that are repeated for several heads are read in place"
    )

    def __init__(self, shares_keys: bool = True) -> None:
        self.shares_keys = shares_keys

    def rewrite(self, graph: Graph) -> int:
        reader, matmuls = Reader(graph), filter(_is_plain, graph.operators())
        count = sum(_recognize(reader, node, self.shares_keys) for node in matmuls if node in graph)
        for node in graph.operators():
            if isinstance(node, Attention):
                _lay_out_for_joining(graph, node)
        return count


def _lay_out_for_joining(graph: Graph, node: Attention) -> None:
    """Puts the heads of a token side by side if that is what comes next, so that joining them copies nothing."""
    following, result = graph.only_reader(node), graph.result(node)
    at = following.body.args if isinstance(following, Compute) and following.body.op == "load" else ()
    if at and at[1] is expression.index(output_axes(4)[2]):
        graph.desc(result).strides = sizes.dense_strides(graph.shape(result), [0, 2, 1, 3])


@dataclass
class _Scores:
    """``scale * matmul + the sum of masks``."""

    matmul: Gemm
    scale: float = 1.0
    masks: list[Expr] = field(default_factory=list)


def _is_plain(node: object) -> TypeGuard[Gemm]:
    return isinstance(node, Gemm) and node.activation == "none" and node.in_connectors.keys() == {"_x", "_w"}


def _recognize(reader: Reader, node: Gemm, shares_keys: bool) -> bool:
    graph = reader.graph
    weights, values, result = graph.inputs(node)["_x"], graph.inputs(node)["_w"], graph.result(node)
    shape, dtype = graph.shape(weights), graph.dtype(result)
    if (
        len(shape) not in (3, 4)
        or dtype not in dtypes.FLOATS
        or not sizes.same_shape(graph.shape(result)[:-2], shape[:-2])
    ):
        return False
    weight, zero_rows = reader.element(weights), "none"
    if (guard := reader.opened(weight)).op == "select":
        test, zero, weight = reader.opened(guard.args[0]), reader.opened(guard.args[1]), guard.args[2]
        if (
            test.op != "is_nan"
            or not reader.is_same(test.args[0], weight)
            or not (zero.is_constant and zero.value == 0)
        ):
            return False
        zero_rows = "nan"
    powers = reader.whole(reader.source(weight), weights)
    softmax = powers and graph.writer(powers)
    if not isinstance(softmax, Softmax) or softmax.logarithm or softmax.axis != len(shape) - 1:
        return False
    scores = _scores(reader, reader.element(graph.inputs(softmax)["_x"]), weights, _MOST_STEPS)
    if scores is None or not _leads_only_to(graph, scores.matmul, node):
        return False
    queries, keys = graph.inputs(scores.matmul)["_x"], graph.inputs(scores.matmul)["_w"]
    if not all(len(graph.shape(a)) == len(shape) for a in (queries, keys, values)):  # their sizes of 1 repeat
        return False
    if dtypes.widened(graph.dtype(queries)) != dtypes.widened(dtype):
        return False
    own = dtype if graph.dtype(queries) == dtype else dtypes.widened(dtype)  # casts may lie between the two matmuls

    # Three dimensions are taken as a single head.
    b, h, i, j = output_axes(4)
    lead = [b, h] if len(shape) == 4 else [b]
    lead_shape = shape[:-2] if len(shape) == 4 else (shape[0], 1)
    depth, (queries_count, length), width = graph.shape(queries)[-1], shape[-2:], graph.shape(values)[-1]
    scale, inputs = scores.scale, {}
    for connector, access, at, extents in (
        ("_q", queries, [i, j], [queries_count, depth]),
        ("_k", keys, [j, i], [length, depth]),
        ("_v", values, [i, j], [length, width]),
    ):
        element = reader.element(
            access, [0 if n == 1 else a for a, n in zip([*lead, *at], graph.shape(access), strict=True)]
        )
        if connector != "_v":
            element, factor = _unscaled(reader, element)
            scale *= factor
        whole = [*lead_shape, *extents]
        inputs[connector] = (_uncopied(reader, element, dict(zip((b, h, i, j), whole, strict=True))), whole, own)
    sharers = {_sharers(inputs[connector][0], lead_shape[1]) for connector in ("_k", "_v")}
    if shares_keys and len(sharers) == 1 and (count := sharers.pop()) > 1:
        for connector in ("_k", "_v"):
            element, (batch, heads, *extents), _ = inputs[connector]
            shared = {expression.index(sizes.floor_div(h, count)): expression.index(h)}
            inputs[connector] = (expression.replaced(element, shared), [batch, heads // count, *extents], own)
    limits = np.finfo(dtypes.widened(dtype))
    if not float(limits.smallest_normal) <= abs(scale) <= float(limits.max):  # the kernels hold it in that type
        return False
    if scores.masks:
        renamed = dict(zip(map(str, output_axes(len(shape))), [*lead, i, j], strict=True))
        mask = expression.rewrite(sum(scores.masks[1:], scores.masks[0]), renamed)
        full = zip((b, h, i, j), (*lead_shape, queries_count, length), strict=True)
        mask_type = graph.dtype(reader.arrays[mask.value]) if mask.op == "load" else mask.dtype
        inputs["_mask"] = (mask, [n if str(axis) in expression.symbols(mask) else 1 for axis, n in full], mask_type)
    arrays = {connector: reader.as_array(*parts, result, node.origin) for connector, parts in inputs.items()}
    attention = Attention(scale, zero_rows=zero_rows, origin=softmax.origin)
    if len(shape) == 4 and own == dtype:
        reader.replace(node, attention, arrays)
    else:
        made = graph.add(attention, arrays, graph.new_array(result, [*lead_shape, queries_count, width], own))
        copy, names = Compute.over_arrays(reader.element(made, None if len(shape) == 4 else [b, 0, h, i]), node.origin)
        reader.replace(node, copy, dict.fromkeys(names, made))
    return True


def _unscaled(reader: Reader, element: Expr) -> tuple[Expr, float]:
    """The element without its constant factor, and that factor."""
    if (scaled := reader.split_constant(element, "mul")) is not None and _is_simple(scaled[0]):
        return scaled
    return element, 1.0


def _uncopied(reader: Reader, element: Expr, extents: dict[Size, Size]) -> Expr:
    """Skips the copies that round nothing, while the indices stay simple."""
    for found in reader.copies(element):
        if found.op == "load" and all(i.op == "index" for i in found.args):
            dtype = _dtype(reader, found)
            if _dtype(reader, element) not in (dtype, dtypes.widened(dtype)):
                break
            found = expression.load(found.value, (sizes.without_carries(i.value, extents) for i in found.args), dtype)
            element = found if _is_simple(found) else element
    return element


def _sharers(element: Expr, heads: Size) -> int:
    """How many neighbouring heads read the same ``element``."""
    head = output_axes(2)[1]
    if not sizes.is_static(heads):
        return 1
    indices = {i.value for i in element.args if str(head) in sizes.names(i.value)}
    counts = [n for n in range(1, heads + 1) if heads % n == 0 and indices <= {sizes.floor_div(head, n)}]
    return max(counts, default=1)


def _dtype(reader: Reader, load: Expr) -> str:
    return reader.graph.dtype(reader.arrays[load.value])


def _is_simple(value: Expr) -> bool:
    """Whether it is a load at axes and numbers. The number of the head may be divided."""

    def is_plain(i: Size) -> bool:
        is_group = isinstance(i, symbolic.int_floor) and i.args[0] == output_axes(2)[1] and i.args[1].is_Integer
        return is_group or sizes.is_static(i) or i.is_Symbol

    return value.op == "load" and all(i.op == "index" and is_plain(i.value) for i in value.args)


def _scores(reader: Reader, value: Expr, like: Access, steps: int) -> _Scores | None:
    matmul = reader.whole(reader.source(value), like)
    if matmul is not None and _is_plain(node := reader.graph.writer(matmul)):
        return _Scores(node)
    if steps == 0:
        return None
    if (scaled := reader.split_constant(value, "mul")) and (found := _scores(reader, scaled[0], like, steps - 1)):
        return _Scores(found.matmul, found.scale * scaled[1], [mask * scaled[1] for mask in found.masks])
    value = reader.opened(value)
    if value.op == "add":
        for score, mask in (value.args, value.args[::-1]):
            if found := _scores(reader, score, like, steps - 1):
                return _Scores(found.matmul, found.scale, [*found.masks, mask])
    if value.op == "select":
        for position in (1, 2):
            low = reader.opened(value.args[3 - position])
            is_mask = low.is_constant and low.value <= _ABSORBING
            if is_mask and (found := _scores(reader, value.args[position], like, steps - 1)):
                kept = sum(found.masks[1:], found.masks[0]) if found.masks else expression.literal(0, low.dtype)
                return _Scores(found.matmul, found.scale, [select(value.args[0], *(kept, low)[:: 3 - 2 * position])])
    return None


def _leads_only_to(graph: Graph, first: Gemm, last: Gemm) -> bool:
    """Whether nothing but ``last`` needs what follows from ``first``, so that nothing will be computed twice."""
    front = {first}
    for _ in range(3 * _MOST_STEPS):
        if not all(graph.is_private(graph.result(node)) for node in front):
            return False
        front = {reader for node in front for reader in graph.readers(graph.result(node))} - {last}
        if not front:
            return True
        if any(isinstance(node, Gemm) for node in front):
            return False
    return False
