"""Fuses a residual and an activation into the convolution or matmul before them."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from libnodes import Compute, Gemm, Operator, Reshape, expression
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.primitives import ACTIVATIONS
from libnodes.formulas.sizes import Shape
from libnodes.formulas.space import RESULT, Operand, output_axes, places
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

    Reshapes and transposes that will be views may lie between them. A matmul's activation stays with a formula that
    reads it alone, as in a gated MLP, since not all kernels have it and that formula makes a pass anyway.

    Run it before :class:`FuseElementwise`, which hides these operators in larger ones. A constant residual is left
    alone if its values in ``weights`` are not all finite in the types of ``precision``.
    """

    def take_next(self, graph: Graph, node: Contraction, values: ConstantValues) -> bool:
        views = _views_after(graph, node)
        last = views[-1] if views else node
        reader, result = graph.only_reader(last), graph.result(last)
        if not isinstance(reader, Compute) or graph.dtype(result) not in dtypes.FLOATS:
            return False
        if not _are_alike(graph, graph.result(reader), result):
            return False
        body, x = graph.body_over_arrays(reader), element_of(graph, result)
        others = [access for access in graph.inputs(reader).values() if access is not result]
        if body.op in ACTIVATIONS and body.args[0] is x and _is_ordinary(body):
            if isinstance(node, Gemm) and _is_a_gate(graph, reader):
                return False
            node.activation, node.activation_parameters = body.op, [repr(arg.value) for arg in body.args[1:]]
        elif (
            body.op == "add"
            and "_residual" not in node.in_connectors
            and len(others) == 1
            and _are_alike(graph, others[0], result)
            and set(body.args) == {x, element_of(graph, others[0])}
            and ((residual := values.of(others[0])) is None or values.fits(residual, graph.dtype(result)))
        ):
            graph.connect(node, "_residual", functools.reduce(functools.partial(_undo, graph), views[::-1], others[0]))
        else:
            return False
        graph.connect(last, RESULT, graph.result(reader))
        graph.remove(reader)
        return True


def _are_alike(graph: Graph, a: Access, b: Access) -> bool:
    return sizes.same_shape(graph.shape(a), graph.shape(b)) and graph.dtype(a) == graph.dtype(b)


def _is_a_gate(graph: Graph, activation: Compute) -> bool:
    reader, result = graph.only_reader(activation), graph.result(activation)
    if not isinstance(reader, Compute) or not _are_alike(graph, graph.result(reader), result):
        return False
    body = graph.body_over_arrays(reader)
    return body.op == "mul" and element_of(graph, result) in body.args


def _permutation(graph: Graph, node: Operator) -> list[int] | None:
    """For a transpose, the dimension of its result that each one of its input becomes."""
    if not isinstance(node, Compute) or node.body.op != "load":
        return None
    x, shape = graph.inputs(node)[node.body.value], graph.shape(graph.result(node))
    axes = list(map(expression.index, output_axes(len(shape))))
    if len(node.body.args) != len(axes) or set(node.body.args) != set(axes):
        return None
    order = [axes.index(place) for place in node.body.args]
    return order if sizes.same_shape(graph.shape(x), [shape[dim] for dim in order]) else None


def _views_after(graph: Graph, node: Contraction) -> list[Operator]:
    """The reshapes and transposes of the result, if they leave it as it lies, and row-major or channels-last."""
    shape, dtype = graph.shape(graph.result(node)), graph.dtype(graph.result(node))
    strides: Shape | None = _channels_last(shape) if node.channels_last else sizes.dense_strides(shape)
    views: list[Operator] = []
    while strides and (step := graph.only_reader(views[-1] if views else node)):
        moved = graph.shape(graph.result(step))
        if graph.dtype(graph.result(step)) != dtype or graph.is_constant(graph.result(step)):
            break
        if isinstance(step, Reshape):
            strides = step.view_strides(Operand("_x", dtype, shape, strides), moved)
        elif order := _permutation(graph, step):
            strides = tuple(strides[order.index(dim)] for dim in range(len(order)))
        else:
            break
        shape, views = moved, [*views, step]
    usual = [sizes.dense_strides(shape), *([_channels_last(shape)] if len(shape) > 2 else [])]
    return views if strides and any(sizes.has_strides(shape, strides, own) for own in usual) else []


def _channels_last(shape: Shape) -> Shape:
    return sizes.dense_strides(shape, [0, *range(2, len(shape)), 1])


def _undo(graph: Graph, x: Access, view: Operator) -> Access:
    """``x``, which is like the result of ``view``, in the form of its input."""
    (before,) = graph.inputs(view).values()
    result = graph.new_array(x, graph.shape(before), graph.dtype(x))
    if not (order := _permutation(graph, view)):
        return graph.add(Reshape(view.origin), {"_x": x}, result)
    axes = output_axes(len(order))
    body = expression.load(x.data, [axes[order.index(dim)] for dim in range(len(order))], graph.dtype(x))
    return graph.add_compute(body, [x], result, view.origin)


def element_of(graph: Graph, access: Access) -> Expr:
    """The load with which an elementwise operator of the same shape reads ``access``."""
    return expression.load(access.data, places(graph.shape(access)), graph.dtype(access))


def _is_ordinary(activation: Expr) -> bool:
    """Whether its parameters are numbers for which all kernels agree. Only a bound may be infinite."""
    return all(
        arg.is_constant and (math.isfinite(arg.value) or (activation.op == "clip" and math.isinf(arg.value)))
        for arg in activation.args[1:]
    )
