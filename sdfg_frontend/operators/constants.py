"""Constants, and tensors that follow from shapes alone."""

import functools
from collections.abc import Sequence

import numpy as np

from libnodes import expression, sizes
from libnodes.expression import Expr, equal, index, select
from libnodes.sizes import Size
from sdfg_frontend import known
from sdfg_frontend.builder import Builder
from sdfg_frontend.registry import lowering
from sdfg_frontend.tensor import Tensor


@lowering("Constant")
def constant(
    g: Builder,
    *,
    value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Tensor:
    forms = [
        (value, None),
        (value_float, "float32"),
        (value_floats, "float32"),
        (value_int, "int64"),
        (value_ints, "int64"),
    ]
    given = [(data, dtype) for data, dtype in forms if data is not None]
    g.require(len(given) == 1, "it must have exactly one value")
    return g.constant(*given[0])


@lowering("ConstantOfShape", since=9)
def constant_of_shape(g: Builder, shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    fill = g.constant(np.float32(0) if value is None else value)
    extents = known.integers(shape)
    g.require(expression.all_of(index(n) >= 0 for n in extents), f"the shape {extents} has a negative size")
    return g.compute(extents, lambda *at: fill.item(), fill.dtype)


def vector_of_sizes(g: Builder, values: Sequence[Size]) -> Tensor:
    if sizes.is_static(*values):
        return g.constant(values, "int64")

    def element(i: Expr) -> Expr:
        return functools.reduce(
            lambda rest, n: select(equal(i, n), values[n], rest), range(1, len(values)), index(values[0])
        )

    return g.compute([len(values)], element)


@lowering("Shape")
def shape_of(g: Builder, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return vector_of_sizes(g, x.shape[start:end])


@lowering("Size")
def size_of(g: Builder, x: Tensor) -> Tensor:
    return g.compute([], lambda: index(x.size))
