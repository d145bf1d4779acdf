"""Computes, while compiling, what depends on weights alone."""

from collections.abc import MutableMapping

import dace
import numpy as np

from libnodes import Compute, Operator
from libnodes.errors import InputError
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.evaluate import evaluate
from transforms.base import GraphPass
from transforms.fusion.constant_values import is_affordable
from transforms.graph import Graph

#: A result this much larger than its inputs is cheaper to recompute than to store and load.
_LARGEST_GROWTH = 1 << 16
#: A small file must not be able to fill the memory or the disk while it is compiled.
_LARGEST_NEW_WEIGHT = 1 << 27


class FoldConstants(GraphPass):
    """Turns each result of constants into a constant argument, and removes operators whose results are unused.

    Other passes add operators on weights, and leave them to this one.

    Before: ``weights`` holds the value of each constant argument. After: it does again, and holds nothing else.
    """

    def __init__(self, weights: MutableMapping[str, np.ndarray]) -> None:
        self._weights = weights

    def transform(self, sdfg: dace.SDFG) -> int:
        count = super().transform(sdfg)
        self._forget(sdfg, list(self._weights))
        return count

    def rewrite(self, graph: Graph) -> int:
        count = 0
        for node in reversed(graph.operators()):
            if graph.is_private(graph.result(node)) and not graph.readers(graph.result(node)):
                graph.remove(node)
                count += 1
        for node in graph.operators():
            inputs, result = graph.inputs(node), graph.result(node)
            known = all(access.data in self._weights for access in inputs.values())
            if known and graph.is_constant(result) and (value := self._value(graph, node)) is not None:
                self._weights[result.data] = value
                graph.desc(result).transient = False
                graph.remove(node)
                self._forget(graph.sdfg, [access.data for access in inputs.values()])
                count += 1
        return count

    def _forget(self, sdfg: dace.SDFG, names: list[str]) -> None:
        for name in names:
            if name not in sdfg.arrays:
                self._weights.pop(name, None)

    def _value(self, graph: Graph, node: Operator) -> np.ndarray | None:
        result, formula = graph.result(node), node.formula(graph.state)
        arrays = {connector: self._weights[access.data] for connector, access in graph.inputs(node).items()}
        shape, dtype = graph.shape(result), graph.dtype(result)
        if not is_affordable(formula, shape, size := sizes.product(shape)):
            return None
        growth = size - sum(array.size for array in arrays.values())
        fuses = all(isinstance(reader, Compute) for reader in graph.readers(result))
        if growth > (_LARGEST_GROWTH if fuses else _LARGEST_NEW_WEIGHT):
            return None
        exact = evaluate(formula, shape, arrays)
        with np.errstate(over="ignore"):
            value = exact.astype(dtypes.to_numpy(dtype), copy=False)
        if dtype in dtypes.HALVES and np.count_nonzero(np.isinf(value)) > np.count_nonzero(np.isinf(exact)):
            raise InputError(
                f"The weights of node {node.origin!r} reach {np.abs(exact[np.isfinite(exact)]).max():.3g}, which "
                f"{dtype} cannot hold. Run the model in {'bf16 or in ' * (dtype == 'float16')}float32."
            )
        return value
