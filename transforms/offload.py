"""Moves a whole program to the GPU."""

import dace
from dace import properties
from dace.sdfg import nodes

from libnodes.errors import InputError
from libnodes.threads import GPU_BLOCK
from transforms.base import Pass

_HOST_SCHEDULES = (dace.ScheduleType.Default, dace.ScheduleType.CPU_Multicore, dace.ScheduleType.Sequential)
_HOST_STORAGE = (dace.StorageType.Default, dace.StorageType.CPU_Heap)


@properties.make_properties
class Offload(Pass):
    """Puts all arrays in GPU memory, and runs each library node and outermost map there.

    Arguments move too, so the program copies nothing and waits for nothing: its caller does both.
    """

    def transform(self, sdfg: dace.SDFG) -> int:
        count = 0
        for state in sdfg.states():
            state.nosync = True
            for node in state.scope_children()[None]:
                if isinstance(node, nodes.AccessNode):
                    if (desc := node.desc(sdfg)).storage in _HOST_STORAGE:
                        desc.storage = dace.StorageType.GPU_Global
                elif isinstance(node, nodes.LibraryNode):
                    node.schedule = dace.ScheduleType.GPU_Device
                    count += 1
                elif isinstance(node, nodes.MapEntry) and node.schedule in _HOST_SCHEDULES:
                    node.schedule = dace.ScheduleType.GPU_Device
                    node.map.gpu_block_size = node.map.gpu_block_size or [GPU_BLOCK, 1, 1]
                    count += 1
                elif isinstance(node, nodes.CodeNode):
                    raise InputError(
                        f"{node.label} runs on the host, so it cannot use arrays on the GPU. Put it inside a map, "
                        "or apply Offload before you expand library nodes."
                    )
        return count
