"""Fills in the schedules and storage of what a rank runs, for a GPU or for the CPU."""

import dace
from dace import ScheduleType, StorageType, data, dtypes
from dace.sdfg import infer_types, nodes
from dace.transformation import helpers
from dace.transformation.interstate import GPUTransformSDFG

from libnodes.formulas import sizes
from transforms.multidevice.schedule import MULTIDEVICE, enclosing_scopes, is_multidevice, mark, multidevice_maps
from transforms.multidevice.validation import accesses_of, are_apart

_BLOCK = 256
_GPU_STORAGE = (StorageType.GPU_Global, StorageType.GPU_Shared, StorageType.CPU_Pinned)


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


def _infer(state: dace.SDFGState, scope: nodes.EntryNode | None, rank: str | None) -> None:
    """For the nodes of ``scope``, which run on the host of the rank called ``rank``."""
    # Arrays first, or DaCe would take them for those of the first kernel that uses them.
    for node in sorted(state.scope_children()[scope], key=lambda node: not isinstance(node, nodes.AccessNode)):
        if isinstance(node, nodes.AccessNode) and (desc := node.desc(state.sdfg)).transient:
            if rank:
                mark(desc, "rank", rank)
            if isinstance(desc, data.Array) and desc.storage == StorageType.Default:
                desc.storage = StorageType.GPU_Global
        elif isinstance(node, nodes.NestedSDFG):
            for inner in node.sdfg.states():
                _infer(inner, None, rank)
        elif isinstance(node, nodes.LibraryNode) and node.schedule == ScheduleType.Default:
            node.schedule = ScheduleType.GPU_Device
        elif isinstance(node, nodes.MapEntry):
            _make_kernel(state, node)


def _make_kernel(state: dace.SDFGState, entry: nodes.MapEntry) -> None:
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


def uses_gpu(sdfg: dace.SDFG) -> bool:
    scheduled = (
        node for node, _ in sdfg.all_nodes_recursive() if isinstance(node, nodes.EntryNode | nodes.LibraryNode)
    )
    return any(node.schedule in dtypes.GPU_SCHEDULES for node in scheduled)


def place_on_gpu(sdfg: dace.SDFG) -> None:
    """Moves all of a lowered program to the GPU, with its array arguments."""
    for desc in sdfg.arrays.values():
        if isinstance(desc, data.Array) and not desc.transient:
            desc.storage = StorageType.GPU_Global
    for state in sdfg.states():
        for node in state.scope_children()[None]:
            if isinstance(node, nodes.AccessNode) and isinstance(desc := node.desc(sdfg), data.Array):
                desc.storage = StorageType.GPU_Global
        _infer(state, None, None)
    # DaCe's autodiff orders nested SDFGs by empty edges, on which its own transformation fails.
    orders = [
        (state, edge)
        for state in sdfg.states()
        for edge in state.edges()
        if edge.data.is_empty() and isinstance(edge.src, nodes.AccessNode) and isinstance(edge.dst, nodes.NestedSDFG)
        if state.entry_node(edge.dst) is None
    ]
    for state, edge in orders:
        state.remove_edge(edge)
    options = {"sequential_innermaps": False, "register_trans": False, "simplify": False}
    if not sdfg.apply_transformations(GPUTransformSDFG, options, validate=False):
        raise dace.sdfg.InvalidSDFGError("DaCe cannot move this program to the GPU", sdfg, None)
    for state, edge in orders:
        state.add_nedge(edge.src, state.entry_node(edge.dst) or edge.dst, edge.data)


def place_on_cpu(sdfg: dace.SDFG) -> None:
    """Takes the GPU schedules and storage out of a lowered program."""
    for node, state in sdfg.all_nodes_recursive():
        if isinstance(node, nodes.EntryNode | nodes.LibraryNode) and node.schedule in dtypes.GPU_SCHEDULES:
            is_outermost = all(map(is_multidevice, enclosing_scopes(state, node)))
            node.schedule = ScheduleType.Default if is_outermost else ScheduleType.Sequential
    for _, _, desc in sdfg.arrays_recursive():
        if desc.storage in _GPU_STORAGE:
            desc.storage = StorageType.Default
