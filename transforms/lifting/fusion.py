"""Puts the formula of a statement in the place of the loads of its temporary, in a line of statements."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy

from libnodes import expression
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.dtypes import INTEGERS
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import axes_in
from transforms.lifting.statement import Arrays, Spans, Statement, linear

#: Bounds the time that the C++ compiler spends on one loop.
_MOST_OPERATIONS = 400
#: What an operation costs where most cost 1, and what it costs to move an element to or from memory.
_COSTS = {
    **dict.fromkeys(("literal", "index", "variable", "load", "cast"), 0),
    **dict.fromkeys(("add", "sub", "rounded_mul", "neg", "abs", "max", "min", "select", "conj", "imag"), 1),
    **dict.fromkeys(("less", "less_equal", "equal", "bit_and", "bit_or", "bit_xor", "bit_not"), 1),
    **dict.fromkeys(("div", "sqrt"), 8),
}
_MOVE = 8
#: A single value that costs no more than this is worked out again by each reader, which saves a GPU a kernel.
_REPEATED_VALUE = 24


@dataclass(frozen=True)
class Other:
    """A step of the line that is no statement."""

    step: Any
    reads: set[str]
    writes: set[str]
    #: Whether control may leave the line here, or come back to it.
    jumps: bool = False


Step = Statement | Other


class Fusion:
    """``is_temporary`` says whether the caller never sees an array, and ``is_local`` whether only the line uses it."""

    def __init__(
        self, arrays: Arrays, outer: Spans, is_temporary: Callable[[str], bool], is_local: Callable[[str], bool]
    ) -> None:
        self._arrays, self._outer, self._is_temporary, self._is_local = arrays, outer, is_temporary, is_local

    def __call__(self, steps: Sequence[Step]) -> list[Step]:
        """What computes nothing twice goes first, so that the cost of repeating a whole formula is known."""
        line = list(steps)
        for repeats in (False, True, False):
            at = 0
            while at < len(line):
                at += not (isinstance(line[at], Statement) and self._inline(line, at, repeats))
        return line

    def _inline(self, line: list[Any], at: int, repeats: bool) -> bool:
        made = line[at]
        readers = self._readers(line, at)
        if readers is None:
            return False
        uses = [(line[n], load) for n in readers for load in line[n].loads if load.value == made.array]
        if not self._pays(made, uses, repeats):
            return False
        if any(step.writes & made.reads for step in line[at + 1 : max(readers, default=0)]):
            return False
        fused = {n: self._fused(made, line[n]) for n in readers}
        if not all(fused.values()):
            return False
        for n in reversed(readers):
            line[n : n + 1] = fused[n]
        del line[at]
        return True

    def _readers(self, line: list[Any], at: int) -> list[int] | None:
        """The places of all that read the values of a statement, if those are statements of this line."""
        name = line[at].array
        if not self._is_temporary(name) or not self._replaces(line[at], name, or_updates=True):
            return None
        found, may_jump = [], False
        for n in range(at + 1, len(line)):
            if isinstance(step := line[n], Other):
                may_jump |= step.jumps
            if name in step.reads:
                found.append(n)
            if name in step.writes or (name in step.reads and isinstance(step, Other)):
                if not self._replaces(step, name, or_updates=True):
                    return None
                if not may_jump:
                    return found
                break
        # In a loop, the line's next run could read it.
        first = next(step for step in line if name in step.reads or name in step.writes)
        return found if self._is_local(name) and self._replaces(first, name) else None

    def _replaces(self, step: Step, name: str, or_updates: bool = False) -> bool:
        is_write = isinstance(step, Statement) and step.array == name and (or_updates or name not in step.reads)
        return is_write and step.fills(self._arrays[name].shape)  # type: ignore[union-attr]

    def _pays(self, made: Statement, uses: list[tuple[Statement, Expr]], repeats: bool) -> bool:
        if any(index.op != "index" for _, load in uses for index in load.args):
            return False
        if not uses or made.body.is_constant or (made.body.op == "load" and _is_plain(made.body)):
            return True
        if any(len(made.parts) + len(reader.parts) > _MOST_OPERATIONS for reader, _ in uses):
            return False
        counts = [_evaluations(reader, load) for reader, load in uses]
        if any(part.op == "reduce" for part in made.parts):
            return counts == [1] and not any(part.op == "reduce" for part in uses[0][0].parts)
        if counts == [1]:
            return True
        if not repeats:
            return False
        # Any other operation is slow, or could round in two ways in two places.
        work = sum(
            _COSTS.get(part.op, 1 if part.op == "mul" and part.dtype in INTEGERS else math.inf) for part in made.parts
        )
        if work == math.inf:
            return False
        moving = {axis for axis in made.spans if made.spans[axis] != (0, 0)}
        if not moving:
            return work <= _REPEATED_VALUE
        # Neighbouring elements come from the cache, and so do arrays with fewer dimensions.
        streams = {load.value for load in made.loads if moving <= expression.symbols(load)}
        readers = len({id(reader) for reader, _ in uses})
        stored = work + _MOVE * (len(streams) + 2 + readers)
        return bool(sum(counts) * (work + len(made.loads) / 2) + _MOVE * len(streams) * readers <= stored)

    def _fused(self, made: Statement, reader: Statement) -> list[Statement]:
        """No statements if the reader would overwrite what it then reads."""
        values = {load: made.at([i.value for i in load.args]) for load in reader.loads if load.value == made.array}
        fused = replace(reader, body=expression.replaced(reader.body, values))
        added = {load for value in values.values() for load in expression.loads(value)}
        if not any(fused.overwrites(load, self._outer) for load in added):
            return [fused]
        is_as_large = all(_evaluations(reader, load) == 1 for load in values) and reader.body not in values
        return self._arrays.through_a_temporary(fused) if is_as_large and not reader.is_widened else []


def _is_plain(load: Expr) -> bool:
    return all(index.op == "index" for index in load.args)


def _evaluations(reader: Statement, load: Expr) -> float:
    """How often ``reader`` evaluates ``load`` for each element that it reads."""
    around = {axis for axis in reader.spans if axis.startswith("_i")}
    for part in reader.parts:
        if part.op == "reduce" and load in expression.walk(part):
            around.update(part.value[1])
    for index in (index.value for index in load.args):
        own = {axis for axis in axes_in(index) if reader.spans.get(axis) != (0, 0)}
        if _repeats_nothing(index, own, reader):
            around -= own
    spans = [reader.spans[axis] for axis in around]
    return math.prod(span[1] + 1 if span and sizes.is_static(span[1]) else math.inf for span in spans)


def _repeats_nothing(index: Size, axes: set[str], reader: Statement) -> bool:
    """Whether each point of ``axes`` has a value of ``index`` to itself, unlike those of a sliding window."""
    steps = [found[1] for axis in axes if (found := linear(index, axis))]
    if len(axes) == 1:
        return bool(steps) or isinstance(index, sympy.Mod)
    extents = [span[1] + 1 for axis in axes if (span := reader.spans[axis])]
    return len(axes) == len(steps) == len(extents) == 2 and any(map(sizes.same, steps, reversed(extents)))
