"""Finds where ranks that run the same code could drift apart, and so all go on with the results of rank 0.

They may round differently where floats are added in no fixed order, and they must all take the same branches.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import dace
import numpy as np
from dace import Memlet, data
from dace.libraries.standard import Reduce
from dace.sdfg.state import LoopRegion

from libnodes.collectives.node import Communication
from libnodes.formulas import sizes
from transforms import flow
from transforms.multidevice.accesses import Access, Accesses
from transforms.multidevice.schedule import map_of
from transforms.uses import Uses


@dataclass(frozen=True)
class Agreement:
    #: The arrays on whose values the ranks must agree.
    arrays: set[str]
    #: Loops that each rank runs with no message, even if it takes other branches. The ranks agree once, afterwards.
    loops: list[LoopRegion]

    @classmethod
    def of(cls, sdfg: dace.SDFG, accesses: Accesses, shared: Collection[str]) -> "Agreement":
        """``shared`` names the arrays that all ranks reach in one place."""
        unordered = (unrepeatable(state, found) for state, found in accesses.items() if not map_of(state))
        arrays, loops, uses = flow.read_by_control_flow(sdfg).union(*unordered), [], Uses(sdfg)
        changing = flow.assigned_symbols(sdfg).keys()
        for loop in loops_without_maps(sdfg):
            inside = [access for state in loop.states() for access in accesses[state]]
            touched, written = {a.array for a in inside}, {a.array for a in inside if a.writes}
            elsewhere = uses.everywhere - uses.of(loop) - _fresh_reads(sdfg, loop)
            lasting = {name for name in {*touched, *uses.written(loop)} if elsewhere[name]}
            lasting |= {name for name in touched if not sdfg.arrays[name].transient}
            # Symbols cannot be sent, nor can an array before its shape is known.
            is_closed = lasting <= sdfg.arrays.keys() and not flow.is_left_early(loop)
            is_closed &= all(sizes.names(*sdfg.arrays[name].shape).isdisjoint(changing) for name in lasting & touched)
            talks = any(isinstance(node, Communication) for node, _ in loop.all_nodes_recursive())
            if written & arrays and is_closed and not talks and touched.isdisjoint(shared):
                loops.append((loop, written, lasting))
        for _, written, lasting in loops:
            arrays = (arrays - written) | (written & lasting)
        return cls(arrays, [loop for loop, _, _ in loops])


def _fresh_reads(sdfg: dace.SDFG, loop: LoopRegion) -> Counter[str]:
    """The symbols that edges outside ``loop`` read just after they were assigned, as DaCe prepares a loop's test."""
    found, inside = Counter[str](), flow.blocks_in(loop)
    for state in (state for state in sdfg.states() if state not in inside):
        region = state.parent_graph
        if state is not region.start_block and len(before := region.in_edges(state)) == 1:
            for edge in region.out_edges(state):
                found.update(edge.data.read_symbols() & before[0].data.assignments.keys())
    return found


def unrepeatable(state: dace.SDFGState, accesses: Sequence[Access]) -> set[str]:
    """The arrays that ``accesses`` write, and whose last bits may depend on the order in which threads run."""

    def is_float(name: str) -> bool:
        desc = state.sdfg.arrays[name]
        return isinstance(desc, data.Array | data.Scalar) and np.issubdtype(desc.dtype.type, np.inexact)

    def is_sum(node: Any) -> bool:
        return isinstance(node, Reduce) or type(node).__module__.startswith("dace.libraries.blas")

    has_sum = any(is_sum(node) for node, _ in state.all_nodes_recursive()) or any(
        isinstance(edge.data, Memlet) and edge.data.wcr and not edge.data.wcr_nonatomic
        for edge, _ in state.all_edges_recursive()
    )
    return {access.array for access in accesses if has_sum and access.writes and is_float(access.array)}


def loops_without_maps(sdfg: dace.SDFG) -> list[LoopRegion]:
    """The outermost of them."""
    loops = (found for found in sdfg.all_control_flow_regions() if isinstance(found, LoopRegion))
    plain = [loop for loop in loops if not any(map(map_of, loop.states()))]
    return [loop for loop in plain if not any(outer in plain for outer in flow.loops_around(loop))]
