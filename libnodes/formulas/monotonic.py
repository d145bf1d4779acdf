"""The values that an index takes over a box of axes, for indices that never fall as an axis grows."""

from collections.abc import Collection, Mapping

import sympy
from dace import symbolic

from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size


def never_falls(position: Size, axes: Collection[str]) -> bool:
    """Whether ``position`` provably grows or stays the same with each of ``axes``."""
    if sizes.names(position).isdisjoint(axes) or position.is_Symbol:
        return True
    moving = [arg for arg in position.args if not sizes.names(arg).isdisjoint(axes)]
    if position.is_Mul or isinstance(position, symbolic.int_floor):
        factors = [arg for arg in position.args if arg not in moving]
        is_scaled = len(moving) == 1 and (position.is_Mul or moving[0] == position.args[0])
        return is_scaled and is_natural(sizes.product(factors)) and never_falls(moving[0], axes)
    return isinstance(position, sympy.Add | sympy.Min | sympy.Max) and all(never_falls(arg, axes) for arg in moving)


def span(position: Size, extents: Mapping[str, Size]) -> tuple[Size, Size] | None:
    """The least and the greatest value of ``position`` while each axis runs from 0 to before its extent, if known."""
    own = {axis: extent for axis, extent in extents.items() if axis in sizes.names(position)}
    if not never_falls(position, own) or not sizes.names(*own.values()).isdisjoint(extents):
        return None
    ends = (dict.fromkeys(own, 0), {axis: extent - 1 for axis, extent in own.items()})
    first, last = (sizes.plain(sympy.expand(sizes.substitute(position, end))) for end in ends)
    return first, last


def stays_below(position: Size, extents: Mapping[str, Size], limit: Size) -> bool:
    """Whether ``position`` provably lies in ``0 <= position < limit`` throughout."""
    if (found := span(position, extents)) is None:
        return False
    return is_natural(found[0]) and (sizes.same(found[1] + 1, limit) or is_natural(limit - 1 - found[1]))


def is_natural(size: Size) -> bool:
    return bool(sympy.expand(size).is_nonnegative)
