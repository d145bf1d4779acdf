"""What a node's ``gradient`` builds with."""

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from dace.sdfg import nodes

from libnodes import expression
from libnodes.expression import Expr, cast, index
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operand, Operands, places
from libnodes.gradients.derivatives import Reversal, Term
from libnodes.gradients.transposition import over_result, solved


class Backward:
    """Adds operators to the backward pass. They may read the operands and the result of the node being reversed.

    :class:`libnodes.nodes.staged.Stages` supplies the three methods that make nodes.
    """

    #: The connectors whose gradient is needed.
    wanted: Collection[str] = ()
    #: The 16-bit float type in which the device's fused backward kernels may compute, if it has any.
    fused_dtype: str | None = None

    def add(self, node: nodes.LibraryNode, inputs: Mapping[str, Operand], shape: Sequence[Size], dtype: str) -> Operand:
        """A temporary that holds the result of ``node``."""
        raise NotImplementedError

    def compute(self, shape: Sequence[Size], element: Callable[..., Expr], dtype: str | None = None) -> Operand:
        """A temporary whose element at each index is ``element(*index)``."""
        raise NotImplementedError

    def scatter_add(self, start: Operand, offsets: Operand, updates: Operand, counts: Sequence[Size]) -> Operand:
        """``start`` plus each of ``updates`` at its row-major offset. ``counts`` are the rows and their length."""
        raise NotImplementedError

    def whole(self, x: Operand) -> Expr:
        """``x`` as a gradient."""
        return x[places(x.shape)]

    def through(self, formula: Expr, operands: Operands, dy: Operand, is_result: bool = False) -> dict[str, Expr]:
        """The gradients of the wanted operands of ``formula``, whose own gradient is ``dy``.

        ``is_result`` says that the node's result holds the formula's values, so that they need not be computed again.
        """
        # The result may be stored rounded, and then no longer tells which element was the largest.
        is_known = is_result and formula.op != "load" and not is_extreme(formula)
        known = {formula: self.whole(operands[RESULT])} if is_known else {}

        def recalled(value: Expr) -> Expr:
            return expression.replaced(value, known)

        def keep(value: Expr) -> Expr:
            value = recalled(value)
            return value if value.op == "load" else self.whole(self.compute(dy.shape, lambda *at: value))

        reversal, found = Reversal(self.wanted, keep), dict[str, Expr]()
        for term in reversal.terms(formula, cast(self.whole(dy), formula.dtype)):
            term = term.mapped(recalled)
            inside = set(expression.walk(term.weight))
            known |= {part: keep(part) for part in outermost_reductions(formula) if part in inside}
            term = over_result(term.mapped(recalled), dy.shape, reversal.new_axis)
            x = operands[term.load.value]
            gathered = solved(term, x.shape, reversal.new_axis)
            share = self._scattered(term, x) if gathered is None else self._summed(gathered, x)
            found[x.connector] = found[x.connector] + share if x.connector in found else share
        return found

    def _summed(self, term: Term, x: Operand) -> Expr:
        """Factors that all summands share come out of the sum, which other operands can then often use too."""
        if not term.axes:
            return term.guarded(term.weight)
        summand, outside = term.guarded(term.weight), []
        if not term.guards:
            names = set(map(str, term.axes))
            factors = _factors(summand)
            outside = [factor for factor in factors if not expression.symbols(factor) & names]
            inside = [factor for factor in factors if factor not in outside]
            summand = functools.reduce(operator.mul, inside or [expression.literal(1, summand.dtype)])
        total = self.compute(x.shape, lambda *at: expression.reduce("add", term.axes, summand))
        return functools.reduce(operator.mul, outside, self.whole(total))

    def _scattered(self, term: Term, x: Operand) -> Expr:
        """Axes that run over a dimension of ``x`` never meet at one element, and so run in parallel."""
        pairs = enumerate(zip(term.load.args, x.shape, strict=True))
        own = {d: i.value for d, (i, n) in pairs if i.op == "index" and sizes.same(term.axes.get(i.value, -1), n)}
        rows = list(dict.fromkeys(own.values()))
        order = [*rows, *(axis for axis in term.axes if axis not in rows)]
        # A point that a guard leaves out adds zero to the first element of its row, which must exist.
        shape = [n if dim in own else sizes.maximum(n, 1) for dim, n in enumerate(x.shape)]
        strides = sizes.dense_strides(shape)
        offset = sizes.position(shape, term.load.args)
        first = index(sum(axis * strides[dim] for dim, axis in own.items()))

        def stored(value: Expr) -> Operand:
            extents = [term.axes[axis] for axis in order]
            return self.compute(
                extents, lambda *at: expression.rewrite(value, dict(zip(map(str, order), at, strict=True)))
            )

        counts = [sizes.product(term.axes[axis] for axis in part) for part in (rows, order[len(rows) :])]
        zeros = self.compute(shape, lambda *at: expression.literal(0, dtypes.widened(x.dtype)))
        offsets, updates = stored(term.guarded(offset, first)), stored(term.guarded(term.weight))
        return self.scatter_add(zeros, offsets, updates, counts)[places(x.shape)]


def is_extreme(value: Expr) -> bool:
    return value.op == "reduce" and value.value[0] in ("max", "min")


def _factors(value: Expr) -> list[Expr]:
    if value.op == "neg":
        return [expression.literal(-1, value.dtype), *_factors(value.args[0])]
    return [factor for arg in value.args for factor in _factors(arg)] if value.op == "mul" else [value]


def outermost_reductions(formula: Expr) -> Iterator[Expr]:
    """Those that are computed for each element of the result, whatever the data."""
    reached = {formula}
    for part in reversed(expression.walk(formula)):
        if part in reached and part.op == "reduce":
            yield part
        elif part in reached:
            reached.update(part.args[:1] if part.op in ("select", "check") else part.args)
