"""The part of a step that a rank computes, and the box of each array that it touches."""

import copy
import dataclasses
from dataclasses import dataclass

from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT
from libnodes.operator import Operator
from transforms.multidevice.schedule import RANK
from transforms.sharding.network import Network, Step, block_size
from transforms.sharding.plan import Placement

#: The start and the stop in each dimension.
Box = tuple[tuple[Size, Size], ...]
#: The number of the micro-batch that is in a stage.
MICRO_BATCH = sizes.symbol("_micro_batch")


@dataclass(frozen=True)
class Mesh:
    rows: int
    columns: int
    micro_batches: int

    def share(self, side: int, count: Size, stages: range | None = None) -> tuple[Size, Size]:
        """Where this rank's share of ``count`` starts and stops, among the rows (side 0) or the columns.

        With ``stages``, only those columns take part.
        """
        parts, other = (self.columns, self.rows) if side else (self.rows, self.columns)
        if parts == 1:
            return 0, count
        at = RANK if other == 1 else RANK % self.columns if side else sizes.floor_div(RANK, self.columns)
        if side and stages:
            # The other ranks work out windows from the share too, so theirs must also lie inside the array.
            at = sizes.minimum(at, stages[-1]) if stages.stop < parts else at
            at, parts = sizes.maximum(at - stages.start, 0) if stages.start else at, len(stages)
        return sizes.floor_div(count * at, parts), sizes.floor_div(count * (at + 1), parts)

    def ranks_of(self, stages: range | None) -> list[range]:
        """The ranks in the columns ``stages``, or in all, as the fewest ranges."""
        count = self.rows * self.columns
        if stages is None or len(stages) == self.columns:
            return [range(count)]
        if len(stages) == 1 and self.rows > 1:
            return [range(stages.start, count, self.columns)]
        return [range(first + stages.start, first + stages.stop) for first in range(0, count, self.columns)]

    def micro_batch_size(self, count: Size) -> Size:
        return sizes.ceil_div(count, self.micro_batches)

    def blocks(self, side: int, count: Size, stages: range | None) -> tuple[Size, Size]:
        if side or self.micro_batches == 1:
            return self.share(side, count, stages)
        # All micro-batches have one size, so that they can use the same memory and kernels. The last two may overlap.
        size = self.micro_batch_size(count)
        first = sizes.minimum(MICRO_BATCH * size, count - size)
        start, stop = self.share(side, size)
        return first + start, first + stop


@dataclass
class Part:
    step: Step
    node: Operator
    stages: range | None
    boxes: dict[str, Box]
    #: The sides of the mesh along which ranks end up with the same result.
    repeated: list[int]
    #: The side along which they add up partial results first, and the operation.
    reduction: tuple[int, str] | None = None

    @classmethod
    def of(cls, step: Step, placement: Placement, mesh: Mesh) -> "Part":
        operands, node, repeated, reduction = dict(step.operands), copy.deepcopy(step.node), [], None
        subsets = {connector: edge.data.subset for connector, edge in step.node.edges(step.state).items()}
        starts = {connector: [sizes.plain(first) for first, _, _ in subset] for connector, subset in subsets.items()}
        for side, split in enumerate((placement.rows, placement.columns)):
            cuts, axis = None, split and step.axis(split.axis)
            if split and axis:
                unit, trial = block_size(axis.extent, split.count), copy.deepcopy(node)
                ends = mesh.blocks(side, split.count, placement.stages)
                cuts = trial.cut(operands, axis, *(unit * end for end in ends))
            if cuts is not None and axis:
                node, reduction = trial, (side, axis.reduces) if axis.reduces else reduction
                for connector, dims in cuts.items():
                    shape = list(operands[connector].shape)
                    for dim, (start, stop) in dims.items():
                        starts[connector][dim] += start
                        shape[dim] = _length(start, stop)
                    operands[connector] = dataclasses.replace(operands[connector], shape=tuple(shape))
            is_shared_out = cuts is not None and axis and not axis.reduces
            if not is_shared_out and (len(placement.stages or range(mesh.columns)) if side else mesh.rows) > 1:
                repeated.append(side)
        boxes = {
            connector: tuple((start, start + n) for start, n in zip(starts[connector], operand.shape, strict=True))
            for connector, operand in operands.items()
        }
        return cls(step, node, placement.stages, boxes, repeated, reduction)

    @property
    def shape(self) -> sizes.Shape:
        return tuple(_length(start, stop) for start, stop in self.boxes[RESULT])

    def within(self, box: Box, stages: range | None) -> Box | None:
        """Where ``box``, which the ranks of ``stages`` want, lies in their own result. None if it may not."""
        if self.stages is not None and (self.stages != stages or len(self.stages) > 1):
            return None
        found = []
        for (start, stop), (first, end), extent in zip(
            box, self.boxes[RESULT], self.step.operands[RESULT].shape, strict=True
        ):
            if first == 0 and sizes.same(end, extent):
                found.append((start, stop))
            elif sizes.same(start, first) and sizes.same(stop, end):
                found.append((0, _length(first, end)))
            else:
                return None
        return tuple(found)

    def own_share(self, network: Network, mesh: Mesh) -> Box:
        """The part of its result that this rank hands out. Ranks with the same result share the work."""
        box = [(0, extent) for extent in self.shape]
        whole = self.step.operands[RESULT].shape
        for side in self.repeated:
            uncut = [dim for dim, (_, stop) in enumerate(box) if sizes.same(stop, whole[dim])] or range(len(box))
            dim = max(uncut, key=lambda dim: network.value(whole[dim]))
            start, stop = mesh.share(side, _length(*box[dim]), self.stages)
            box[dim] = (box[dim][0] + start, box[dim][0] + stop)
        return tuple(box)


def _length(start: Size, stop: Size) -> Size:
    length = sizes.plain(stop - start)
    return sizes.plain(length.expand()) if MICRO_BATCH.name in sizes.names(length) else length
