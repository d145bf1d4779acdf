"""Finds softmax, layer normalization and RMS normalization where they are spelled out."""

from libnodes import Compute, LayerNorm, Operator, Softmax, expression
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, axes_in, output_axes
from transforms.base import GraphPass
from transforms.graph import Access, Graph
from transforms.patterns.matching import Reader, is_near


class RecognizeNorms(GraphPass):
    """Makes :class:`Softmax` and :class:`LayerNorm` nodes, and lets the latter take in scales, biases and casts."""

    def rewrite(self, graph: Graph) -> int:
        count, reader = 0, Reader(graph)
        for node in graph.operators():
            is_candidate = node in graph and isinstance(node, Compute) and node.body.op in ("div", "mul", "sub")
            if is_candidate and graph.dtype(graph.result(node)) in dtypes.FLOATS:
                count += _softmax(reader, node) or _norm(reader, node)
        for node in graph.operators():
            while isinstance(node, LayerNorm) and _take_in_next(reader, node):
                count += 1
        return count


def _along(reader: Reader, x: Access, dims: list[int], axes: dict[Size, Size]) -> Expr | None:
    """The element of ``x`` that a reduction over exactly its dimensions ``dims`` reads."""
    shape, at = reader.graph.shape(x), reader.axes(x)
    if min(dims, default=-1) < 0 or not sizes.same_shape([shape[dim] for dim in dims], list(axes.values())):
        return None
    for dim, axis in zip(dims, axes, strict=True):
        at[dim] = 0 if shape[dim] == 1 else axis
    return reader.element(x, at)


def _softmax(reader: Reader, node: Operator) -> bool:
    """Only the form that subtracts the maximum, since the other one overflows where the node does not."""
    result = reader.graph.result(node)
    body = reader.opened(reader.element(result))
    whole = reader.opened(body.args[1]) if body.op == "sub" else body
    if (body.op, whole.op) not in (("div", "div"), ("sub", "log")):
        return False
    if (total := reader.reduction(whole.args[-1], "add")) is None or len(total[1]) != 1:
        return False
    term = reader.arrays[total[0].value] if total[0].op == "load" else None
    powers = term and reader.whole(reader.element(term), result)
    if powers is None or (power := reader.opened(reader.element(powers))).op != "exp":
        return False
    exponent = power.args[0]
    if not reader.is_same(body.args[0], exponent if body.op == "sub" else reader.element(powers)):
        return False
    if (shifted := reader.opened(exponent)).op != "sub":
        return False
    x, largest = reader.whole(shifted.args[0], result), reader.reduction(shifted.args[1], "max")
    if x is None or largest is None or len(largest[1]) != 1:
        return False
    for dim in range(len(reader.axes(x))):
        pairs = [(term, _along(reader, a, [dim], axes)) for a, (term, axes) in ((powers, total), (x, largest))]
        if all(wanted is not None and reader.is_same(term, wanted) for term, wanted in pairs):
            reader.replace(node, Softmax(dim, body.op == "sub", node.origin), {"_x": x})
            return True
    return False


def _mean(reader: Reader, value: Expr, dtype: str) -> tuple[Expr, dict[Size, Size]] | None:
    """The term and the axes of ``value``, if it is an average."""
    scaled = reader.split_constant(value, "mul")
    found = scaled and reader.reduction(scaled[0], "add")
    if not scaled or not found or not sizes.is_static(count := sizes.product(found[1].values())):
        return None
    return found if is_near(scaled[1], 1 / count, dtypes.widened(dtype)) else None


def _under_root(reader: Reader, value: Expr, exponent: float) -> Expr | None:
    """``v`` if ``value`` is v to the power ``exponent``, which is 1/2 or -1/2."""
    value = reader.opened(value)
    if value.op == "pow" and (power := reader.opened(value.args[1])).is_constant and power.value == exponent:
        return value.args[0]
    if value.op == "div" and exponent < 0 and (one := reader.opened(value.args[0])).is_constant and one.value == 1:
        return _under_root(reader, value.args[1], -exponent)
    return value.args[0] if value.op == "sqrt" and exponent > 0 else None


def _norm(reader: Reader, node: Operator) -> bool:
    graph = reader.graph
    result = graph.result(node)
    body, dtype, rank = reader.opened(reader.element(result)), graph.dtype(result), len(graph.shape(result))
    for top, other in {"div": [body.args], "mul": [body.args, body.args[::-1]]}.get(body.op, []):
        radicand = _under_root(reader, other, 0.5 if body.op == "div" else -0.5)
        if radicand is None or (x := reader.whole(top, result)) is None:
            continue
        variance, epsilon = reader.split_constant(radicand, "add") or (radicand, 0.0)
        if (mean_square := _mean(reader, variance, dtype)) is None or not 0 <= epsilon < float("inf"):
            continue
        square, dims = reader.opened(mean_square[0]), list(range(rank - len(mean_square[1]), rank))
        wanted = _along(reader, x, dims, mean_square[1])
        if wanted is None or square.op != "mul" or not all(reader.is_same(arg, wanted) for arg in square.args):
            continue
        uncentered = _before_centering(reader, x, dims)
        x = uncentered or x
        # A copy in a wider type is not needed, since the node computes in that type anyway.
        narrow = reader.step(reader.element(x))
        if narrow is not None and narrow.op == "load":
            x = reader.whole(narrow, x) or x if graph.dtype(x) not in dtypes.HALVES else x
        reader.replace(node, LayerNorm(dims[0], epsilon, uncentered is not None, node.origin), {"_x": x})
        return True
    return False


def _before_centering(reader: Reader, centered: Access, dims: list[int]) -> Access | None:
    difference = reader.opened(reader.element(centered))
    if difference.op != "sub" or (x := reader.whole(difference.args[0], centered)) is None:
        return None
    mean = _mean(reader, difference.args[1], reader.graph.dtype(x))
    wanted = mean and _along(reader, x, dims, mean[1])
    return x if mean and wanted is not None and reader.is_same(mean[0], wanted) else None


def _take_in_next(reader: Reader, node: LayerNorm) -> bool:
    graph = reader.graph
    following, result = graph.only_reader(node), graph.result(node)
    if not isinstance(following, Compute):
        return False
    target, shape = graph.result(following), graph.shape(result)
    body, y = reader.step(reader.element(target)), reader.element(result)
    if body is None or not sizes.same_shape(shape, graph.shape(target)) or graph.dtype(target) not in dtypes.FLOATS:
        return False
    if body.op == "cast" and body.dtype == y.dtype:
        body = body.args[0]
    if body is not y or (graph.dtype(result) in dtypes.HALVES and graph.dtype(target) != graph.dtype(result)):
        connector = {"mul": "_scale", "add": "_bias"}.get(body.op)
        if connector is None or y not in body.args or {connector, "_bias"} & node.in_connectors.keys():
            return False
        other = body.args[body.args[0] is y]
        axes = list(map(str, output_axes(len(shape))))
        used = {axis for part in expression.walk(other) if part.op == "index" for axis in axes_in(part.value)}
        if other.op != "load" or other.value == result.data or not used <= set(axes[node.axis :]):
            return False
        moved = expression.rewrite(other, dict(zip(axes[node.axis :], output_axes(len(shape)), strict=False)))
        source = reader.arrays[other.value]
        graph.connect(
            node, connector, reader.as_array(moved, shape[node.axis :], graph.dtype(source), source, node.origin)
        )
    graph.connect(node, RESULT, target)
    graph.remove(following)
    return True
