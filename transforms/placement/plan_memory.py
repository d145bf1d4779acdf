"""Lets a program's temporaries share one arena."""

import bisect
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import dace
import networkx as nx
from dace.sdfg import nodes
from dace.sdfg.state import AbstractControlFlowRegion, ConditionalBlock, ControlFlowBlock, ControlFlowRegion, LoopRegion

from libnodes import Operator
from libnodes.codegen.alignment import WORD
from libnodes.formulas import sizes
from transforms import flow
from transforms.base import Pass
from transforms.dace_faults import views
from transforms.flow import read_by_control_flow
from transforms.multidevice.shards import can_evaluate

#: What CUDA's own allocations guarantee, and a multiple of a cache line.
ALIGNMENT = 256

_STORAGE = (dace.StorageType.Default, dace.StorageType.CPU_Heap, dace.StorageType.GPU_Global)
_SHORT_LIFETIMES = (dace.AllocationLifetime.Scope, dace.AllocationLifetime.State, dace.AllocationLifetime.SDFG)


class PlanMemory(Pass):
    """Hands the allocation of temporaries to the caller, by giving them the lifetime ``External``.

    A Shoal program then places them in one arena for each set of sizes, using :func:`live_ranges` and
    :func:`place`. Arrays inside scopes, and those whose size is known only during the run, stay with DaCe.
    On a GPU, it notes their ``alignment`` for the kernels, and that of the ``weights``.
    """

    ensures = ("in an arena",)

    def __init__(self, weights: Collection[str] = ()) -> None:
        self._weights = weights

    def transform(self, sdfg: dace.SDFG) -> int:
        if any(isinstance(desc, dace.data.Reference) for desc in sdfg.arrays.values()):  # they hide uses of an array
            return 0
        outer: set[str] = set()
        excluded: set[str] = set()
        for state in sdfg.states():
            scopes = state.scope_dict()
            for node in state.data_nodes():
                (outer if scopes[node] is None and not node.setzero else excluded).add(node.data)
        assigned = {*flow.assigned_symbols(sdfg), *sdfg.arrays, *sdfg.constants}  # a launcher knows only the symbols
        count = 0
        for name in outer - excluded:
            desc = sdfg.arrays[name]
            is_temporary = type(desc) is dace.data.Array and desc.transient and desc.lifetime in _SHORT_LIFETIMES
            if is_temporary and desc.storage in _STORAGE and _is_known(desc.total_size, assigned):
                desc.lifetime = dace.AllocationLifetime.External
                if desc.storage == dace.StorageType.Default:
                    desc.storage = dace.StorageType.CPU_Heap
                count += 1
            elif name not in self._weights:
                continue
            if desc.storage == dace.StorageType.GPU_Global:
                desc.alignment = WORD
        return count


def _is_known(size: sizes.Size, assigned: set[str]) -> bool:
    return not sizes.names(size) & assigned and can_evaluate(size)


def live_ranges(sdfg: dace.SDFG) -> dict[str, tuple[int, int]]:
    """The first and the last step in which each ``External`` transient is in use."""
    ranges: dict[str, tuple[int, int]] = {}
    steps = list(_steps(sdfg, _fresh(sdfg)))
    for step, names in enumerate(steps):
        ranges.update({name: (ranges.get(name, (step,))[0], step) for name in names})
    ranges.update(dict.fromkeys(read_by_control_flow(sdfg), (0, len(steps))))
    return {
        name: ranges[name]
        for name, desc in sdfg.arrays.items()
        if name in ranges and desc.transient and desc.lifetime == dace.AllocationLifetime.External
    }


def _steps(region: ControlFlowRegion, fresh: set[str]) -> Iterator[set[str]]:
    """The arrays that each step touches. Whatever has no fixed order inside it is a single step."""
    if not _is_line(region):
        yield _arrays_in(region)
        return
    # What is not fresh may pass from one iteration of a loop to the next.
    carried = _arrays_in(region) - fresh if isinstance(region, LoopRegion) else set()
    yield carried
    for block in nx.topological_sort(region.nx):
        if isinstance(block, dace.SDFGState) and (chain := _chain(block)) is not None:
            yield from chain
        elif isinstance(block, ConditionalBlock):
            yield from (step for _, branch in block.branches for step in _steps(branch, fresh))
        else:
            yield from _steps(block, fresh) if isinstance(block, ControlFlowRegion) else [_arrays_in(block)]
    yield carried


def _is_line(region: ControlFlowRegion) -> bool:
    return all(region.out_degree(block) <= 1 for block in region.nodes()) and nx.is_directed_acyclic_graph(region.nx)


def _fresh(sdfg: dace.SDFG) -> set[str]:
    """The arrays that only the states of one line use, and that an operator overwrites there before any other use."""
    homes: dict[str, ControlFlowRegion | None] = {}
    for region in (found for found in sdfg.all_control_flow_regions() if isinstance(found, ControlFlowRegion)):
        blocks = nx.topological_sort(region.nx) if (is_line := _is_line(region)) else region.nodes()
        for state in (block for block in blocks if isinstance(block, dace.SDFGState)):
            names = Counter(node.data for node in state.data_nodes())
            for node in state.data_nodes():
                whole = dace.subsets.Range.from_array(node.desc(sdfg))
                starts = any(isinstance(e.src, Operator) and e.data.subset == whole for e in state.in_edges(node))
                if (
                    homes.setdefault(node.data, region if is_line and starts and names[node.data] == 1 else None)
                    != region
                ):
                    homes[node.data] = None
    return {name for name, home in homes.items() if home is not None}


def _arrays_in(block: ControlFlowBlock) -> set[str]:
    blocks = block.states() if isinstance(block, AbstractControlFlowRegion) else [block]
    return {node.data for state in blocks if isinstance(state, dace.SDFGState) for node in state.data_nodes()}


def _chain(state: dace.SDFGState) -> list[set[str]] | None:
    """The arrays of each step of ``state``, if each step must wait for the one before."""
    outer = flow.outermost(state)
    if any(views.is_copy(state, edge) for node in outer for edge in state.in_edges(node)):
        return None  # copies have no node to order
    firsts = [node for node in outer if not isinstance(node, nodes.AccessNode)]
    if not all(nx.has_path(state.nx, a, b) for a, b in itertools.pairwise(firsts)):
        return None

    def touched(first: nodes.Node) -> Iterator[str]:
        for edge in (*state.in_edges(first), *state.out_edges(flow.end_of(state, first))):
            access = edge.src if edge.dst is first else edge.dst
            if isinstance(access, nodes.AccessNode) and not edge.data.is_empty():
                yield views.root(state, access)[1]

    return [set(touched(first)) for first in firsts]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def place(buffers: Sequence[tuple[int, int, int]]) -> tuple[list[int], int]:
    """Offsets for buffers given as (bytes, first step, last step), and the size of the arena that holds them.

    The largest go first, each into the lowest gap between those that are live with it.
    """
    offsets, total = [0] * len(buffers), 0
    # Two buffers are live together if and only if one is live when the other starts.
    starts = sorted({first for _, first, _ in buffers})
    held: list[list[tuple[int, int]]] = [[] for _ in starts]
    for n in sorted(range(len(buffers)), key=lambda n: (-buffers[n][0], buffers[n][1])):
        size, first, last = buffers[n]
        size = aligned(size)
        during = held[bisect.bisect_left(starts, first) : bisect.bisect_right(starts, last)]
        offset = 0
        for start, end in sorted(set().union(*during)):
            if start - offset >= size:
                break
            offset = max(offset, end)
        for spans in during:
            spans.append((offset, offset + size))
        offsets[n], total = offset, max(total, offset + size)
    return offsets, total
