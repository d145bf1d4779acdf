"""Ranks as a grid of several dimensions, in row-major order."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
from dace import symbolic

from libnodes.errors import InputError
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from transforms.multidevice import intervals
from transforms.multidevice.intervals import Interval


def checked(grid: Any) -> tuple[int, ...]:
    if not isinstance(grid, list | tuple) or not all(type(count) is int and count > 0 for count in grid):
        raise InputError(f"`grid` must list how many ranks there are along each dimension, as in [4, 2], not {grid!r}.")
    return tuple(grid)


def coordinates(rank: Size, grid: Sequence[int]) -> list[Size]:
    quotients = (sizes.floor_div(rank, stride) for stride in sizes.dense_strides(grid))
    return [
        sizes.plain(sympy.Mod(q, count) if dim else q)
        for dim, (q, count) in enumerate(zip(quotients, grid, strict=True))
    ]


def all_of(ranks: int, dims: int) -> Iterator[tuple[int, ...]]:
    """Those with more ranks along the first dimensions come first."""
    if dims == 1:
        yield (ranks,)
        return
    for first in (n for n in range(ranks, 0, -1) if ranks % n == 0):
        yield from ((first, *rest) for rest in all_of(ranks // first, dims - 1))


def are_apart(box: Sequence[Interval | None], rank: Size) -> bool:
    """Whether the box provably moves on with each coordinate of some grid, so that no two ranks share an element."""
    own, digits = sizes.symbol("_coordinate"), dict[int, float]()
    for interval in filter(None, box):
        ends = [sympy.sympify(sizes.substitute(end, {rank.name: rank})) for end in interval]
        for part in (part for end in ends for part in end.atoms(sympy.Mod, symbolic.int_floor)):
            inner, count = (part.args[0], part.args[1]) if isinstance(part, sympy.Mod) else (part, sympy.oo)
            top, stride = inner.args if isinstance(inner, symbolic.int_floor) else (inner, sympy.S.One)
            if top == rank and stride.is_Integer and count.is_number:
                first, last = (end.xreplace({part: own}) for end in ends)
                if rank.name not in sizes.names(first, last) and intervals.are_apart((first, last), own.name):
                    digits[int(stride)] = int(count) if count.is_Integer else math.inf
    reached: float = 1
    while digits.get(reached, 1) > 1:  # type: ignore[call-overload]
        reached *= digits[reached]  # type: ignore[index]
    return reached == math.inf
