"""Runs several gapless rows as one on a CPU, where a single one would end in the middle of a vector."""

import math

from libnodes import expression
from libnodes.codegen.emit import Pinned
from libnodes.codegen.merging import merge_loops
from libnodes.codegen.vectors import Span, VectorEmitter
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import Operand, Operands

#: The bytes in the widest vector.
_LANES = 64
#: The elements that run as one row, if anything has to be repeated for them.
_SHORTEST, _LONGEST = 256, 1024
_RUN = sizes.symbol("_run")


def is_narrow(width: Size) -> bool:
    return sizes.is_static(width) and 0 < width < math.lcm(width, _LANES) <= _LONGEST


def joined_rows(
    target: Expr, formula: Expr, along: tuple[Size, Size], across: Span, operands: Operands, pinned: Pinned
) -> list[str] | None:
    """The code that stores the rows ``across``, or None if they cannot or need not be joined.

    What depends on the place in a row alone, such as a channel's scale, is first written out for several rows.
    """
    (axis, width), (row, top, bottom) = along, across
    parts = _alike_in_all_rows(formula, str(axis), str(row))
    if parts and not is_narrow(width):
        return None
    length = sizes.ceil_div(_SHORTEST, period := math.lcm(width, _LANES)) * period if parts else 0
    copies = {part: Operand(f"_repeated{n}", part.dtype, (length,), (1,)) for n, part in enumerate(parts)}
    plain = expression.replaced(formula, {part: copy[(0,)] for part, copy in copies.items()})
    operands = {**operands, **{copy.connector: copy for copy in copies.values()}}
    if not (gone := merge_loops(plain, target, {row: 1, axis: width}, operands)):
        return None
    plain = expression.replaced(plain, {copy[(0,)]: copy[(axis - _RUN,)] for copy in copies.values()})
    emitter, count = VectorEmitter(operands, pinned, {}), sizes.to_cpp(width)
    first, stop = f"{top} * {count}", f"{bottom} * {count}"
    for part, copy in copies.items():
        emitter.lines.append(f"{dtypes.to_cpp(part.dtype)} {copy.connector}[{length}];")
        emitter.fill(f"{copy.connector}[{axis}]", part, (axis, "0", count))
        emitter.lines.append(f"shoal::repeat({copy.connector}, {count}, {stop} - {first});")
    if copies:
        emitter.lines.append(f"for (int64_t {_RUN} = {first}; {_RUN} < {stop}; {_RUN} += {length})")
        first, stop = str(_RUN), f"shoal::op::min<int64_t>({_RUN} + {length}, {stop})"
    emitter.row(expression.rewrite(target, gone), expression.rewrite(plain, gone), axis, first, stop)
    return emitter.lines


def _alike_in_all_rows(formula: Expr, axis: str, row: str) -> list[Expr]:
    """Its largest values that vary along ``axis`` but not from row to row, of those that it always needs."""
    found, reached = [], {formula}
    for part in (part for part in reversed(expression.walk(formula)) if part in reached):
        names = expression.symbols(part)
        if axis in names and row not in names and part.op != "index":
            found.append(part)
        elif row in names:
            reached.update(part.args[:1] if part.op in ("select", "check") else part.args)
    return found
