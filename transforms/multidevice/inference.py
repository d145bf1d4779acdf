"""Fills in the schedules and storage of what a rank runs on a GPU."""

import dace
from dace import ScheduleType, StorageType, data, dtypes
from dace.sdfg import infer_types, nodes
from dace.transformation import helpers

from libnodes.formulas import sizes
from transforms.multidevice.schedule import MULTIDEVICE, mark, multidevice_maps
from transforms.multidevice.validation import accesses_of, are_apart

_BLOCK = 256


def infer_multidevice(sdfg: dace.SDFG) -> None:
    """Fills in the defaults inside each multi-device map of ``sdfg``, as they are on GPUs.

    The outermost maps become kernels. Arrays outside kernels are in global memory; inside, they are shared if the
    kernel has a thread-block map, and registers otherwise. ``location["rank"]`` of an array says where it lives: on
    the rank that the map's parameter names, "split" between the ranks that write it, or on "all" that read it.
    """
    for entry, state in multidevice_maps(sdfg):
        _infer(state, entry, entry.map.params[0])
        accesses = accesses_of(state, entry)
        for name in {access.array for access in accesses}:
            desc, writes = state.sdfg.arrays[name], [a for a in accesses if a.array == name and a.writes]
            is_split = bool(writes) and (are_apart(writes) or not writes[0].wcr)
            mark(desc, "rank", "split" if is_split else desc.location.get("rank", "all"))


def _infer(state: dace.SDFGState, scope: nodes.EntryNode | None, rank: str) -> None:
    """For the nodes of ``scope``, which run on the host of the rank called ``rank``."""
    # Arrays first, or DaCe would take them for those of the first kernel that uses them.
    for node in sorted(state.scope_children()[scope], key=lambda node: not isinstance(node, nodes.AccessNode)):
        if isinstance(node, nodes.AccessNode) and (desc := node.desc(state.sdfg)).transient:
            mark(desc, "rank", rank)
            if isinstance(desc, data.Array) and desc.storage == StorageType.Default:
                desc.storage = StorageType.GPU_Global
        elif isinstance(node, nodes.NestedSDFG):
            for inner in node.sdfg.states():
                _infer(inner, None, rank)
        elif isinstance(node, nodes.LibraryNode) and node.schedule == ScheduleType.Default:
            node.schedule = ScheduleType.GPU_Device
        elif isinstance(node, nodes.MapEntry):
            make_kernel(state, node)


def make_kernel(state: dace.SDFGState, entry: nodes.MapEntry) -> None:
    if entry.map.schedule not in dtypes.GPU_KERNEL_SCHEDULES:
        entry.map.schedule = ScheduleType.GPU_Device
    # DaCe would make inner maps thread blocks, which needs fixed sizes and repeats the code around them per thread.
    for node, _ in state.scope_subgraph(entry, include_entry=False, include_exit=False).all_nodes_recursive():
        if isinstance(node, nodes.EntryNode | nodes.LibraryNode) and node.schedule not in dtypes.GPU_SCHEDULES:
            node.schedule = ScheduleType.Sequential
    infer_types.set_default_schedule_and_storage_types(entry, [None, MULTIDEVICE, entry.map.schedule], state=state)
    if entry.map.gpu_block_size is None and not helpers.gpu_map_has_explicit_threadblocks(state, entry):
        entry.map.gpu_block_size = _block_size(list(map(sizes.plain, reversed(entry.map.range.size()))))


def _block_size(extents: list[sizes.Size]) -> list[int]:
    """Threads for the innermost dimension first, with what a short one leaves going to the next."""
    inner = extents[0]
    if len(extents) == 1:
        return [_BLOCK, 1, 1]
    width = min(_BLOCK, 1 << max(inner - 1, 0).bit_length()) if sizes.is_static(inner) else _BLOCK // 4
    return [width, _BLOCK // width, 1]
