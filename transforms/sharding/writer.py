"""Writes each rank's parts of the operators into ``GPU_Multidevice`` maps, with an allreduce after each partial sum."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import dace
from dace import Memlet, subsets
from dace.sdfg import nodes

from libnodes import Compute, dataflow
from libnodes.collectives import Collective
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT
from libnodes.operator import Operator
from transforms import flow
from transforms.flow import read_by_control_flow
from transforms.multidevice import parts
from transforms.multidevice.schedule import MULTIDEVICE, RANK, is_resident, make_resident
from transforms.sharding.mesh import MICRO_BATCH, Mesh
from transforms.sharding.network import Network, Operation, block_size
from transforms.sharding.plan import Placement
from transforms.sharding.residents import Residents

#: The start and the stop in each dimension.
Box = tuple[tuple[Size, Size], ...]


@dataclass
class _Part:
    """A node that the ranks of ``stages`` run, with the array and the box on each of its connectors."""

    node: nodes.LibraryNode
    stages: range | None
    arrays: dict[str, str]
    boxes: dict[str, Box]

    @classmethod
    def of(cls, state: dace.SDFGState, node: nodes.LibraryNode, stages: range | None) -> "_Part":
        memlets = {connector: edge.data for connector, edge in Operator.edges(node, state).items()}
        boxes = {c: tuple((sizes.plain(a), sizes.plain(b + 1)) for a, b, _ in m.subset) for c, m in memlets.items()}
        return cls(node, stages, {connector: memlet.data for connector, memlet in memlets.items()}, boxes)

    @property
    def result(self) -> str:
        return str(next(iter(self.node.out_connectors)))

    @property
    def shape(self) -> sizes.Shape:
        return tuple(_length(start, stop) for start, stop in self.boxes[self.result])

    def within(self, whole: sizes.Shape, box: Box, stages: range | None) -> Box | None:
        """Where ``box``, which the ranks of ``stages`` want, lies in their own result. None if it may not."""
        if self.stages is not None and (self.stages != stages or len(self.stages) > 1):
            return None
        found = []
        for (start, stop), (first, end), extent in zip(box, self.boxes[self.result], whole, strict=True):
            if first == 0 and sizes.same(end, extent):
                found.append((start, stop))
            elif sizes.same(start, first) and sizes.same(stop, end):
                found.append((0, _length(first, end)))
            else:
                return None
        return tuple(found)


def _length(start: Size, stop: Size) -> Size:
    """All micro-batches have one length, but SymPy sees that only once it has multiplied out."""
    length = sizes.plain(stop - start)
    return sizes.plain(length.expand()) if MICRO_BATCH.name in sizes.names(length) else length


class Writer:
    """Cuts the operators of ``network``, and decides which of their results stay on their ranks."""

    def __init__(self, network: Network, mesh: Mesh, placements: Mapping[Operator, Placement]) -> None:
        sdfg = self._sdfg = network.sdfg
        self._network, self._residents = network, Residents(sdfg)
        self._mesh = dataclasses.replace(mesh, row_share=self._residents.share)
        #: What takes the place of each node.
        self._parts: dict[nodes.Node, list[_Part]] = {}
        self._regions: list[_Region] = []
        accesses = [(node, state) for state in network.states for node in state.data_nodes()]
        writes = Counter(n.data for n, state in accesses for edge in state.in_edges(n) if not edge.data.is_empty())
        reads = Counter(n.data for n, state in accesses for edge in state.out_edges(n) if not edge.data.is_empty())
        reads.update([*read_by_control_flow(sdfg), *(name for name, desc in sdfg.arrays.items() if not desc.transient)])
        makers: dict[str, _Part] = {}
        made: list[tuple[Operation, _Part, list[int]]] = []
        own_reads: dict[str, list[tuple[_Part, str, Box]]] = {}
        for op in network.ops:
            reader, maker, repeated = self._cut(op, placements[op.node])
            own = [
                (array, (reader, connector, box))
                for connector, array in op.inputs.items()
                if array in makers
                and (box := makers[array].within(sdfg.arrays[array].shape, reader.boxes[connector], reader.stages))
            ]
            for array, read in own:
                own_reads.setdefault(array, []).append(read)
            stays = is_resident(sdfg.arrays[op.result])
            if own or stays or placements[op.node] != Placement():
                self._parts |= {part.node: [part] for part in (reader, maker)}
                if maker is not reader:
                    self._parts[maker.node][:0] = self._widened(op, maker)
                if not stays:
                    made.append((op, maker, repeated))
                    if writes[op.result] == 1 and sizes.same_shape(
                        op.operands[RESULT].shape, sdfg.arrays[op.result].shape
                    ):
                        makers[op.result] = maker
        for op, maker, repeated in made:
            if (found := own_reads.get(op.result, [])) or repeated:
                self._keep(op, maker, found, repeated, hands_out=reads[op.result] > len(found))
        self._residents.shrink()

    def _cut(self, op: Operation, placement: Placement) -> tuple[_Part, _Part, list[int]]:
        """The part that reads the inputs, the one that gives the result, and the sides of the mesh that repeat it."""
        state, mesh, stages = op.state, self._mesh, placement.stages
        node, repeated, reduced = op.node, [], None
        for side, split in enumerate((placement.rows, placement.columns)):
            part, axis = None, split and op.axis(split.axis)
            if split and axis:
                ends = (block_size(axis.extent, split.count) * end for end in mesh.blocks(side, split.count, stages))
                node = (part := parts.cut(state, node, axis, *ends)) or node
            if part and axis and axis.reduces:
                reduced = ("sum" if axis.reduces == "add" else "prod", mesh.columns if side and mesh.rows > 1 else 0)
            is_shared_out = part and axis and not axis.reduces
            if not is_shared_out and (len(stages or range(mesh.columns)) if side else mesh.rows) > 1:
                repeated.append(side)
        node = self._residents.localize(op, node)
        if reduced is None:
            return (both := _Part.of(state, node, stages)), both, repeated
        total, partial = node.edges(state)[RESULT], parts.add_partial(state, node, f"{op.result}_partial")
        make_resident(desc := partial.desc(self._sdfg))
        allreduce = Collective("allreduce", desc.shape, op=reduced[0], group=reduced[1])
        state.add_edge(partial, None, allreduce, "_in", Memlet.from_array(partial.data, desc))
        state.add_edge(allreduce, "_out", total.dst, None, total.data)
        return _Part.of(state, node, stages), _Part.of(state, allreduce, stages), repeated

    def _widened(self, op: Operation, allreduce: _Part) -> list[_Part]:
        """The part that gives ``allreduce`` its terms in the type of the total, if they have another.

        A collective would do that in memory of its own, which it allocates in each call and waits to free.
        """
        narrow, box, dtype = allreduce.arrays["_in"], allreduce.boxes["_in"], op.operands[RESULT].dtype
        desc = self._sdfg.arrays[narrow]
        if (own_type := dtypes.from_dace(desc.dtype)) == dtype:
            return []
        wide = dataflow.declare(self._sdfg, f"{narrow}_wide", desc.shape, dtype, sizes.memory_order(desc.strides))
        make_resident(self._sdfg.arrays[wide])
        allreduce.arrays["_in"], copier = wide, Compute.copy_of(len(box), own_type, op.node.origin)
        return [_Part(copier, allreduce.stages, {"_x": narrow, RESULT: wide}, {"_x": box, RESULT: box})]

    def _keep(
        self, op: Operation, maker: _Part, reads: list[tuple[_Part, str, Box]], repeated: list[int], hands_out: bool
    ) -> None:
        """Leaves the result in an array of the rank's own, for ``reads``. It ``hands_out`` a copy to other readers."""
        whole, shape, box = op.operands[RESULT], maker.shape, maker.boxes[maker.result]
        own = dataflow.declare(self._sdfg, f"{op.result}_own", shape, whole.dtype, sizes.memory_order(whole.strides))
        make_resident(self._sdfg.arrays[own])
        share = [(0, extent) for extent in shape]
        for part, connector, local in [(maker, maker.result, tuple(share)), *reads]:
            part.arrays[connector], part.boxes[connector] = own, local
        if not hands_out:
            return
        for side in repeated:  # ranks with the same result share the work
            uncut = [dim for dim, (_, stop) in enumerate(share) if sizes.same(stop, whole.shape[dim])]
            dim = max(uncut or range(len(share)), key=lambda dim: self._network.value(whole.shape[dim]))
            start, stop = self._mesh.share(side, _length(*share[dim]), maker.stages)
            share[dim] = (share[dim][0] + start, share[dim][0] + stop)
        target = tuple((at + start, at + stop) for (at, _), (start, stop) in zip(box, share, strict=True))
        copier = Compute.copy_of(len(shape), whole.dtype, op.node.origin)
        arrays, boxes = {"_x": own, RESULT: op.result}, {"_x": tuple(share), RESULT: target}
        self._parts[maker.node].append(_Part(copier, maker.stages, arrays, boxes))

    def write(self) -> int:
        """Moves the parts into maps, and gives their number."""
        sdfg = self._sdfg
        for state in self._network.states:
            if any(node in self._parts for node in state.nodes()):
                flow.split(state, self._take)
                flow.remove(state)
        for region in self._regions:
            region.close()
        used = {node.data for state in sdfg.states() for node in state.data_nodes()} | read_by_control_flow(sdfg)
        for name in {op.result for op in self._network.ops} - used:
            if sdfg.arrays[name].transient:
                sdfg.remove_data(name, validate=False)
        sdfg.reset_cfg_list()
        return len(self._parts)

    def _take(self, node: nodes.Node, last: dace.SDFGState) -> dace.SDFGState | None:
        """Puts the parts of ``node``, if it has any, into ``last`` or into new states after it, and gives the last."""
        if (found := self._parts.get(node)) is None:
            return None
        for ranks in self._mesh.ranks_of(found[0].stages):
            for part in found:
                if not (self._regions and self._regions[-1].takes(part, ranks, last)):
                    last = flow.state_after(last)
                    self._regions.append(_Region(last, ranks, part.stages))
                self._regions[-1].add(part)
        return last


class _Region:
    """A multi-device map over all ranks, or over those of some stages, alone in its state."""

    def __init__(self, state: dace.SDFGState, ranks: range, stages: range | None) -> None:
        self._state, self._ranks = state, ranks
        self._label = (
            "all_ranks" if stages is None else "stage_" + "_to_".join(map(str, sorted({stages[0], stages[-1]})))
        )
        self._accesses: dict[str, nodes.AccessNode] = {}
        #: The arrays of which other ranks write parts here too.
        self._stale: set[str] = set()

    def takes(self, part: _Part, ranks: range, last: dace.SDFGState) -> bool:
        is_free = part.arrays[part.result] not in self._accesses and self._stale.isdisjoint(part.arrays.values())
        return self._state is last and self._ranks == ranks and is_free

    def add(self, part: _Part) -> None:
        state, node = self._state, copy.deepcopy(part.node)
        state.add_node(node)
        for connector, array in sorted(part.arrays.items(), key=lambda item: item[0] == part.result):
            spans = [(start, start + _length(start, stop) - 1, 1) for start, stop in part.boxes[connector]]
            memlet = Memlet(data=array, subset=subsets.Range(spans))
            if connector == part.result or array not in self._accesses:
                self._accesses[array] = state.add_access(array)
            dataflow.connect(state, node, connector, dataflow.End(self._accesses[array], None, memlet))
        if not is_resident(state.sdfg.arrays[result := part.arrays[part.result]]):
            self._stale.add(result)

    def close(self) -> None:
        state, ranks = self._state, self._ranks
        outer = {node for node in state.data_nodes() if not is_resident(node.desc(state.sdfg))}
        span = subsets.Range([(ranks[0], ranks[-1], ranks.step)])
        members = [node for node in state.nodes() if node not in outer]
        parts.enclose(state, members, nodes.Map(self._label, [RANK.name], span, MULTIDEVICE))
