"""Typed scalar expressions, in which a library node says what one element of its result is.

Equal expressions are the same object, so a shared subexpression is stored, rewritten and emitted once. The
constructors fold constants, and keep arithmetic on indices in SymPy.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import sympy

from libnodes.formulas import dtypes, sizes
from libnodes.formulas.primitives import PREDICATES, PRIMITIVES
from libnodes.formulas.sizes import Size

_INTERNED: weakref.WeakValueDictionary[tuple, Expr] = weakref.WeakValueDictionary()


def _infix(op: str, swapped: bool = False) -> Callable[[Expr, Any], Expr]:
    return lambda a, b: call(op, b, a) if swapped else call(op, a, b)


class Expr:
    """One operation and its arguments. Build it with this module's functions or with Python's operators.

    ============  ==========================  =====================================================
    ``op``        ``value``                   meaning
    ============  ==========================  =====================================================
    ``index``     a size                      a 64-bit integer that depends on axes and sizes only
    ``literal``   a number                    a constant of any other type
    ``variable``  a name                      a symbol of the SDFG that is no size, such as a float
    ``load``      a connector                 that operand's element at the indices ``args``
    ``cast``      a type                      ``args[0]``, rounded to that type
    ``select``                                ``args[1] if args[0] else args[2]``, evaluated lazily
    ``check``     a message                   ``args[1]`` if ``args[0]``; otherwise the run fails
    ``reduce``    (primitive, axes, extents)  ``args[0]`` folded over the named axes
    a primitive                               see :mod:`libnodes.formulas.primitives`
    ============  ==========================  =====================================================
    """

    __slots__ = ("__weakref__", "args", "dtype", "op", "value")
    __array_ufunc__ = None  # so that NumPy scalars defer to the reflected operators
    op: str
    args: tuple[Expr, ...]
    dtype: str
    value: Any

    def __new__(cls, op: str, args: tuple[Expr, ...], dtype: str, value: Any = None) -> Expr:
        key = (op, args, dtype, repr(value) if op == "literal" else value)  # repr tells -0.0 from 0.0
        if (self := _INTERNED.get(key)) is None:
            self = _INTERNED[key] = super().__new__(cls)
            self.op, self.args, self.dtype, self.value = op, args, dtype, value
        return self

    def __reduce__(self) -> tuple:
        return Expr, (self.op, self.args, self.dtype, self.value)

    def __deepcopy__(self, memo: dict) -> Expr:
        return self

    def __bool__(self) -> bool:
        raise TypeError("An expression has no truth value while compiling; use select().")

    def __repr__(self) -> str:
        if not self.args:
            return str(self.value)
        listed = ", ".join(map(repr, self.args))
        if self.op == "load":
            return f"{self.value}[{listed}]"
        return f"{self.op}({listed})" if self.value is None else f"{self.op}({listed}, {self.value})"

    @property
    def is_constant(self) -> bool:
        return self.op == "literal" or (self.op == "index" and isinstance(self.value, int))

    __add__, __radd__ = _infix("add"), _infix("add", True)
    __sub__, __rsub__ = _infix("sub"), _infix("sub", True)
    __mul__, __rmul__ = _infix("mul"), _infix("mul", True)
    __truediv__, __rtruediv__ = _infix("div"), _infix("div", True)
    __floordiv__, __mod__ = _infix("floor_div"), _infix("floor_mod")
    __and__, __or__, __xor__ = _infix("bit_and"), _infix("bit_or"), _infix("bit_xor")
    __lt__, __gt__ = _infix("less"), _infix("less", True)
    __le__, __ge__ = _infix("less_equal"), _infix("less_equal", True)

    def __neg__(self) -> Expr:
        return call("neg", self)

    def __invert__(self) -> Expr:
        return call("bit_not", self)


def index(value: Size | Expr) -> Expr:
    """A size or an axis as an expression."""
    return value if isinstance(value, Expr) else Expr("index", (), "int64", sizes.plain(value))


def literal(value: Any, dtype: str) -> Expr:
    """``value`` in the type ``dtype``. It may be a number or a size."""
    if isinstance(value, sympy.Basic):
        return cast(index(value), dtype)
    with np.errstate(all="ignore"):
        value = np.real(value) if np.iscomplexobj(value) and dtype not in (*dtypes.COMPLEX, "bool") else value
        number = np.asarray(value).astype(dtypes.to_numpy(dtype)).astype(dtypes.widened(dtype)).item()
    return index(number) if dtype == "int64" else Expr("literal", (), dtypes.widened(dtype), number)


TRUE, FALSE = literal(True, "bool"), literal(False, "bool")


def variable(name: str, dtype: str) -> Expr:
    return Expr("variable", (), dtype, name)


def load(connector: str, indices: Iterable[Size | Expr], dtype: str) -> Expr:
    """An element of the operand on ``connector``, whose elements are of type ``dtype``."""
    return Expr("load", tuple(map(index, indices)), dtypes.widened(dtype), connector)


def cast(x: Expr, dtype: str) -> Expr:
    if x.dtype == dtype:
        return x
    if x.is_constant:
        return literal(np.asarray(x.value, x.dtype), dtype)
    return Expr("cast", (x,), dtypes.widened(dtype), dtype)


def _unify(args: Sequence[Any]) -> tuple[Expr, ...]:
    """Gives plain numbers and sizes the type of the expressions beside them."""
    found = {arg.dtype for arg in args if isinstance(arg, Expr)} or {"int64"}
    if len(found) > 1:
        raise TypeError(f"operands have different types: {' and '.join(sorted(found))}")
    dtype = found.pop()
    return tuple(arg if isinstance(arg, Expr) else literal(arg, dtype) for arg in args)


_ON_INDICES: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "max": sizes.maximum,
    "min": sizes.minimum,
    "floor_div": sizes.floor_div,
    "floor_mod": lambda a, b: a - b * sizes.floor_div(a, b),
}
_SIGN_OF_DIFFERENCE = {"equal": "is_zero", "less": "is_negative", "less_equal": "is_nonpositive"}


def _on_indices(op: str, values: list[Size]) -> Expr | None:
    if op in ("div", "floor_div", "floor_mod", "trunc_mod") and values[1] == 0:
        return None
    if op in ("div", "trunc_mod") and all(sympy.sympify(value).is_nonnegative for value in values):
        op = "floor_div" if op == "div" else "floor_mod"
    if op in _ON_INDICES:
        return index(_ON_INDICES[op](*values))
    if op in _SIGN_OF_DIFFERENCE:
        answer = getattr(sympy.expand(values[0] - values[1]), _SIGN_OF_DIFFERENCE[op])
        return None if answer is None else literal(answer, "bool")
    return None


def call(op: str, *operands: Any) -> Expr:
    """The primitive ``op`` of ``operands``, which are expressions of one type, numbers or sizes."""
    args = _unify(operands)
    dtype = "bool" if op in PREDICATES else args[0].dtype
    if all(arg.is_constant for arg in args):
        with np.errstate(all="ignore"):
            return literal(PRIMITIVES[op](*(np.asarray(arg.value, arg.dtype) for arg in args)), dtype)
    if all(arg.op == "index" for arg in args) and (folded := _on_indices(op, [a.value for a in args])) is not None:
        return folded
    if dtype == "bool" and op in ("bit_and", "bit_or"):
        for known, other in (args, args[::-1]):
            if known.is_constant:
                return other if known.value == (op == "bit_and") else known
    return Expr(op, args, dtype)


def equal(a: Any, b: Any) -> Expr:
    return call("equal", a, b)


def all_of(conditions: Iterable[Expr]) -> Expr:
    """Joined in pairs, so that thousands of conditions make no deep expression."""
    parts = list(dict.fromkeys(conditions)) or [TRUE]
    while len(parts) > 1:
        parts = [functools.reduce(operator.and_, parts[first : first + 2]) for first in range(0, len(parts), 2)]
    return parts[0]


def within(position: Size | Expr, start: Size, stop: Size) -> Expr:
    return (index(position) >= start) & (index(position) < stop)


def select(condition: Expr, if_true: Any, if_false: Any) -> Expr:
    """One of two values. The other is not evaluated, so it may load from outside an array."""
    a, b = _unify((if_true, if_false))
    if condition.is_constant:
        return a if condition.value else b
    return a if a is b else Expr("select", (condition, a, b), a.dtype)


def check(condition: Expr, value: Expr, message: str) -> Expr:
    """``value`` where ``condition`` holds. Elsewhere it is not evaluated, and the run fails with ``message``."""
    return value if condition is TRUE else Expr("check", (condition, value), value.dtype, message)


def identity(op: str, dtype: str) -> Expr:
    """The result of reducing nothing with ``op``."""
    if op in ("add", "mul"):
        return literal(op == "mul", dtype)
    return literal({"max": dtypes.lowest, "min": dtypes.highest}[op](dtype), dtype)


def reduce(op: str, extents: Mapping[Size, Size], body: Expr) -> Expr:
    """``body`` folded with ``op`` (add, mul, max or min) over the axes that are the keys of ``extents``.

    A reduction inside another must use other axes than the outer one.
    """
    if not extents:
        return body
    if 0 in extents.values():
        return identity(op, body.dtype)
    return Expr(
        "reduce", (body,), body.dtype, (op, tuple(map(str, extents)), tuple(map(sizes.plain, extents.values())))
    )


def walk(root: Expr) -> list[Expr]:
    """Every subexpression once, arguments first."""
    seen: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in seen:
            for arg in node.args:
                visit(arg)
            seen[node] = None

    visit(root)
    return list(seen)


def loads(root: Expr) -> list[Expr]:
    return [node for node in walk(root) if node.op == "load"]


def symbols(root: Expr) -> set[str]:
    """The names of all axes and sizes that ``root`` mentions."""
    found: set[str] = set()
    for node in walk(root):
        if node.op == "index":
            found |= sizes.names(node.value)
        elif node.op == "variable":
            found.add(node.value)
        elif node.op == "reduce":
            found |= sizes.names(*node.value[2])
    return found


def rewrite(
    root: Expr,
    values: Mapping[str, Size] | None = None,
    on_load: Callable[[Expr], Expr] | None = None,
) -> Expr:
    """``root`` with symbols replaced by ``values``, and then each load replaced by what ``on_load`` makes of it."""
    done: dict[Expr, Expr] = {}
    replacements = values or {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            done[node] = rebuild(node)
        return done[node]

    def rebuild(node: Expr) -> Expr:
        if node.op == "index":
            return index(sizes.substitute(node.value, replacements))
        if node.op in ("select", "check") and (condition := visit(node.args[0])).is_constant:
            if condition.value or node.op == "select":
                return visit(node.args[1 if condition.value else 2])
            return check(condition, literal(0, node.dtype), node.value)
        args = tuple(map(visit, node.args))
        if node.op == "load":
            moved = Expr("load", args, node.dtype, node.value)
            return on_load(moved) if on_load else moved
        if node.op == "reduce":
            op, axes, extents = node.value
            return reduce(op, {a: sizes.substitute(e, replacements) for a, e in zip(axes, extents, strict=True)}, *args)
        if args == node.args:
            return node
        if node.op == "cast":
            return cast(args[0], node.value)
        if node.op == "check":
            return check(args[0], args[1], node.value)
        return select(*args) if node.op == "select" else call(node.op, *args)

    return visit(root)


def replaced(root: Expr, parts: Mapping[Expr, Expr]) -> Expr:
    """``root`` with each of the subexpressions that are keys of ``parts`` replaced by its entry."""
    done: dict[Expr, Expr] = {}
    for node in walk(root):
        same = Expr(node.op, tuple(done[arg] for arg in node.args), node.dtype, node.value)
        done[node] = parts.get(node, same)
    return done[root]


def to_json(root: Expr) -> list[list]:
    """``root`` as rows of (op, type, value, rows of the arguments)."""
    rows = {node: row for row, node in enumerate(walk(root))}

    def stored(node: Expr) -> Any:
        if node.op == "reduce":
            return [node.value[0], list(node.value[1]), list(map(sizes.to_json, node.value[2]))]
        if node.op == "literal" and node.dtype in (*dtypes.FLOATS, *dtypes.COMPLEX):
            return repr(node.value)  # JSON has no infinity
        return sizes.to_json(node.value) if node.op == "index" else node.value

    return [[node.op, node.dtype, stored(node), [rows[arg] for arg in node.args]] for node in rows]


def from_json(rows: Sequence[Sequence]) -> Expr:
    nodes: list[Expr] = []
    for op, dtype, value, args in rows:
        if op == "reduce":
            value = (value[0], tuple(value[1]), tuple(map(sizes.from_json, value[2])))
        elif op == "literal" and dtype in (*dtypes.FLOATS, *dtypes.COMPLEX):
            value = float(value) if dtype in dtypes.FLOATS else complex(value)
        elif op == "index":
            value = sizes.from_json(value)
        nodes.append(Expr(op, tuple(nodes[row] for row in args), dtype, value))
    return nodes[-1]
