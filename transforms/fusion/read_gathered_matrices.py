"""Multiplies a vector by a matrix that an index chooses, as a mixture of experts does, without copying the matrix."""

from libnodes import Compute, Gemm, expression
from libnodes.expression import Expr
from libnodes.formulas.space import output_axes, reduction_axes
from transforms.base import GraphPass
from transforms.graph import Graph
from transforms.patterns.matching import Reader


class ReadGatheredMatrices(GraphPass):
    """Turns such a matmul into a :class:`Compute` that reads the constant matrices where they lie."""

    def rewrite(self, graph: Graph) -> int:
        reader = Reader(graph)
        return sum(_rewrite(reader, node) for node in graph.operators() if isinstance(node, Gemm) and node in graph)


def _rewrite(reader: Reader, node: Gemm) -> bool:
    graph = reader.graph
    inputs, result = graph.inputs(node), graph.result(node)
    if node.implementation or len(shape := graph.shape(result)) < 3 or 1 not in shape[-2:]:
        return False
    formula = expression.rewrite(node.formula(graph.state), on_load=lambda x: reader.element(inputs[x.value], x.args))
    matrices = {inputs[c].data for c, extent in zip(("_w", "_x"), shape[-2:], strict=True) if extent == 1}
    within = {str(axis) for axis in (*output_axes(len(shape))[-2:], *reduction_axes(1))}
    for load in expression.loads(formula):
        if load.value in matrices and (found := _gathered(reader, load, within)):
            # The checks get a step of their own, so that the sum vectorizes. After a fault, an index is zero.
            stored = {
                place: reader.element(reader.as_array(checked, shape[:-2], "int64", result, node.origin))
                for place, checked in found[1].items()
            }
            body = expression.replaced(formula, {load: expression.replaced(found[0], stored)})
            made, names = Compute.over_arrays(body, node.origin)
            reader.replace(node, made, {connector: reader.arrays[name] for connector, name in names.items()})
            return True
    return False


def _gathered(reader: Reader, element: Expr, within: set[str]) -> tuple[Expr, dict[Expr, Expr]] | None:
    """The load of a constant that ``element`` is, and each of its indices that data chooses, with the checks.

    None if a choice changes along the axes ``within`` a matrix.
    """
    graph, copies = reader.graph, list(reader.copies(element))
    value, checks = copies.pop(), list[Expr]()
    while value.op == "check":
        checks, value = [value, *checks], value.args[1]
    if any(step.op != "load" for step in (*copies, value)) or not graph.is_constant(reader.arrays[value.value]):
        return None
    chosen = {place: expression.cast(place, "int64") for place in value.args if place.op != "index"}
    for check in checks:
        chosen = {place: expression.check(check.args[0], own, check.value) for place, own in chosen.items()}
    is_exact = len({graph.dtype(reader.arrays[step.value]) for step in (*copies, value)}) == 1
    is_whole = not any(within & expression.symbols(choice) for choice in chosen.values())
    return (value, chosen) if chosen and is_whole and is_exact else None
