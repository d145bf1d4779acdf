"""What lowerings build with: it adds tensors and library nodes to the SDFG."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dace
import numpy as np
from dace.sdfg import nodes

from libnodes import Compute, Operator, Reshape, dataflow, dtypes, expression, sizes
from libnodes.errors import InputError
from libnodes.expression import Expr, equal, index
from libnodes.operator import identifier, set_constant
from libnodes.sizes import Shape, Size
from libnodes.space import output_axes, reduction_axes
from sdfg_frontend.model import Requirement
from sdfg_frontend.tensor import Tensor


class Builder:
    """Holds the SDFG under construction, and what a lowering may ask about the node being lowered."""

    def __init__(self, sdfg: dace.SDFG) -> None:
        self.sdfg = sdfg
        self.state = sdfg.add_state("graph", is_start_block=True)
        self.weights: dict[str, np.ndarray] = {}
        self.requirements: dict[Expr, Requirement] = {}
        self._tensors: dict[str, Tensor] = {}
        self._accesses: dict[str, nodes.AccessNode] = {}
        #: The node's name, the same with its type for messages, its opset, and which of its outputs are used.
        self.name, self.where, self.opset = "", "", 0
        self.wanted: Sequence[bool] = ()

    def new_tensor(self, name: str, shape: Sequence[Size], dtype: str, transient: bool = True) -> Tensor:
        """A tensor that nothing writes yet. The prefix keeps its array's name clear of C++'s and SymPy's."""
        shape = tuple(map(sizes.plain, shape))
        if any(sizes.is_static(extent) and extent < 0 for extent in shape):
            raise InputError(f"the shape {list(shape)} has a negative size")
        access = dataflow.add_array(self.state, f"t_{identifier(name)}", shape or (1,), dtype, transient=transient)
        self.state.remove_node(access)  # DaCe rejects a node without edges
        tensor = self._tensors[access.data] = Tensor(access.data, shape, dtype)
        return tensor

    def access(self, tensor: Tensor) -> nodes.AccessNode:
        if tensor.array not in self._accesses:
            self._accesses[tensor.array] = self.state.add_access(tensor.array)
            if tensor.value is not None:
                self.weights[tensor.array] = tensor.value.reshape(tensor.shape or (1,))
        return self._accesses[tensor.array]

    def constant(self, value: Any, dtype: str | None = None, name: str = "") -> Tensor:
        array = np.asarray(value, dtype and dtypes.to_numpy(dtype))
        tensor = self.new_tensor(name or self.name, array.shape, array.dtype.name, transient=False)
        tensor.value = array
        set_constant(self.sdfg.arrays[tensor.array])
        return tensor

    def add(self, node: Operator, inputs: Mapping[str, Tensor], shape: Sequence[Size], dtype: str) -> Tensor:
        """The result of ``node``, which reads ``inputs`` by connector."""
        result = self.new_tensor(self.name, shape, dtype)
        if result.size != 0:
            self.write(node, inputs, result)
            result.definition = (node.formula(self.state), dict(inputs))
        return result

    def write(self, node: Operator, inputs: Mapping[str, Tensor], result: Tensor) -> None:
        accesses = {connector: self.access(tensor) for connector, tensor in inputs.items()}
        dataflow.add_operator(self.state, node, accesses, self.access(result))

    def compute(self, shape: Sequence[Size], element: Callable[..., Expr], dtype: str | None = None) -> Tensor:
        """The tensor whose element at each index is ``element(*index)``. Halves must be asked for with ``dtype``."""
        body = element(*map(index, output_axes(len(shape))))
        dtype = dtype or body.dtype
        node, arrays = Compute.over_arrays(expression.cast(body, dtypes.widened(dtype)), self.name)
        return self.add(node, {connector: self._tensors[array] for connector, array in arrays.items()}, shape, dtype)

    def elementwise(self, function: Callable[..., Expr], *operands: Tensor, dtype: str | None = None) -> Tensor:
        """``function`` of the operands' elements, broadcast. The result has the first one's type by default."""
        shape = self.broadcast(*(operand.shape for operand in operands))
        return self.compute(
            shape, lambda *at: function(*(repeated(t, shape, at) for t in operands)), dtype or operands[0].dtype
        )

    def reduce(self, op: str, extents: Sequence[Size], term: Callable[..., Expr], first_axis: int = 0) -> Expr:
        """``term(*index)`` folded with ``op`` over all indices below ``extents``.

        A reduction inside another must set ``first_axis`` to the number of axes around it.
        """
        axes = reduction_axes(len(extents), first_axis)
        return expression.reduce(op, dict(zip(axes, extents, strict=True)), term(*map(index, axes)))

    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        if sizes.same_shape(x.shape, shape):
            return x
        self.require(equal(x.size, sizes.product(shape)), f"the shape {list(x.shape)} does not fit into {list(shape)}")
        if x.size == 0:
            return self.compute(shape, lambda *at: expression.literal(0, x.dtype), x.dtype)
        return self.add(Reshape(self.name), {"_x": x}, shape, x.dtype)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if sorted(order) != list(range(x.rank)):
            raise InputError(f"{list(order)} is not an order of {x.rank} dimensions")
        back = np.argsort(order)
        return self.compute([x.shape[dim] for dim in order], lambda *at: x[[at[dim] for dim in back]], x.dtype)

    def expand(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        """``x`` repeated to fill ``shape``."""
        if sizes.same_shape(x.shape, shape):
            return x
        self.require_broadcast(x, shape)
        return self.compute(shape, lambda *at: repeated(x, shape, at), x.dtype)

    def broadcast(self, *shapes: Sequence[Size]) -> Shape:
        """The shape to which all ``shapes`` broadcast."""
        result: list[Size] = [1] * max(map(len, shapes))
        message = f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast"
        for shape in shapes:
            for dim, extent in enumerate(shape, len(result) - len(shape)):
                known = result[dim]
                if extent == 1 or known == 1 or sizes.same(known, extent):
                    result[dim] = extent if known == 1 else known
                    continue
                result[dim] = next(filter(sizes.is_static, (known, extent)), None)
                if result[dim] is None:
                    result[dim] = sizes.maximum(known, extent)
                self.require(expression.all_of(equal(n, 1) | equal(n, result[dim]) for n in (known, extent)), message)
        return tuple(result)

    def require(self, condition: Expr | bool, message: str) -> None:
        """Fails with ``message`` unless ``condition`` holds: now if that is known, else before a run that breaks it."""
        if isinstance(condition, Expr) and not condition.is_constant:
            self.requirements.setdefault(condition, Requirement(condition, f"{self.where}: {message}"))
        elif not (condition.value if isinstance(condition, Expr) else condition):
            raise InputError(message)

    def require_shape(self, tensor: Tensor, shape: Sequence[Size], what: str) -> None:
        condition = tensor.rank == len(shape) and expression.all_of(map(equal, tensor.shape, shape))
        self.require(condition, f"{what} has the shape {list(tensor.shape)}, but needs {list(shape)}")

    def require_broadcast(self, x: Tensor, shape: Sequence[Size]) -> None:
        fits = (equal(own, 1) | equal(own, full) for own, full in zip(x.shape[::-1], shape[::-1], strict=False))
        condition = expression.all_of(fits) if x.rank <= len(shape) else expression.FALSE
        self.require(condition, f"the shape {list(x.shape)} does not broadcast to {list(shape)}")

    def check(self, condition: Expr, value: Expr, message: str) -> Expr:
        """``value``, for a ``condition`` that depends on data. The run fails with ``message`` where it is false."""
        return expression.check(condition, value, f"{self.where}: {message}")


def repeated(tensor: Tensor, shape: Sequence[Size], at: Sequence[Expr]) -> Expr:
    """The element at ``at`` of ``tensor`` broadcast to ``shape``. An open size may yet turn out to be 1."""
    skipped = len(shape) - tensor.rank
    return tensor[
        [
            0 if own == 1 else i if sizes.same(own, full) else expression.call("min", i, own - 1)
            for own, full, i in zip(tensor.shape, shape[skipped:], at[skipped:], strict=True)
        ]
    ]
