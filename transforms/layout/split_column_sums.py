"""Gives the threads of a device a share of each long sum down columns."""

from libnodes import Compute, expression
from libnodes.codegen.lanes import stride_along
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import axes_in, output_axes
from libnodes.gradients.backward import outermost_reductions
from transforms.base import GraphPass
from transforms.graph import Graph

_TYPICAL_SIZE = 64
_SHORTEST_SPLIT = 512
#: The terms of each partial sum, where a single axis is cut into blocks.
_BLOCK = 128


class SplitColumnSums(GraphPass):
    """Sums the innermost of several strided axes first, or blocks of a single one, into a temporary.

    A sum for each channel of a channels-last image has too few results to keep a device busy, and each would walk
    through all of the image's memory.
    """

    def rewrite(self, graph: Graph) -> int:
        return sum(_split(graph, node) for node in graph.operators() if isinstance(node, Compute))


def _guess(size: Size) -> int:
    return sizes.guess(size, _TYPICAL_SIZE)


def _split(graph: Graph, node: Compute) -> bool:
    if not outermost_reductions(node.body):
        return False
    result, body, arrays = graph.result(node), graph.body_over_arrays(node), list(graph.inputs(node).values())
    operands = {graph.inputs(node)[c].data: x for c, x in node.operands(graph.state).items() if c in node.in_connectors}
    shorter: dict[Expr, Expr] = {}
    for total in outermost_reductions(body):
        op, names, extents = total.value
        if op != "add" or any(map(axes_in, extents)) or _guess(sizes.product(extents)) < _SHORTEST_SPLIT:
            continue
        axes = dict(zip(map(sizes.symbol, names), extents, strict=True))
        steps = {a: [stride_along(load, a, operands) for load in expression.loads(total)] for a in axes}
        strides = {axis: max((_guess(step) for step in found if step), default=0) for axis, found in steps.items()}
        *outer, inner = sorted(axes, key=lambda axis: -strides[axis])
        shape, length = graph.shape(result), axes.pop(inner)
        if strides[inner] < 2 or not (outer or _reads_each_once(total, shape)):
            continue
        at = output_axes(max(len(outer), 1) + len(shape))
        moved = dict(zip(map(str, [*outer, *output_axes(len(shape))][::-1]), at[::-1], strict=False))
        if not outer:
            outer, axes, moved[str(inner)] = [inner], {inner: sizes.ceil_div(length, _BLOCK)}, at[0] * _BLOCK + inner
            length = sizes.minimum(_BLOCK, length - at[0] * _BLOCK)
        order = [*range(len(outer)), *(dim + len(outer) for dim in graph.order(result))]
        partial = graph.new_array(result, [*(axes[axis] for axis in outer), *shape], total.dtype, order)
        first = expression.reduce("add", {inner: length}, expression.rewrite(total.args[0], moved))
        arrays.append(graph.add_compute(first, arrays, partial, node.origin))
        element = expression.load(partial.data, [*outer, *output_axes(len(shape))], total.dtype)
        shorter[total] = expression.reduce("add", axes, element)
    if shorter:
        graph.add_compute(expression.replaced(body, shorter), arrays, result, node.origin)
        graph.remove(node)
    return bool(shorter)


def _reads_each_once(total: Expr, shape: sizes.Shape) -> bool:
    """Whether one operand has an element for each term. Otherwise, as in a matmul, partial sums could outgrow all."""
    axes = {*total.value[1], *(str(axis) for axis, n in zip(output_axes(len(shape)), shape, strict=True) if n != 1)}
    return any(axes <= expression.symbols(load) for load in expression.loads(total))
