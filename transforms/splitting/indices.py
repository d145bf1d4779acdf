"""How the indices of a statement follow one of its axes, and the pieces in which they all follow it evenly."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import sympy

from libnodes import expression
from libnodes.codegen.nests import certain_loads
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import axes_in, output_axes
from transforms.lifting.statement import Arrays, Spans, Statement, linear
from transforms.multidevice.intervals import static_difference

#: The most rows in a halo, and at each end of a statement that is cut into pieces.
NEAR = 8


def rising(index: Expr, axis: str) -> tuple[Size, int] | None:
    """The first value and the step of an index that rises evenly with ``axis``, and with no other."""
    if index.op != "index" or axes_in(index.value) != {axis}:
        return None
    found = linear(index.value, axis)
    return found if found and sizes.is_static(found[1]) and found[1] > 0 else None


def is_fixed(index: Expr) -> bool:
    return index.op == "index" and not axes_in(index.value)


def is_near(row: Size, other: Size) -> bool:
    distance = static_difference(row, other)
    return distance is not None and abs(distance) <= NEAR


def unwrapped(index: Expr, axis: str, extent: Size) -> tuple[Expr, int, int]:
    """A periodic ``index`` as it is away from the ends of ``axis``, and how many values at each end that leaves out."""
    before = after = 0
    value = index.value
    for wrap in value.atoms(sympy.Mod) if index.op == "index" and axis in sizes.names(value) else ():
        position, period = map(sizes.plain, wrap.args)
        excess = static_difference(extent, period)
        for turns in (0, 1, -1) if excess is not None and abs(excess) <= NEAR else ():
            shift = static_difference(position - turns * period, sizes.symbol(axis))
            if shift is not None and abs(shift) <= NEAR:
                value = value.xreplace({wrap: sizes.symbol(axis) + shift})
                before, after = max(before, -shift), max(after, shift + excess)  # type: ignore[operator]
                break
    return index if value is index.value else expression.index(value), before, after


@dataclass(frozen=True)
class Piece:
    """A part of a statement. One of a single row happens only if ``exists`` is positive."""

    statement: Statement
    exists: Size = 1

    @property
    def facts(self) -> Spans:
        """The least value of a size for which the piece happens. That shows its row to lie inside the arrays."""
        name, *others = sizes.names(self.exists) or [""]
        found = linear(self.exists, name) if name and not others else None
        return {name: (1 - found[0], sizes.symbol(name))} if found and found[1] == 1 else {}


def with_rolled_copies(statement: Statement, arrays: Arrays) -> list[Statement]:
    """Stores first what a reduction loads at a periodic index, since only a result's ends can be cut off."""
    made, copies, spans, certain = [], {}, statement.spans, certain_loads(statement.body)
    for load in statement.loads:
        if load not in certain or any(index.op != "index" for index in load.args):
            continue
        own = [(axis, spans[axis]) for index in load.args for axis in sorted(axes_in(index.value))]
        extents = {axis: span[1] + 1 for axis, span in own if span and not axes_in(span[1])}
        wraps = (unwrapped(i, axis, extents[axis])[1:] for i in load.args for axis in extents if axis.startswith("_r"))
        if len(extents) == len(own) <= len(load.args) and any(map(any, wraps)):
            copy, copies[load] = arrays.stored("rolled", load, extents)
            made.append(copy)
    return [*made, replace(statement, body=expression.replaced(statement.body, copies))]


def pieces(statement: Statement, dim: int, dims: Mapping[str, int], arrays: Arrays) -> Iterator[Piece]:
    """Cuts off the rows along ``dim`` in which a load wraps around its array's split dimension, or may leave it."""
    axis, extent = str(output_axes(dim + 1)[dim]), statement.extents[dim]
    certain, inner, before, after = certain_loads(statement.body), dict[Expr, Expr](), 0, 0
    for load in (load for load in statement.loads if load.value in dims and extent != 1):
        at = dims[load.value]
        index, left, right = unwrapped(load.args[at], axis, extent)
        if not (found := rising(index, axis)):
            continue
        if load not in certain and found[1] == 1 and sizes.is_static(found[0]):
            overshoot = static_difference(found[0] + extent, arrays[load.value].shape[at]) or 0
            left, right = max(left, -found[0]), max(right, overshoot)
        if max(left, right) <= 2 * NEAR:
            inner[load.args[at]], before, after = index, max(before, left), max(after, right)

    def moved(body: Expr, value: Size, count: Size) -> Statement:
        extents = (*statement.extents[:dim], sizes.plain(count), *statement.extents[dim + 1 :])
        return Statement(
            expression.rewrite(statement.target, {axis: value}), extents, expression.rewrite(body, {axis: value})
        )

    body = expression.replaced(statement.body, inner)
    if not before and not after:
        yield Piece(replace(statement, body=body))
        return
    count = extent - before - after
    yield Piece(moved(body, before + (sizes.symbol(axis) if count != 1 else 0), count))
    yield from (Piece(moved(statement.body, row, 1), extent - row) for row in range(before))
    yield from (Piece(moved(statement.body, extent - 1 - row, 1), extent - row - before) for row in range(after))
