"""Evaluates a formula over NumPy arrays. This folds constants and checks sizes; no operator runs through it."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from libnodes import expression
from libnodes.errors import InputError
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.primitives import PRIMITIVES
from libnodes.formulas.space import output_axes


def evaluate(formula: Expr, shape: tuple[int, ...], arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """The array of ``shape`` whose elements are ``formula``, given the array on each connector.

    The result may be a read-only view of one of ``arrays``. Raises InputError if a check in ``formula`` fails.
    """
    if 0 in shape:
        return np.empty(shape, formula.dtype)
    extents = dict(zip(map(str, output_axes(len(shape))), shape, strict=True))
    with np.errstate(all="ignore"):
        return np.broadcast_to(_Grid(extents, arrays).value(formula, np.True_), shape)


def number(formula: Expr, symbols: Mapping[str, int]) -> Any:
    """The value of a ``formula`` of sizes alone."""
    with np.errstate(all="ignore"):
        return _Grid({}, {}, symbols).value(formula, np.True_).item()


def most_held(formula: Expr, shape: tuple[int, ...]) -> int:
    """A bound on the elements of any one array that :func:`evaluate` makes."""
    known: dict[tuple[Expr, tuple], int] = {}

    def held(node: Expr, extents: dict[str, int]) -> int:
        if (key := (node, tuple(extents.items()))) not in known:
            used, parts, inner = expression.symbols(node), node.args, extents
            if node.op == "reduce":
                inner = extents | dict(zip(*node.value[1:], strict=True))
                parts = _factors(node) or parts
            own = math.prod(n for axis, n in extents.items() if axis in used)
            known[key] = max([own, *(held(part, inner) for part in parts)])
        return known[key]

    return held(formula, dict(zip(map(str, output_axes(len(shape))), shape, strict=True)))


def _factors(node: Expr) -> tuple[Expr, ...]:
    """Those of each term, if the reduction is a sum of products of real numbers."""
    is_contraction = node.value[0] == "add" and node.args[0].op == "mul" and node.dtype in dtypes.FLOATS
    return node.args[0].args if is_contraction else ()


class _Grid:
    """Values over some axes, each held as an array that broadcasts to all of them."""

    def __init__(
        self, extents: dict[str, int], arrays: Mapping[str, np.ndarray], symbols: Mapping[str, int] | None = None
    ) -> None:
        self.extents, self.arrays, self.symbols = extents, arrays, symbols
        self.known: dict[Expr, Any] = {}

    def value(self, node: Expr, needed: Any) -> Any:
        """``needed`` is false where a ``select`` discards the value, so that checks do not count there."""
        if node not in self.known:
            self.known[node] = np.asarray(self._compute(node, needed)).astype(node.dtype, copy=False)
        return self.known[node]

    def _compute(self, node: Expr, needed: Any) -> Any:
        if node.op == "literal":
            return node.value
        if node.op == "index":
            return sizes.evaluate(
                node.value, self.symbols or {name: self._positions(name) for name in sizes.names(node.value)}
            )
        if node.op == "load":
            return self._load(node, needed)
        if node.op == "reduce":
            return self._reduce(node, needed)
        first = self.value(node.args[0], needed)
        if node.op == "cast":
            return first.astype(dtypes.to_numpy(node.value))
        if node.op == "select":
            return np.where(first, self.value(node.args[1], needed & first), self.value(node.args[2], needed & ~first))
        if node.op == "check":
            if np.any(needed & ~first):
                raise InputError(node.value)
            return self.value(node.args[1], needed)
        return PRIMITIVES[node.op](first, *(self.value(arg, needed) for arg in node.args[1:]))

    def _positions(self, axis: str) -> np.ndarray:
        return np.arange(self.extents[axis]).reshape([-1 if name == axis else 1 for name in self.extents])

    def _load(self, node: Expr, needed: Any) -> np.ndarray:
        array = self.arrays[node.value]
        if array.size == 0:
            return np.zeros(())
        if (view := self._transposed(array, node)) is not None:
            return view
        # Indices leave the array only where a select discards the element.
        return array[tuple(self.value(i, needed).clip(0, n - 1) for i, n in zip(node.args, array.shape, strict=True))]

    def _transposed(self, array: np.ndarray, node: Expr) -> np.ndarray | None:
        """The load as a view, if it only permutes and broadcasts. Weights are too large to gather."""
        strides = dict.fromkeys(self.extents, 0)
        for arg, extent, stride in zip(node.args, array.shape, array.strides, strict=True):
            if arg.op == "index" and self.extents.get(str(arg.value)) == extent:
                strides[str(arg.value)] += stride
            elif extent != 1:
                return None
        shape = [extent if strides[axis] else 1 for axis, extent in self.extents.items()]
        return np.lib.stride_tricks.as_strided(array, shape, list(strides.values()), writeable=False)

    def _reduce(self, node: Expr, needed: Any) -> np.ndarray:
        op, axes, extents = node.value
        inner = _Grid(self.extents | dict(zip(axes, extents, strict=True)), self.arrays)
        needed = np.reshape(needed, np.shape(needed) + (1,) * len(axes))
        if factors := _factors(node):
            return inner.contracted([inner.value(factor, needed) for factor in factors], len(axes))
        body = inner.value(node.args[0], needed)
        body = np.broadcast_to(body, np.broadcast_shapes(body.shape, (1,) * len(self.extents) + extents))
        fold: Any = PRIMITIVES[op]
        fold = functools.partial(fold.reduce, initial=expression.identity(op, node.dtype).value)
        return fold(body, tuple(range(-len(axes), 0)), "float64" if node.dtype == "float32" else node.dtype)

    def contracted(self, factors: list[np.ndarray], summed: int) -> np.ndarray:
        """The sum of their product over that many last axes. NumPy takes it as a matmul, and never holds its terms."""
        rank, arguments, shape = len(self.extents), list[Any](), np.broadcast_shapes(*(x.shape for x in factors))
        shape = (1,) * (rank - len(shape)) + shape
        for factor in factors:
            dims = [dim for dim, n in enumerate(factor.shape, rank - factor.ndim) if n != 1]
            arguments += [factor.squeeze().astype(np.float64), dims]
        kept = [dim for dim in range(rank - summed) if shape[dim] != 1]
        repeats = math.prod(list(self.extents.values())[-summed:]) // math.prod(shape[-summed:])
        return np.einsum(*arguments, kept, optimize=True).reshape(shape[:-summed]) * repeats
