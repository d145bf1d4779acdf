"""A value of the ONNX graph, as lowerings see it."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from libnodes import expression
from libnodes.errors import InputError
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Shape, Size


@dataclass(eq=False)
class Tensor:
    """Has a ``shape``, whose sizes may be symbolic, and a ``dtype``. Indexing gives one element's expression."""

    array: str
    shape: Shape
    dtype: str
    #: The value of a constant.
    value: np.ndarray | None = field(default=None, repr=False)
    #: The elements of a small tensor in row-major order, if some of them follow from sizes and constants.
    elements: tuple[Expr, ...] | None = field(default=None, repr=False)
    #: The small inputs whose values would make the tensor known. None if it depends on other data too.
    needs: frozenset[str] | None = field(default=None, repr=False)
    #: Whether it is a weight of int4 or uint4, which has a byte for each element here.
    was_4_bit: bool = False
    #: The ONNX type, if it is one of 8-bit floats. ``dtype`` is then float16.
    float8: int | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @functools.cached_property
    def size(self) -> Size:
        return sizes.product(self.shape)

    @property
    def is_known(self) -> bool:
        """Whether its elements follow from sizes and constants, so that no node need compute them."""
        return self.needs == frozenset()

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
        at = [expression.index(0 if extent == 1 else i) for i, extent in zip(indices, self.shape, strict=True)]
        if self.value is None and self.elements is None:
            return expression.load(self.array, at or (0,), self.dtype)
        if not all(i.is_constant for i in at):
            if self.elements is None or not self.is_known:
                return expression.load(self.array, at, self.dtype)
            return pick(self.elements, sizes.position(self.shape, at))
        place = tuple(i.value for i in at)
        if not all(0 <= i < extent for i, extent in zip(place, self.shape, strict=True)):  # nor is this one
            return expression.literal(0, self.dtype)
        if self.value is not None:
            return expression.literal(self.value[place], self.dtype)
        assert self.elements is not None
        return self.elements[np.ravel_multi_index(place, self.shape) if place else 0]

    def item(self) -> Expr:
        """The only element."""
        if self.size != 1:
            raise InputError(f"a tensor of shape {list(self.shape)} is used where a scalar is needed")
        return self[(0,) * self.rank]


def pick(choices: tuple[Expr, ...], position: Expr) -> Expr:
    result = choices[0]
    for n, choice in enumerate(choices[1:], 1):
        result = expression.select(expression.equal(position, n), choice, result)
    return result


#: What a graph passes between nodes. A sequence is a list whose length is known at import; None is an empty optional.
Value = Tensor | list[Tensor] | None
