"""Bounds of index expressions. They may be too wide, but never too narrow."""

from collections.abc import Collection, Iterable, Sequence

import sympy
from dace import symbolic

from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size

#: The first and the last index.
Interval = tuple[Size, Size]


def unify(value: Size) -> Size:
    """``value`` with one symbol per name. DaCe makes symbols that print alike but do not cancel."""
    value = sizes.plain(value)
    symbols = sorted(getattr(value, "free_symbols", ()), key=lambda s: (bool(s.is_nonnegative), str(s.assumptions0)))
    chosen = {symbol.name: symbol for symbol in symbols}
    return value if len(chosen) == len(symbols) else sizes.substitute(value, chosen)


def static_difference(a: Size, b: Size) -> int | None:
    """``a - b``, if that is provably a number."""
    difference = unify(a - b)
    if not sizes.is_static(difference):
        difference = sizes.plain(sympy.expand(difference))
    return difference if sizes.is_static(difference) else None


def _extreme(values: Iterable[Size], sign: int) -> Size:
    kept: list[Size] = []
    for value in values:
        for at, other in enumerate(kept):
            if (difference := static_difference(value, other)) is not None:
                kept[at] = value if difference * sign > 0 else other
                break
        else:
            kept.append(value)
    return kept[0] if len(kept) == 1 else sizes.plain((sympy.Max if sign > 0 else sympy.Min)(*kept))


def hull(intervals: Sequence[Interval | None]) -> Interval | None:
    """The shortest interval around ``intervals``. None stands for one that is not known."""
    known = [interval for interval in intervals if interval is not None]
    if len(known) < len(intervals):
        return None
    return _extreme((first for first, _ in known), -1), _extreme((last for _, last in known), 1)


def bounds(value: Size, name: str, span: Interval, extents: frozenset[str] = frozenset()) -> Interval | None:
    """The values that ``value`` takes while the symbol ``name`` runs over ``span``, or None if they are not known.

    The symbols named in ``extents`` are known not to be negative.
    """
    if name not in sizes.names(value):
        return value, value
    if value.is_Symbol:
        return span
    varying = [arg for arg in value.args if name in sizes.names(arg)]
    found = [bounds(arg, name, span, extents) for arg in value.args]
    parts = [part for part in found if part is not None]
    if isinstance(value, sympy.Mod) and varying == [value.args[0]] and value.args[1].is_positive:
        return 0, sizes.plain(value.args[1] - 1)
    if len(parts) < len(found):
        return None

    if value.is_Add or isinstance(value, sympy.Min | sympy.Max | sympy.floor | sympy.ceiling):
        scale = sympy.S.One
    elif value.is_Mul and len(varying) == 1:
        scale = sympy.Mul(*(arg for arg in value.args if arg not in varying))
    elif isinstance(value, symbolic.int_floor | symbolic.int_ceil) and varying == [value.args[0]]:
        scale = value.args[1]
    elif value.is_Pow and value.exp.is_Integer and value.exp > 0 and sympy.sympify(parts[0][0]).is_nonnegative:
        scale = sympy.S.One
    else:
        return None
    low, high = (unify(value.func(*map(sympy.sympify, ends))) for ends in zip(*parts, strict=True))
    scale = sympy.sympify(sizes.substitute(scale, {extent: sizes.symbol(extent) for extent in extents}))
    if scale.is_nonnegative:
        return low, high
    return (high, low) if scale.is_nonpositive else hull([(low, low), (high, high)])


def sweep(interval: Interval | None, name: str, span: Interval | None, extents: frozenset[str]) -> Interval | None:
    """All that ``interval`` covers while the symbol ``name`` runs over ``span``."""
    if interval is None or name not in sizes.names(*interval):
        return interval
    if span is None:
        return None
    first, last = (bounds(end, name, span, extents) for end in interval)
    return None if first is None or last is None else (first[0], last[1])


def without(interval: Interval | None, names: Collection[str]) -> Interval | None:
    """An interval around this one whatever the values of ``names``, where they only clip it. Otherwise None."""
    if interval is None or sizes.names(*interval).isdisjoint(names):
        return interval
    ends = []
    for end, clip in zip(map(sympy.sympify, interval), (sympy.Max, sympy.Min), strict=True):
        terms = (term for term in sympy.Add.make_args(end) if isinstance(term, clip))
        found = (end, *(unify(sympy.expand(end - term + arg)) for term in terms for arg in term.args))
        steady = [value for value in found if sizes.names(value).isdisjoint(names)]
        ends += [max(steady, key=sizes.length)] if steady else []
    return (ends[0], ends[1]) if len(ends) == 2 else None


def are_apart(interval: Interval | None, name: str) -> bool:
    """Whether ``interval`` provably covers no index twice as the symbol ``name`` counts up."""
    if interval is None:
        return False
    symbol = sizes.symbol(name)
    first, last = (sympy.sympify(sizes.substitute(end, {name: symbol})) for end in interval)
    # An end that mentions the symbol once, in functions that have bounds, moves one way only.
    if first.count(symbol) != 1 or first.has(sympy.Mod) or bounds(first, name, (0, symbol)) is None:
        return False
    next_first, next_last = (end.xreplace({symbol: symbol + 1}) for end in (first, last))
    gaps = (static_difference(next_first, last), static_difference(first, next_last))
    return any(gap is not None and gap > 0 for gap in gaps)
