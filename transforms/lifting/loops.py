"""Turns the statements of one iteration of a map or a loop into statements that do all iterations."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from libnodes import expression
from libnodes.expression import Expr, select
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import output_axes
from transforms.lifting.statement import (
    Arrays,
    Spans,
    Statement,
    UnliftableError,
    are_apart,
    is_natural,
    is_same,
    linear,
    new_axes,
)

_FOLDS = ("add", "mul", "max", "min")


def all_iterations(
    body: Sequence[Statement],
    variable: Size,
    count: Size,
    arrays: Arrays,
    is_local: Callable[[str], bool],
    outer: Spans,
    is_map: bool,
) -> list[Statement]:
    """``variable`` runs from 0 to before ``count``. A loop's iterations must be provably independent."""
    name = variable.name
    if any(name in sizes.names(*statement.extents) for statement in body):
        raise UnliftableError
    body = _with_own_temporaries(body, variable, count, arrays, is_local)
    found = []
    for statement in body:
        dims = [dim for dim, index in enumerate(statement.target.args) if name in sizes.names(index.value)]
        others = [other for other in body if other is not statement]
        if not dims:
            if any(statement.array in other.reads | other.writes for other in others):
                raise UnliftableError
            found.append(_accumulated(statement, name, count, outer, is_map))
            continue
        if len(dims) > 1 or statement.extents[dims[0]] != 1:
            raise UnliftableError
        for other in () if is_map else body:
            for access in (other.target, *other.loads):
                if access.value == statement.array and not is_same(
                    access.args[dims[0]], statement.target.args[dims[0]]
                ):
                    own, theirs = ({name: (0, count - 1), **one.spans} for one in (statement, other))
                    if not are_apart(statement.target, own, access, theirs, outer):
                        raise UnliftableError
        found.append(_along(statement, dims[0], name, count))
    return found


def _with_own_temporaries(
    body: Sequence[Statement], variable: Size, count: Size, arrays: Arrays, is_local: Callable[[str], bool]
) -> list[Statement]:
    """Gives each iteration a row of those temporaries that it fills before it reads them."""
    rows: dict[str, str] = {}
    seen: set[str] = set()
    for statement in body:
        seen |= statement.reads
        name = statement.array
        if name not in seen and is_local(name) and statement.fills(shape := arrays[name].shape):
            rows[name] = arrays.add(name, (sizes.maximum(count, 0), *shape), statement.target.dtype).value
        seen.add(name)
    # They would take far more memory than the loop does.
    ranks = [sum(extent != 1 for extent in statement.extents) for statement in body if statement.array not in rows]
    if any(sum(extent != 1 for extent in arrays[name].shape) > max(ranks, default=0) for name in rows):
        raise UnliftableError

    def in_row(load: Expr) -> Expr:
        return expression.load(rows[load.value], (variable, *load.args), load.dtype) if load.value in rows else load

    found = []
    for statement in body:
        axes = output_axes(len(statement.extents) + 1)
        moved = {str(axis): axes[n + 1] for n, axis in enumerate(axes[:-1]) if statement.array in rows}
        target, value = (expression.rewrite(part, moved, in_row) for part in (statement.target, statement.body))
        found.append(replace(statement, target=target, body=value, extents=(1,) * bool(moved) + statement.extents))
    return found if rows else list(body)


def _along(statement: Statement, dim: int, name: str, count: Size) -> Statement:
    found = linear(statement.target.args[dim].value, name)
    if found is None or not sizes.is_static(found[1]) or found[1] == 0:
        raise UnliftableError
    axis = output_axes(dim + 1)[dim]
    value = {name: 0 if count == 1 else axis if found[1] > 0 else count - 1 - axis}
    target, body = (expression.rewrite(part, value) for part in (statement.target, statement.body))
    extents = (*statement.extents[:dim], count, *statement.extents[dim + 1 :])
    return replace(statement, target=target, extents=extents, body=body)


def _accumulated(statement: Statement, name: str, count: Size, outer: Spans, is_map: bool) -> Statement:
    op, term = folded_term(statement.body, statement.target)
    (axis,) = new_axes(1)
    term = expression.rewrite(term, {name: axis})
    inner = dict(zip(*term.value[1:], strict=True)) if term.op == "reduce" and term.value[0] == op else {}
    if inner and str(axis) not in sizes.names(*inner.values()):
        total = expression.reduce(op, {axis: count} | inner, term.args[0])
    else:
        total = expression.reduce(op, {axis: count}, term)
    is_widened = statement.is_widened or not is_natural(count - 1, outer)
    found = replace(statement, body=expression.call(op, statement.target, total), is_widened=is_widened)
    for load in () if is_map else expression.loads(total):
        if load.value == found.array and not are_apart(found.target, found.spans, load, found.spans, outer):
            raise UnliftableError
    return found


def folded_term(body: Expr, old: Expr) -> tuple[str, Expr]:
    """The primitive with which ``body`` folds a term into ``old``, and that term."""
    if body.op == "select" and old in body.args[1:]:
        condition, is_first = body.args[0], body.args[2] is old
        op, term = folded_term(body.args[1 if is_first else 2], old)
        return op, select(condition if is_first else ~condition, term, expression.identity(op, body.dtype))
    if body.op in (*_FOLDS, "sub"):
        op = "add" if body.op == "sub" else body.op
        for first, second in [(body.args[0], -body.args[1])] if body.op == "sub" else [body.args, body.args[::-1]]:
            if first is old:
                return op, second
            if old in expression.walk(first):
                inner, term = folded_term(first, old)
                if inner == op:
                    return op, expression.call(op, term, second)
    raise UnliftableError
