"""Finds GELU and swish where they are spelled out."""

import itertools
import math
from collections.abc import Iterator

from libnodes import Compute, Operator, Reshape, expression
from libnodes.expression import Expr
from libnodes.formulas import dtypes
from transforms.base import GraphPass
from transforms.graph import Access, Graph
from transforms.patterns.matching import Reader, is_near

#: The coefficient of each product ``x**m * gate**n``, by (m, n).
Polynomial = dict[tuple[int, int], float]

_TANH_FACTOR = math.sqrt(2 / math.pi)
#: For the function of each gate: the activation, the gate's argument, and the activation in terms of x and the gate.
_FORMS: dict[str, tuple[str, Polynomial, Polynomial]] = {
    "erf": ("gelu", {(1, 0): math.sqrt(0.5)}, {(1, 0): 0.5, (1, 1): 0.5}),
    "tanh": ("gelu_tanh", {(1, 0): _TANH_FACTOR, (3, 0): _TANH_FACTOR * 0.044715}, {(1, 0): 0.5, (1, 1): 0.5}),
    "sigmoid": ("swish", {(1, 0): 1}, {(1, 1): 1}),
}
_MOST_NODES = 6


class RecognizeActivations(GraphPass):
    """Turns the arithmetic of GELU, its tanh form and swish into one primitive, which matmuls can then take in.

    It compares polynomials, so the order and grouping of the terms do not matter.
    """

    def rewrite(self, graph: Graph) -> int:
        reader = Reader(graph)
        gates = [node for node in graph.operators() if isinstance(node, Compute) and node.body.op in _FORMS]
        return sum(_recognize(reader, node) for node in gates if node in graph)


def _recognize(reader: Reader, node: Compute) -> bool:
    graph = reader.graph
    gate, (name, argument, whole) = graph.result(node), _FORMS[node.body.op]
    dtype, made = graph.dtype(gate), reader.step(reader.element(gate))
    if dtype not in dtypes.FLOATS or made is None or made.op not in _FORMS:
        return False

    def matches(value: Expr, wanted: Polynomial, x: Expr) -> bool:
        found = _polynomial(reader, value, {x: {(1, 0): 1}, reader.element(gate): {(0, 1): 1}}, 4 * _MOST_NODES)
        return (
            found is not None
            and found.keys() == wanted.keys()
            and all(is_near(found[k], wanted[k], dtype) for k in found)
        )

    for source in _chain(graph, gate, forward=False):
        x = reader.element(source)
        if matches(made.args[0], argument, x):
            for result in _chain(graph, gate, forward=True):
                last = graph.writer(result)
                if last and graph.shape(result) == graph.shape(source) and matches(reader.element(result), whole, x):
                    _replace(reader, last, name, source)
                    return True
    return False


def _replace(reader: Reader, last: Operator, name: str, x: Access) -> None:
    """An activation of a reshaped matmul goes before the reshape, where the matmul can take it in."""
    graph = reader.graph
    reshape = graph.writer(x)
    if isinstance(reshape, Reshape) and graph.dtype(flat := graph.inputs(reshape)["_x"]) == graph.dtype(x):
        body = expression.call(name, reader.element(flat))
        made = reader.as_array(body, graph.shape(flat), graph.dtype(flat), flat, last.origin)
        reader.replace(last, Reshape(reshape.origin), {"_x": made})
    else:
        reader.replace_by_formula(last, expression.call(name, reader.element(x)))


def _chain(graph: Graph, start: Access, forward: bool) -> Iterator[Access]:
    """The arrays of the shape of ``start`` that are a few arithmetic operators after or before it."""
    front = [start]
    for _ in range(_MOST_NODES):
        nodes = [node for a in front for node in (graph.readers(a) if forward else filter(None, [graph.writer(a)]))]
        nodes = [
            n for n in nodes if n in graph and isinstance(n, Compute) and n.body.op in (*_FORMS, "add", "mul", "div")
        ]
        found = (a for node in nodes for a in ([graph.result(node)] if forward else graph.inputs(node).values()))
        front = [access for access in dict.fromkeys(found) if graph.shape(access) == graph.shape(start)]
        yield from front


def _polynomial(reader: Reader, value: Expr | None, atoms: dict[Expr, Polynomial], depth: int) -> Polynomial | None:
    if value is None or depth == 0:
        return None
    if value in atoms:
        return atoms[value]
    if value.is_constant:
        return {(0, 0): value.value}
    if value.op == "load":
        return _polynomial(reader, reader.step(value), atoms, depth - 1)
    if value.op not in ("add", "mul", "div") or (a := _polynomial(reader, value.args[0], atoms, depth - 1)) is None:
        return None
    if (b := _polynomial(reader, value.args[1], atoms, depth - 1)) is None:
        return None
    if value.op == "div":
        return {key: c / b[0, 0] for key, c in a.items()} if b.keys() == {(0, 0)} and b[0, 0] else None
    if value.op == "add":
        return {key: a.get(key, 0) + b.get(key, 0) for key in a.keys() | b.keys()}
    result: Polynomial = {}
    for (m, n), (i, j) in itertools.product(a, b):
        result[m + i, n + j] = result.get((m + i, n + j), 0) + a[m, n] * b[i, j]
    return result
