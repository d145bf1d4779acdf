"""Refuses, before any work on it, a model that is far larger than real ones."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from libnodes.errors import InputError
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size

#: With functions inlined.
MOST_NODES = 200_000
#: Of subgraphs and function calls together.
DEEPEST_NESTING = 48
MOST_ELEMENTS, HIGHEST_RANK = 1 << 36, 32


def check_graph(model: ir.Model) -> None:
    measured: dict[ir.OperatorIdentifier, tuple[int, int]] = {}

    def measure(graph: ir.Graph | ir.Function, depth: int) -> tuple[int, int]:
        """The nodes in ``graph``, and the levels below it."""
        count = levels = 0
        for node in graph if depth <= DEEPEST_NESTING else ():
            inner = [measure(a.value, depth + 1) for a in node.attributes.values() if isinstance(a.value, ir.Graph)]
            if (name := node.op_identifier()) in model.functions:
                if name not in measured:
                    measured[name] = measure(model.functions[name], depth + 1)
                inner.append(measured[name])
            count += 1 + sum(nodes for nodes, _ in inner)
            levels = max([levels, *(below + 1 for _, below in inner)])
        if depth + levels > DEEPEST_NESTING:
            raise InputError(
                f"The model's subgraphs and functions nest more than {DEEPEST_NESTING} deep, or call each other "
                "without end. Export it with its functions inlined."
            )
        return count, levels

    if (count := measure(model.graph, 0)[0]) > MOST_NODES:
        raise InputError(
            f"The model has {count:,} nodes, and Shoal takes {MOST_NODES:,}. Use loops, or cut it into parts."
        )


def check_shape(shape: Sequence[Size]) -> None:
    if len(shape) > HIGHEST_RANK:
        raise InputError(f"a tensor has {len(shape)} dimensions, and Shoal takes {HIGHEST_RANK}")
    if math.prod(max(extent, 1) for extent in shape if sizes.is_static(extent)) > MOST_ELEMENTS:
        raise InputError(
            f"a tensor of shape {list(shape)} has more than the {MOST_ELEMENTS:,} elements that Shoal takes"
        )
