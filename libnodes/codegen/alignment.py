"""Finds what the lanes of a GPU's thread have in common, given that the first is at a multiple of their number."""

import sympy
from dace import symbolic

from libnodes import expression
from libnodes.codegen.pieces import is_comparison, turning_point
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size

#: The position of a thread's first lane.
LEAD = sizes.symbol("_lead")


def with_lead(formula: Expr, axis: Size, lanes: int) -> Expr:
    """``formula`` with :data:`LEAD` for ``axis`` in the divisions and comparisons that are the same in all lanes.

    The loads behind a reshape, a concatenation or a pad can then move 16 bytes at a time.
    """
    name = str(axis)

    def is_multiple(size: Size) -> bool:
        terms = sympy.Add.make_args(sympy.expand(size))
        return name not in sizes.names(*terms) and all(term.as_coeff_Mul()[0] % lanes == 0 for term in terms)

    def quotient(a: Size, b: Size) -> Size:
        is_shared = b.is_nonnegative and is_multiple(b) and is_multiple(a - axis)
        return symbolic.int_floor(sizes.substitute(a, {name: LEAD}) if is_shared else a, b)

    moving = (part for part in expression.walk(formula) if part.op == "index" and name in sizes.names(part.value))
    divided = {
        part: expression.index(sizes.substitute(part.value, {name: axis}).replace(symbolic.int_floor, quotient))
        for part in moving
    }
    formula = expression.replaced(formula, divided)
    compared = {
        part: expression.rewrite(part, {name: LEAD})
        for part in filter(is_comparison, expression.walk(formula))
        if (turn := turning_point(part, axis)) and is_multiple(turn[0])
    }
    return expression.replaced(formula, compared)
