"""What a graph's nodes compute and send, and which of them missed a fast expansion."""

from collections.abc import Mapping, Sequence
from typing import Any

import dace
from dace.sdfg import nodes

from libnodes import Operator
from libnodes.collectives.synchronize import PEER, Synchronize
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.space import RESULT
from libnodes.operator import extents_of
from shoal._runtime.sharded import boxes
from transforms.base import Pass
from transforms.placement.expand_stages import ExpandStages
from transforms.sharding.network import count_flops

Symbols = Mapping[str, int]


def value(size: sizes.Size, symbols: Symbols) -> int:
    """Zero if it depends on what only the run knows."""
    return max(int(sizes.evaluate(size, symbols)), 0) if sizes.names(size) <= symbols.keys() else 0


def cost(node: Operator, state: dace.SDFGState, symbols: Symbols) -> tuple[int, int]:
    """The FLOPs and the bytes. Of a large table, no more elements count than the node has points.

    A reduction whose length differs from result to result counts with that of the middle one.
    """
    operands, space, symbols = node.operands(state), node.space(state), dict(symbols)
    for axis in space.axes:
        symbols[str(axis.symbol)] = max(value(axis.extent, symbols) - 1, 0) // 2
    points = value(space.volume, symbols)
    counts = ((min(value(sizes.product(x.shape), symbols), points), x.dtype) for x in operands.values())
    size = sum(count * dtypes.to_numpy(dtype).itemsize for count, dtype in counts)
    return value(count_flops(node.define(operands), operands[RESULT].shape), symbols), size


def objections(node: Operator, state: dace.SDFGState, names: Sequence[str]) -> list[str]:
    """Why each of these expansions is not taken, leaving out those for another kind of device."""
    found = {name: node.objection(state, name) for name in names}
    if None in found.values():
        return ["chosen by the recipe"]
    return [f"not {name}: {why}" for name, why in found.items() if "needs its operands on" not in str(why)]


class NoteMisses(Pass):
    """Notes in ``reasons``, by name, why a node of a kind that has fast kernels gets plain loops."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}

    def among(self, passes: list[Any]) -> list[Any]:
        """``passes`` with this one, before stages take the place of such nodes."""
        return [one for step in passes for one in (*[self] * isinstance(step, ExpandStages), step)]

    def transform(self, sdfg: dace.SDFG) -> int:
        for node, state in sdfg.all_nodes_recursive():
            if isinstance(node, Operator) and node.choose_expansion(state) == "pure":
                names = list(node.implementations)
                if found := objections(node, state, names[: names.index("pure")]):
                    self.reasons[node.origin or node.label] = "; ".join(found)
        return 0


def transferred(steps: Sequence[tuple[nodes.LibraryNode, dace.SDFGState]], at: int, ranks: Sequence[Symbols]) -> int:
    """The most bytes that a rank gives to the collective ``steps[at]``, or lacks at that fetch since the last write."""
    node, state = steps[at]
    if not isinstance(node, Synchronize):
        edges = (edge.data for edge in state.in_edges(node) if edge.dst_conn)
        size = sum(sizes.product(extents_of(m.subset)) * state.sdfg.arrays[m.data].dtype.bytes for m in edges)
        return max(value(size, symbols) for symbols in ranks)
    earlier = (other for other, _ in (*reversed(steps[:at]), *reversed(steps[at:])) if isinstance(other, Synchronize))
    write = next((w for w in earlier if w.array_id == node.array_id and w.action in ("publish", "replicate")), None)
    if node.action not in ("fetch", "start") or write is None or write.action == "replicate":
        return 0
    written = [_boxes(write, rank, symbols) for rank, symbols in enumerate(ranks)]

    def lacking(rank: int) -> int:
        theirs = [box for other, own in enumerate(written) if other != rank for box in own]
        left, count = theirs, 0
        for hole in written[rank]:
            left = list(boxes.without(left, hole))
        for wanted in _boxes(node, rank, ranks[rank]):
            count += sum(sizes.product(boxes.shape_of(boxes.meet(wanted, box))) for box in left)
            left = list(boxes.without(left, wanted))
        return count

    (edge,) = state.out_edges_by_connector(node, "_out")
    return max(map(lacking, range(len(ranks)))) * state.sdfg.arrays[edge.data.data].dtype.bytes


def _boxes(node: Synchronize, rank: int, symbols: Symbols) -> list[boxes.Box]:
    symbols = {**symbols, PEER.name: rank}
    return [
        tuple(range(value(a, symbols), value(b + 1, symbols)) for a, b in zip(first, last, strict=True))
        for first, last, conditions in node.boxes
        if all(value(condition, symbols) for condition in conditions)
    ]
