"""Lays images out with their channels innermost, which is what tensor cores and vector units want."""

from libnodes import Compute, LayerNorm, Operator
from libnodes.formulas.space import RESULT, axes_in, output_axes
from transforms.base import GraphPass
from transforms.graph import Access, Graph
from transforms.layout.channel_norms import normalize_by_channel


class ChannelsLast(GraphPass):
    """Gives the operands of convolutions and pools channels-last strides, and lets the operators between them follow.

    Shapes and indices keep their order, so nothing is transposed between layers. Arguments keep their layout, and
    get a copy where they meet such a node. A norm over the pixels of such an image becomes sums for each channel.
    """

    def rewrite(self, graph: Graph) -> int:
        count = 0
        for node in graph.operators():
            if node not in graph:
                continue
            if isinstance(node, LayerNorm) and normalize_by_channel(graph, node):
                count += 1
                continue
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
        return count + sum(_pass_back(graph, node) for node in reversed(graph.operators()))


def _aligned(graph: Graph, node: Operator) -> list[Access]:
    """The inputs that ``node`` reads dimension for dimension, or in windows."""
    axes = list(map(str, output_axes(len(graph.shape(graph.result(node))))))
    indices = node.space(graph.state).indices
    return [
        access
        for connector, access in graph.inputs(node).items()
        if len(at := indices.get(connector, ())) == len(axes)
        and all(i is None or not axes_in(i) or a in axes_in(i) for i, a in zip(at, axes, strict=True))
    ]


def _own_order(graph: Graph, access: Access) -> list[int] | None:
    """None if it is row-major."""
    order = graph.order(access)
    return None if graph.has_order(access, sorted(order)) else order


def _inherited(graph: Graph, node: Operator) -> list[int] | None:
    return next(filter(None, (_own_order(graph, access) for access in _aligned(graph, node))), None)


def _pass_back(graph: Graph, node: Operator) -> int:
    """Gives a formula's layout to the row-major results of formulas that only it reads, so that it transposes none."""
    if not isinstance(node, Compute) or not (order := _own_order(graph, graph.result(node))):
        return 0
    writers = ((access, graph.writer(access)) for access in _aligned(graph, node) if not _own_order(graph, access))
    return sum(graph.lay_out(x, order) for x, w in writers if isinstance(w, Compute) and graph.only_reader(w) is node)
