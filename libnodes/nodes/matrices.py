"""Determinants and inverses of a batch of square matrices.

Their formulas are Leibniz's and Cramer's, which say what they mean and how they split, but take exponential time.
What runs is Gaussian elimination with partial pivoting, in float64.
"""

import dataclasses
import sys
from collections.abc import Callable, Sequence

import dace.library
from dace import properties

from libnodes import expression
from libnodes.expression import Expr, call, cast, equal, index, select
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import IterationSpace, Operand, Operands, output_axes, reduction_axes
from libnodes.gradients.backward import Backward
from libnodes.nodes.routine import START, Routine
from libnodes.nodes.staged import DATA, Function, Stages, in_stages


def _leibniz(n: Size, element: Callable[[Size, Expr], Expr]) -> Expr:
    """The determinant of a matrix. The digits of ``choice`` pick a column for each row; a repeat has the sign 0."""
    choice, i, j = reduction_axes(3)

    def column(row: Size) -> Expr:
        return index(choice) // call("pow", n, row) % n

    sign = expression.reduce("mul", {i: n, j: n}, select(index(i) < j, call("sign", column(j) - column(i)), 1))
    term = expression.reduce("mul", {i: n}, element(i, column(i)))
    return expression.reduce("add", {choice: n**n}, cast(sign, term.dtype) * term)


class _Elimination:
    """The stages that make the matrices ``x`` triangular. With ``solves``, the identity stands to their right."""

    def __init__(self, s: Backward, x: Operand, solves: bool) -> None:
        self._s, self._x, self._batch, self._n = s, x, x.shape[:-2], x.shape[-1]
        self._count, self._width = sizes.product(self._batch), self._n * (2 if solves else 1)
        shape = (*x.shape[:-1], self._width)

        def augmented(*at: Size) -> Expr:
            return select(index(at[-1]) < self._n, x[at], cast(equal(at[-2] + self._n, at[-1]), x[at].dtype))

        start = s.compute(shape, augmented) if solves else x
        self._upper = s.add(Routine("eliminate", [self._count, self._n, self._width]), {START: start}, shape, "float64")

    def has_zero_pivot(self, at: Sequence[Size]) -> Expr:
        (i,) = reduction_axes(1)
        return expression.reduce("add", {i: self._n}, cast(equal(self._upper[*at, i, i], 0), "int64")) > 0

    def pivots(self) -> Operand:
        """The product of those that are not zero, with the shape of the determinants."""
        routine = Routine("multiply_pivots", [self._count, self._n, self._width])
        return self._s.add(routine, {"_x": self._upper}, self._batch or (1,), "float64")

    def solution(self) -> Operand:
        """The adjugates divided by :meth:`pivots`. Where no pivot is zero, that is the inverse."""
        routine = Routine("substitute", [self._count * self._n, self._n])
        return self._s.add(routine, {"_x": self._upper}, self._x.shape, "float64")


@properties.make_properties
class _OnMatrices(Function):
    folds = False

    def space(self, state: dace.SDFGState) -> IterationSpace:
        """Leaves out the sum over permutations, which is neither the cost of this node nor a way to split it."""
        space = super().space(state)
        return dataclasses.replace(space, axes=tuple(axis for axis in space.axes if not axis.reduces))


@dace.library.node
class Determinant(_OnMatrices):
    """The determinant of each matrix in the last two dimensions of ``_data``. That of a lone one has the shape [1]."""

    implementations = in_stages("Determinant")

    def define(self, operands: Operands) -> Expr:
        x = operands[DATA]
        at = output_axes(len(x.shape) - 2)
        return _leibniz(x.shape[-1], lambda row, column: x[*at, row, column])

    def stages(self, operands: Operands, s: Stages) -> None:
        x = operands[DATA]
        elimination = _Elimination(s, x, solves=False)
        pivots = elimination.pivots()
        s.finish(lambda *at: select(elimination.has_zero_pivot(at[: len(x.shape) - 2]), 0, pivots[at]))

    def gradient(self, operands: Operands, dy: Operand, s: Backward) -> dict[str, Expr]:
        """``dy`` times the cofactors, which a singular matrix has too."""
        elimination = _Elimination(s, operands[DATA], solves=True)
        pivots, solution = elimination.pivots(), elimination.solution()
        *batch, row, column = output_axes(len(solution.shape))
        matrix = tuple(batch) or (0,)
        return {DATA: pivots[matrix] * solution[*batch, column, row] * cast(dy[matrix], "float64")}


@dace.library.node
class Inverse(_OnMatrices):
    """The inverse of each matrix in the last two dimensions of ``_data``. The run fails if one is singular."""

    implementations = in_stages("Inverse")

    def _unless(self, is_singular: Expr, value: Expr) -> Expr:
        return expression.check(~is_singular, value, f"A matrix in {self.origin!r} is singular, so it has no inverse")

    def define(self, operands: Operands) -> Expr:
        x = operands[DATA]
        *at, i, j = output_axes(len(x.shape))

        def replaced(row: Size, column: Expr) -> Expr:
            value = x[*at, row, column]
            return select(equal(row, j), cast(equal(column, i), value.dtype), value)

        determinant = _leibniz(x.shape[-1], lambda row, column: x[*at, row, column])
        return self._unless(equal(determinant, 0), _leibniz(x.shape[-1], replaced) / determinant)

    def stages(self, operands: Operands, s: Stages) -> None:
        x = operands[DATA]
        *batch, n, _ = x.shape
        elimination = _Elimination(s, x, solves=True)
        inverse = elimination.solution()

        def is_singular(*at: Size) -> Expr:
            # Rounding seldom leaves a pivot of exactly zero. So this also asks whether errors of that size in the
            # elements could change the determinant by all of its value, which no scale of a row or column affects.
            at, (i, j) = at[:-2], reduction_axes(2)
            terms = call("abs", cast(x[*at, i, j], "float64") * inverse[*at, j, i])
            sensitivity = expression.reduce("add", {i: n, j: n}, terms)
            return elimination.has_zero_pivot(at) | (sensitivity * n * sys.float_info.epsilon >= 1)

        singular = s.compute([*batch, 1, 1], is_singular)
        s.finish(lambda *at: self._unless(singular[*at[:-2], 0, 0], inverse[at]))

    def gradient(self, operands: Operands, dy: Operand, s: Backward) -> dict[str, Expr]:
        """``-y.T @ dy @ y.T``, where ``y`` is the inverse."""
        x, (k,) = operands[DATA], reduction_axes(1)
        y = s.add(Inverse(self.origin), {DATA: x}, x.shape, "float64")

        def total(term: Expr) -> Expr:
            return expression.reduce("add", {k: x.shape[-1]}, term)

        left = s.compute(x.shape, lambda *at: total(y[*at[:-2], k, at[-2]] * cast(dy[*at[:-2], k, at[-1]], "float64")))
        *batch, row, column = output_axes(len(x.shape))
        return {DATA: -total(left[*batch, row, k] * y[*batch, column, k])}
