"""Finds what the lanes of a GPU's thread have in common, given that the first is at a multiple of their number."""

import functools
import math
from typing import Any

import dace
import sympy
from dace import symbolic
from dace.sdfg.utils import get_view_edge

from libnodes import expression
from libnodes.codegen.pieces import is_comparison, turning_point
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.operator import is_constant

#: The position of a thread's first lane.
LEAD = sizes.symbol("_lead")
#: The most bytes that a thread moves at once.
WORD = 16


@functools.lru_cache(1 << 12)
def known_factor(size: Size) -> int:
    """The greatest power of two, up to :data:`WORD`, that divides ``size`` for all values of its symbols."""
    factors = (term.as_coeff_Mul()[0] for term in sympy.Add.make_args(sympy.expand(size)))
    return math.gcd(WORD, *(int(factor) if factor.is_Integer else 1 for factor in factors))


def start_alignment(state: dace.SDFGState, edge: Any, reads: bool) -> int:
    """Bytes that divide the address of the first element of the memlet, going by its array's ``alignment``."""
    path = state.memlet_path(edge)
    access = path[0].src if reads else path[-1].dst
    if not isinstance(access, dace.nodes.AccessNode) or access.data != edge.data.data:
        return 1
    desc = access.desc(state.sdfg)
    if not isinstance(desc, dace.data.Array) or desc.start_offset or any(offset != 0 for offset in desc.offset):
        return 1
    start = sum(
        sizes.plain(first) * sizes.plain(s) for (first, _, _), s in zip(edge.data.subset, desc.strides, strict=True)
    )
    if isinstance(desc, dace.data.View):
        shown = get_view_edge(state, access)
        base = start_alignment(state, shown, shown.dst is access) if shown else 1
    else:  # an argument lies where the caller put it
        base = max(desc.alignment, 1) if state.sdfg.parent is None and (desc.transient or is_constant(desc)) else 1
    return math.gcd(base, known_factor(start * desc.dtype.bytes))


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
