"""Applies a plan: puts runs of operators into ``GPU_Multidevice`` maps, with an allreduce after each partial sum."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any

import dace
from dace import Memlet, subsets
from dace.sdfg import nodes
from dace.sdfg.state import LoopRegion
from dace.symbolic import symstr

from libnodes import Compute
from libnodes.collectives import Collective
from libnodes.errors import InputError
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.space import RESULT
from libnodes.operator import Operator
from transforms.base import Pass, read_by_control_flow
from transforms.multidevice import steps, tile_operator
from transforms.multidevice.schedule import MULTIDEVICE, RANK, mark
from transforms.sharding import strategies
from transforms.sharding.network import Network
from transforms.sharding.parts import MICRO_BATCH, Box, Mesh, Part
from transforms.sharding.plan import Placement, Plan

#: Gives the plan for a graph, or None if it is to stay as it is.
Planner = Callable[[dace.SDFG], Plan | None]


class Shard(Pass):
    """Rewrites the graph that ``plan`` was made for. Run :class:`LowerMultidevice` after it.

    A result that each rank can use where it made it becomes an array of that rank's own. Any other goes through the
    whole array, of which :class:`LowerMultidevice` moves only what a rank lacks: a halo, a gather or an all-to-all.
    """

    forbids, ensures = ("lowered",), ("sharded",)

    def __init__(self, plan: Plan | Planner) -> None:
        self.planner: Planner = plan if callable(plan) else lambda sdfg: plan
        #: The plan that it last followed.
        self.plan: Plan | None = None

    def transform(self, sdfg: dace.SDFG) -> int:
        plan = self.plan = self.planner(sdfg)
        if plan is None:
            return 0
        network = Network(sdfg)
        _check(plan, network)
        mesh = Mesh(*plan.mesh, plan.micro_batches)
        placements = {step.node: at for step, (_, at) in zip(network.steps, plan.operators, strict=True)}
        for step in network.steps:
            at = placements[step.node]
            for side, split in (("rows", at.rows), ("columns", at.columns)):
                if split and (axis := step.axis(split.axis)).reduces:
                    core, epilogue = tile_operator.peel_epilogue(step.state, step.node, axis)
                    whole: dict[str, Any] = {side: None}
                    placements |= {core: at, epilogue: dataclasses.replace(at, **whole)}

        writer = _Writer(Network(sdfg), mesh, placements)
        if mesh.micro_batches > 1:
            _loop_over_micro_batches(
                writer.network.states[0], mesh, next(at.rows for at in placements.values() if at.rows).count
            )
        for state in writer.network.states:
            if any(node in writer.parts for node in state.nodes()):
                steps.split(state, writer.take)
        writer.finish()
        return len(writer.parts)


def _check(plan: Plan, network: Network) -> None:
    if plan.graph != network.fingerprint or len(plan.operators) != len(network.steps):
        raise InputError(
            "The plan was made for another graph. Make it again for this model, with the same precision, shapes, "
            "passes and kind of device."
        )
    is_pipelined = plan.micro_batches > 1
    for step, (name, at) in zip(network.steps, plan.operators, strict=True):
        axes = {str(axis.symbol): axis for axis in step.axes}
        splits = [split for split in (at.rows, at.columns) if split]
        fits = all(
            split.axis in axes and network.cuts(step, axes[split.axis], split.count) is not None for split in splits
        )
        fits &= len({split.axis for split in splits}) == len(splits)
        if at.column is not None:
            fits &= 0 <= at.column < at.column + at.width <= plan.mesh[1] and (at.width > 1) == bool(at.columns)
            # An allreduce would need all columns.
            fits = fits and not (at.columns and axes[at.columns.axis].reduces)
        if not fits or (at.rows and axes[at.rows.axis].reduces and plan.mesh[1] > 1):
            raise InputError(f"The plan places {name!r} in a way that it cannot run. Make the plan again.")
    if is_pipelined and not strategies.can_micro_batch(network, [at.rows for _, at in plan.operators]):
        raise InputError("The plan has micro-batches, but the model mixes its batch. Make the plan again.")


def _loop_over_micro_batches(state: dace.SDFGState, mesh: Mesh, batch: sizes.Size) -> None:
    sdfg, name = state.sdfg, MICRO_BATCH.name
    sdfg.add_symbol(name, dace.int64)
    # It runs at least once, for any result that does not depend on the batch.
    count = sizes.maximum(sizes.ceil_div(batch, sizes.maximum(mesh.micro_batch_size(batch), 1)), 1)
    loop = LoopRegion("micro_batches", f"{name} < {symstr(count)}", name, f"{name} = 0", f"{name} = {name} + 1")
    sdfg.remove_node(state)
    sdfg.add_node(loop, is_start_block=True)
    loop.add_node(state, is_start_block=True)


class _Writer:
    """Decides which arrays stay on their ranks, and then writes each part into the map that is open."""

    def __init__(self, network: Network, mesh: Mesh, placements: dict[Operator, Placement]) -> None:
        self.network, self.mesh, self.parts = network, mesh, dict[Operator, Part]()
        sdfg = network.sdfg
        writes = Counter(e.dst.data for s in network.states for e in s.edges() if _is_access(e.dst, e))
        #: For each array, how many reads go to the whole array.
        self._outer_reads = Counter(e.src.data for s in network.states for e in s.edges() if _is_access(e.src, e))
        self._outer_reads.update([*read_by_control_flow(sdfg), *(n for n, d in sdfg.arrays.items() if not d.transient)])
        #: Where an operand lies in its rank's own array.
        self._own_reads: dict[tuple[Operator, str], Box] = {}
        makers: dict[str, Part] = {}
        for step in network.steps:
            part = Part.of(step, placements[step.node], mesh)
            own = {
                connector: box
                for connector, array in step.inputs.items()
                if array in makers and (box := makers[array].within(part.boxes[connector], part.stages))
            }
            if placements[step.node] == Placement() and not own:
                continue
            self.parts[step.node] = part
            self._own_reads |= {(step.node, connector): box for connector, box in own.items()}
            self._outer_reads.subtract(step.arrays[connector] for connector in own)
            if writes[step.result] == 1 and sizes.same_shape(
                step.operands[RESULT].shape, sdfg.arrays[step.result].shape
            ):
                makers[step.result] = part
        self._kept = {self.parts[node].step.arrays[connector] for node, connector in self._own_reads}
        self._own_names: dict[str, str] = {}
        self._region: _Region | None = None

    def take(self, node: nodes.Node, last: dace.SDFGState) -> dace.SDFGState | None:
        """Puts the part of ``node``, if it has one, into ``last`` or into a new state after it, and gives that."""
        if (part := self.parts.get(node)) is None:
            return None
        first, *others = self.mesh.ranks_of(part.stages)
        for ranks in others:
            last = self._write(dataclasses.replace(part, node=copy.deepcopy(part.node)), ranks, last)
        return self._write(part, first, last)

    def _write(self, part: Part, ranks: range, last: dace.SDFGState) -> dace.SDFGState:
        step, node, region = part.step, part.step.node, self._region
        outer = {array for connector, array in step.inputs.items() if (node, connector) not in self._own_reads}
        is_open = region is not None and region.state is last and region.ranks == ranks
        if region is None or not is_open or outer & region.written or step.result in region.touched:
            region = self._region = _Region(steps.state_after(last), ranks, part.stages)
        region.state.add_node(part.node)
        for connector, array in step.inputs.items():
            if (box := self._own_reads.get((node, connector))) is not None:
                region.read_own(part.node, connector, self._own_names[array], box)
            else:
                region.read(part.node, connector, array, part.boxes[connector])
        if not step.inputs:
            region.state.add_nedge(region.entry, part.node, Memlet())
        self._write_result(region, part)
        return region.state

    def _write_result(self, region: "_Region", part: Part) -> None:
        step, node, connector = part.step, part.node, RESULT
        if step.result not in self._kept and not part.repeated:
            return region.write(node, step.result, part.boxes[RESULT])
        whole, dtype = tuple((0, extent) for extent in part.shape), step.operands[RESULT].dtype
        if part.reduction:
            side, op = part.reduction
            partial = self._own_array(part, "partial", tile_operator.partial_type(node, step.operands))
            region.write_own(node, connector, partial)
            group = self.mesh.columns if side and self.mesh.rows > 1 else 0
            node, connector = (
                Collective("allreduce", part.shape, op="sum" if op == "add" else "prod", group=group),
                "_out",
            )
            region.read_own(node, "_in", partial, whole)
        own = self._own_names[step.result] = self._own_array(part, "own", dtype)
        region.write_own(node, connector, own)
        if self._outer_reads[step.result] > 0:
            share, copier = (
                part.own_share(self.network, self.mesh),
                Compute.copy_of(len(whole), dtype, step.node.origin),
            )
            copier.add_in_connector("_x")
            region.read_own(copier, "_x", own, share)
            pairs = zip(part.boxes[RESULT], share, strict=True)
            region.write(copier, step.result, tuple((at + start, at + stop) for (at, _), (start, stop) in pairs))

    def _own_array(self, part: Part, suffix: str, dtype: str) -> str:
        sdfg, name = self.network.sdfg, part.step.result
        strides = sizes.dense_strides(part.shape, sizes.memory_order(part.step.operands[RESULT].strides))
        desc = dace.data.Array(
            dtypes.to_dace(dtype), part.shape, True, strides=strides, total_size=sizes.product(part.shape)
        )
        mark(desc, "rank", RANK.name)
        return sdfg.add_datadesc(f"{name}_{suffix}", desc, find_new_name=True)

    def finish(self) -> None:
        sdfg = self.network.sdfg
        used = {node.data for state in sdfg.states() for node in state.data_nodes()} | read_by_control_flow(sdfg)
        for name in {part.step.result for part in self.parts.values()} - used:
            if sdfg.arrays[name].transient:
                sdfg.remove_data(name, validate=False)
        sdfg.reset_cfg_list()


def _is_access(node: nodes.Node, edge: Any) -> bool:
    return isinstance(node, nodes.AccessNode) and not edge.data.is_empty()


class _Region:
    """A multi-device map over all ranks, or over those of some stages, alone in its state."""

    def __init__(self, state: dace.SDFGState, ranks: range, stages: range | None) -> None:
        self.state, self.ranks = state, ranks
        self.written, self.touched = set[str](), set[str]()
        self._own: dict[str, nodes.AccessNode] = {}
        span = (ranks[0], ranks[-1], ranks.step)
        label = "all_ranks" if stages is None else "stage_" + "_to_".join(map(str, sorted({stages[0], stages[-1]})))
        self.entry, self.exit = state.add_map(label, {RANK.name: subsets.Range([span])}, MULTIDEVICE)

    def read(self, node: nodes.Node, connector: str, array: str, box: Box) -> None:
        port, memlet = self._port(self.entry), _memlet(array, box)
        self.state.add_edge(nodes.AccessNode(array), None, self.entry, f"IN_{port}", memlet)
        self.state.add_edge(self.entry, f"OUT_{port}", node, connector, copy.deepcopy(memlet))
        self.touched.add(array)

    def write(self, node: nodes.Node, array: str, box: Box) -> None:
        port, memlet = self._port(self.exit), _memlet(array, box)
        self.state.add_edge(node, RESULT, self.exit, f"IN_{port}", memlet)
        self.state.add_edge(self.exit, f"OUT_{port}", nodes.AccessNode(array), None, copy.deepcopy(memlet))
        self.touched.add(array)
        self.written.add(array)

    def _port(self, scope: nodes.Node) -> str:
        scope.add_scope_connectors(port := str(len(scope.in_connectors)))
        return port

    def read_own(self, node: nodes.Node, connector: str, array: str, box: Box) -> None:
        if array not in self._own:
            self._own[array] = nodes.AccessNode(array)
            self.state.add_nedge(self.entry, self._own[array], Memlet())
        for edge in self.state.edges_between(self._own[array], self.exit):
            self.state.remove_edge(edge)
        self.state.add_edge(self._own[array], None, node, connector, _memlet(array, box))

    def write_own(self, node: nodes.Node, connector: str, array: str) -> None:
        access = self._own[array] = nodes.AccessNode(array)
        self.state.add_edge(node, connector, access, None, Memlet.from_array(array, self.state.sdfg.arrays[array]))
        self.state.add_nedge(access, self.exit, Memlet())


def _memlet(array: str, box: Box) -> Memlet:
    return Memlet(data=array, subset=subsets.Range([(start, stop - 1, 1) for start, stop in box]))
