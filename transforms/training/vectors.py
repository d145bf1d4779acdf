"""Lays many arrays end to end in one vector, so that one operator or one message serves them all."""

import itertools
from collections.abc import Mapping, Sequence

import dace

from libnodes import Compute, dataflow, expression
from libnodes.collectives.sums import FinishSums, StartSum
from libnodes.dataflow import Appender, operand, restrict
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.space import places
from transforms.training.program import blocks_of

#: Vendors' kernels are at their fastest on arrays that start at a multiple of this many elements.
_ALIGNED = 16
#: The bytes of gradients that travel together. Smaller buckets start sooner, and each pays the latency.
BUCKET_BYTES = 25 << 20


def offsets_of(counts: Mapping[str, int]) -> dict[str, int]:
    """Where each array starts. They keep their order, but those that would put the next out of alignment go last."""
    names = sorted(counts, key=lambda name: counts[name] % _ALIGNED != 0)
    return dict(zip(names, itertools.accumulate((counts[name] for name in names), initial=0), strict=False))


def read_from(sdfg: dace.SDFG, vector: str, offsets: Mapping[str, int]) -> None:
    """Turns the arguments named in ``offsets`` into row-major parts of the argument ``vector``."""
    state, whole = blocks_of(sdfg)[0], operand(sdfg, vector)
    source, accesses = state.add_access(vector), {access.data: access for access in state.data_nodes()}
    for name, offset in offsets.items():
        x, sdfg.arrays[name].transient = operand(sdfg, name), True
        position = offset + sizes.position(x.shape, places(x.shape))
        node = Compute(expression.cast(expression.load("_x", [position], whole.dtype), dtypes.widened(x.dtype)), name)
        dataflow.add_operator(state, node, {"_x": source}, accesses.get(name) or state.add_access(name))


def write_to(sdfg: dace.SDFG, vector: str, offsets: Mapping[str, int], summed: bool = False) -> None:
    """Has the nodes that write the vectors named in ``offsets`` write parts of ``vector`` in their place.

    With ``summed`` the parts, which one state must write, are summed over all ranks in buckets. Each bucket sets out
    as soon as it is full, so put the parts in the order in which they become ready.
    """
    writes = {access.data: (state, access) for state in sdfg.states() for access in state.data_nodes()}
    counts = {name: int(sdfg.arrays[name].total_size) for name in offsets}
    for bucket in _buckets(counts, BUCKET_BYTES // sdfg.arrays[vector].dtype.bytes):
        targets: dict[dace.SDFGState, dace.nodes.AccessNode] = {}
        for name in bucket:
            state, old = writes[name]
            if state not in targets:
                targets[state] = state.add_access(vector)
            (edge,) = state.in_edges(old)
            new = state.add_edge(edge.src, edge.src_conn, targets[state], None, sdfg.make_array_memlet(vector))
            restrict(new.data, {0: (offsets[name], offsets[name] + counts[name])})
            state.remove_node(old)
            sdfg.remove_data(name, validate=False)
        if summed:
            ((state, target),) = targets.items()
            node, part = StartSum(), f"{vector}[{offsets[bucket[0]]}:{offsets[bucket[-1]] + counts[bucket[-1]]}]"
            state.add_edge(target, None, node, "_in", dace.Memlet(part))
            state.add_edge(node, "_out", state.add_access(vector), None, dace.Memlet(part))
    if summed:
        Appender(blocks_of(sdfg)[-1]).write(FinishSums(), {"_in": vector}, vector)


def _buckets(counts: Mapping[str, int], capacity: int) -> Sequence[list[str]]:
    buckets, filled = list[list[str]](), capacity
    for name, count in counts.items():
        if filled >= capacity:
            buckets.append([])
            filled = 0
        buckets[-1].append(name)
        filled += count
    return buckets
