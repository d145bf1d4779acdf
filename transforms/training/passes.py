"""Passes for what a backward pass is full of: large temporaries between matmuls, and long sums down columns."""

from libnodes import Compute, expression
from libnodes.codegen.lanes import stride_along
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import output_axes
from libnodes.gradients.backward import is_extreme, outermost_reductions
from transforms.base import GraphPass
from transforms.graph import Graph

_TYPICAL_SIZE = 64
#: Arrays whose sizes differ by less than this factor are of one kind, as the two sides of a pool are.
_ALIKE = 8
_SHORTEST_SPLIT = 512


def _guess(size: Size) -> int:
    return sizes.guess(size, _TYPICAL_SIZE)


class NarrowActivations(GraphPass):
    """Stores as bfloat16 what is computed from bfloat16 arrays of about its size. Run it after fusing."""

    def rewrite(self, graph: Graph) -> int:
        count = 0
        for node in graph.operators():
            result = graph.result(node)
            is_free = isinstance(node, Compute) and not is_extreme(node.body)  # gradients compare with extremes
            if is_free and graph.is_private(result) and graph.dtype(result) == "float32":
                size, rank = _guess(graph.desc(result).total_size), len(graph.shape(result))
                floats = [
                    x
                    for x in graph.inputs(node).values()
                    if graph.dtype(x) in dtypes.FLOATS and len(graph.shape(x)) >= rank
                ]
                large = {x: n for x in floats if (n := _guess(graph.desc(x).total_size)) * _ALIKE > size}
                if large and all(graph.dtype(x) == "bfloat16" and n < size * _ALIKE for x, n in large.items()):
                    graph.desc(result).dtype = dtypes.to_dace("bfloat16")
                    count += 1
        return count


class SplitColumnSums(GraphPass):
    """Sums the innermost of several strided axes first, into a temporary.

    A sum for each channel of a channels-last image has too few results to keep a device busy, and each would walk
    through all of the image's memory.
    """

    def rewrite(self, graph: Graph) -> int:
        count = 0
        for node in graph.operators():
            if isinstance(node, Compute):
                count += _split(graph, node)
        return count


def _split(graph: Graph, node: Compute) -> bool:
    result, body, arrays = graph.result(node), graph.body_over_arrays(node), list(graph.inputs(node).values())
    shape = graph.shape(result)
    operands = {graph.inputs(node)[c].data: x for c, x in node.operands(graph.state).items() if c in node.in_connectors}
    shorter: dict[Expr, Expr] = {}
    for total in outermost_reductions(body):
        op, names, extents = total.value
        axes = dict(zip(map(sizes.symbol, names), extents, strict=True))
        steps = {a: [stride_along(load, a, operands) for load in expression.loads(total)] for a in axes}
        strides = {axis: max((_guess(step) for step in found if step), default=0) for axis, found in steps.items()}
        if (
            op != "add"
            or len(axes) < 2
            or min(strides.values()) < 2
            or _guess(sizes.product(extents)) < _SHORTEST_SPLIT
        ):
            continue
        *outer, inner = sorted(axes, key=lambda axis: -strides[axis])
        at = output_axes(len(outer) + len(shape))
        moved = dict(zip(map(str, [*outer, *output_axes(len(shape))]), at, strict=True))
        partial = graph.new_array(result, [*(axes[axis] for axis in outer), *shape], total.dtype)
        first = expression.reduce("add", {inner: axes.pop(inner)}, expression.rewrite(total.args[0], moved))
        arrays.append(graph.add_compute(first, arrays, partial, node.origin))
        element = expression.load(partial.data, [*outer, *output_axes(len(shape))], total.dtype)
        shorter[total] = expression.reduce("add", axes, element)
    if shorter:
        graph.add_compute(expression.replaced(body, shorter), arrays, result, node.origin)
        graph.remove(node)
    return bool(shorter)
