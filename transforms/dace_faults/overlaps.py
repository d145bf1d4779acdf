"""NumPy reads all of a statement's operands before it writes. DaCe's maps and copies read while they write."""

from collections.abc import Collection, Sequence
from typing import Any

import dace
from dace import Memlet, subsets
from dace.sdfg import nodes

from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from transforms.dace_faults import statements, views
from transforms.multidevice import intervals

#: An access node, and the element of it that one iteration touches. None stands for any.
Touch = tuple[nodes.AccessNode, Sequence[Size] | None]


def read_before_writing(sdfg: dace.SDFG) -> None:
    """Gives a statement a copy of each operand that it may overwrite before it has read all of it."""
    for tasklet, state in statements.tasklets(sdfg):
        if (entry := statements.map_around(state, tasklet)) is None:
            continue
        writes = [_touch(state.memlet_path(edge)[-1].dst, edge) for edge in state.out_edges(tasklet)]
        for edge in state.in_edges(tasklet):
            read = _touch(state.memlet_path(edge)[0].src, edge)
            if read and any(write and clash(state, read, write, entry.map.params) for write in writes):
                _read_from_copy(state, edge, entry)


def _touch(node: nodes.Node, edge: Any) -> Touch | None:
    if not isinstance(node, nodes.AccessNode) or edge.data.data != node.data:
        return None
    is_element = edge.data.subset.num_elements() == 1
    return node, [sizes.plain(first) for first, _, _ in edge.data.subset] if is_element else None


def clash(state: dace.SDFGState, read: Touch, write: Touch, parameters: Collection[str]) -> bool:
    """Whether one iteration over ``parameters`` may write what another reads."""
    (source, theirs), (target, ours) = views.element(state, *read), views.element(state, *write)
    if source != target or theirs is None or ours is None:
        return source == target
    moves = [bool(sizes.names(a, b).intersection(parameters)) for a, b in zip(theirs, ours, strict=True)]
    gaps = list(map(intervals.static_difference, theirs, ours))
    if any(gap and not is_moving for gap, is_moving in zip(gaps, moves, strict=True)):
        return False
    return any(gap != 0 for gap, is_moving in zip(gaps, moves, strict=True) if is_moving)


def _read_from_copy(state: dace.SDFGState, edge: Any, entry: nodes.MapEntry) -> None:
    sdfg, memlet, scopes = state.sdfg, edge.data, statements.scopes_of(state, entry)
    desc = sdfg.arrays[memlet.data]
    is_fixed = [a == b and not sizes.names(sizes.plain(a)) & {*entry.map.params} for a, b, _ in memlet.subset]
    dims = list(zip(is_fixed, memlet.subset, desc.shape, strict=True))
    name, kept = sdfg.add_transient(
        f"{memlet.data.lstrip('_')}_before", [1 if fixed else n for fixed, _, n in dims], desc.dtype, find_new_name=True
    )
    kept.storage = desc.storage if desc.storage == dace.StorageType.GPU_Global else kept.storage
    part = subsets.Range([span if fixed else (0, n - 1, 1) for fixed, span, n in dims])
    arrival = next(step for step in state.memlet_path(edge) if step.dst is scopes[0])
    snapshot = state.add_access(name)
    taken = Memlet(data=memlet.data, subset=part, other_subset=subsets.Range.from_array(kept))
    state.add_edge(arrival.src, arrival.src_conn, snapshot, None, taken)
    inside = Memlet(data=name, subset=subsets.Range([(0, 0, 1) if fixed else span for fixed, span, _ in dims]))
    inside.dynamic = memlet.dynamic
    state.remove_memlet_path(edge, remove_orphans=False)
    edge.dst.add_in_connector(edge.dst_conn, force=True)
    state.add_memlet_path(snapshot, *scopes, edge.dst, dst_conn=edge.dst_conn, memlet=inside)
