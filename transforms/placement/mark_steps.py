"""Has a program note when each of its steps starts."""

import dace
from dace import properties
from dace.sdfg import nodes

from libnodes.environments import Trace
from libnodes.operator import identifier
from transforms.base import Pass
from transforms.multidevice.schedule import RANK

#: The label of the state that marks the start of step N is this, then N. The step is the state after it.
MARK = "shoal_mark_"


@properties.make_properties
class MarkSteps(Pass):
    """Puts a call into ``support/include/trace.h`` before each state that does work, and one at the end.

    Run it after ``Sequence(steps_per_state=1)``. On a GPU the program then waits at its end, and is no CUDA graph.
    """

    def transform(self, sdfg: dace.SDFG) -> int:
        states = [state for state in sdfg.states() if state.edges()]
        on_gpu = any(desc.storage == dace.StorageType.GPU_Global for desc in sdfg.arrays.values())
        stream = "__state->gpu_context->streams[0]"

        def fill(state: dace.SDFGState, step: int, name: str, then: str = "") -> None:
            arguments = f'{step}, "{identifier(name)}", {stream}' if on_gpu else step
            code = f"shoal::trace::mark({arguments}); {then}"
            tasklet = state.add_tasklet("mark", {}, {}, code, dace.Language.CPP, side_effects=True)
            tasklet.environments, state.nosync = {Trace.full_class_path()}, True

        for step, state in enumerate(states):
            region = state.parent_graph
            before = region.add_state_before(state, f"{MARK}{step}", is_start_block=region.start_block is state)
            fill(before, step, next((n.label for n in state.nodes() if isinstance(n, nodes.CodeNode)), state.label))
        end = f"cudaStreamSynchronize({stream}); shoal::trace::read_events(); " * on_gpu
        for sink in sdfg.sink_nodes():
            fill(
                sdfg.add_state_after(sink),
                -1,
                "",
                f"{end}shoal::trace::write({RANK if RANK.name in sdfg.symbols else 0});",
            )
        return len(states)
