"""The copies of its slices that a tiled map gives each rank.

They show what a rank needs. When the program is lowered, each rank keeps one shard per array for the whole call,
and the copies become parts of that shard, so that nothing is copied from one map to the next.
"""

import copy
from collections.abc import Sequence
from typing import Any

import dace
import sympy
from dace import Memlet, data, subsets, symbolic
from dace.sdfg import nodes

from libnodes import dataflow
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from transforms.multidevice.intervals import Interval, unify
from transforms.multidevice.schedule import is_multidevice
from transforms.multidevice.shards import ShardLayout, redirect

_COPY_OF = "copy_of"
#: In the location of an array that all ranks reach where it lies.
PEER_ACCESS = "peer_access"


def add_local_copy(state: dace.SDFGState, edge: Any, writes: bool, box: Sequence[Interval], prefix: str) -> None:
    """Routes ``edge``, which is just inside a multi-device map, through a copy of ``box``."""
    sdfg, array = state.sdfg, edge.data.data
    outer = state.entry_node(edge.src if writes else edge.dst)
    outer = outer if is_multidevice(outer) else state.entry_node(outer)
    shape = tuple(_longest(dim, whole, outer.map) for dim, whole in zip(box, sdfg.arrays[array].shape, strict=True))
    desc = sdfg.arrays[array]
    desc = ShardLayout.of(desc, [(0, n - 1) for n in shape]).descriptor(
        desc.as_array() if isinstance(desc, data.View) else desc
    )
    desc.transient, desc.location = True, {_COPY_OF: array}
    desc.storage, desc.lifetime = dace.StorageType.Default, dace.AllocationLifetime.Scope
    name = sdfg.add_datadesc(f"{prefix}_{array}", desc, find_new_name=True)
    redirect(state, edge, writes, array, name, tuple(first for first, _ in box))
    part = subsets.Range([(first, last, 1) for first, last in box])
    local_part = subsets.Range([(0, unify(last - first), 1) for first, last in box])
    memlet = Memlet(data=array, subset=part, other_subset=local_part)
    dataflow.interpose(state, edge, name, *((edge.data, memlet) if writes else (memlet, edge.data)))


def _longest(interval: Interval, whole: Size, outer: nodes.Map) -> Size:
    """An extent that holds ``interval`` on every rank. DaCe allows no map's parameter in the shape of an array."""
    rank, extent = outer.params[0], sympy.sympify(unify(interval[1] - interval[0] + 1))
    ends = {end: sizes.symbol(rank) for end in extent.atoms(symbolic.int_floor) if rank in sizes.names(end)}
    if rank in sizes.names(sympy.expand(extent.xreplace(ends))):
        return whole
    return sizes.substitute(extent, {rank: outer.range[0][1]})  # the last rank's share is never shorter than another


def remove_local_copies(sdfg: dace.SDFG) -> None:
    """Undoes :func:`add_local_copy`, wherever later transformations have left its shape alone."""
    uses = [(state, node) for state in sdfg.states() for node in state.data_nodes() if _is_copy(node.desc(sdfg))]
    names = [node.data for _, node in uses]
    for state, node in uses:
        entry = state.entry_node(node)
        if names.count(node.data) > 1 or not is_multidevice(entry) or state.degree(node) != 2:
            continue
        before, after = state.in_edges(node)[0], state.out_edges(node)[0]
        writes = after.dst is state.exit_node(entry)
        outer, inner = (after, before) if writes else (before, after)
        if (not writes and before.src is not entry) or outer.data.data == node.data or inner.data.data != node.data:
            continue
        origin = tuple(-sizes.plain(first) for first, _, _ in outer.data.subset)
        redirect(state, inner, writes, node.data, outer.data.data, origin)
        state.remove_node(node)
        state.add_edge(before.src, before.src_conn, after.dst, after.dst_conn, copy.deepcopy(inner.data))
        sdfg.remove_data(node.data, validate=False)


def _is_copy(desc: data.Data) -> bool:
    return _COPY_OF in desc.location
