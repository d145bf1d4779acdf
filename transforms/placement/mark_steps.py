"""Has a program note when each of its steps starts."""

import dace
from dace.sdfg import nodes

from libnodes.environments import Trace
from libnodes.operator import identifier
from transforms import flow
from transforms.base import Pass
from transforms.multidevice.schedule import RANK

#: The label of the state that marks the start of step N is this, then N. The step is the state after it.
MARK = "shoal_mark_"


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
            before = flow.state_before(state, f"{MARK}{step}")
            fill(before, step, next((n.label for n in state.nodes() if isinstance(n, nodes.CodeNode)), state.label))
        end = f"cudaStreamSynchronize({stream}); shoal::trace::read_events(); " * on_gpu
        end += f"shoal::trace::write({RANK if RANK.name in sdfg.symbols else 0});"
        for block, is_after in flow.exits(sdfg):
            fill(flow.state_after(block) if is_after else flow.state_before(block), -1, "", end)
        return len(states)
