"""The values of a graph's constants, for the passes whose rewrites are right only for ordinary numbers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from libnodes import expression
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.evaluate import evaluate, most_held
from libnodes.formulas.sizes import Shape
from libnodes.formulas.space import IterationSpace
from transforms.graph import Access, Graph
from transforms.layout.lower_precision import stored_type

#: What needs larger arrays or more terms is left to the program.
_MOST_HELD, _MOST_TERMS = 1 << 26, 1 << 34


def is_affordable(formula: Expr, shape: Shape, allowed: int) -> bool:
    """Whether NumPy can work out ``formula`` while compiling. Arrays of ``allowed`` elements exist anyway."""
    terms, room = IterationSpace.of(formula, shape).volume, max(allowed, _MOST_HELD)
    return terms <= room or (terms <= _MOST_TERMS and most_held(formula, shape) <= room)


@dataclass
class ConstantValues:
    """Computes from ``weights`` what :class:`FoldConstants` will, and leaves the graph as it is."""

    graph: Graph
    weights: Mapping[str, np.ndarray]
    #: That of the :class:`LowerPrecision` that will follow, if one does.
    precision: str | None

    def of(self, access: Access) -> np.ndarray | None:
        """None if the array is no constant, or is too much work to compute."""
        return self._of(access, {})

    def of_formula(self, body: Expr, length: int, arrays: Iterable[Access]) -> np.ndarray | None:
        """The vector whose elements are ``body``. Its loads name ``arrays``."""
        return self._evaluated(body, (length,), {access.data: access for access in arrays}, {})

    def limits(self, dtype: str) -> tuple[float, float]:
        """The smallest normal and the largest finite number in a matmul's operand of the type ``dtype``."""
        info = ml_dtypes.finfo(dtypes.to_numpy(stored_type(dtype, self.precision)))
        return float(info.smallest_normal), float(info.max)

    def fits(self, values: np.ndarray, dtype: str) -> bool:
        """Whether all of ``values`` are finite, and stay so in such an operand."""
        return bool(np.all(np.abs(values.astype(np.float64)) <= self.limits(dtype)[1]))

    def _of(self, access: Access, known: dict[Access, np.ndarray | None]) -> np.ndarray | None:
        graph = self.graph
        if access.data in self.weights:
            return self.weights[access.data]
        if access not in known and graph.is_constant(access) and (node := graph.writer(access)):
            known[access] = self._evaluated(node.formula(graph.state), graph.shape(access), graph.inputs(node), known)
        return known.get(access)

    def _evaluated(self, body: Expr, shape: Shape, inputs: Mapping[str, Access], known: dict) -> np.ndarray | None:
        space = IterationSpace.of(body, shape)
        if expression.symbols(body) - {str(axis.symbol) for axis in space.axes} or not sizes.is_static(space.volume):
            return None
        arrays = {load.value: self._of(inputs[load.value], known) for load in expression.loads(body)}
        found = {name: array for name, array in arrays.items() if array is not None}
        if len(found) < len(arrays) or not is_affordable(body, shape, max([0, *(a.size for a in found.values())])):
            return None
        return evaluate(body, shape, found)
