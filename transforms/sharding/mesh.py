"""The ranks as rows and columns, and the share that each of them takes."""

from dataclasses import dataclass

from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from transforms.multidevice.parts import share
from transforms.multidevice.schedule import RANK

#: The number of the micro-batch that is in a stage.
MICRO_BATCH = sizes.symbol("_micro_batch")


@dataclass(frozen=True)
class Mesh:
    rows: int
    columns: int
    micro_batches: int
    #: The blocks of this rank's row, if the launcher decides them.
    row_share: tuple[Size, Size] | None = None

    def share(self, side: int, count: Size, stages: range | None = None) -> tuple[Size, Size]:
        """Where this rank's share of ``count`` starts and stops, among the rows (side 0) or the columns.

        With ``stages``, only those columns take part.
        """
        parts, other = (self.columns, self.rows) if side else (self.rows, self.columns)
        if parts == 1:
            return 0, count
        at = RANK if other == 1 else RANK % self.columns if side else sizes.floor_div(RANK, self.columns)
        if side and stages:
            # The other ranks work out shards from the share too, so theirs must also lie inside the array.
            at = sizes.minimum(at, stages[-1]) if stages.stop < parts else at
            at, parts = sizes.maximum(at - stages.start, 0) if stages.start else at, len(stages)
        return share(count, at, parts)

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
        if self.row_share and not side:
            return self.row_share
        if side or self.micro_batches == 1:
            return self.share(side, count, stages)
        # All micro-batches have one size, so that they can use the same memory and kernels. The last two may overlap.
        size = self.micro_batch_size(count)
        first = sizes.minimum(MICRO_BATCH * size, count - size)
        start, stop = self.share(side, size)
        return first + start, first + stop
