"""Gives the threads of a device a share of each long reduction."""

from collections.abc import Iterator
from dataclasses import replace

import dace

from libnodes import expression
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import axes_in, output_axes
from transforms.lifting.call_libraries import matmuls
from transforms.lifting.passes import StatementPass, statements_of
from transforms.lifting.reader import Reader
from transforms.lifting.statement import Arrays, Statement, new_axes, outermost_reductions
from transforms.lifting.writer import Writer

#: The terms of one partial result: along rows, and down columns.
_ALONG, _DOWN = 4096, 128
#: So many results leave most threads idle.
_FEW = 64


class SplitReductions(StatementPass):
    """Reduces blocks of a fixed length first, where there are too few results to keep a device busy.

    The order of the terms does not depend on the number of threads. A reduction whose length changes from one
    iteration of a loop to the next is left whole.
    """

    def rewrite(self, sdfg: dace.SDFG) -> int:
        reader = Reader(sdfg)
        writer, count = Writer(sdfg, reader.arrays), 0
        for state, statement in statements_of(reader):
            scope = reader.scope_of(state)
            changing = {*scope.spans, *scope.assigned}
            if not any(matmuls(statement)) and len(found := list(_split(statement, reader.arrays, changing))) > 1:
                writer.replace(state, found, scope.spans)
                count += 1
        return count


def _split(statement: Statement, arrays: Arrays, changing: set[str]) -> Iterator[Statement]:
    axes = map(str, output_axes(len(statement.extents)))
    results, totals = {a: n for a, n in zip(axes, statement.extents, strict=True) if n != 1}, {}
    for total in outermost_reductions(statement.body):
        op, inner, lengths = total.value
        own = {axis: extent for axis, extent in results.items() if axis in expression.symbols(total)}
        if not (terms := _terms(total, own)) or any(axes_in(n) or sizes.names(n) & changing for n in lengths):
            continue
        if sizes.is_static(*lengths) and sizes.product(lengths) <= 2 * terms:
            continue
        counts, shares, moved = dict[Size, Size](), dict[Size, Size](), dict[str, Size]()
        for n, (axis, length) in enumerate(zip(inner, lengths, strict=True)):
            step = sizes.maximum(sizes.floor_div(terms, sizes.maximum(sizes.product(lengths[n + 1 :]), 1)), 1)
            shares[axis] = length
            if not (sizes.is_static(step, length) and length <= step):
                (block,) = new_axes(1)
                counts[str(block)], shares[axis] = (
                    sizes.ceil_div(length, step),
                    sizes.minimum(step, length - block * step),
                )
                moved[axis] = block * step + sizes.symbol(axis)
        share = expression.reduce(op, shares, expression.rewrite(total.args[0], moved))
        made, partial = arrays.stored(statement.array, share, counts | own if terms == _DOWN else own | counts)
        yield made
        totals[total] = expression.reduce(op, counts, partial)
    yield replace(statement, body=expression.replaced(statement.body, totals))


def _terms(total: Expr, results: dict[str, Size]) -> int:
    """How many terms each partial result gets. 0 if the results alone are enough."""
    largest = max(expression.loads(total), key=lambda load: len(expression.symbols(load)), default=total)
    if len(results) == 1 and largest.op == "load" and min(results) in expression.symbols(largest.args[-1]):
        return _DOWN
    count = sizes.product(results.values())
    return _ALONG if sizes.is_static(count) and count <= _FEW else 0
