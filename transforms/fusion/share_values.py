"""Computes once what several nodes compute alike."""

from libnodes import Compute, expression
from libnodes.expression import Expr
from transforms.base import GraphPass
from transforms.graph import Access, Graph


class ShareValues(GraphPass):
    """Keeps the first of the :class:`Compute` nodes that have one formula of the same arrays, as each layer's mask has.

    Run it after :class:`FuseElementwise`, which takes in only what has a single reader.
    """

    def rewrite(self, graph: Graph) -> int:
        count, firsts = 0, dict[tuple, Access]()
        for node in graph.operators():
            if not isinstance(node, Compute) or not graph.is_private(result := graph.result(node)):
                continue
            form = graph.shape(result), graph.dtype(result), graph.desc(result).storage, *graph.desc(result).strides
            key = _without_messages(graph.body_over_arrays(node)), node.implementation, form
            if (first := firsts.setdefault(key, result)) is not result:
                for edge in graph.state.out_edges(result):
                    graph.connect(edge.dst, edge.dst_conn, first)
                graph.remove(node)
                count += 1
        return count


def _without_messages(body: Expr) -> Expr:
    """A check's message names its node. Twins fail together, so that one of them will do."""
    done: dict[Expr, Expr] = {}
    for part in expression.walk(body):
        done[part] = Expr(
            part.op, tuple(map(done.__getitem__, part.args)), part.dtype, None if part.op == "check" else part.value
        )
    return done[body]
