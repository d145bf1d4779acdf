"""Makes one kernel of reductions that read the same array."""

from collections import defaultdict

import networkx as nx

from libnodes import Compute, expression
from libnodes.codegen.short_sums import FEW
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.space import output_axes, reduction_axes
from transforms.base import GraphPass
from transforms.graph import Graph


class StackSums(GraphPass):
    """Stacks the results of reductions over the same axes along a new first dimension, if they share a load.

    A GPU's thread then works them all out in one loop: the two sums of a norm, or the two of its gradient.
    """

    def rewrite(self, graph: Graph) -> int:
        families: dict[tuple, list[list[Compute]]] = defaultdict(list)
        shared: dict[Compute, set[Expr]] = {}
        for node in graph.operators():
            if not (isinstance(node, Compute) and _can_stack(graph, node)):
                continue
            node.body = _with_first_axes(node.body)
            result, axes = graph.result(node), set(node.body.value[1])
            shared[node] = {x for x in expression.loads(graph.body_over_arrays(node)) if axes <= expression.symbols(x)}
            alike = families[node.body.value[1:], graph.shape(result), graph.dtype(result), *graph.order(result)]
            sharing = (nodes for nodes in alike if len(nodes) < FEW and shared[nodes[0]] & shared[node])
            if found := next((nodes for nodes in sharing if _is_independent(graph, node, nodes)), None):
                found.append(node)
            else:
                alike.append([node])
        return sum(_stack(graph, _still_independent(graph, nodes)) for alike in families.values() for nodes in alike)


def _can_stack(graph: Graph, node: Compute) -> bool:
    result = graph.result(node)
    return (
        [part for part in expression.walk(node.body) if part.op == "reduce"] == [node.body]
        and graph.is_private(result)
        and all(isinstance(reader, Compute) for reader in graph.readers(result))
    )


def _with_first_axes(reduction: Expr) -> Expr:
    op, names, extents = reduction.value
    renamed = dict(zip(names, reduction_axes(len(names)), strict=True))
    ranges = {axis: sizes.substitute(n, renamed) for axis, n in zip(renamed.values(), extents, strict=True)}
    return expression.reduce(op, ranges, expression.rewrite(reduction.args[0], renamed))


def _is_independent(graph: Graph, node: Compute, others: list[Compute]) -> bool:
    return not any(nx.has_path(graph.state.nx, *pair) for other in others for pair in ((node, other), (other, node)))


def _still_independent(graph: Graph, nodes: list[Compute]) -> list[Compute]:
    """An earlier stack may have replaced some of them, or have put one behind another."""
    kept: list[Compute] = []
    for node in nodes:
        if node in graph and _is_independent(graph, node, kept):
            kept.append(node)
    return kept


def _stack(graph: Graph, nodes: list[Compute]) -> int:
    if len(nodes) < 2:
        return 0
    results = list(map(graph.result, nodes))
    shape, dtype = graph.shape(results[0]), graph.dtype(results[0])
    stack = graph.new_array(results[0], [len(nodes), *shape], dtype, [0, *(d + 1 for d in graph.order(results[0]))])
    which, *at = output_axes(len(shape) + 1)
    moved = dict(zip(map(str, output_axes(len(shape))), at, strict=True))
    body, *others = (expression.rewrite(graph.body_over_arrays(node), moved) for node in nodes)
    for n, other in enumerate(others, 1):
        body = expression.select(expression.index(which) < n, body, other)
    graph.add_compute(body, [x for node in nodes for x in graph.inputs(node).values()], stack, nodes[0].origin)

    places = {result.data: n for n, result in enumerate(results)}

    def from_stack(load: Expr) -> Expr:
        return expression.load(stack.data, [places[load.value], *load.args], dtype) if load.value in places else load

    for reader in dict.fromkeys(reader for result in results for reader in graph.readers(result)):
        assert isinstance(reader, Compute)
        body = expression.rewrite(graph.body_over_arrays(reader), on_load=from_stack)
        graph.add_compute(body, [stack, *graph.inputs(reader).values()], graph.result(reader), reader.origin)
        graph.remove(reader)
    for node in nodes:
        graph.remove(node)
    return len(nodes)
