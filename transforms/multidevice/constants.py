"""Cuts each weight down to the piece that a rank reads, so that the rank need not load the rest."""

from dataclasses import dataclass

import dace

from libnodes.collectives import RANKS
from libnodes.collectives.synchronize import PEER
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Shape, Size
from libnodes.operator import is_constant
from transforms.multidevice.accesses import Access
from transforms.multidevice.coherence import Accesses
from transforms.multidevice.schedule import RANK
from transforms.multidevice.shards import ShardLayout, box_around, can_evaluate, shift


@dataclass(frozen=True)
class Piece:
    """A box of a weight. A rank reads it if, for one of its ``uses``, all the numbers are positive."""

    origin: Shape
    shape: Shape
    uses: tuple[tuple[Size, ...], ...]

    def of(self, rank: int, ranks: int) -> tuple[slice, ...] | None:
        """The indices that ``rank`` needs, which may lie outside the weight. None if it needs nothing."""
        values = {RANK.name: rank, PEER.name: rank, RANKS.name: ranks}
        origin, shape = ([int(sizes.evaluate(n, values)) for n in part] for part in (self.origin, self.shape))
        if min(shape) <= 0 or not any(all(sizes.evaluate(n, values) > 0 for n in use) for use in self.uses):
            return None
        return tuple(slice(first, first + extent) for first, extent in zip(origin, shape, strict=True))


def shrink_constants(sdfg: dace.SDFG, accesses: Accesses) -> dict[str, Piece]:
    """Gives the piece of each constant argument that is read. The multi-device maps must already be gone."""
    reads: dict[str, list[Access]] = {}
    for access in (access for found in accesses.values() for access in found):
        if is_constant(desc := sdfg.arrays[access.array]) and not desc.transient:
            reads.setdefault(access.array, []).append(access)
    pieces = {}
    for name, found in reads.items():
        desc = sdfg.arrays[name]
        box = [
            dim if dim and _is_fixed(*dim) and PEER.name in sizes.names(*dim) else None
            for dim in box_around(desc, found)
        ]
        shard = ShardLayout.of(desc, [dim and (_own(dim[0]), _own(dim[1])) for dim in box])
        if any(box):
            sdfg.arrays[name] = shard.descriptor(desc)
            shift(sdfg, name, shard.origin)
        pieces[name] = Piece(shard.origin, shard.shape, tuple(tuple(filter(_is_fixed, a.conditions)) for a in found))
    return pieces


def _is_fixed(*values: Size) -> bool:
    return sizes.names(*values) <= {PEER.name, RANKS.name} and all(map(can_evaluate, values))


def _own(value: Size) -> Size:
    return sizes.substitute(value, {PEER.name: RANK})
