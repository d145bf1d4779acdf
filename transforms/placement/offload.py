"""Moves a whole program to the GPU."""

import copy

import dace
from dace import properties
from dace.sdfg import nodes

from libnodes import dataflow
from libnodes.codegen.threads import GPU_BLOCK
from libnodes.errors import InputError
from transforms.base import Pass, read_by_control_flow

_HOST_SCHEDULES = (dace.ScheduleType.Default, dace.ScheduleType.CPU_Multicore, dace.ScheduleType.Sequential)
_HOST_STORAGE = (dace.StorageType.Default, dace.StorageType.CPU_Heap)


@properties.make_properties
class Offload(Pass):
    """Puts all arrays in GPU memory, and runs each library node, outermost map and lone tasklet there.

    Arguments move too, so the program copies nothing and waits for nothing: its caller does both. The exception is
    what branches and loops decide on, which is copied to the host each time that it is written.
    """

    def transform(self, sdfg: dace.SDFG) -> int:
        count, moved = 0, set()
        for state in sdfg.states():
            state.nosync = True
            for node in list(state.scope_children()[None]):
                if isinstance(node, nodes.AccessNode):
                    if (desc := node.desc(sdfg)).storage in _HOST_STORAGE and not _is_by_value(sdfg, node.data):
                        desc.storage = dace.StorageType.GPU_Global
                        moved.add(node.data)
                elif isinstance(node, nodes.LibraryNode):
                    node.schedule = dace.ScheduleType.GPU_Device
                    count += 1
                elif isinstance(node, nodes.MapEntry) and node.schedule in _HOST_SCHEDULES:
                    node.schedule = dace.ScheduleType.GPU_Device
                    node.map.gpu_block_size = node.map.gpu_block_size or [GPU_BLOCK, 1, 1]
                    count += 1
                elif isinstance(node, nodes.NestedSDFG):
                    count += self.transform(node.sdfg)
                elif isinstance(node, nodes.Tasklet):
                    _give_a_thread(state, node)
                    count += 1
        for name in sorted(read_by_control_flow(sdfg)):
            if (desc := sdfg.arrays[name]).storage in _HOST_STORAGE and not _is_by_value(sdfg, name):
                desc.storage = dace.StorageType.GPU_Global
                moved.add(name)
            if name in moved:
                _mirror(sdfg, name)
        return count


def _is_by_value(sdfg: dace.SDFG, name: str) -> bool:
    """Whether it is a scalar argument of the outermost SDFG, or what a nested one makes of that."""
    desc = sdfg.arrays[name]
    if not isinstance(desc, dace.data.Scalar) or desc.transient:
        return False
    if sdfg.parent_sdfg is None:
        return True
    edges = sdfg.parent.in_edges_by_connector(sdfg.parent_nsdfg_node, name)
    return any(_is_by_value(sdfg.parent_sdfg, edge.data.data) for edge in edges)


def _give_a_thread(state: dace.SDFGState, tasklet: nodes.Tasklet) -> None:
    ends = (end for edge in state.all_edges(tasklet) if not edge.data.is_empty() for end in (edge.src, edge.dst))
    if tasklet.language != dace.Language.Python or not all(
        end is tasklet or isinstance(end, nodes.AccessNode) for end in ends
    ):
        raise InputError(
            f"{tasklet.label} runs on the host, so it cannot use arrays on the GPU. Put it inside a map, "
            "or apply Offload before you expand library nodes."
        )
    entry, exit = state.add_map(tasklet.label, {"_once": "0:1"}, dace.ScheduleType.GPU_Device)
    entry.map.gpu_block_size = [1, 1, 1]
    inputs, outputs = state.in_edges(tasklet), state.out_edges(tasklet)
    for edges, scope in ((inputs, entry), (outputs, exit)):
        for edge in edges:
            state.remove_edge(edge)
            dataflow.add_path(state, [edge.src, scope, edge.dst], edge.src_conn, edge.dst_conn, edge.data)
        if not edges:
            state.add_nedge(*((entry, tasklet) if scope is entry else (tasklet, exit)), dace.Memlet())


def _mirror(sdfg: dace.SDFG, name: str) -> None:
    """Has control flow read a copy of the array that is kept on the host."""
    desc = copy.deepcopy(sdfg.arrays[name])
    desc.storage, desc.transient, desc.location = dace.StorageType.CPU_Heap, True, {}
    mirror = sdfg.add_datadesc(f"{name}_on_host", desc, find_new_name=True)
    for edge in sdfg.all_interstate_edges():
        edge.data.replace_dict({name: mirror}, replace_keys=False)
    for region in sdfg.all_control_flow_regions():
        region.replace_meta_accesses({name: mirror})
    writers = [s for s in sdfg.states() if any(node.data == name and s.in_degree(node) for node in s.data_nodes())]
    copies = [state.parent_graph.add_state_after(state, f"{state.label}_to_host") for state in writers]
    if not sdfg.arrays[name].transient:
        copies.append(sdfg.add_state_before(sdfg.start_block, f"{name}_to_host", is_start_block=True))
    for state in copies:
        state.add_nedge(state.add_read(name), state.add_write(mirror), sdfg.make_array_memlet(name))
