"""Turns conflicting writes of different ranks into a partial result per rank, a collective and a fold.

The fold goes into the array's old values once, so those count once, whatever the number of ranks.
"""

import copy
from collections.abc import Collection
from typing import Any

import dace
from dace import Memlet, data, subsets
from dace.sdfg import nodes

from libnodes import dataflow
from libnodes.collectives import RANKS, Collective
from libnodes.collectives.synchronize import PEER
from libnodes.errors import InputError
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from transforms import flow
from transforms.dace_faults.empty_slices import may_be_negative
from transforms.multidevice import conflicts, steps
from transforms.multidevice.accesses import Footprints, branch
from transforms.multidevice.conflicts import Resolution
from transforms.multidevice.intervals import Interval, static_difference
from transforms.multidevice.shards import Abbreviations, ShardLayout, box_around, redirect
from transforms.multidevice.validation import are_apart


def add_partials(state: dace.SDFGState, shared: set[str], names: Abbreviations) -> None:
    """Treats the arrays named in ``shared``, in a state that holds one multi-device map and nothing else."""
    sdfg, accesses = state.sdfg, Footprints(state.sdfg).of_state(state, shared)
    for name in sorted({access.array for access in accesses if access.wcr}):
        writes = [access for access in accesses if access.array == name and access.writes]
        if are_apart(writes):
            continue
        desc, wcr = sdfg.arrays[name], writes[0].wcr
        resolution = conflicts.resolve(wcr, desc.dtype) if wcr else None
        if resolution is None or any(access.wcr != wcr for access in writes):
            raise InputError(f"Ranks write to {name} in ways that cannot be combined. Split a dimension of {name}.")
        dims = zip(box_around(desc, writes), desc.shape, strict=True)
        box = [_for_all_ranks(dim, extent, flow.assigned_symbols(sdfg).keys()) for dim, extent in dims]
        # The length of a slice that is empty may be negative, which no collective takes.
        box = [
            dim or ((0, sizes.maximum(n, 0) - 1) if may_be_negative(n) else None)
            for dim, n in zip(box, desc.shape, strict=True)
        ]
        shard = ShardLayout.of(desc, box).shortened(desc, names)
        buffer = data.Array(resolution.dtype, shard.shape, True, strides=shard.strides, total_size=shard.total_size)
        partial = sdfg.add_datadesc(f"{name}_partial".lstrip("_"), buffer, find_new_name=True)
        for edge in dict.fromkeys(access.edge for access in writes):
            _write_to_partial(state, edge, partial, shard, resolution)
        steps.fill(flow.state_before(state), partial, _literal(resolution))
        _combine(state, name, partial, shard, resolution)


def _for_all_ranks(interval: Interval | None, extent: Size, changing: Collection[str]) -> Interval | None:
    """A part of the dimension that holds ``interval``. It may move during a call, but it keeps its length."""
    if interval is None or PEER.name in sizes.names(*interval):
        return None
    if interval[0] == 0 and sizes.same(interval[1], extent - 1):
        return None
    if sizes.names(*interval).isdisjoint(changing):
        return sizes.maximum(interval[0], 0), sizes.minimum(interval[1], extent - 1)
    if (gap := static_difference(interval[1], interval[0])) is None:
        return None
    length = sizes.minimum(gap + 1, extent)
    first = sizes.maximum(sizes.minimum(interval[0], extent - length), 0)
    return first, first + length - 1


def _literal(resolution: Resolution) -> str:
    start = conflicts.literal(resolution.start)
    return conflicts.cast(resolution.dtype, start) if resolution.dtype.as_numpy_dtype().kind == "c" else start


def _write_to_partial(
    state: dace.SDFGState, edge: Any, partial: str, shard: ShardLayout, resolution: Resolution
) -> None:
    node = edge.dst
    if state.entry_node(node) is not None:
        raise InputError(f"{node.data} is written with a conflict resolution inside a multi-device map, not out of it.")
    _retype(state, edge, resolution)
    redirect(state, edge, True, node.data, partial, shard.origin)
    node.data = partial


def _retype(state: dace.SDFGState, edge: Any, resolution: Resolution) -> None:
    """Gives everything that writes through ``edge`` the type and the resolution of the partial result."""
    for current in branch(state, edge, writes=True):
        writer, sdfg = current.src, state.sdfg
        if current.data.wcr:
            current.data.wcr = resolution.accumulate
        behind: list[tuple[dace.SDFGState, nodes.AccessNode]] = []
        if isinstance(writer, nodes.NestedSDFG):
            behind = [(s, n) for s in writer.sdfg.states() for n in s.data_nodes() if n.data == current.src_conn]
            if any(not read.data.is_empty() for s, n in behind for read in s.out_edges(n)):
                raise InputError(
                    f"{edge.dst.data} is read in the same map in which ranks add to it. Split it into two maps."
                )
            _drop_input(state, writer, current.src_conn)
        elif isinstance(writer, nodes.AccessNode) and isinstance(writer.desc(sdfg), data.View):
            _own_view(state, writer).dtype = resolution.dtype
            behind = [(state, writer)]
        elif isinstance(writer, nodes.Tasklet) and resolution.op is None:
            writer.out_connectors[current.src_conn] = dace.typeclass(None)
        for inner_state, node in behind:
            for inner in inner_state.in_edges(node):
                _retype(inner_state, inner, resolution)


def _own_view(state: dace.SDFGState, node: nodes.AccessNode) -> data.Data:
    """Gives ``node`` a view of its own. DaCe points a view that several states use at its array only once."""
    old, desc = node.data, copy.deepcopy(node.desc(state.sdfg))
    node.data = state.sdfg.add_datadesc(old, desc, find_new_name=True)
    for edge in (*state.out_edges(node), *(e for first in state.in_edges(node) for e in branch(state, first, True))):
        edge.data.data = node.data if edge.data.data == old else edge.data.data
    return desc


def _drop_input(state: dace.SDFGState, node: nodes.NestedSDFG, connector: str) -> None:
    """DaCe's frontend may connect an array that is only added to as an input too."""
    for edge in list(state.in_edges_by_connector(node, connector)):
        scope = state.entry_node(node)
        state.remove_memlet_path(edge)
        if scope is not None and state.in_degree(node) == 0:
            state.add_nedge(scope, node, Memlet())


def _combine(state: dace.SDFGState, name: str, partial: str, shard: ShardLayout, resolution: Resolution) -> None:
    sdfg, shape = state.sdfg, shard.shape
    sdfg.symbols.setdefault(RANKS.name, RANKS.dtype)
    if resolution.op:
        collective = Collective("allreduce", shape, op=resolution.op)
    else:
        collective = Collective("allgather", shape, concat_axis=0)
    total, _ = sdfg.add_transient(f"{partial}_all", collective.result_shape, resolution.dtype, find_new_name=True)
    talk = flow.state_after(state)
    dataflow.Appender(talk).write(collective, {"_in": partial}, total)

    ranges, at = steps.every_index(shape)
    source, fold = list(at), flow.state_after(talk)
    if not resolution.op:
        peer = sdfg.add_symbol("_from", dace.int64, find_new_name=True)
        flow.loop_around(fold, f"fold_{total}", peer, 0, RANKS - 1)
        source[0] += sizes.symbol(peer) * shape[0]
    target = subsets.Range.from_indices([index + first for index, first in zip(at, shard.origin, strict=True)])
    folded = conflicts.applied(resolution.combine, sdfg.arrays[name].dtype, "_old", "_x")
    fold.add_mapped_tasklet(
        "fold",
        ranges,
        {"_x": Memlet(data=total, subset=subsets.Range.from_indices(source)), "_old": Memlet(data=name, subset=target)},
        f"_y = _old\nif _x != {_literal(resolution)}:\n    _y = {folded}",
        {"_y": Memlet(data=name, subset=copy.deepcopy(target))},
        external_edges=True,
    )
