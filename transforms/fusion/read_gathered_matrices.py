"""Multiplies vectors by matrices that an index chooses, as a mixture of experts does, without copying the matrices."""

from libnodes import Gemm, RoutedGemm, expression
from libnodes.expression import Expr, index
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.space import output_axes
from transforms.base import GraphPass
from transforms.graph import Access, Graph
from transforms.patterns.matching import Reader
from transforms.patterns.scores import is_plain

_BATCH, _ROW, _TERM = output_axes(3)


class ReadGatheredMatrices(GraphPass):
    """Turns a gather of constant matrices, and the batch of matmuls that takes them, into a :class:`RoutedGemm`."""

    def rewrite(self, graph: Graph) -> int:
        reader, matmuls = Reader(graph), filter(is_plain, graph.operators())
        return sum(_rewrite(reader, node, 1) or _rewrite(reader, node, -1) for node in matmuls if node in graph)


def _rewrite(reader: Reader, node: Gemm, order: int) -> bool:
    """The matrices are the first factor, or with an ``order`` of -1 the second."""
    graph, result = reader.graph, reader.graph.result(node)
    matrices, vectors = (graph.inputs(node)[connector] for connector in ("_x", "_w")[::order])
    shape, dtype = graph.shape(result), graph.dtype(result)
    if node.implementation or dtype not in dtypes.FLOATS or len(shape) != 3 or shape[1:][::order][1] != 1:
        return False
    if not all(sizes.same_shape(graph.shape(operand)[:-2], shape[:1]) for operand in (matrices, vectors)):
        return False
    if not (found := _gathered(reader, reader.element(matrices, [_BATCH, *(_ROW, _TERM)[::order]]))):
        return False
    (table, places, route), own = found, graph.shape(matrices)[1:][::order]
    parts = {
        "_x": (reader.element(vectors, [_BATCH, *(_TERM, 0)[::order]]), [shape[0], 1, own[1]], graph.dtype(vectors)),
        "_w": (reader.element(table, [_BATCH, *places]), [graph.shape(table)[0], *own], graph.dtype(table)),
        "_routes": (expression.cast(route, "int32"), [shape[0], 1], "int32"),
    }
    inputs = {connector: reader.as_array(*part, result, node.origin) for connector, part in parts.items()}
    made = graph.add(RoutedGemm(node.origin), inputs, graph.new_array(result, [shape[0], 1, own[0]], dtype))
    reader.replace_by_formula(node, reader.element(made, [_BATCH, 0, _ROW if order == 1 else _TERM]))
    return True


def _gathered(reader: Reader, element: Expr) -> tuple[Access, list[Expr], Expr] | None:
    """The constant that ``element`` comes from, its place in a matrix, and that matrix's number (0 after a fault)."""
    graph, copies = reader.graph, list(reader.copies(element))
    value, checks = copies.pop(), list[Expr]()
    while value.op == "check":
        checks, value = [value, *checks], value.args[1]
    if any(step.op != "load" for step in (*copies, value)) or not graph.is_constant(
        table := reader.arrays[value.value]
    ):
        return None
    route, *places = value.args
    if route.op == "index" or len(places) != 2 or set(places) != {index(_ROW), index(_TERM)}:
        return None
    for check in checks:
        route = expression.check(check.args[0], route, check.value)
    is_exact = len(set(map(reader.dtype, (*copies, value)))) == 1
    return (table, places, route) if is_exact and not sizes.names(_ROW, _TERM) & expression.symbols(route) else None
