"""Normalizes groups of channels in the layout that an image has.

Group and instance norms reshape their input into rows, which is a transposing copy of a channels-last image, and so is
the reshape that follows. Here the statistics come from sums for each channel, and the rest is elementwise on the image.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from libnodes import Compute, LayerNorm, Operator, Reshape, expression
from libnodes.expression import Expr, call, cast
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Shape, Size
from libnodes.formulas.space import axes_in, output_axes, places, reduction_axes
from transforms.graph import Access, Graph


@dataclass(frozen=True)
class _Rows:
    """A row of ``x`` is ``width`` neighbours in the dimension ``dim``, with all of the dimensions after it."""

    x: Access
    shape: Shape
    dim: int
    width: int

    def renamed(self, shape: Shape) -> dict[str, Size] | None:
        """If the first dimensions of ``shape`` count the rows: the value of each of their axes, at an element of x."""
        at, extents = places(self.shape)[: self.dim + 1], self.shape[: self.dim + 1]
        own = [*zip(at[:-1], extents, strict=False), (sizes.floor_div(at[-1], self.width), extents[-1] // self.width)]
        own, other = (
            [pair for pair in pairs if pair[1] != 1]
            for pairs in (own, zip(map(str, output_axes(len(shape))), shape, strict=True))
        )
        if not sizes.same_shape([n for _, n in own], [n for _, n in other[: len(own)]]):
            return None
        return {axis: position for (axis, _), (position, _) in zip(other, own, strict=False)}


def normalize_by_channel(graph: Graph, node: LayerNorm) -> bool:
    """Replaces ``node`` if its rows lie apart in memory, along with the reshapes and the scales around it."""
    if node.in_connectors.keys() != {"_x"}:
        return False
    before, x = list[Operator](), graph.inputs(node)["_x"]
    width = sizes.product(graph.shape(x)[node.axis :])
    while isinstance(writer := graph.writer(x), Reshape):
        before.append(writer)
        x = graph.inputs(writer)["_x"]
    if (rows := _rows_apart(graph, x, width)) is None or (after := _back_to_the_image(graph, node, rows)) is None:
        return False

    new = _Formulas(graph, rows, node.origin)
    value, previous = new.normalized(node), graph.result(node)
    for step in after:
        if isinstance(step, Compute):
            value = new.applied(step, previous, value)
        previous = graph.result(step)
    new.write(value, previous)
    if graph.is_private(previous):
        graph.lay_out(previous, graph.order(x))
    for step in (*reversed(after), node):
        graph.remove(step)
    for step in before:
        if graph.is_private(graph.result(step)) and not graph.readers(graph.result(step)):
            graph.remove(step)
    return True


def _rows_apart(graph: Graph, x: Access, length: Size) -> _Rows | None:
    """The rows of ``length`` elements, if they are groups of the dimension that is innermost in memory."""
    shape, dim = graph.shape(x), graph.order(x)[-1]
    rest = sizes.product(shape[dim + 1 :])
    if rest in (0, 1) or not sizes.is_static(shape[dim]):
        return None
    width = sizes.floor_div(length, rest)
    fits = sizes.is_static(width) and width > 0 and sizes.same(width * rest, length) and shape[dim] % width == 0
    return _Rows(x, shape, dim, width) if fits else None


def _back_to_the_image(graph: Graph, node: Operator, rows: _Rows) -> list[Operator] | None:
    """The steps from the result of ``node`` to the image's shape: reshapes, and formulas with values for each row."""
    steps: list[Operator] = []
    while not sizes.same_shape(graph.shape(result := graph.result(node)), rows.shape):
        following = graph.only_reader(node)
        if not isinstance(following, Compute | Reshape):
            return None
        if isinstance(following, Compute) and not _varies_by_row(graph, following, result, rows):
            return None
        steps.append(node := following)
    return steps


def _varies_by_row(graph: Graph, node: Compute, x: Access, rows: _Rows) -> bool:
    """Whether ``node`` computes each element from that of ``x``, and from values that are the same along a row."""
    shape, element = graph.shape(x), _element(graph, x)
    if not sizes.same_shape(graph.shape(graph.result(node)), shape) or (renamed := rows.renamed(shape)) is None:
        return False
    rest = expression.replaced(graph.body_over_arrays(node), {element: expression.variable("", element.dtype)})
    return all(
        part.op not in ("reduce", "select", "check")
        and (part.op != "index" or axes_in(part.value) <= renamed.keys())
        and (part.op != "load" or part.value != x.data)
        for part in expression.walk(rest)
    )


def _element(graph: Graph, x: Access) -> Expr:
    return expression.load(x.data, places(graph.shape(x)), graph.dtype(x))


class _Formulas:
    """Builds formulas over the axes of the image, whose loads name arrays."""

    def __init__(self, graph: Graph, rows: _Rows, origin: str) -> None:
        self._graph, self._rows, self._origin, self._arrays = graph, rows, origin, [rows.x]

    def write(self, value: Expr, result: Access) -> None:
        wide = dtypes.widened(self._graph.dtype(result))
        self._graph.add_compute(cast(value, wide), self._arrays, result, self._origin)

    def normalized(self, node: LayerNorm) -> Expr:
        value = _element(self._graph, self._rows.x)
        if node.centered:
            value -= self._average(value)
        return value * self._average(value * value, lambda variance: 1 / call("sqrt", variance + node.epsilon))

    def applied(self, node: Compute, x: Access, value: Expr) -> Expr:
        """The formula of ``node``, given that ``value`` is the element of ``x``."""
        self._arrays += self._graph.inputs(node).values()
        element, renamed = _element(self._graph, x), self._rows.renamed(self._graph.shape(x))
        stand_in = expression.variable("", element.dtype)
        body = expression.rewrite(expression.replaced(self._graph.body_over_arrays(node), {element: stand_in}), renamed)
        by_channel = {load: self._stored(load) for load in expression.loads(body) if self._rows.width > 1}
        return expression.replaced(body, by_channel | {stand_in: cast(value, element.dtype)})

    def _stored(self, value: Expr) -> Expr:
        """``value`` from an array with an element for each channel, and for each image if it differs between them."""
        rows, used = self._rows, expression.symbols(value)
        at = [axis if str(axis) in used else 0 for axis in places(rows.shape)[: rows.dim + 1]]
        shape = [1 if axis == 0 else n for axis, n in zip(at, rows.shape, strict=False)]
        self._arrays.append(made := self._graph.new_array(rows.x, shape, value.dtype))
        self._graph.add_compute(value, self._arrays, made, self._origin)
        return expression.load(made.data, at, value.dtype)

    def _average(self, term: Expr, then: Callable[[Expr], Expr] = lambda average: average) -> Expr:
        rows = self._rows
        axes, inner = output_axes(len(rows.shape)), rows.shape[rows.dim + 1 :]
        sums = self._stored(_summed(term, axes[rows.dim + 1 :], inner))
        channel, (member,) = axes[rows.dim], reduction_axes(1)
        if rows.width > 1:
            first = sizes.floor_div(channel, rows.width) * rows.width if rows.width < rows.shape[rows.dim] else 0
            sums = expression.reduce(
                "add", {member: rows.width}, expression.rewrite(sums, {str(channel): first + member})
            )
        return self._stored(then(sums / (rows.width * sizes.product(inner))))


def _summed(term: Expr, axes: Sequence[Size], extents: Shape) -> Expr:
    own = {
        axis: (r, n) for axis, r, n in zip(map(str, axes), reduction_axes(len(axes)), extents, strict=True) if n != 1
    }
    return expression.reduce("add", dict(own.values()), expression.rewrite(term, {a: r for a, (r, _) in own.items()}))
