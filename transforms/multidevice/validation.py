"""Rejects multi-device programs that cannot be right."""

import itertools
from collections.abc import Iterator, Sequence

import dace
from dace import data
from dace.sdfg import nodes
from dace.sdfg import utils as sdfg_utils

from libnodes.collectives import Collective
from libnodes.collectives.messages import Message
from libnodes.collectives.synchronize import PEER
from libnodes.errors import InputError
from libnodes.formulas import sizes
from transforms.multidevice import conflicts, grids, intervals
from transforms.multidevice.accesses import Access, Footprints
from transforms.multidevice.schedule import (
    enclosing_scopes,
    is_multidevice,
    is_resident,
    is_sequential,
    multidevice_maps,
)


def validate_multidevice(sdfg: dace.SDFG) -> None:
    """Raises InputError, with every fault that it finds, if the multi-device maps or collectives are misplaced."""
    faults = [
        f"The map {entry.label} {fault}." for entry, state in multidevice_maps(sdfg) for fault in _of(state, entry)
    ]
    for node, state in sdfg.all_nodes_recursive():
        if isinstance(node, Collective | Message):
            faults += (f"The call to {node.label} {fault}." for fault in _of_collective(state, node))
    if faults:
        raise InputError("\n".join(dict.fromkeys(faults)))


def _of(state: dace.SDFGState, entry: nodes.MapEntry) -> Iterator[str]:
    if outer := next(itertools.filterfalse(is_sequential, enclosing_scopes(state, entry)), None):
        kind = "multi-device map" if is_multidevice(outer) else "map"
        yield f"is inside the {kind} {outer.label}. Only loops and Sequential maps may lie around it"
    elif len(entry.map.params) != 1:
        yield "has several dimensions, but ranks have one. Split it with MapExpansion, or use GPUMultiTransformMap"
    elif sdfg_utils.has_dynamic_map_inputs(state, entry):
        yield "has a range that depends on data. Give it a number or a symbol"
    elif not (sizes.is_static(step := entry.map.range[0][2]) and step > 0):
        yield f"has the step {step}. Give it a positive number"
    else:
        first, last, _ = entry.map.range[0]
        several = intervals.static_difference(last, first) != 0
        yield from faults_of_writes(state.sdfg, accesses_of(state, entry), several, step)


def accesses_of(state: dace.SDFGState, entry: nodes.MapEntry, footprints: Footprints | None = None) -> list[Access]:
    """The accesses of the map at ``entry`` to the arrays and views around it."""
    footprints, found = footprints or Footprints(state.sdfg), list[Access]()
    for writes, edges in ((False, state.in_edges(entry)), (True, state.out_edges(state.exit_node(entry)))):
        for edge in edges:
            node = edge.dst if writes else edge.src
            if isinstance(node, nodes.AccessNode):
                found += footprints.of_edge(state, edge, node.data, writes)
    return found


def are_apart(writes: Sequence[Access]) -> bool:
    """Whether no two ranks can write the same element."""
    box = [intervals.hull(dim) for dim in zip(*(access.box for access in writes), strict=True)]
    return any(intervals.are_apart(dim, PEER.name) for dim in box) or grids.are_apart(box, PEER)


def faults_of_writes(sdfg: dace.SDFG, accesses: Sequence[Access], several: bool = True, step: int = 1) -> Iterator[str]:
    """Why ranks cannot make ``accesses`` at the same time. Each reason continues a sentence about a map."""
    for name in dict.fromkeys(access.array for access in accesses):
        desc = sdfg.arrays[name]
        writes = [access for access in accesses if access.array == name and access.writes]
        resolutions = list(dict.fromkeys(access.wcr for access in writes))
        if not isinstance(desc, data.Array | data.Scalar) or isinstance(desc, data.Reference | data.ContainerArray):
            yield f"uses {name}, which is a {type(desc).__name__}. Only arrays and scalars can move between ranks"
        elif not several or not writes or are_apart(writes):
            continue
        elif len(resolutions) > 1:
            yield f"may write one element of {name} in different ways from different ranks. Split it into two maps"
        elif (wcr := resolutions[0]) and conflicts.resolve(wcr, desc.dtype) is None:
            yield f"resolves writes to {name} with `{wcr}`, which is not associative. Split a dimension of {name}"
        elif any(access.exact and _meets_next_rank(access, step) for access in writes):
            yield (
                f"writes the same element of {name} from different ranks. "
                "Give the write a conflict resolution, as in +=, or let each rank write its own part"
            )


def _meets_next_rank(access: Access, step: int) -> bool:
    following = access.substituted({PEER.name: PEER + step})
    for mine, theirs in zip(access.box, following.box, strict=True):
        assert mine and theirs
        if (intervals.static_difference(mine[1], mine[0]) or 0) < 0:  # a map with no iteration writes nothing
            return False
        gaps = (intervals.static_difference(theirs[0], mine[1]), intervals.static_difference(mine[0], theirs[1]))
        if PEER.name in sizes.names(*mine) and not all(gap is not None and gap <= 0 for gap in gaps):
            return False
    return True


def _of_collective(state: dace.SDFGState, node: Collective | Message) -> Iterator[str]:
    scopes = list(itertools.filterfalse(is_sequential, enclosing_scopes(state, node)))
    arrays = [state.sdfg.arrays[edge.data.data] for edge in state.all_edges(node) if not edge.data.is_empty()]
    if not scopes and all(map(is_resident, arrays)):  # every rank runs it, on arrays of its own
        return
    if not any(map(is_multidevice, scopes)):
        yield "is outside any multi-device map. Put it in `for g in dace.map[0:ranks] @ ScheduleType.GPU_Multidevice`"
    elif not is_multidevice(scopes[0]):
        yield f"is inside the parallel map {scopes[0].label}. Call it on a whole array, or from a `range` loop"
    elif isinstance(node, Collective) and not node.group:
        for what, values in (("root", [node.root]), ("shape", node.shape)):
            if scopes[0].map.params[0] in _outer_names(state.sdfg, sizes.names(*values), scopes[0]):
                yield f"has a {what} that differs from rank to rank. All ranks must agree on it"


def _outer_names(sdfg: dace.SDFG, names: set[str], entry: nodes.MapEntry) -> set[str]:
    """The symbols in the SDFG of ``entry`` that ``names`` of ``sdfg`` stand for."""
    while not any(entry in state.nodes() for state in sdfg.states()):
        mapping = sdfg.parent_nsdfg_node.symbol_mapping
        names, sdfg = sizes.names(*(mapping[name] for name in names & mapping.keys())), sdfg.parent_sdfg
    return names
