"""Operands and iteration spaces: what passes may know about any operator."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from libnodes import expression
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Shape, Size

#: The connector of every operator's result.
RESULT = "_y"


def output_axes(rank: int) -> list[Size]:
    """The axes that run over the dimensions of a result."""
    return [sizes.symbol(f"_i{dim}") for dim in range(rank)]


def places(shape: Sequence[Size]) -> tuple[Size, ...]:
    """The index of the element that a formula for an array of ``shape`` gives."""
    return tuple(0 if extent == 1 else axis for axis, extent in zip(output_axes(len(shape)), shape, strict=True))


def without_unit_axes(formula: Expr, shape: Sequence[Size]) -> Expr:
    """``formula`` with a zero for each axis along which an array of ``shape`` has one element."""
    axes = output_axes(len(shape))
    return expression.rewrite(formula, {str(axis): 0 for axis, n in zip(axes, shape, strict=True) if n == 1})


def reduction_axes(count: int, first: int = 0) -> list[Size]:
    return [sizes.symbol(f"_r{n}") for n in range(first, first + count)]


def is_axis(name: str) -> bool:
    return re.fullmatch(r"_[ir]\d+", name) is not None


def axes_in(size: Size) -> set[str]:
    return set(filter(is_axis, sizes.names(size)))


def size_symbols(formula: Expr) -> set[str]:
    """The symbols that ``formula`` needs from its SDFG."""
    return {name for name in expression.symbols(formula) if not is_axis(name)}


@dataclass(frozen=True)
class Operand:
    """The part of an array that a memlet hands to a connector. Strides count elements."""

    connector: str
    dtype: str
    shape: Shape
    strides: Shape
    constant: bool = False
    #: Whether it is a scalar, of which generated code gets the value and no address.
    by_value: bool = False

    def __getitem__(self, indices: tuple) -> Expr:
        return expression.load(self.connector, indices, self.dtype)


Operands = Mapping[str, Operand]


@dataclass(frozen=True)
class Axis:
    """A dimension of an iteration space. ``reduces`` is the primitive that folds it, or None if it is parallel."""

    symbol: Size
    extent: Size
    reduces: str | None = None


@dataclass(frozen=True)
class IterationSpace:
    """The axes of an operator, result dimensions first, and the index of each dimension of each operand.

    An index is None where it depends on data, or where the operand is read at several places.
    """

    axes: tuple[Axis, ...]
    indices: Mapping[str, tuple[Size | None, ...]]

    @classmethod
    def of(cls, formula: Expr, shape: Shape) -> "IterationSpace":
        """The space of the operator whose result has ``shape`` and the elements ``formula``."""
        parallel = output_axes(len(shape))
        axes = [Axis(symbol, extent) for symbol, extent in zip(parallel, shape, strict=True)]
        indices: dict[str, tuple[Size | None, ...]] = {RESULT: tuple(parallel)}
        for node in expression.walk(formula):
            if node.op == "reduce":
                op, names, extents = node.value
                found = (Axis(sizes.symbol(name), extent, op) for name, extent in zip(names, extents, strict=True))
                axes += [axis for axis in found if axis not in axes]
            elif node.op == "load":
                here = tuple(arg.value if arg.op == "index" else None for arg in node.args)
                before = indices.get(node.value, here)
                indices[node.value] = tuple(a if a == b else None for a, b in zip(here, before, strict=True))
        return cls(tuple(axes), indices)

    @property
    def volume(self) -> Size:
        """The number of points, which is the number of multiply-adds in a convolution or a matmul."""
        return sizes.product(axis.extent for axis in self.axes)
