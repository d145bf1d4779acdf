"""Writes the shortest reductions, such as an interpolation's, as plain arithmetic."""

import functools
import itertools

from libnodes import expression
from libnodes.codegen.shares import reductions_in
from libnodes.expression import Expr
from libnodes.formulas import sizes

#: Reductions of no more terms are written out, and no more results of a GPU's thread are reduced side by side.
FEW = 4


def written_out(formula: Expr) -> Expr:
    for node in reductions_in(formula):
        op, axes, extents = node.value
        if sizes.is_static(*extents) and sizes.product(extents) <= FEW and reductions_in(node) == [node]:
            points = (dict(zip(axes, point, strict=True)) for point in itertools.product(*map(range, extents)))
            terms = (expression.rewrite(node.args[0], point) for point in points)
            total = functools.reduce(functools.partial(expression.call, op), terms, expression.identity(op, node.dtype))
            formula = expression.replaced(formula, {node: total})
    return formula
