"""Restores the steps of an assignment's target.

The parser drops them in ``u[::2] += e``, and leaves them in the operand's index in ``a[:, ::2] = row``.
"""

import ast
from typing import Any

import dace
import networkx as nx
import sympy
from dace import subsets
from dace.sdfg import nodes

from libnodes.errors import InputError
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from transforms.dace_faults import statements, views
from transforms.dace_faults.source import Function, Source, is_constant, items_of
from transforms.multidevice import intervals

_REMEDY = "Write it as `target = target + value`, with its own operator."


def restore(sdfg: dace.SDFG, source: Source) -> None:
    for tasklet, state in statements.tasklets(sdfg, r"(aug)?assign_\d+_\d+"):
        operand = statements.edge_on(state, tasklet, "__in2" if tasklet.label.startswith("aug") else "__inp")
        entry = statements.map_around(state, tasklet)
        if entry is not None and operand is not None and _parameters(operand.data.subset, entry):
            if tasklet.label.startswith("aug"):
                _of_update(state, entry, tasklet, source)
            else:
                _of_broadcast(state, entry, tasklet, operand)


def _parameters(subset: subsets.Range, entry: nodes.MapEntry) -> dict[int, str]:
    """The parameter that each dimension of ``subset`` follows, where it follows one."""
    found = {dim: sizes.names(sizes.plain(span[0])) & {*entry.map.params} for dim, span in enumerate(subset)}
    return {dim: min(names) for dim, names in found.items() if len(names) == 1}


def _offset(index: Size, parameter: str) -> Size | None:
    """``index - parameter``, if that does not depend on the parameter."""
    offset = intervals.unify(sizes.plain(index) - dace.symbol(parameter))
    return None if parameter in sizes.names(offset) else offset


def _of_broadcast(state: dace.SDFGState, entry: nodes.MapEntry, tasklet: nodes.Tasklet, operand: Any) -> None:
    subset, shape = operand.data.subset, state.sdfg.arrays[operand.data.data].shape
    followed, old = _parameters(subset, entry), list(subset)
    # With fewer dimensions than the target, one of length 1 makes the parser shift the wrong ones.
    is_misplaced = len(shape) < len(entry.map.params) and len(followed) == sum(n != 1 for n in shape) < len(shape)
    for dim, name in followed.items():
        at = entry.map.params.index(name)
        first, step = statements.first_iteration(state, entry, at), sizes.plain(entry.map.range[at][2])
        if (offset := _offset(subset[dim][0], name)) is not None and (step != 1 or is_misplaced):
            index = sizes.floor_div(dace.symbol(name) - first, step) + (0 if is_misplaced else offset + first)
            subset[dim] = (intervals.unify(index), intervals.unify(index), 1)
    for dim in range(len(shape)) if is_misplaced else ():
        subset[dim] = subset[dim] if dim in followed else (0, 0, 1)
    if list(subset) != old:
        statements.update_outer_memlets(state, tasklet)


def _of_update(state: dace.SDFGState, entry: nodes.MapEntry, tasklet: nodes.Tasklet, source: Source) -> None:
    edges = [statements.edge_on(state, tasklet, connector) for connector in ("__in1", "__out")]
    memlet, shape = edges[1].data, state.sdfg.arrays[edges[1].data.data].shape
    followed = _parameters(memlet.subset, entry)
    if any(_offset(memlet.subset[dim][0], name) is None for dim, name in followed.items()):
        return
    if (found := _statement(source, tasklet)) is None:
        roundings = sympy.Tuple(*(sizes.plain(last) for _, last, _ in entry.map.range)).atoms(sympy.ceiling)
        if roundings and not sympy.Tuple(*shape).has(sympy.ceiling):
            raise InputError(
                f"{memlet.data} seems to get an augmented assignment with a step, which DaCe's parser drops, and the "
                f"program's source file cannot be read. {_REMEDY}"
            )
        return
    function, update = found
    slices = [node for node in ast.walk(update.target) if isinstance(node, ast.Slice)]
    if all(node.step is None or source.number(function, node.step) == 1 for node in slices):
        return
    steps = _steps(source, function, update, state.sdfg, memlet, followed)
    if steps is None or not _stands_alone(state, entry, edges[1]):
        raise function.refusal(update, f"has a step, which DaCe's parser drops. {_REMEDY}")
    for edge in edges:
        for dim, step in steps.items():
            index = _offset(edge.data.subset[dim][0], followed[dim]) + step * dace.symbol(followed[dim])
            edge.data.subset[dim] = (index, index, 1)
    tasklet.label = f"strided_{tasklet.label}"
    statements.update_outer_memlets(state, tasklet)


def _statement(source: Source, tasklet: nodes.Tasklet) -> tuple[Function, ast.AugAssign] | None:
    line, column = map(int, tasklet.label.split("_")[1:])
    updates = source.updates_at(tasklet)
    return next(((f, u) for f, u in updates if (u.lineno, u.col_offset - f.tree.col_offset) == (line, column)), None)


def _steps(
    source: Source, function: Function, update: Any, sdfg: dace.SDFG, memlet: dace.Memlet, followed: dict[int, str]
) -> dict[int, Size] | None:
    """The step in each dimension of ``memlet`` that follows a parameter, or None if that is not certain."""
    target, shape = update.target, sdfg.arrays[memlet.data].shape
    if not isinstance(target.value, ast.Name):
        return None
    items = items_of(target)

    def padded(found: list, length: int) -> list | None:
        at = next((n for n, item in enumerate(found) if is_constant(item, ...)), len(found))
        missing = length - len(found[:at]) - len(found[at + 1 :])
        return None if missing < 0 else [*found[:at], *[ast.Slice()] * missing, *found[at + 1 :]]

    def step_of(item: Any) -> Size | None:
        if item.step is None:
            return 1
        if isinstance(item.step, ast.Name) and item.step.id in sdfg.symbols:
            return dace.symbol(item.step.id, sdfg.symbols[item.step.id])
        return source.number(function, item.step)

    def may_be_single(item: ast.expr, extent: Size) -> bool:
        if not isinstance(item, ast.Slice):
            return True
        parts = [item.lower, item.upper, item.step]
        values = [source.number(function, part) for part in parts]
        if any(part is not None and value is None for part, value in zip(parts, values, strict=True)):
            return True
        return len(range(extent if sizes.is_static(extent) else 1 << 40)[slice(*values)]) == 1

    # The memlet has the dimensions of the array that the source names, or also those that a view of it left out.
    readings = []
    if (direct := padded(items, len(shape))) and all(
        isinstance(item, ast.Slice) if dim in followed else may_be_single(item, shape[dim])
        for dim, item in enumerate(direct)
    ):
        readings.append({dim: step_of(direct[dim]) for dim in followed})
    sliced = padded([item for item in items if isinstance(item, ast.Slice) or is_constant(item, ...)], len(followed))
    if sliced is not None and not (readings and target.value.id == memlet.data):
        readings.append(dict(zip(followed, map(step_of, sliced), strict=True)))
    is_certain = readings and readings[0] == readings[-1] and None not in readings[0].values()
    return readings[0] if is_certain else None


def _stands_alone(state: dace.SDFGState, entry: nodes.MapEntry, written: Any) -> bool:
    """False if the wrong elements may have led a transformation to merge or to reorder the statement."""
    target = state.memlet_path(written)[-1].dst
    if len(state.scope_children()[entry]) != 2 or not isinstance(target, nodes.AccessNode):
        return False
    array, ordered = views.root(state, target), nx.ancestors(state.nx, entry) | nx.descendants(state.nx, entry)
    users = (node for node in state.data_nodes() if views.root(state, node) == array)
    return ordered.issuperset(users)
