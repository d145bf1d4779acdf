"""The choices that tiling a map and tiling an operator share."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import dace
from dace import data, subsets
from dace.sdfg import nodes

from libnodes.collectives import RANKS
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from transforms.multidevice import grids, local_copies
from transforms.multidevice.intervals import Interval
from transforms.multidevice.schedule import MULTIDEVICE, mark


@dataclass(frozen=True)
class Tiling:
    """The options of :class:`transforms.GPUMultiTransformMap`."""

    ranks: Size
    dim: int | None
    dim_prefix: str
    transient_prefix: str
    skip_scalar: bool
    use_p2p: bool
    grid: tuple[int, ...] = ()

    def directions(self, first: int, others: Iterable[int], rank: Size) -> dict[int, tuple[Size, Size]]:
        """For each dimension to split, the place of ``rank`` along it and the number of places.

        A grid takes ``first`` and as many ``others`` as it needs. If those are too few, all ranks share ``first``.
        """
        dims = [first, *itertools.islice(others, max(len(self.grid) - 1, 0))]
        if len(dims) != len(self.grid):
            return {first: (rank, self.ranks)}
        places = zip(dims, grids.coordinates(rank, self.grid), self.grid, strict=True)
        return {dim: (place, count) for dim, place, count in places if count > 1} or {first: (rank, 1)}

    def choose(self, worthwhile: Sequence[bool]) -> Any:
        """The dimension that was asked for, else the first worthwhile one. None if there is no such dimension."""
        if self.dim is None:
            return next((dim for dim, is_worthwhile in enumerate(worthwhile) if is_worthwhile), None)
        return self.dim % len(worthwhile) if -len(worthwhile) <= self.dim < len(worthwhile) else None

    def why_none(self, dims: int) -> str:
        if self.dim is None:
            return "it has no parallel dimension with more than one iteration that can be split"
        return f"dim_idx is {self.dim}, but it has {dims} dimension{'s' * (dims != 1)}"

    def new_map(self, state: dace.SDFGState, label: str, dimension: str) -> tuple[nodes.Map, Size]:
        """A multi-device map, and the symbol of its parameter."""
        sdfg = state.sdfg
        taken = {*sdfg.symbols, *sdfg.arrays, *sdfg.constants}
        taken |= {name for node in state.nodes() if isinstance(node, nodes.MapEntry) for name in node.map.params}
        name = dace.utils.find_new_name(f"{self.dim_prefix}_{dimension.lstrip('_')}", taken)
        if RANKS.name in sizes.names(self.ranks):
            _declare_ranks(sdfg)
        outer = nodes.Map(f"{label}_ranks", [name], subsets.Range([(0, self.ranks - 1, 1)]), MULTIDEVICE)
        return outer, sizes.symbol(name)

    def place(self, state: dace.SDFGState, edge: Any, writes: bool, box: Sequence[Interval] | None) -> None:
        """Gives ``edge`` a local copy of ``box``, if there is one and the options call for it."""
        desc = state.sdfg.arrays[edge.data.data]
        if desc.total_size == 1 and self.skip_scalar:
            return
        if self.use_p2p and isinstance(desc, data.Array):
            mark(desc, local_copies.PEER_ACCESS, "true")
        elif box is not None:
            local_copies.add_local_copy(state, edge, writes, box, self.transient_prefix)


def _declare_ranks(sdfg: dace.SDFG) -> None:
    while sdfg is not None:
        sdfg.symbols.setdefault(RANKS.name, RANKS.dtype)
        if sdfg.parent_nsdfg_node is not None:
            sdfg.parent_nsdfg_node.symbol_mapping[RANKS.name] = RANKS
        sdfg = sdfg.parent_sdfg
