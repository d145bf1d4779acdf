"""Lays images out with their channels innermost, which is what tensor cores and vector units want."""

from libnodes import Operator
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, axes_in, output_axes
from transforms.base import GraphPass
from transforms.graph import Graph


class ChannelsLast(GraphPass):
    """Gives the operands of convolutions and pools channels-last strides, and lets the operators between them follow.

    Shapes and indices keep their order, so nothing is transposed between layers. Arguments keep their layout, and
    get a copy where they meet such a node.
    """

    def rewrite(self, graph: Graph) -> int:
        count = 0
        for node in graph.operators():
            if not node.channels_last and graph.is_private(graph.result(node)) and (order := _inherited(graph, node)):
                count += graph.lay_out(graph.result(node), order)
            for connector, edge in node.edges(graph.state).items():
                if connector in node.channels_last:
                    access = edge.dst if connector == RESULT else edge.src
                    order = [0, *range(2, len(graph.shape(access))), 1]
                    if graph.is_private(access):
                        count += graph.lay_out(access, order)
                    elif not graph.has_order(access, order):
                        graph.convert(node, connector, graph.dtype(access), order)
                        count += 1
        return count


def _inherited(graph: Graph, node: Operator) -> list[int] | None:
    """The layout of an input that ``node`` reads dimension for dimension, or in windows, unless that is row-major."""
    axes = list(map(str, output_axes(len(graph.shape(graph.result(node))))))
    indices = node.space(graph.state).indices
    for connector, access in graph.inputs(node).items():
        at, order = indices.get(connector, ()), graph.order(access)
        is_aligned = len(at) == len(axes) and all(
            i is None or _follows(i, a, axes) for i, a in zip(at, axes, strict=True)
        )
        if is_aligned and not graph.has_order(access, sorted(order)):
            return order
    return None


def _follows(position: Size, axis: str, axes: list[str]) -> bool:
    return not axes_in(position) or axes_in(position).intersection(axes) == {axis}
