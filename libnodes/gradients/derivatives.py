"""Reverse-mode differentiation of one formula: how much each of its loads weighs in the result."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from libnodes import expression
from libnodes.expression import Expr, call, cast, equal, index, select
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size

#: Above the axes of any formula, so that new ones capture nothing.
_FIRST_NEW_AXIS = 100


def _share_of_larger(g: Expr, a: Expr, b: Expr) -> Expr:
    return select(a > b, g, select(equal(a, b), g / 2, 0))


def _clip(g: Expr, y: Expr, x: Expr, low: Expr, high: Expr) -> tuple[Expr, ...]:
    """The result may be stored in bfloat16. It then equals a bound only if that type holds the bound."""
    if all(end.is_constant and expression.literal(end.value, "bfloat16").value == end.value for end in (low, high)):
        x = y
    return (
        select((x > low) & (x < high), g, 0),
        select((x <= low) & (low < high), g, 0),
        select(call("max", x, low) < high, 0, g),
    )


def _gelu_tanh(g: Expr, x: Expr) -> Expr:
    factor = math.sqrt(2 / math.pi)
    t = call("tanh", factor * (x + 0.044715 * x * x * x))
    return g * 0.5 * (1 + t + x * (1 - t * t) * factor * (1 + 3 * 0.044715 * x * x))


#: The gradient of each argument, from the gradient ``g`` and the value ``y`` of the result. Where it can, a rule reads
#: ``y`` rather than the argument, which then need not be kept. Kinks follow PyTorch. Step functions have no entry.
_RULES: dict[str, Callable[..., tuple[Expr, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "rounded_mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * y / b),
    "floor_mod": lambda g, y, a, b: (g, g * call("rint", (y - a) / b)),
    "trunc_mod": lambda g, y, a, b: (g, g * call("rint", (y - a) / b)),
    "pow": lambda g, y, a, b: (
        select(equal(b, 0), 0, g * b * (a if (b - 2) is expression.literal(0, b.dtype) else call("pow", a, b - 1))),
        select(equal(a, 0), 0, g * y * call("log", a)),
    ),
    "max": lambda g, y, a, b: (_share_of_larger(g, a, b), _share_of_larger(g, b, a)),
    "min": lambda g, y, a, b: (_share_of_larger(g, b, a), _share_of_larger(g, a, b)),
    "neg": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: (g * call("sign", x),),
    "erf": lambda g, y, x: (g * (2 / math.sqrt(math.pi)) * call("exp", -x * x),),
    "sqrt": lambda g, y, x: (g / (2 * y),),
    "exp": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * call("exp", x),),
    "log": lambda g, y, x: (g / x,),
    "log1p": lambda g, y, x: (g / (1 + x),),
    "log2": lambda g, y, x: (g / (x * math.log(2)),),
    "log10": lambda g, y, x: (g / (x * math.log(10)),),
    "sin": lambda g, y, x: (g * call("cos", x),),
    "cos": lambda g, y, x: (-g * call("sin", x),),
    "tan": lambda g, y, x: (g * (1 + y * y),),
    "asin": lambda g, y, x: (g / call("sqrt", 1 - x * x),),
    "acos": lambda g, y, x: (-g / call("sqrt", 1 - x * x),),
    "atan": lambda g, y, x: (g / (1 + x * x),),
    "atan2": lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)),
    "sinh": lambda g, y, x: (g * call("cosh", x),),
    "cosh": lambda g, y, x: (g * call("sinh", x),),
    "asinh": lambda g, y, x: (g / call("sqrt", x * x + 1),),
    "acosh": lambda g, y, x: (g / call("sqrt", x * x - 1),),
    "atanh": lambda g, y, x: (g / (1 - x * x),),
    "relu": lambda g, y, x: (select(y > 0, g, 0),),
    "leaky_relu": lambda g, y, x, slope: (select(x > 0, g, g * slope), select(x > 0, 0, g * x)),
    "clip": _clip,
    "saturate": _clip,
    "sigmoid": lambda g, y, x: (g * y * (1 - y),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "gelu": lambda g, y, x: (
        g * (0.5 + 0.5 * call("erf", x / math.sqrt(2)) + x * call("exp", -0.5 * x * x) / math.sqrt(2 * math.pi)),
    ),
    "gelu_tanh": lambda g, y, x: (_gelu_tanh(g, x),),
    "swish": lambda g, y, x: (g * call("sigmoid", x) * (1 + x * (1 - call("sigmoid", x))),),
    "hard_swish": lambda g, y, x: (select(x <= -3, 0, select(x < 3, g * (x / 3 + 0.5), g)),),
}


@dataclass(frozen=True)
class Term:
    """The element that ``load`` reads gains ``weight``, at each point of ``axes`` where all ``guards`` hold.

    A guard may be evaluated only where those before it hold.
    """

    load: Expr
    weight: Expr
    axes: Mapping[Size, Size]
    guards: tuple[Expr, ...] = ()

    def mapped(self, change: Callable[[Expr], Expr]) -> "Term":
        load = expression.load(self.load.value, map(change, self.load.args), self.load.dtype)
        return Term(load, change(self.weight), self.axes, tuple(map(change, self.guards)))

    def moved(self, values: Mapping[Size, Size]) -> "Term":
        named = {str(axis): value for axis, value in values.items()}
        return self.mapped(lambda part: expression.rewrite(part, named))

    def guarded(self, value: Expr, otherwise: Expr | int = 0) -> Expr:
        for guard in reversed(self.guards):
            value = select(guard, value, otherwise)
        return value


class Reversal:
    """Finds the terms of the loads from the connectors ``wanted``.

    ``keep`` is given what all points of an outermost reduction share. It may give a load of the same value.
    """

    def __init__(self, wanted: Collection[str], keep: Callable[[Expr], Expr] = lambda value: value) -> None:
        self._wanted, self._keep = wanted, keep
        self._numbers = itertools.count(_FIRST_NEW_AXIS)

    def new_axis(self) -> Size:
        return sizes.symbol(f"_r{next(self._numbers)}")

    def terms(self, root: Expr, gradient: Expr, is_outermost: bool = True) -> Iterator[Term]:
        parts, active = expression.walk(root), set[Expr]()
        for part in parts:
            reads = part.value in self._wanted if part.op == "load" else active.intersection(part.args)
            if reads and part.dtype in dtypes.FLOATS:
                active.add(part)
        found = {root: gradient}
        for part in reversed(parts):
            if part not in active or (g := found.get(part)) is None:
                continue
            if part.op == "load":
                yield Term(part, g, {})
            elif part.op in ("select", "check"):
                for branch, guard in zip(part.args[1:], (part.args[0], ~part.args[0]), strict=False):
                    yield from (replace(t, guards=(guard, *t.guards)) for t in self.terms(branch, g, False))
            elif part.op == "reduce":
                yield from self._reduction(part, g, self._keep if is_outermost else lambda value: value)
            else:
                for arg, share in zip(part.args, _shares(part, g), strict=False):
                    found[arg] = found[arg] + share if arg in found else share

    def _reduction(self, node: Expr, g: Expr, keep: Callable[[Expr], Expr]) -> Iterator[Term]:
        (op, names, extents), old = node.value, node.args[0]
        axes = {self.new_axis(): extent for extent in extents}
        body = expression.rewrite(old, dict(zip(names, axes, strict=True)))
        if op == "add":
            g = keep(g)
        elif op == "mul":  # dividing the product would fail at zeros
            own = dict(zip(map(sizes.symbol, names), extents, strict=True))
            is_this = expression.all_of(equal(index(a), b) for a, b in zip(own, axes, strict=True))
            g = keep(g) * expression.reduce("mul", own, select(is_this, 1, old))
        else:  # ties share it evenly
            best, others = keep(node), {self.new_axis(): extent for extent in extents}
            is_tied = equal(expression.rewrite(old, dict(zip(names, others, strict=True))), best)
            g = select(equal(body, best), keep(g / expression.reduce("add", others, cast(is_tied, node.dtype))), 0)
        yield from (replace(term, axes={**axes, **term.axes}) for term in self.terms(body, g, False))


def _shares(part: Expr, g: Expr) -> tuple[Expr, ...]:
    if part.op == "cast":
        return (cast(g, part.args[0].dtype),)
    return _RULES[part.op](g, part, *part.args) if part.op in _RULES else ()
