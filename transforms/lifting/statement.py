"""A statement gives each element of a box of an array the value of a formula, all at once."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import sympy

from libnodes import expression
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Shape, Size
from libnodes.formulas.space import axes_in, output_axes, places, reduction_axes, size_symbols
from transforms.multidevice import intervals
from transforms.multidevice.intervals import Interval

#: The first and the last value of each variable, outermost first. Those of one may depend on the ones before it.
Spans = Mapping[str, Interval | None]

#: The bounds of a longer index, as a reshape gives, could take minutes to work out.
_LONGEST_SWEPT = 40
_numbers = itertools.count()


class UnliftableError(Exception):
    """No statements say what this part of a program does, so it stays as it is."""


@dataclass(frozen=True)
class Statement:
    """``target`` is a load whose index in each dimension rises evenly with that dimension's axis, over ``extents``.

    ``body`` has the target's type, and its loads name arrays. It reads no element that another point writes.
    """

    target: Expr
    extents: Shape
    body: Expr
    #: Whether it may write back the old value where the program wrote nothing, and so perhaps outside the array.
    is_widened: bool = False

    @property
    def array(self) -> str:
        return str(self.target.value)

    @functools.cached_property
    def parts(self) -> list[Expr]:
        return expression.walk(self.body)

    @functools.cached_property
    def loads(self) -> list[Expr]:
        return [part for part in self.parts if part.op == "load"]

    @functools.cached_property
    def reads(self) -> set[str]:
        """The names of arrays and of symbols."""
        symbols = size_symbols(self.body) | size_symbols(self.target) | sizes.names(*self.extents)
        return symbols | {load.value for load in self.loads}

    @property
    def writes(self) -> set[str]:
        return {self.array}

    @functools.cached_property
    def spans(self) -> dict[str, Interval | None]:
        """Those of its own axes and of its reductions'."""
        found: dict[str, Interval | None] = {
            str(axis): (0, extent - 1)
            for axis, extent in zip(output_axes(len(self.extents)), self.extents, strict=True)
        }
        for part in reversed(self.parts):
            for axis, extent in zip(*part.value[1:], strict=True) if part.op == "reduce" else ():
                found[axis] = (0, extent - 1) if found.get(axis, (0, extent - 1)) == (0, extent - 1) else None
        return found

    def fills(self, shape: Shape) -> bool:
        """Whether it writes all of an array of that shape."""
        return tuple(i.value for i in self.target.args) == places(shape) and sizes.same_shape(self.extents, shape)

    def at(self, indices: Sequence[Size]) -> Expr:
        """The body where the axes have these values."""
        pairs = zip(output_axes(len(indices)), indices, self.extents, strict=True)
        moved = {str(axis): value for axis, value, extent in pairs if axis != value and extent != 1}
        return expression.rewrite(self.body, moved) if moved else self.body

    def overwrites(self, load: Expr, outer: Spans) -> bool:
        """Whether one point may write what ``load`` reads at another."""
        if load.value != self.array:
            return False
        pairs = zip(self.target.args, load.args, self.extents, strict=True)
        is_own = all(extent == 1 or is_same(mine, other) for mine, other, extent in pairs)
        return not is_own and not are_apart(self.target, self.spans, load, self.spans, outer)


@dataclass(frozen=True)
class Temporary:
    shape: Shape
    dtype: str


@dataclass
class Arrays:
    """The shape and the type of each array that statements name. The ``new`` ones are not in the graph yet."""

    known: Mapping[str, Temporary]
    new: dict[str, Temporary] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Temporary:
        return self.new.get(name) or self.known[name]

    def add(self, like: str, shape: Shape, dtype: str) -> Expr:
        """The element of a new array at the axes of a statement that fills it."""
        name = f"{like.partition(':')[0]}:{next(_numbers)}"
        self.new[name] = Temporary(shape or (1,), dtype)
        return expression.load(name, places(shape or (1,)), dtype)

    def stored(self, like: str, value: Expr, axes: Mapping[str, Size]) -> tuple[Statement, Expr]:
        """The statement that fills a new array with ``value`` over the extents of ``axes``, and the load for it."""
        shape = tuple(axes.values()) or (1,)
        target = self.add(like, shape, value.dtype)
        body = expression.rewrite(value, dict(zip(axes, places(shape), strict=False)))
        return Statement(target, shape, body), expression.load(
            target.value, map(sizes.symbol, axes) if axes else [0], value.dtype
        )

    def through_a_temporary(self, statement: Statement) -> list[Statement]:
        axes = zip(map(str, output_axes(len(statement.extents))), statement.extents, strict=True)
        made, load = self.stored(statement.array, statement.body, {axis: n for axis, n in axes if n != 1})
        return [made, replace(statement, body=load)]


def new_axes(count: int) -> list[Size]:
    """Axes for a reduction, which no other has. So one formula can go inside another."""
    return [reduction_axes(1, next(_numbers))[0] for _ in range(count)]


def new_variable() -> Size:
    return sympy.Symbol(f"_v{next(_numbers)}", integer=True)


def with_axes(body: Expr, names: Mapping[str, Size]) -> Expr:
    """``body`` with other names for the axes of its reductions."""
    done: dict[Expr, Expr] = {}
    for part in expression.walk(body := expression.rewrite(body, names)):
        value = part.value
        if part.op == "reduce":
            value = (value[0], tuple(str(names.get(axis, axis)) for axis in value[1]), value[2])
        done[part] = Expr(part.op, tuple(done[arg] for arg in part.args), part.dtype, value)
    return done[body]


def reduced_axes(body: Expr) -> list[str]:
    """Outermost first."""
    parts = reversed(expression.walk(body))
    return list(dict.fromkeys(axis for part in parts if part.op == "reduce" for axis in part.value[1]))


def outermost_reductions(body: Expr) -> list[Expr]:
    """Those that are evaluated in any case."""
    reached = [body]
    for part in reached:
        args = () if part.op == "reduce" else part.args[:1] if part.op in ("select", "check") else part.args
        reached += [arg for arg in args if arg not in reached]
    return [part for part in reached if part.op == "reduce"]


def linear(index: Size, name: str) -> tuple[Size, Size] | None:
    """The value of ``index`` where the symbol ``name`` is 0, and its step, if it has one."""
    if name not in sizes.names(index):
        return index, 0
    symbol = next(symbol for symbol in index.free_symbols if symbol.name == name)
    step = sympy.expand(index).coeff(symbol)
    first = sympy.expand(index - step * symbol)
    return None if name in sizes.names(step, first) else (sizes.plain(first), sizes.plain(step))


def is_same(a: Expr, b: Expr) -> bool:
    return a is b or (a.op == b.op == "index" and sizes.same(a.value, b.value))


def swept(index: Size, spans: Spans) -> Interval | None:
    found: Interval | None = (index, index)
    for name, span in reversed(list(spans.items())):
        if found and name in sizes.names(*found) and max(map(sizes.length, found)) > _LONGEST_SWEPT:
            return None
        found = intervals.sweep(found, name, span, frozenset())
    return found


def is_natural(value: Size, spans: Spans) -> bool:
    """Whether ``value`` is provably not negative wherever the variables of ``spans`` have values."""
    if sizes.length(value) > _LONGEST_SWEPT:
        return False
    if sizes.is_static(value := sizes.plain(sympy.expand(value))):
        return bool(value >= 0)
    if value.is_nonnegative:
        return True
    *outer, name = spans or [""]
    found = swept(value, {name: spans[name]}) if name else None
    return found is not None and is_natural(found[0], {other: spans[other] for other in outer})


def is_inside(load: Expr, shape: Shape, spans: Spans) -> list[bool]:
    """For each dimension, whether the index provably lies inside the array."""
    return [
        i.op == "index" and is_natural(i.value, spans) and is_natural(extent - 1 - i.value, spans)
        for i, extent in zip(load.args, shape, strict=True)
    ]


def leaves(load: Expr, shape: Shape, spans: Spans) -> list[bool]:
    """For each dimension, whether the index provably gets outside the array, unless it takes no value at all."""
    found = (swept(i.value, spans) if i.op == "index" else None for i in load.args)
    return [
        span is not None and (is_natural(-1 - span[0], {}) or is_natural(span[1] - extent, {}))
        for span, extent in zip(found, shape, strict=True)
    ]


def are_apart(one: Expr, spans: Spans, other: Expr, other_spans: Spans, outer: Spans) -> bool:
    """Whether two loads of one array provably meet nowhere, as the axes of each run over their spans."""
    for a, b in zip(one.args, other.args, strict=True):
        if a.op != "index" or b.op != "index":
            continue
        if _interleave(a.value, b.value):
            return True
        here, there = swept(a.value, spans), swept(b.value, other_spans)
        if here and there and any(is_natural(x[0] - y[1] - 1, outer) for x, y in ((here, there), (there, here))):
            return True
    return False


def _interleave(a: Size, b: Size) -> bool:
    """Whether the two leave different remainders, as the odd and the even elements do."""
    steps, firsts = [], []
    for index in (a, b):
        for axis in axes_in(index):
            if (found := linear(index, axis)) is None or not sizes.is_static(found[1]):
                return False
            index = found[0]
            steps.append(found[1])
        firsts.append(index)
    distance = intervals.static_difference(*firsts)
    return distance is not None and bool(steps) and distance % math.gcd(*steps) != 0
