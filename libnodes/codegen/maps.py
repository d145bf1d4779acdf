"""The ``maps`` expansion: any operator as plain maps with exact memlets, for DaCe's transformations to work on.

A reduction is a sequential map inside a parallel one, which adds to a temporary through a conflict resolution.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import dace
from dace import Memlet
from dace.sdfg import nodes
from dace.sdfg.scope import is_devicelevel_gpu

from libnodes import dataflow
from libnodes.codegen import faults
from libnodes.codegen.bounds import fits_32_bits, new_map
from libnodes.codegen.emit import FAULT_CONNECTOR
from libnodes.codegen.nests import Loops, Nest, nests
from libnodes.codegen.tasklets import STORE, Access, NestTasklet, memlet_for
from libnodes.errors import InputError
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operand
from libnodes.operator import Expansion, Operator

IN_KERNEL = "it is inside a kernel, whose threads would share its temporaries"


class InMaps(Expansion):
    @classmethod
    def obstacle(cls, node: Operator, state: dace.SDFGState) -> str | None:
        if is_devicelevel_gpu(state.sdfg, state, node):
            return IN_KERNEL
        operands = node.operands(state)
        arrays = list(operands.values())

        def sketch(role: str, shape: Sequence[Size], dtype: str) -> Operand:
            arrays.append(Operand(f"{role}{len(arrays)}", dtype, tuple(shape), sizes.dense_strides(shape)))
            return arrays[-1]

        try:
            nests(node.define(operands), operands, sketch)
        except InputError as error:
            return str(error)
        return None if all(map(fits_32_bits, arrays)) else "DaCe's 32-bit indices cannot reach all of an array"

    @classmethod
    def drawback(cls) -> str:
        return "it is a start for transformations, and slow until they are applied"

    def apply(self, state: dace.SDFGState, sdfg: dace.SDFG, *args: Any, **kwargs: Any) -> None:
        node = self.matched(state)
        operands, out = node.operands(state), dataflow.Replacement(state, node)

        def temporary(role: str, shape: Sequence[Size], dtype: str) -> Operand:
            return out.array(f"t_{node.label}_{role}", shape, dtype)

        read = set[str]()
        for nest in nests(node.define(operands), operands, temporary):
            read |= _add_nest(out, nest)
        for edge in state.in_edges(node):
            if edge.dst_conn and edge.dst_conn not in read:
                state.remove_memlet_path(edge)
        state.remove_node(node)


def _add_nest(out: dataflow.Replacement, nest: Nest) -> set[str]:
    """Gives the operands that it reads."""
    state, node, result = out.state, out.node, nest.target.value
    label = f"{node.label}_{nest.role}".rstrip("_")
    # A nest that goes on with a temporary comes after the one that started it, and has an access node of its own.
    started = out.ends.pop(result).node if result in out.ends and result != RESULT else None
    parts = NestTasklet(state.sdfg, nest, lambda name: out.end(name).memlet)
    tasklet = parts.node(label)

    maps = [new_map(label, nest.loops, dace.ScheduleType.GPU_Device if node.on_gpu(state) else node.schedule)]
    maps[0].instrument = node.instrument
    if node.on_gpu(state):
        maps[0].gpu_block_size = [node.block_size, 1, 1]
    if nest.fold:
        maps.append(new_map(f"{label}_terms", nest.inner, dace.ScheduleType.Sequential))
    entries, exits = list(map(nodes.MapEntry, maps)), list(map(nodes.MapExit, maps))
    state.add_nodes_from([*entries, tasklet, *exits])

    by_operand: dict[str, dict[str, Access]] = {}
    for connector, access in parts.accesses.items():
        if connector != STORE:
            by_operand.setdefault(access.operand, {})[connector] = access
    for name, accesses in by_operand.items():
        source = out.end(name)
        at = (source.node, source.connector)
        for entry, memlet in zip(entries, _outer_memlets(nest, source.memlet, [*accesses.values()]), strict=True):
            entry.add_scope_connectors(port := entry.next_connector())
            state.add_edge(*at, entry, f"IN_{port}", memlet)
            at = (entry, f"OUT_{port}")
        for connector, access in accesses.items():
            state.add_edge(*at, tasklet, connector, memlet_for(source.memlet, access.ranges, access.dynamic))

    target, store = out.end(result), parts.accesses[STORE]
    dataflow.add_path(state, [tasklet, *reversed(exits), target.node], STORE, target.connector, target.memlet)
    memlets = [*_outer_memlets(nest, target.memlet, [store]), memlet_for(target.memlet, store.ranges, False)]
    for edge, memlet in zip(state.memlet_path(state.out_edges(tasklet)[0]), reversed(memlets), strict=False):
        edge.data.subset, edge.data.volume = memlet.subset, memlet.volume
        edge.data.wcr, edge.data.dynamic = parts.resolution or target.memlet.wcr, False

    if parts.positions:
        _add_positions(state, entries[-1], tasklet, parts.positions)
    if parts.can_fail:
        fault = faults.add_access(state, node.on_gpu(state), nest.body)
        dataflow.add_path(state, [tasklet, *reversed(exits), fault.node], FAULT_CONNECTOR, None, fault.memlet)
    for outer, inner in zip(entries, [*entries[1:], tasklet], strict=True):
        if not state.in_degree(inner):
            state.add_nedge(outer, inner, Memlet())
    if started is not None:
        state.add_nedge(started, entries[0], Memlet())
    out.order(entries[0], exits[0], by_operand, result)
    return set(by_operand)


def _outer_memlets(nest: Nest, whole: Memlet, accesses: Sequence[Access]) -> list[Memlet]:
    """What ``accesses`` touch in all of the nest, and then in one point of its parallel map if it has another."""
    outermost, dynamic = copy.deepcopy(whole), any(access.dynamic for access in accesses)
    outermost.dynamic |= dynamic
    if not nest.fold:
        return [outermost]
    each = memlet_for(whole, _covering(accesses, nest.inner), dynamic)
    each.volume = sizes.product(nest.inner.values()) * len(accesses)
    return [outermost, each]


def _covering(accesses: Sequence[Access], loops: Loops) -> list[tuple[Size, Size]]:
    starts, ends = dict.fromkeys(loops, 0), {axis: extent - 1 for axis, extent in loops.items()}
    return [
        (
            functools.reduce(sizes.minimum, (sizes.substitute(first, starts) for first, _ in ranges)),
            functools.reduce(sizes.maximum, (sizes.substitute(last, ends) for _, last in ranges)),
        )
        for ranges in zip(*(access.ranges for access in accesses), strict=True)
    ]


def _add_positions(
    state: dace.SDFGState, entry: nodes.MapEntry, tasklet: nodes.Tasklet, wanted: dict[str, str]
) -> None:
    """Hands map parameters to ``tasklet`` through one in Python, in which DaCe can rename them."""
    code = "\n".join(f"{connector} = {axis}" for axis, connector in wanted.items())
    source = state.add_tasklet(f"{tasklet.label}_position", {}, dict.fromkeys(wanted.values(), dace.int64), code)
    state.add_nedge(entry, source, Memlet())
    for connector in wanted.values():
        name, _ = state.sdfg.add_scalar(
            f"t_{tasklet.label}{connector}", dace.int64, dace.StorageType.Register, transient=True, find_new_name=True
        )
        value = state.add_access(name)
        state.add_edge(source, connector, value, None, Memlet(f"{name}[0]"))
        state.add_edge(value, None, tasklet, connector, Memlet(f"{name}[0]"))
