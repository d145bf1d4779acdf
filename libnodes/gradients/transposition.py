"""Turns "the element that this load reads gains so much" into "this element of the operand is the sum of these"."""

from collections.abc import Callable
from dataclasses import replace

import sympy
from dace import symbolic

from libnodes import expression
from libnodes.expression import Expr, equal, index
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Shape, Size
from libnodes.formulas.space import output_axes, places, reduction_axes
from libnodes.gradients.derivatives import Term

#: What an open size is taken to be when choosing the axis to solve for. Any choice gives the right result.
_TYPICAL_SIZE = 64


def over_result(term: Term, shape: Shape, new_axis: Callable[[], Size]) -> Term:
    """``term`` for all elements of a result of ``shape``. It no longer mentions the result's axes, nor axes of one."""
    outer = {axis: new_axis() for axis in output_axes(len(shape))}
    axes = {**dict(zip(outer.values(), shape, strict=True)), **term.axes}
    moved = term.moved(outer).moved({axis: 0 for axis, extent in axes.items() if extent == 1})
    return replace(moved, axes={axis: extent for axis, extent in axes.items() if extent != 1})


def solved(term: Term, shape: Shape, new_axis: Callable[[], Size]) -> Term | None:
    """``term`` as what the element at :func:`places` of an operand of ``shape`` gains, summed over the axes left.

    None if an index cannot be solved for an axis, as when it is read from an array.
    """
    open_dims = dict(enumerate(places(shape)))
    while open_dims:
        for dim, target in open_dims.items():
            if (step := _solve(term, dim, target, shape[dim], new_axis)) is not None:
                term = step
                del open_dims[dim]
                break
        else:
            return None
    taken = set().union(*(_bound_axes(part) for part in (term.weight, *term.guards)))
    names = [axis for axis in reduction_axes(len(term.axes) + len(taken)) if str(axis) not in taken]
    renamed = dict(zip(term.axes, names, strict=False))
    return replace(term.moved(renamed), axes={renamed[axis]: extent for axis, extent in term.axes.items()})


def _bound_axes(part: Expr) -> set[str]:
    return {name for node in expression.walk(part) if node.op == "reduce" for name in node.value[1]}


def _solve(term: Term, dim: int, target: Size, extent: Size, new_axis: Callable[[], Size]) -> Term | None:
    position = term.load.args[dim]
    free = [axis for axis in term.axes if str(axis) in expression.symbols(position)]
    if not free:
        guard = equal(position, target)
        return _with_guards(term, (guard, *term.guards) if position.op == "index" else (*term.guards, guard))
    if position.op != "index":
        return None
    value, axes = sizes.substitute(position.value, {str(axis): axis for axis in free}), dict(term.axes)
    steps = {axis: step for axis in free if (step := _step(value, axis))}
    if steps:
        axis = max(steps, key=lambda a: sizes.guess(axes[a], _TYPICAL_SIZE))
        distance = sympy.expand((target - value + steps[axis] * axis) * sympy.sign(steps[axis]))
        solution = sizes.floor_div(distance, abs(steps[axis]))
        guard = equal(index(solution) * abs(steps[axis]), distance)
    elif isinstance(value, symbolic.int_floor) and value.args[0] in free and value.args[1].is_Integer:
        axis, within_run = value.args[0], new_axis()
        axes[within_run] = int(value.args[1])
        solution, guard = target * value.args[1] + within_run, expression.TRUE
    else:
        return None
    count = axes.pop(axis)
    if not (solution == target and sizes.same(count, extent)):
        guard &= expression.within(solution, 0, count)
    moved = replace(term, axes=axes).moved({axis: solution})
    return _with_guards(moved, (guard, *moved.guards))


def _step(value: Size, axis: Size) -> int:
    """How far ``value`` moves with each step of ``axis``. Zero if that is not one known number."""
    step = sympy.expand(value).coeff(axis)
    return int(step) if step.is_Integer and str(axis) not in sizes.names(sympy.expand(value - step * axis)) else 0


def _with_guards(term: Term, guards: tuple[Expr, ...]) -> Term:
    return replace(term, guards=tuple(guard for guard in guards if guard is not expression.TRUE))
