"""Segments and matrices as functions, for the body of a ``@dace.program``. See ``docs/ragged.md``."""

from typing import Any

import dace

from libnodes.errors import InputError
from libnodes.formulas import dtypes, sizes
from libnodes.nodes.matrices import Determinant, Inverse
from libnodes.nodes.segments import SegmentReduce
from libnodes.nodes.staged import DATA, Function
from libnodes.parsing import Call, in_programs


def _call(node: Function, x: dace.data.Data, shape: sizes.Shape, **inputs: str) -> Call:
    if not isinstance(x, dace.data.Array):
        raise InputError("x must be an array")
    if (dtype := dtypes.from_dace(x.dtype)) not in ("float32", "float64"):
        raise InputError(f"x must be of type float32 or float64, not {dtype}")
    return Call(node, {DATA: "x", **inputs}, shape, x.dtype)


def _over_segments(op: str, x: dace.data.Data, lengths: dace.data.Data) -> Call:
    dtype = dtypes.from_dace(lengths.dtype)
    if not isinstance(lengths, dace.data.Array) or len(lengths.shape) != 1 or dtype not in dtypes.INTEGERS:
        raise InputError(f"lengths must be a vector of integers, not {dtype}{list(lengths.shape)}")
    return _call(SegmentReduce(op), x, (*lengths.shape, *x.shape[1:]), _lengths="lengths")


def _batch_of(x: dace.data.Array) -> sizes.Shape:
    if len(x.shape) < 2 or not sizes.same(*map(sizes.plain, x.shape[-2:])):
        raise InputError(f"x must have a shape [..., n, n], not {list(x.shape)}")
    return x.shape[:-2]


@in_programs("x", "lengths")
def segment_sum(x: Any, lengths: Any) -> Any:
    """Gives the sum of the first ``lengths[0]`` rows of ``x``, of the next ``lengths[1]``, and so on.

    An empty segment gives zeros. The run raises ``shoal.Error`` if a length is negative, or they do not add up to
    ``len(x)``.
    """
    return _over_segments("sum", x, lengths)


@in_programs("x", "lengths")
def segment_mean(x: Any, lengths: Any) -> Any:
    """As :func:`segment_sum`, for means. An empty segment gives zeros."""
    return _over_segments("mean", x, lengths)


@in_programs("x", "lengths")
def segment_max(x: Any, lengths: Any) -> Any:
    """As :func:`segment_sum`, for maxima, which keep a NaN. An empty segment gives zeros."""
    return _over_segments("max", x, lengths)


@in_programs("x")
def det(x: Any) -> Any:
    """Gives the determinant of each matrix in ``x[..., n, n]``. That of a lone matrix has the shape [1]."""
    return _call(Determinant(), x, _batch_of(x) or (1,))


@in_programs("x")
def inv(x: Any) -> Any:
    """Gives the inverse of each matrix in ``x[..., n, n]``. The run raises ``shoal.Error`` if one is singular."""
    return _call(Inverse(), x, (*_batch_of(x), *x.shape[-2:]))
