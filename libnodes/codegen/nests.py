"""Takes a formula apart into loop nests, each of which is elementwise or one reduction."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from libnodes import expression
from libnodes.codegen.emit import accumulator
from libnodes.errors import InputError
from libnodes.expression import Expr, select
from libnodes.formulas import monotonic, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operand, Operands, axes_in, output_axes, places

#: The extent of each axis by its name, outermost first.
Loops = Mapping[str, Size]
#: The axis of a nest that has a single point. DaCe's maps need one.
_ONCE = "_i0"


@dataclass(frozen=True)
class Nest:
    """At each point of ``loops``, ``target`` gets ``body``. With ``fold``, it gains it at each point of ``inner``."""

    role: str
    target: Expr
    body: Expr
    loops: Loops
    fold: str | None = None
    inner: Loops = field(default_factory=dict)


def nests(formula: Expr, operands: Operands, new_array: Callable[[str, Sequence[Size], str], Operand]) -> list[Nest]:
    """The nests that give the result ``formula``, in the order in which they run.

    ``new_array`` makes a temporary from what it is for, its shape and its type.
    """
    y = operands[RESULT]
    axes = list(map(str, output_axes(len(y.shape))))
    loops = {axes[dim]: y.shape[dim] for dim in sizes.memory_order(y.strides) if y.shape[dim] != 1}
    splitter = _Splitter(operands, new_array)
    body = splitter.without_reductions(expression.rewrite(formula, {a: 0 for a in axes if a not in loops}), loops)
    return [*splitter.nests, Nest("", y[places(y.shape)], body, loops or {_ONCE: 1})]


def certain_loads(body: Expr) -> set[Expr]:
    """The loads that are evaluated whichever branches are taken, and so lie inside their arrays."""
    reached = {body}
    for part in reversed(expression.walk(body)):
        if part in reached:
            reached.update(part.args[:1] if part.op in ("select", "check") else part.args)
    return {part for part in reached if part.op == "load"}


class _Splitter:
    def __init__(self, operands: Operands, new_array: Callable[[str, Sequence[Size], str], Operand]) -> None:
        self.nests: list[Nest] = []
        self._operands, self._new_array = dict(operands), new_array
        self._stored: dict[tuple, Expr] = {}

    def without_reductions(self, root: Expr, loops: Loops) -> Expr:
        """``root`` with a load from a temporary in place of each reduction."""
        reducing = set[Expr]()
        for part in expression.walk(root):
            if part.op == "reduce" or reducing.intersection(part.args):
                reducing.add(part)

        @functools.cache
        def visit(part: Expr, guards: tuple[Expr, ...]) -> Expr:
            if part not in reducing:
                return part
            if part.op == "reduce":
                return self._reduced(part, loops, guards)
            first = visit(part.args[0], guards)
            own = [(first,), (~first,)] if part.op in ("select", "check") else [()] * len(part.args)
            others = (visit(arg, guards + more) for arg, more in zip(part.args[1:], own, strict=False))
            return Expr(part.op, (first, *others), part.dtype, part.value)

        return visit(root, ())

    def _reduced(self, reduction: Expr, outer: Loops, guards: tuple[Expr, ...]) -> Expr:
        op, axes, extents = reduction.value
        inner = {axis: extent for axis, extent in zip(axes, extents, strict=True) if extent != 1}
        body = expression.rewrite(reduction.args[0], {axis: 0 for axis in axes if axis not in inner})
        if guards and (axes_in(sizes.product(extents)) or not self._is_harmless(body, {**outer, **inner})):
            for guard in reversed(guards):
                body = select(guard, body, expression.identity(op, body.dtype))
        if not inner:
            return self.without_reductions(body, outer)
        used = (expression.symbols(body) | sizes.names(*extents)) - inner.keys()
        loops = {axis: extent for axis, extent in outer.items() if axis in used}
        if (key := (op, body, *loops.items(), *inner.items())) not in self._stored:
            body = self._without_padding(self.without_reductions(body, loops | inner), loops | inner)
            total, dtype = self._temporary(op, loops, accumulator(reduction)), accumulator(reduction)
            own = loops or {_ONCE: 1}
            target = expression.load(total.value, map(sizes.symbol, own), dtype)
            self.nests.append(Nest("start", target, expression.identity(op, dtype), own))
            self.nests.append(Nest("reduce", target, expression.cast(body, dtype), own, op, inner))
            self._stored[key] = expression.cast(total, reduction.dtype)
        return self._stored[key]

    def _is_harmless(self, body: Expr, loops: Loops) -> bool:
        """Whether ``body`` may be evaluated where nobody asked for it."""
        return all(
            part.op not in ("check", "reduce") and not (part.op == "load" and self._outside(part, loops))
            for part in expression.walk(body)
        )

    def _outside(self, load: Expr, loops: Loops) -> list[int]:
        """The dimensions in which ``load`` may leave its array."""
        return [
            dim
            for dim, (i, extent) in enumerate(zip(load.args, self._operands[load.value].shape, strict=True))
            if i.op != "index" or not monotonic.stays_below(i.value, loops, extent)
        ]

    def _without_padding(self, body: Expr, loops: Loops) -> Expr:
        """``body`` with a load from a padded copy in place of each choice between an element and a constant."""
        found = {
            part: padded
            for part in expression.walk(body)
            if part.op == "select" and part.args[1].op == "load" and part.args[2].is_constant
            if (padded := self._padded(part, loops)) is not None
        }
        return expression.replaced(body, found)

    def _padded(self, choice: Expr, loops: Loops) -> Expr | None:
        """Fills an array with the constant, and copies into it the elements that the load can reach."""
        condition, load, filler = choice.args
        x, outside = self._operands[load.value], self._outside(load, loops)
        found = {dim: monotonic.span(i.value, loops) for dim, i in enumerate(load.args) if i.op == "index"}
        spans = {dim: span for dim in sizes.memory_order(x.strides) if (span := found.get(dim)) and span[0] != span[1]}
        fixed = [i for dim, i in enumerate(load.args) if dim not in spans]
        bounds = {end for dim in spans for end in (load.args[dim] >= 0, load.args[dim] < x.shape[dim])}
        if not outside or set(outside) - spans.keys() or not _follows(condition, bounds):
            return None
        if any(i.op != "index" or axes_in(i.value) for i in fixed):
            return None
        axes = output_axes(len(x.shape))
        whole = {str(axes[dim]): sizes.plain(last + 1 - first) for dim, (first, last) in spans.items()}
        padded = self._temporary("padded", whole, choice.dtype)

        def element(indices: Mapping[int, Size]) -> Expr:
            return expression.load(padded.value, (indices[dim] - spans[dim][0] for dim in spans), padded.dtype)

        lows = {dim: sizes.maximum(first, 0) for dim, (first, _) in spans.items()}
        inside = {str(axes[dim]): sizes.minimum(last + 1, x.shape[dim]) - lows[dim] for dim, (_, last) in spans.items()}
        at = {dim: axes[dim] + low for dim, low in lows.items()}
        self.nests.append(Nest("fill", padded, filler, whole))
        self.nests.append(Nest("pad", element(at), x[tuple(at.get(d, i) for d, i in enumerate(load.args))], inside))
        return element({dim: load.args[dim].value for dim in spans})

    def _temporary(self, role: str, loops: Loops, dtype: str) -> Expr:
        """The element, at a point of ``loops``, of a new array with one for each."""
        if any(map(axes_in, loops.values())):
            raise InputError("it reduces inside a reduction whose length differs from element to element")
        array = self._new_array(role, [sizes.maximum(extent, 0) for extent in loops.values()] or [1], dtype)
        self._operands[array.connector] = array
        return array[tuple(map(sizes.symbol, loops)) or (0,)]


def _follows(condition: Expr, facts: set[Expr]) -> bool:
    """Whether ``condition`` holds where all ``facts`` do."""
    if condition.op in ("bit_and", "bit_or"):
        return (all if condition.op == "bit_and" else any)(_follows(part, facts) for part in condition.args)
    return condition in facts
