"""Cuts a loop where its formula changes, as that of a concatenation or a pad does, so that no piece branches."""

from collections.abc import Iterator
from dataclasses import dataclass

from libnodes import expression
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size


@dataclass(frozen=True)
class Cut:
    """``holds`` is the formula where ``condition`` does, and ``fails`` that elsewhere.

    If the condition changes along the loop, it does so once, at ``place``. It holds before that if it ``starts_true``.
    """

    condition: Expr
    holds: Expr
    fails: Expr
    place: Size | None = None
    starts_true: bool = True


def first_cut(formula: Expr, choices: list[Expr], axis: Size) -> Cut | None:
    """A cut that decides a part of the condition of one of ``choices``, which are selects in ``formula``."""
    for condition in (part for choice in choices for part in _comparisons(choice.args[0])):
        if str(axis) not in expression.symbols(condition):
            return Cut(condition, *_decided(formula, condition))
        if turn := turning_point(condition, axis):
            return Cut(condition, *_decided(formula, condition), *turn)
    return None


def turning_point(comparison: Expr, axis: Size) -> tuple[Size, bool] | None:
    """Where ``comparison`` changes along ``axis``, if it does so once, and whether it holds before that."""
    a, b = (sizes.substitute(arg.value, {str(axis): axis}) for arg in comparison.args)
    margin = b - a + int(comparison.op == "less_equal")  # it holds where this is positive
    for slope in (-1, 1):
        rest = sizes.plain(margin - slope * axis)
        if comparison.op != "equal" and str(axis) not in sizes.names(rest):
            return rest if slope < 0 else 1 - rest, slope < 0
    return None


def is_comparison(node: Expr) -> bool:
    """Whether it compares indices alone, and so may be evaluated anywhere."""
    return node.op in ("less", "less_equal", "equal") and all(arg.op == "index" for arg in node.args)


def _comparisons(condition: Expr) -> Iterator[Expr]:
    if condition.op in ("bit_and", "bit_or", "bit_not"):
        for part in condition.args:
            yield from _comparisons(part)
    elif is_comparison(condition):
        yield condition


def _decided(formula: Expr, condition: Expr) -> tuple[Expr, Expr]:
    def given(truth: Expr) -> Expr:
        done = {condition: truth}
        for node in expression.walk(formula):
            args = tuple(done[arg] for arg in node.args if node is not condition)
            if node is condition or args == node.args:
                done.setdefault(node, node)
            elif node.op == "select":
                done[node] = expression.select(*args)
            elif node.op in ("bit_and", "bit_or", "bit_not"):
                done[node] = expression.call(node.op, *args)
            else:
                done[node] = Expr(node.op, args, node.dtype, node.value)
        return done[formula]

    return given(expression.TRUE), given(expression.FALSE)
