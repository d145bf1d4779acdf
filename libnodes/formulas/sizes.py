"""Symbolic sizes and indices: Python integers, or SymPy expressions over 64-bit DaCe symbols."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import dace
import numpy as np
import sympy
from dace import symbolic

from libnodes.formulas.primitives import PRIMITIVES

#: An ``int`` or a SymPy expression.
Size = Any
Shape = tuple[Size, ...]


@functools.cache
def symbol(name: str) -> dace.symbol:
    """The non-negative 64-bit symbol called ``name``."""
    return dace.symbol(name, dtype=dace.int64, nonnegative=True)


def plain(size: Size) -> Size:
    """``size`` as an ``int`` if it is known, so that Python can compare it."""
    if isinstance(size, symbolic.SymExpr):
        size = size.expr
    return int(size) if isinstance(size, np.integer | sympy.Integer) else size


def is_static(*sizes: Size) -> bool:
    """Whether all ``sizes`` are known numbers."""
    return all(isinstance(plain(size), int) for size in sizes)


def product(sizes: Iterable[Size]) -> Size:
    return plain(functools.reduce(operator.mul, sizes, 1))


def wrapped(index: Size, extent: Size) -> Size:
    """A periodic index, in the form that DaCe's parser gives one."""
    return 0 if extent == 0 else sympy.Mod(index, extent)


def floor_div(a: Size, b: Size) -> Size:
    """``a // b``, with common symbolic factors cancelled."""
    if is_static(a, b):
        return int(a) // int(b)
    quotient = sympy.sympify(a) / b
    if not quotient.is_integer and not is_static(b) and quotient.has(sympy.Add):
        quotient = sympy.factor_terms(a) / sympy.factor_terms(b)
    if quotient.is_integer:
        return plain(quotient)
    # (n // 2 - 1) // 2 is (n - 2) // 4, so that a size stays short through any number of strided layers.
    shift, inner = sympy.sympify(a).as_coeff_Add()
    if isinstance(inner, symbolic.int_floor) and is_static(b, inner.args[1]) and min(b, inner.args[1]) > 0:
        return floor_div(inner.args[0] + shift * inner.args[1], plain(inner.args[1] * b))
    return plain(symbolic.int_floor(a, b))


def ceil_div(a: Size, b: Size) -> Size:
    return floor_div(a + b - 1, b)


def within_extents(size: Size, extents: Mapping[Size, Size]) -> Size:
    """``size`` in a shorter form, given that each symbol among the keys of ``extents`` is below its entry.

    For ``j`` below n, ``(n * i + j) // n`` is ``i``, and ``min(j, n - 1)`` is ``j``.
    """

    def clamped(*parts: Size) -> Size:
        ends = [extents[part] - 1 for part in parts if part in extents]
        return sympy.Min(*(part for part in parts if part in extents or not any(same(part, end) for end in ends)))

    def divided(a: Size, b: Size) -> Size:
        terms = sympy.Add.make_args(sympy.expand(a))
        whole = sum(term / b for term in terms if (term / b).is_integer)
        rest = sympy.expand(a - whole * b)
        fits = rest.is_polynomial() and all(term.is_nonnegative for term in sympy.Add.make_args(rest))
        largest = rest.xreplace({symbol: extent - 1 for symbol, extent in extents.items()})
        return whole if fits and sympy.expand(b - largest).is_positive else symbolic.int_floor(a, b)

    if is_static(size):
        return size
    return plain(sympy.sympify(size.replace(symbolic.int_floor, divided)).replace(sympy.Min, clamped))


def maximum(a: Size, b: Size) -> Size:
    return max(int(a), int(b)) if is_static(a, b) else plain(sympy.Max(a, b))


def minimum(a: Size, b: Size) -> Size:
    return min(int(a), int(b)) if is_static(a, b) else plain(sympy.Min(a, b))


def natural(extent: Size) -> Size:
    """``extent``, or 0 in place of a negative one. An empty slice may have that, and two of them a positive product."""
    return extent if sympy.sympify(extent).is_nonnegative else maximum(extent, 0)


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are provably equal. Symbols match by name, since DaCe drops their types when it parses."""
    if a == b:
        return True
    if is_static(a) or is_static(b):
        return False
    difference = a - b
    return sympy.expand(difference.xreplace({s: symbol(s.name) for s in difference.free_symbols})) == 0


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def names(*sizes: Size) -> set[str]:
    """The names of the symbols in ``sizes``."""
    return {s.name for size in sizes for s in getattr(size, "free_symbols", ())}


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """``size`` with the symbols named in ``values`` replaced, all at once."""
    found = {s: sympy.sympify(values[s.name]) for s in getattr(size, "free_symbols", ()) if s.name in values}
    return plain(size.xreplace(found)) if found else size


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> Shape:
    """The strides of a gapless array whose dimensions lie in ``order``, outermost first (default: row-major)."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step = plain(step * shape[dim])
    return tuple(strides)


def position(shape: Sequence[Size], at: Iterable[Any]) -> Any:
    """The row-major number of the element ``at``, whose indices are sizes or expressions."""
    return sum(i * step for i, step in zip(at, dense_strides(shape), strict=True))


def memory_order(strides: Sequence[Size]) -> list[int]:
    """The dimensions from the outermost to the innermost.

    In a gapless array each stride is the next one times an extent. So it has more symbolic factors or a larger number
    before them, and the order needs no value of any symbol.
    """
    return sorted(range(len(strides)), key=lambda dim: _growth(plain(strides[dim])), reverse=True)


def _growth(size: Size) -> tuple[int, Any]:
    """The degree of ``size`` as a polynomial in its symbols and functions, and the weight of its highest terms."""
    if isinstance(size, int) or size.is_Number:
        return 0, abs(size)
    if size.is_Pow and size.exp.is_Integer:
        degree, weight = _growth(size.base)
        return degree * int(size.exp), weight**size.exp
    if not (size.is_Add or size.is_Mul):
        return 1, 1
    parts = list(map(_growth, size.args))
    if size.is_Mul:
        return sum(degree for degree, _ in parts), math.prod(weight for _, weight in parts)
    highest = max(degree for degree, _ in parts)
    return highest, sum(weight for degree, weight in parts if degree == highest)


def has_strides(shape: Sequence[Size], strides: Sequence[Size], wanted: Sequence[Size]) -> bool:
    """Whether ``strides`` and ``wanted`` address the same elements."""
    return all(extent == 1 or same(a, b) for extent, a, b in zip(shape, strides, wanted, strict=True))


@functools.lru_cache(1 << 14)
def length(size: Size) -> int:
    """The number of symbols, numbers and operations that it takes to write ``size`` out."""
    return 1 + sum(map(length, getattr(size, "args", ())))


def with_integer_divisions(size: Size) -> Size:
    """``size`` with each ``floor`` or ``ceiling`` of a fraction of integers as one division."""

    def divided(rounded: Size) -> Size:
        a, b = sympy.fraction(sympy.together(rounded.args[0]))
        if not (a.is_integer and b.is_integer):
            return rounded
        return symbolic.int_floor(a, b) if isinstance(rounded, sympy.floor) else symbolic.int_ceil(a, b)

    return size.replace(lambda part: isinstance(part, sympy.floor | sympy.ceiling), divided)


#: The primitive that each function in a size stands for. Its two forms are what Python and all generated C++ compute:
#: formulas call it by name, and what DaCe writes reaches it through support/include/sizes.h.
_PRIMITIVES = {
    "Max": "max",
    "Min": "min",
    "Mod": "floor_mod",
    "CMod": "trunc_mod",
    "int_floor": "floor_div",
    "__int_floor": "floor_div",
}
#: The same for Python's integers, unless the second is zero, at a tenth of the cost.
_QUICK: dict[str, Callable] = {"max": max, "min": min, "floor_mod": operator.mod, "floor_div": operator.floordiv}
#: Python's own, whose integers cannot wrap around. DaCe's code generator rewrites powers as ``ipow``.
_OPERATORS = {"Add": operator.add, "Mul": operator.mul, "Pow": operator.pow, "ipow": operator.pow}


def _spelled_out(size: Size) -> Size:
    """``size`` with a primitive in place of its outermost operation, if that is another spelling of one."""
    if isinstance(size, sympy.floor | sympy.ceiling):
        a, b = sympy.fraction(sympy.together(size.args[0]))
    elif isinstance(size, symbolic.int_ceil):
        a, b = size.args
    elif not isinstance(size, int) and any(
        term.as_coeff_Mul(rational=True)[0].q != 1 for term in sympy.Add.make_args(size)
    ):
        a, b = sympy.fraction(sympy.together(size))  # SymPy leaves a division that it knows to be exact as a fraction
    else:
        return size
    if isinstance(size, sympy.ceiling | symbolic.int_ceil):
        return -symbolic.int_floor(-a, b, evaluate=False)
    return symbolic.int_floor(a, b, evaluate=False)


def evaluate(size: Size, values: Mapping[str, Any]) -> Any:
    """The value of ``size``, given an integer or an integer array for each symbol. Dividing by zero gives zero."""
    return size if type(size) is int else evaluator(plain(size))(values)


@functools.lru_cache(1 << 14)
def evaluator(size: Size) -> Callable[[Mapping[str, Any]], Any]:
    """:func:`evaluate` for one ``size``. Finding it takes longer than calling it."""
    if isinstance(size := _spelled_out(plain(size)), int):
        return lambda values: size
    if size.is_Symbol:
        return operator.itemgetter(size.name)
    name, parts = type(size).__name__, list(map(evaluator, size.args))
    fold = _OPERATORS.get(name) or functools.partial(_on_integers, _PRIMITIVES[name])

    def value(values: Mapping[str, Any]) -> Any:
        found = functools.reduce(fold, [part(values) for part in parts])
        return int(found) if isinstance(found, np.integer) else found

    return value


def _on_integers(primitive: str, a: Any, b: Any) -> Any:
    if type(a) is type(b) is int and b and (quick := _QUICK.get(primitive)):
        return quick(a, b)
    with np.errstate(divide="ignore", invalid="ignore"):
        return PRIMITIVES[primitive](a, b)


def guess(size: Size, typical: int) -> int:
    """The value of ``size`` if each symbol in it is ``typical``. It may choose between right programs, and no more."""
    return int(evaluate(size, dict.fromkeys(names(size), typical)))


def to_cpp(size: Size) -> str:
    """``size`` as a C++ expression with the value that :func:`evaluate` gives."""
    size = _spelled_out(plain(size))
    if isinstance(size, int):
        return "INT64_MIN" if size == -(2**63) else str(size) if size >= 0 else f"({size})"
    if size.is_Symbol:
        return size.name
    if size.is_Add:
        return f"({' + '.join(map(to_cpp, size.args))})"
    if size.is_Mul or (size.is_Pow and size.exp.is_Integer and size.exp > 0):  # a program's symbols may have 32 bits
        first, *others = map(to_cpp, size.args if size.is_Mul else [size.base] * int(size.exp))
        return f"({' * '.join([f'int64_t({first})', *others])})"
    if name := _PRIMITIVES.get(type(size).__name__):
        return functools.reduce(lambda a, b: f"shoal::op::{name}<int64_t>({a}, {b})", map(to_cpp, size.args))
    return f"({symbolic.symstr(size, cpp_mode=True)})"


def to_json(size: Size) -> int | str:
    size = plain(size)
    return size if isinstance(size, int) else symbolic.serialize_symbolic(size)


def from_json(stored: int | str) -> Size:
    return stored if isinstance(stored, int) else plain(symbolic.deserialize_symbolic(stored))
