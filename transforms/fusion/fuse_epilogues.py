"""Fuses a residual and an activation into the convolution or matmul before them."""

import math
from collections.abc import Mapping

import numpy as np

from libnodes import Compute, expression
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.primitives import ACTIVATIONS
from libnodes.formulas.space import RESULT, places
from libnodes.nodes.contraction import Contraction
from transforms.base import GraphPass
from transforms.fusion.constant_values import ConstantValues
from transforms.graph import Access, Graph


class IntoContractions(GraphPass):
    """Has each convolution and matmul take in the operators after it, one by one, until it has an activation."""

    def __init__(self, weights: Mapping[str, np.ndarray] | None = None, precision: str | None = None) -> None:
        self._weights, self._precision = {} if weights is None else weights, precision

    def rewrite(self, graph: Graph) -> int:
        count, values = 0, ConstantValues(graph, self._weights, self._precision)
        for node in graph.operators():
            while isinstance(node, Contraction) and node.activation == "none" and self.take_next(graph, node, values):
                count += 1
        return count

    def take_next(self, graph: Graph, node: Contraction, values: ConstantValues) -> bool:
        raise NotImplementedError


class FuseEpilogues(IntoContractions):
    """Turns ``activation(contraction + residual)``, or either half of it, into one node.

    Run it before :class:`FuseElementwise`, which hides these operators in larger ones. A constant residual is left
    alone if its values in ``weights`` are not all finite in the types of ``precision``.
    """

    def take_next(self, graph: Graph, node: Contraction, values: ConstantValues) -> bool:
        reader, result = graph.only_reader(node), graph.result(node)

        def is_alike(access: Access) -> bool:
            return sizes.same_shape(graph.shape(access), graph.shape(result)) and graph.dtype(access) == graph.dtype(
                result
            )

        if (
            not isinstance(reader, Compute)
            or graph.dtype(result) not in dtypes.FLOATS
            or not is_alike(graph.result(reader))
        ):
            return False
        body, x = graph.body_over_arrays(reader), element_of(graph, result)
        others = [access for access in graph.inputs(reader).values() if access is not result]
        if body.op in ACTIVATIONS and body.args[0] is x and _is_ordinary(body):
            node.activation, node.activation_parameters = body.op, [repr(arg.value) for arg in body.args[1:]]
        elif (
            body.op == "add"
            and "_residual" not in node.in_connectors
            and len(others) == 1
            and is_alike(others[0])
            and set(body.args) == {x, element_of(graph, others[0])}
            and ((residual := values.of(others[0])) is None or values.fits(residual, graph.dtype(result)))
        ):
            graph.connect(node, "_residual", others[0])
        else:
            return False
        graph.connect(node, RESULT, graph.result(reader))
        graph.remove(reader)
        return True


def element_of(graph: Graph, access: Access) -> Expr:
    """The load with which an elementwise operator of the same shape reads ``access``."""
    return expression.load(access.data, places(graph.shape(access)), graph.dtype(access))


def _is_ordinary(activation: Expr) -> bool:
    """Whether its parameters are numbers for which all kernels agree. Only a bound may be infinite."""
    return all(
        arg.is_constant and (math.isfinite(arg.value) or (activation.op == "clip" and math.isinf(arg.value)))
        for arg in activation.args[1:]
    )
