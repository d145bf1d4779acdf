"""Narrows what a backward pass is full of: large temporaries between matmuls."""

from libnodes import Compute
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.gradients.backward import is_extreme
from transforms.base import GraphPass
from transforms.graph import Graph

_TYPICAL_SIZE = 64
#: Arrays whose sizes differ by less than this factor are of one kind, as the two sides of a pool are.
_ALIKE = 8


def _guess(size: Size) -> int:
    return sizes.guess(size, _TYPICAL_SIZE)


class NarrowActivations(GraphPass):
    """Stores as bfloat16 what is computed from bfloat16 arrays of about its size. Run it after fusing."""

    def rewrite(self, graph: Graph) -> int:
        count = 0
        for node in graph.operators():
            result = graph.result(node)
            is_free = isinstance(node, Compute) and not is_extreme(node.body)  # gradients compare with extremes
            if is_free and graph.is_private(result) and graph.dtype(result) == "float32":
                size, rank = _guess(graph.desc(result).total_size), len(graph.shape(result))
                floats = [
                    x
                    for x in graph.inputs(node).values()
                    if graph.dtype(x) in dtypes.FLOATS and len(graph.shape(x)) >= rank
                ]
                large = {x: n for x in floats if (n := _guess(graph.desc(x).total_size)) * _ALIKE > size}
                if large and all(graph.dtype(x) == "bfloat16" and n < size * _ALIKE for x, n in large.items()):
                    graph.desc(result).dtype = dtypes.to_dace("bfloat16")
                    count += 1
        return count
