"""Splits a plain map over the ranks."""

import dace
from dace import subsets
from dace.sdfg import nodes
from dace.sdfg import utils as sdfg_utils

from libnodes.collectives.node import Communication
from libnodes.collectives.synchronize import PEER
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from transforms.multidevice import intervals, parts
from transforms.multidevice.accesses import Footprints, Span, leaves
from transforms.multidevice.schedule import is_multidevice
from transforms.multidevice.tiles import Tiling
from transforms.multidevice.validation import accesses_of, faults_of_writes


def obstacle(state: dace.SDFGState, entry: nodes.MapEntry, tiling: Tiling) -> str | None:
    """Why the map at ``entry`` cannot be tiled, or None if it can."""
    inside = [node for node, _ in state.scope_subgraph(entry).all_nodes_recursive()]
    if any(is_multidevice(node) or isinstance(node, Communication) for node in inside):
        return (
            "it is already a multi-device map"
            if is_multidevice(entry)
            else "it holds a multi-device map or a collective"
        )
    if (dim := tiling.choose([extent != 1 for extent in entry.map.range.size()])) is None:
        return tiling.why_none(len(entry.map.params))
    if reason := _why_fixed(state, entry, dim):
        return reason
    spans = _tiled(state, entry, tiling, dim, PEER)
    accesses = accesses_of(state, entry, Footprints(state.sdfg, {entry: spans}))
    return next((f"it {fault}" for fault in faults_of_writes(state.sdfg, accesses)), None)


def _why_fixed(state: dace.SDFGState, entry: nodes.MapEntry, dim: int) -> str | None:
    span = entry.map.range[dim]
    hidden = {*entry.map.params, *(edge.dst_conn for edge in sdfg_utils.dynamic_map_inputs(state, entry))}
    if varying := sizes.names(*map(sizes.plain, span)) & (hidden | state.sdfg.arrays.keys()):
        return f"the range of {entry.map.params[dim]} depends on {min(varying)}, which is not a symbol outside the map"
    if sizes.is_static(span[2]) and span[2] < 0:
        return f"{entry.map.params[dim]} counts down. Let it count up"
    return None


def _tiled(state: dace.SDFGState, entry: nodes.MapEntry, tiling: Tiling, dim: int, rank: Size) -> list[Span]:
    spans, lengths = list(entry.map.range), entry.map.range.size()
    others = (d for d in range(dim + 1, len(spans)) if lengths[d] != 1 and not _why_fixed(state, entry, d))
    for own, (place, count) in tiling.directions(dim, others, rank).items():
        spans[own] = _tile(spans[own], place, count, state.sdfg)
    return spans


def _tile(span: Span, rank: Size, ranks: Size, sdfg: dace.SDFG) -> Span:
    first, last, step = map(sizes.plain, span)
    count = sizes.floor_div(intervals.unify(last - first + step), step)
    extents = {extent for desc in sdfg.arrays.values() if not desc.transient for extent in desc.shape}
    # C++ and SymPy round the shares of a negative count differently.
    start, stop = parts.share(count if count in extents else sizes.maximum(count, 0), rank, ranks)
    return intervals.unify(first + start * step), intervals.unify(first + (stop - 1) * step), step


def _inside(interval: intervals.Interval | None, extent: Size) -> intervals.Interval:
    """Bounds may be too wide, as those of a map with a step are, and DaCe refuses what it sees to be outside."""
    first, last = interval or (0, extent - 1)
    before, after = (intervals.static_difference(*pair) or 0 for pair in ((0, first), (last, extent - 1)))
    return first + max(before, 0), last - max(after, 0)


def tile(state: dace.SDFGState, entry: nodes.MapEntry, tiling: Tiling) -> nodes.MapEntry:
    """Tiles the map at ``entry``, and gives the entry of the multi-device map around it."""
    dim = tiling.choose([extent != 1 for extent in entry.map.range.size()])
    outer, rank = tiling.new_map(state, entry.label, entry.map.params[dim])
    entry.map.range = subsets.Range(_tiled(state, entry, tiling, dim, rank))
    exit_node = state.exit_node(entry)
    outer_entry = parts.enclose(state, state.scope_subgraph(entry).nodes(), outer)

    footprints = Footprints(state.sdfg)
    for writes, edges in ((False, state.in_edges(entry)), (True, state.out_edges(exit_node))):
        for edge in edges:
            if edge.data.is_empty() or not (edge.src_conn if writes else edge.dst_conn).startswith(("IN_", "OUT_")):
                continue
            array = state.memlet_path(edge)[-1].dst if writes else state.memlet_path(edge)[0].src
            if not isinstance(array, nodes.AccessNode) or array.data != edge.data.data:
                continue
            accesses = [a.substituted({PEER.name: rank}) for a in footprints.of_edge(state, edge, array.data, writes)]
            if not accesses:
                continue
            hulls = [intervals.hull(dims) for dims in zip(*(access.box for access in accesses), strict=True)]
            box = list(map(_inside, hulls, array.desc(state.sdfg).shape))
            edge.data.subset = subsets.Range([(first, last, 1) for first, last in box])
            # A copy is written back in full, so the rank must write all of it.
            is_whole = not writes or (len(accesses) == 1 and accesses[0].exact)
            users = (leaf.src if writes else leaf.dst for leaf in leaves(state, edge, writes))
            is_plain = not any(isinstance(user, nodes.NestedSDFG) for user in users)
            is_plain &= not any(access.needs_strides or access.needs_indices for access in accesses)
            tiling.place(state, edge, writes, box if is_whole and is_plain else None)
    return outer_entry
