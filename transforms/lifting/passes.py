"""The passes that lift a DaCe program. Each leaves one statement in each state."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import dace
from dace import data
from dace.sdfg import nodes
from dace.sdfg import utils as sdfg_utils
from dace.sdfg.state import LoopRegion

from libnodes import Compute
from libnodes.formulas import sizes
from transforms import flow
from transforms.base import Pass
from transforms.lifting.fusion import Fusion, Other, Step
from transforms.lifting.reader import Reader
from transforms.lifting.statement import Statement, UnliftableError
from transforms.lifting.writer import Writer, drop_unused
from transforms.multidevice.schedule import multidevice_maps
from transforms.placement.offload import host_scalars


class StatementPass(Pass):
    """A pass over the statements of a DaCe program. It leaves a program with multi-device maps to its author."""

    forbids: tuple[str, ...] = ("offloaded", "sequenced")

    def transform(self, sdfg: dace.SDFG) -> int:
        hides_uses = any(isinstance(desc, data.Reference) for desc in sdfg.arrays.values())
        if hides_uses or multidevice_maps(sdfg):
            return 0
        count = self.rewrite(sdfg)
        drop_unused(sdfg)
        sdfg_utils.set_nested_sdfg_parent_references(sdfg)
        return count

    def rewrite(self, sdfg: dace.SDFG) -> int:
        raise NotImplementedError


class LiftStatements(StatementPass):
    """Replaces maps, tasklets, copies and DaCe's library nodes by :class:`Compute` nodes that do the same.

    Whatever has a schedule, an expansion, instrumentation or an order of loops that someone chose stays as it is.
    """

    def rewrite(self, sdfg: dace.SDFG) -> int:
        for state in list(sdfg.states()):
            if can_split(state):
                flow.split(state)
        reader, on_host = Reader(sdfg), host_scalars(sdfg)
        writer, found = Writer(sdfg, reader.arrays), {}
        for state in sdfg.states():
            is_on_host = all(node.data in on_host for node in state.data_nodes())
            if not is_on_host and not _is_lifted(state):
                with contextlib.suppress(UnliftableError):
                    found[state] = reader.whole(state), reader.scope_of(state).spans
        for state, (statements, spans) in found.items():
            writer.replace(state, statements, spans)
        return len(found)


class FuseStatements(StatementPass):
    """Computes a temporary where it is read, unless that would cost more than to store it."""

    def rewrite(self, sdfg: dace.SDFG) -> int:
        reader, changes = Reader(sdfg), []
        for line in flow.lines(sdfg):
            steps = [_step(reader, part) for part in line]
            counts, spans = reader.uses.of_all(line), reader.scope_of(line[0]).spans
            fused = Fusion(reader.arrays, spans, reader.is_temporary, reader.locals_of(counts))(steps)
            changes.append((line, steps, fused, spans))
        writer, count = Writer(sdfg, reader.arrays), 0
        for line, steps, fused, spans in changes:
            # Statements keep their order, so each run of them goes where the last of its states was.
            for (parts, old), (_, new) in zip(_runs(line, steps), _runs(fused, fused), strict=True):
                if old != new:
                    for state in parts[:-1]:
                        state.remove_nodes_from(state.nodes())
                    writer.replace(parts[-1], new, spans)
                    count += 1
        return count


class ParallelizeLoops(StatementPass):
    """Replaces each loop whose iterations are independent, or only accumulate, by statements that do them all."""

    def rewrite(self, sdfg: dace.SDFG) -> int:
        reader, found = Reader(sdfg), {}
        pending = list(sdfg.nodes())
        for block in pending:
            with contextlib.suppress(UnliftableError):
                if isinstance(block, LoopRegion):
                    found[block] = reader.whole(block), reader.scope_of(block).spans
            if block not in found and not isinstance(block, dace.SDFGState):
                pending += block.nodes()
        writer = Writer(sdfg, reader.arrays)
        for loop, (statements, spans) in found.items():
            writer.replace(loop, statements, spans)
        return len(found)


def can_split(state: dace.SDFGState) -> bool:
    """Whether its steps may go to states of their own, which changes when arrays are allocated and what is timed."""
    outer = flow.outermost(state)
    accesses = [node for node in outer if isinstance(node, nodes.AccessNode)]
    is_plain = state.instrument.name == "No_Instrumentation" and not state.location
    return (
        is_plain
        and not any(node.setzero or node.instrument.name != "No_Instrumentation" for node in accesses)
        and not any(isinstance(node.desc(state.sdfg), data.Stream) for node in accesses)
        and all(edge.data.data or (edge.data.is_empty() and edge.src_conn is None) for edge in state.edges())
    )


def lift_alone(state: dace.SDFGState) -> tuple[dace.SDFGState, Compute] | None:
    """Replaces the one step of ``state`` by its statement, if it has exactly one. Gives the new state and node."""
    reader = Reader(state.sdfg)
    try:
        statements, spans = reader.whole(state), reader.scope_of(state).spans
    except UnliftableError:
        return None
    if len(statements) != 1 or any(sizes.is_static(extent) and extent <= 0 for extent in statements[0].extents):
        return None
    state.remove_nodes_from(state.nodes())
    Writer(state.sdfg, reader.arrays).write(state, statements[0], spans)
    return state, next(node for node in state.nodes() if isinstance(node, Compute))


def _is_lifted(state: dace.SDFGState) -> bool:
    return [type(node) for node in state.nodes() if not isinstance(node, nodes.AccessNode)] == [Compute]


def statements_of(reader: Reader) -> list[tuple[dace.SDFGState, Statement]]:
    """The states that are one statement each."""
    steps = ((state, _step(reader, state)) for state in reader.sdfg.states() if _is_lifted(state))
    return [(state, step) for state, step in steps if isinstance(step, Statement)]


def _step(reader: Reader, part: Any) -> Step:
    if isinstance(part, dace.SDFGState) and _is_lifted(part):
        with contextlib.suppress(UnliftableError):
            if len(found := reader.whole(part)) == 1:
                return found[0]
    return Other(part, set(reader.uses.of(part)), reader.uses.written(part), flow.is_left_early(part))


def _runs(parts: list[Any], steps: list[Step]) -> Iterator[tuple[list[Any], list[Statement]]]:
    """The statements before, between and after the other steps, each with their entries in ``parts``."""
    ends = [-1, *(n for n, step in enumerate(steps) if isinstance(step, Other)), len(steps)]
    for before, after in itertools.pairwise(ends):
        yield parts[before + 1 : after], steps[before + 1 : after]  # type: ignore[misc]
