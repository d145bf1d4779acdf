"""Puts a whole program on the GPU, or takes it off."""

import copy
from typing import Any

import dace
from dace import Memlet, ScheduleType, StorageType, data, subsets
from dace.dtypes import GPU_SCHEDULES
from dace.sdfg import nodes

from libnodes import Operator, dataflow
from libnodes.errors import InputError
from transforms import flow
from transforms.base import Pass, is_of_dace
from transforms.flow import read_by_control_flow
from transforms.multidevice import parts
from transforms.multidevice.inference import make_kernel
from transforms.multidevice.schedule import enclosing_scopes, is_multidevice

_GPU_STORAGE = (StorageType.GPU_Global, StorageType.GPU_Shared, StorageType.CPU_Pinned)


class Offload(Pass):
    """Puts all arrays in GPU memory, and runs each library node, outermost map and lone tasklet there.

    Arguments move too, so the program copies nothing and waits for nothing: its caller does both. Scalar arguments
    stay on the host, with the scalars that follow from them alone. What branches and loops decide on is copied to the
    host each time that it is written.
    """

    forbids, ensures = ("set on its expansions",), ("offloaded",)

    def transform(self, sdfg: dace.SDFG) -> int:
        return _offload(sdfg, None)


class StayOnHost(Pass):
    """Takes the GPU's schedules and storage out of a program."""

    def transform(self, sdfg: dace.SDFG) -> int:
        scheduled = _on_gpu(sdfg)
        for node, state in scheduled:
            is_outermost = all(map(is_multidevice, enclosing_scopes(state, node)))
            node.schedule = ScheduleType.Default if is_outermost else ScheduleType.Sequential
        for _, _, desc in sdfg.arrays_recursive():
            if desc.storage in _GPU_STORAGE:
                desc.storage = StorageType.Default
        return len(scheduled)


def uses_gpu(sdfg: dace.SDFG) -> bool:
    return bool(_on_gpu(sdfg))


def _on_gpu(sdfg: dace.SDFG) -> list[tuple[nodes.Node, dace.SDFGState]]:
    found = sdfg.all_nodes_recursive()
    return [
        (n, s) for n, s in found if isinstance(n, nodes.EntryNode | nodes.LibraryNode) and n.schedule in GPU_SCHEDULES
    ]


def _offload(sdfg: dace.SDFG, by_value: set[str] | None) -> int:
    outermost = [(node, state) for state in sdfg.states() for node in state.scope_children()[None]]
    on_host, deciding = host_scalars(sdfg, by_value), read_by_control_flow(sdfg)
    outermost = [(node, state) for node, state in outermost if not _launches(state, node)]
    used = {node.data for node, _ in outermost if isinstance(node, nodes.AccessNode)}
    for name, desc in sdfg.arrays.items():
        is_moved = (name in used or name in deciding or not desc.transient) and name not in on_host
        if is_moved and desc.storage not in _GPU_STORAGE:
            desc.storage = StorageType.GPU_Global
    count = sum(_place(state, node, on_host) for node, state in outermost)
    for name in sorted(deciding):
        if sdfg.arrays[name].storage == StorageType.GPU_Global:
            _mirror(sdfg, name)
    for name, desc in list(sdfg.arrays.items()):
        if type(desc) is data.Scalar and desc.storage == StorageType.GPU_Global:  # DaCe would read some on the host
            sdfg.arrays[name] = data.Array(
                desc.dtype, [1], desc.transient, storage=desc.storage, lifetime=desc.lifetime
            )
    for state in sdfg.states():
        state.nosync = _only_queues(state)
    return count


def _launches(state: dace.SDFGState, node: nodes.Node) -> bool:
    """Whether it is a call from the host to a library, on arrays that are on the GPU already."""
    on_gpu = (state.sdfg.arrays[name].storage == StorageType.GPU_Global for name in _operands(state, node))
    return _calls_library(node) and all(on_gpu)


def _calls_library(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Tasklet) and node.language != dace.Language.Python and bool(node.environments)


def host_scalars(sdfg: dace.SDFG, by_value: set[str] | None = None) -> set[str]:
    """The scalars that only lone tasklets write, from nothing but such scalars. Of arguments, those ``by_value``."""
    scalars = (name for name, desc in sdfg.arrays.items() if type(desc) is data.Scalar)
    found = {name for name in scalars if by_value is None or name in by_value or sdfg.arrays[name].transient}
    found -= {name for name in found if sdfg.arrays[name].storage in _GPU_STORAGE}
    ties = []
    for state in sdfg.states():
        scopes = state.scope_dict()
        for edge in (e for e in state.edges() if isinstance(e.dst, nodes.AccessNode) and not e.data.is_empty()):
            if scopes[edge.dst] is not None or not isinstance(edge.src, nodes.Tasklet | nodes.AccessNode):
                found.discard(edge.dst.data)
            elif isinstance(edge.src, nodes.Tasklet):
                ties.append((edge.dst.data, _operands(state, edge.src)))
            else:
                ties.append((edge.dst.data, {edge.src.data}))
    while lost := {name for name, others in ties if name in found and not others <= found}:
        found -= lost
    return found


def _operands(state: dace.SDFGState, node: nodes.Node) -> set[str]:
    return {edge.data.data for edge in state.all_edges(node) if not edge.data.is_empty()}


def _place(state: dace.SDFGState, node: nodes.Node, on_host: set[str]) -> int:
    """Gives the number of nodes that now run on the GPU."""
    from_host = [edge for edge in state.in_edges(node) if edge.data.data in on_host]
    if isinstance(node, nodes.NestedSDFG):
        by_value = {e.dst_conn for e in from_host if type(node.sdfg.arrays[e.dst_conn]) is data.Scalar}
        for edge in (edge for edge in from_host if edge.dst_conn not in by_value):
            _pass_through(state, edge, StorageType.GPU_Global)
        return _offload(node.sdfg, by_value)
    if isinstance(node, nodes.LibraryNode):
        node.schedule = ScheduleType.GPU_Device
        for edge in () if isinstance(node, Operator) else from_host:
            _pass_through(state, edge, StorageType.GPU_Global)
    elif isinstance(node, nodes.MapEntry) and not is_multidevice(node):
        for edge in dace.sdfg.dynamic_map_inputs(state, node):
            if edge not in from_host:  # the host launches the kernel, and needs its range
                _pass_through(state, edge, StorageType.CPU_Heap)
        make_kernel(state, node)
    elif isinstance(node, nodes.Tasklet) and not _operands(state, node) <= on_host:
        _give_a_thread(state, node)
    else:
        return 0
    return 1


def _pass_through(state: dace.SDFGState, edge: Any, storage: StorageType) -> None:
    """Copies the one value that ``edge`` reads into ``storage``."""
    dtype = state.sdfg.arrays[edge.data.data].dtype
    name, _ = state.sdfg.add_scalar("passed", dtype, storage, True, find_new_name=True)
    dataflow.interpose(state, edge, name, edge.data, Memlet(f"{name}[0]"))


def _give_a_thread(state: dace.SDFGState, tasklet: nodes.Tasklet) -> None:
    ends = (end for edge in state.all_edges(tasklet) if not edge.data.is_empty() for end in (edge.src, edge.dst))
    if _calls_library(tasklet) or not all(end is tasklet or isinstance(end, nodes.AccessNode) for end in ends):
        raise InputError(
            f"{tasklet.label} runs on the host, so it cannot use arrays on the GPU. Put it inside a map, "
            "or apply Offload before you expand library nodes."
        )
    thread = nodes.Map(tasklet.label, ["_once"], subsets.Range([(0, 0, 1)]), ScheduleType.GPU_Device)
    thread.gpu_block_size = [1, 1, 1]
    parts.enclose(state, [tasklet], thread)


def _mirror(sdfg: dace.SDFG, name: str) -> None:
    """Has control flow read a copy of the array that is kept on the host."""
    desc = copy.deepcopy(sdfg.arrays[name])
    desc.storage, desc.transient, desc.location = StorageType.CPU_Heap, True, {}
    mirror = sdfg.add_datadesc(f"host_{name}", desc, find_new_name=True)
    for edge in sdfg.all_interstate_edges():
        edge.data.replace_dict({name: mirror}, replace_keys=False)
    for region in sdfg.all_control_flow_regions():
        region.replace_meta_accesses({name: mirror})
    writers = [s for s in sdfg.states() if any(node.data == name and s.in_degree(node) for node in s.data_nodes())]
    copies = [flow.state_after(state, f"{state.label}_to_host") for state in writers]
    if not sdfg.arrays[name].transient or desc.lifetime == dace.AllocationLifetime.Persistent:
        copies.append(flow.state_before(sdfg.start_block, f"{name}_to_host"))
    for state in copies:
        state.add_nedge(state.add_read(name), state.add_write(mirror), sdfg.make_array_memlet(name))


def _only_queues(state: dace.SDFGState) -> bool:
    """Whether the host needs none of its results. DaCe's library nodes may use another stream."""
    for node in state.scope_children()[None]:
        if is_of_dace(node):
            return False
        is_copy = any(isinstance(edge.src, nodes.AccessNode) and edge.data.data for edge in state.in_edges(node))
        if isinstance(node, nodes.AccessNode) and node.desc(state.sdfg).storage != StorageType.GPU_Global and is_copy:
            return False
    return True
