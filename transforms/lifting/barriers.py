"""Says which threads of a persistent kernel run each statement, and where they wait for each other."""

from collections.abc import Iterator
from typing import Any

import dace
from dace import ScheduleType
from dace.sdfg.state import ConditionalBlock, LoopRegion

from libnodes import Compute
from transforms import flow
from transforms.lifting.passes import statements_of
from transforms.lifting.reader import Reader
from transforms.lifting.statement import Statement


class Barriers:
    """Each thread has its own copy of the kernel's transients, and knows the symbols ``_block`` and ``_thread``."""

    def __init__(self, kernel: dace.SDFG) -> None:
        self._kernel, self._reader = kernel, Reader(kernel)
        self._statements = dict(statements_of(self._reader))
        self._private = {name for name, desc in kernel.arrays.items() if desc.transient}
        self._shared = self._reader.uses.written(kernel) & kernel.arrays.keys() - self._private
        self._steering = flow.read_by_control_flow(kernel) & self._shared

    def place(self) -> None:
        serial, pending = [], list(self._kernel.nodes())
        for block in pending:
            if isinstance(block, LoopRegion | ConditionalBlock) and self._is_serial(block):
                serial.append(block)
            elif not isinstance(block, dace.SDFGState):
                pending += block.nodes()
        alone = {inner for block in serial for inner in flow.blocks_in(block)}
        for state, statement in self._statements.items():
            (node,) = (node for node in state.nodes() if isinstance(node, Compute))
            node.schedule = ScheduleType.GPU_Persistent
            if state in alone or statement.array in self._private:
                node.schedule = ScheduleType.Sequential if _is_one_step(statement) else ScheduleType.GPU_ThreadBlock
        needs = [
            list(self._needed(line, serial)) for line in flow.lines(self._kernel) if line[0].parent_graph not in alone
        ]
        for block, is_after in dict.fromkeys(need for found in needs for need in found):
            state = (flow.state_after if is_after else flow.state_before)(block, "barrier")
            state.add_tasklet("barrier", {}, {}, "shoal::barrier();", dace.Language.CPP, side_effects=True)
        for block in serial:
            flow.choose(block, "_block == 0 and _thread == 0", block)

    def _is_serial(self, block: Any) -> bool:
        """Whether one thread can run all of it, unseen by the others."""
        uses = self._reader.uses
        private = uses.written(block) - self._shared
        return (
            all(_is_one_step(self._statements[state]) for state in block.states() if state.nodes())
            and all(uses.of(block)[name] == uses.everywhere[name] for name in private)
            and not flow.is_left_early(block)
        )

    def _needed(self, line: list[Any], serial: list[Any]) -> Iterator[tuple[Any, bool]]:
        """The blocks before or after which a barrier must stand. Each line starts and ends with nothing under way."""
        uses, last = self._reader.uses, None
        read, written, is_one_thread, may_be_steering = set[str](), set[str](), True, True
        for part in line:
            reads, writes = uses.of(part).keys() & self._shared, uses.written(part) & self._shared
            if part in serial or part in self._statements:
                statement = self._statements.get(part)
                is_alone = statement is None or (_is_one_step(statement) and bool(writes))
                meets = (writes & read or reads & written) and not (is_one_thread and is_alone)
                if meets or (may_be_steering and writes & self._steering):
                    yield part, False
                    read, written, is_one_thread, may_be_steering = set(), set(), True, False
                read, written, is_one_thread = read | reads, written | writes, is_one_thread and (is_alone or not reads)
            elif reads or not isinstance(part, dace.InterstateEdge | dace.SDFGState):
                if read:
                    yield last, True
                read, written, is_one_thread, may_be_steering = set(), set(), True, True
            last = last if isinstance(part, dace.InterstateEdge) else part
        if read and self._kernel.sink_nodes() != [last]:
            yield last, True


def _is_one_step(statement: Statement) -> bool:
    return all(extent == 1 for extent in statement.extents) and not any(p.op == "reduce" for p in statement.parts)
