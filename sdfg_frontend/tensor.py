"""A value of the ONNX graph, as lowerings see it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from libnodes import expression, sizes
from libnodes.errors import InputError
from libnodes.expression import Expr
from libnodes.sizes import Shape, Size


@dataclass(eq=False)
class Tensor:
    """Indexing it gives the expression for one element.

    At most one of ``value`` (a constant), ``input_name`` and ``definition`` is set. The last is the formula of the
    node that computes the tensor, with the tensor on each of that node's connectors.
    """

    array: str
    shape: Shape
    dtype: str
    value: np.ndarray | None = field(default=None, repr=False)
    input_name: str | None = None
    definition: tuple[Expr, dict[str, "Tensor"]] | None = field(default=None, repr=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return sizes.product(self.shape)

    def axis(self, axis: int, extra: int = 0) -> int:
        """``axis`` counted from the front, in a rank that is ``extra`` higher than this tensor's."""
        rank = self.rank + extra
        if not -rank <= axis < rank:
            raise InputError(f"the axis {axis} does not exist in {rank} dimensions")
        return axis % rank

    def __getitem__(self, indices: Any) -> Expr:
        indices = tuple(indices) if isinstance(indices, tuple | list) else (indices,)
        if len(indices) != self.rank:
            raise InputError(f"a tensor of shape {list(self.shape)} is used where the rank must be {len(indices)}")
        if self.size == 0:  # such a load is never reached
            return expression.literal(0, self.dtype)
        if self.value is not None and self.size == 1:
            return expression.literal(self.value.reshape(()), self.dtype)
        return expression.load(self.array, indices or (0,), self.dtype)

    def item(self) -> Expr:
        """The only element."""
        if self.size != 1:
            raise InputError(f"a tensor of shape {list(self.shape)} is used where a scalar is needed")
        return self[(0,) * self.rank]
