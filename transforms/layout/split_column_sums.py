"""Gives the threads of a device a share of each long sum down columns."""

from collections.abc import Mapping

from libnodes import Compute, expression
from libnodes.codegen.lanes import stride_along
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import axes_in, output_axes
from libnodes.gradients.backward import outermost_reductions
from transforms.base import GraphPass
from transforms.graph import Access, Graph

_TYPICAL_SIZE = 64
_SHORTEST_SPLIT = 512
#: The terms of each partial sum, where a single axis is cut into blocks.
_BLOCK = 128
#: Partial sums of fewer terms would take nearly as much memory as those, so they take in a second axis.
_FEWEST_TERMS = 20
_MOST_SHIFTED = 1024


class SplitColumnSums(GraphPass):
    """Sums the innermost of several strided axes first, or blocks of a single one, into a temporary.

    A sum for each channel of a channels-last image has too few results to keep a device busy, and each would walk
    through all of the image's memory.

    :param shifts_squares: Whether the partial sums for a variance of 16-bit values measure from their own first term.
        They then need no mean, and :class:`StackSums` can take them in the pass that finds it.
    """

    def __init__(self, shifts_squares: bool = False) -> None:
        self._shifts_squares = shifts_squares

    def rewrite(self, graph: Graph) -> int:
        made: dict[tuple, Access] = {}
        nodes = (node for node in graph.operators() if isinstance(node, Compute) and outermost_reductions(node.body))
        return sum(_Split(graph, node, made).apply(self._shifts_squares) for node in nodes)


def _guess(size: Size) -> int:
    return sizes.guess(size, _TYPICAL_SIZE)


class _Split:
    """``made`` has the partial sums of all nodes so far, by their formula and shape."""

    def __init__(self, graph: Graph, node: Compute, made: dict[tuple, Access]) -> None:
        self._graph, self._node, self._made, self._result = graph, node, made, graph.result(node)
        inputs = graph.inputs(node)
        self._arrays = list(inputs.values())
        self._operands = {inputs[c].data: x for c, x in node.operands(graph.state).items() if c in inputs}

    def apply(self, shifts_squares: bool) -> bool:
        body = self._graph.body_over_arrays(self._node)
        found = ((total, self._shortened(total, shifts_squares)) for total in outermost_reductions(body))
        if shorter := {total: second for total, second in found if second is not None}:
            self._graph.add_compute(expression.replaced(body, shorter), self._arrays, self._result, self._node.origin)
            self._graph.remove(self._node)
        return bool(shorter)

    def _shortened(self, total: Expr, shifts_squares: bool) -> Expr | None:
        op, names, extents = total.value
        if op != "add" or any(map(axes_in, extents)) or _guess(sizes.product(extents)) < _SHORTEST_SPLIT:
            return None
        axes, shape = dict(zip(map(sizes.symbol, names), extents, strict=True)), self._graph.shape(self._result)
        steps = {a: [stride_along(load, a, self._operands) for load in expression.loads(total)] for a in axes}
        strides = {axis: max((_guess(step) for step in found if step), default=0) for axis, found in steps.items()}
        *outer, last = sorted(axes, key=lambda axis: -strides[axis])
        if strides[last] < 2 or not (outer or _reads_each_once(total, shape)):
            return None
        taken = [outer.pop(), last] if len(outer) > 1 and _guess(axes[last]) < _FEWEST_TERMS else [last]
        inner = {axis: axes.pop(axis) for axis in taken}
        at = output_axes(max(len(outer), 1) + len(shape))
        moved = dict(zip(map(str, [*outer, *output_axes(len(shape))][::-1]), at[::-1], strict=False))
        if not outer:
            outer, axes, moved[str(last)] = [last], {last: sizes.ceil_div(inner[last], _BLOCK)}, at[0] * _BLOCK + last
            inner = {last: sizes.minimum(_BLOCK, inner[last] - at[0] * _BLOCK)}
        term, whole = expression.rewrite(total.args[0], moved), (*(axes[axis] for axis in outer), *shape)

        def key(summed: Expr) -> tuple:
            return expression.reduce("add", inner, summed), whole

        def partial(summed: Expr) -> Expr:
            if key(summed) not in self._made:
                order = [*range(len(outer)), *(dim + len(outer) for dim in self._graph.order(self._result))]
                array = self._graph.new_array(self._result, whole, total.dtype, order)
                self._made[key(summed)] = self._graph.add_compute(
                    key(summed)[0], self._arrays, array, self._node.origin
                )
            self._arrays.append(self._made[key(summed)])
            return expression.load(self._arrays[-1].data, at, total.dtype)

        if shifts_squares and (found := self._deviation(term, inner)) and key(found[0]) in self._made:
            x, mean = found
            first = expression.rewrite(x, dict.fromkeys(map(str, inner), 0))
            count, gap = expression.literal(sizes.product(inner.values()), x.dtype), mean - first
            shifted = partial((x - first) * (x - first)) + gap * (count * (gap + 2 * first) - 2 * partial(x))
            element = expression.call("max", shifted, 0)
        else:
            element = partial(term)
        back = dict(zip(map(str, at), [*outer, *output_axes(len(shape))], strict=True))
        return expression.reduce("add", axes, expression.rewrite(element, back))

    def _deviation(self, term: Expr, inner: Mapping[Size, Size]) -> tuple[Expr, Expr] | None:
        """A 16-bit element and a value that stays along ``inner``, if ``term`` is the square of their difference."""
        if term.op != "mul" or term.args[0] is not term.args[1] or term.args[0].op != "sub":
            return None
        x, mean = term.args[0].args
        # An outlier as the first term magnifies the rounding by up to the number of terms. A block has few enough.
        count = sizes.product(inner.values())
        is_short = 0 < count <= _MOST_SHIFTED if sizes.is_static(count) else axes_in(count)
        is_half = x.op == "load" and self._operands[x.value].dtype in dtypes.HALVES
        return (x, mean) if is_half and is_short and not expression.symbols(mean) & set(map(str, inner)) else None


def _reads_each_once(total: Expr, shape: sizes.Shape) -> bool:
    """Whether one operand has an element for each term. Otherwise, as in a matmul, partial sums could outgrow all."""
    axes = {*total.value[1], *(str(axis) for axis, n in zip(output_axes(len(shape)), shape, strict=True) if n != 1)}
    return any(axes <= expression.symbols(load) for load in expression.loads(total))
