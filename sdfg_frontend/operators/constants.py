"""Constants, and tensors that follow from shapes alone."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from libnodes.expression import call, cast, equal, index, select
from libnodes.formulas import dtypes, sizes
from sdfg_frontend.importing import known
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor, pick
from sdfg_frontend.reading.loading import dtype_name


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
    return g.compute(known.extents(g, shape), lambda *at: fill.item(), fill.dtype)


@lowering("Shape")
def shape_of(g: Builder, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    extents = x.shape[start:end]
    if sizes.is_static(*extents):
        return g.constant(extents, "int64")
    return g.compute([len(extents)], partial(pick, tuple(map(index, extents))))


@lowering("Size")
def size_of(g: Builder, x: Tensor) -> Tensor:
    g.note_natural(x.size)
    return g.compute([], lambda: index(x.size))


@lowering("Range", since=11)
def arange(g: Builder, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    known.together(start, limit, delta)
    g.require(start.size == limit.size == delta.size == 1, "its inputs must be scalars")
    first, last, step = (known.elements(g, tensor)[0] for tensor in (start, limit, delta))
    g.require(~equal(step, 0), "its step is zero")
    if start.dtype in dtypes.FLOATS:
        steps = call("ceil", (cast(last, "float64") - cast(first, "float64")) / cast(step, "float64"))
        count = g.size(call("max", known.as_size(g, cast(steps, "int64")), 0))
    else:
        first, last, step = (cast(value, "int64") for value in (first, last, step))
        span, stride = select(step < 0, first - last, last - first), call("abs", step)
        if not (span.op == "index" and g.is_natural(span.value)):
            span = call("max", span, 0)
        count = g.size((span + stride - 1) // stride)
    return g.compute([count], lambda i: first + cast(i, first.dtype) * step, start.dtype)


@lowering("EyeLike", since=9)
def eye_like(g: Builder, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    g.require(x.rank == 2, "it needs a matrix")
    name = x.dtype if dtype is None else dtype_name(dtype, "Its result")
    return g.compute(x.shape, lambda i, j: equal(j - i, k), name)
