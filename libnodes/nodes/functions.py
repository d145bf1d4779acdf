"""Segments and matrices as functions, for the body of a ``@dace.program``. See ``docs/ragged.md``."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import dace
from dace.frontend.common import op_repository

from libnodes import dataflow
from libnodes.errors import InputError
from libnodes.formulas import dtypes, sizes
from libnodes.nodes.differentiable import DATA
from libnodes.nodes.matrices import Determinant, Inverse
from libnodes.nodes.segments import SegmentReduce
from libnodes.operator import Operator

#: A node, and the shape of its result.
_Call = tuple[Operator, sizes.Shape]
_CONNECTORS = {"x": DATA, "lengths": "_lengths"}


def _in_programs(make_node: Callable[..., _Call]) -> Callable[..., Any]:
    """Turns a function from data descriptors to a node into one that DaCe's parser replaces by that node.

    The result has the type of ``x``, after which the node is named.
    """
    name, signature = make_node.__name__, inspect.signature(make_node)

    @functools.wraps(make_node)
    def outside_a_program(*args: Any, **kwargs: Any) -> Any:
        raise InputError(f"libnodes.{name} can only be called in a @dace.program.")

    def replacement(visitor: Any, sdfg: dace.SDFG, state: dace.SDFGState, /, *args: Any, **kwargs: Any) -> str:
        try:
            arrays = signature.bind(*args, **kwargs).arguments
            for parameter, array in arrays.items():
                if not isinstance(array, str) or not isinstance(sdfg.arrays.get(array), dace.data.Array):
                    raise InputError(f"{parameter} must be an array")
            if (dtype := dtypes.from_dace(sdfg.arrays[arrays["x"]].dtype)) not in ("float32", "float64"):
                raise InputError(f"x must be of type float32 or float64, not {dtype}")
            node, shape = make_node(*(sdfg.arrays[array] for array in arrays.values()))
        except (InputError, TypeError) as error:
            raise InputError(f"Cannot call libnodes.{name}({', '.join(signature.parameters)}): {error}.") from None
        node.origin = arrays["x"]
        result, _ = sdfg.add_transient(visitor.get_target_name(), shape, dtypes.to_dace(dtype), find_new_name=True)
        inputs = {_CONNECTORS[parameter]: state.add_read(array) for parameter, array in arrays.items()}
        return dataflow.add_operator(state, node, inputs, state.add_write(result)).data

    for module in ("libnodes", __name__):
        op_repository.replaces(f"{module}.{name}")(replacement)
    return outside_a_program


def _over_segments(op: str, x: dace.data.Array, lengths: dace.data.Array) -> _Call:
    dtype = dtypes.from_dace(lengths.dtype)
    if len(lengths.shape) != 1 or dtype not in dtypes.INTEGERS:
        raise InputError(f"lengths must be a vector of integers, not {dtype}{list(lengths.shape)}")
    return SegmentReduce(op), (*lengths.shape, *x.shape[1:])


def _batch_of(x: dace.data.Array) -> sizes.Shape:
    if len(x.shape) < 2 or not sizes.same(*map(sizes.plain, x.shape[-2:])):
        raise InputError(f"x must have a shape [..., n, n], not {list(x.shape)}")
    return x.shape[:-2]


@_in_programs
def segment_sum(x: Any, lengths: Any) -> Any:
    """Gives the sum of the first ``lengths[0]`` rows of ``x``, of the next ``lengths[1]``, and so on.

    An empty segment gives zeros. The run raises ``shoal.Error`` if a length is negative, or they do not add up to
    ``len(x)``.
    """
    return _over_segments("sum", x, lengths)


@_in_programs
def segment_mean(x: Any, lengths: Any) -> Any:
    """As :func:`segment_sum`, for means. An empty segment gives zeros."""
    return _over_segments("mean", x, lengths)


@_in_programs
def segment_max(x: Any, lengths: Any) -> Any:
    """As :func:`segment_sum`, for maxima, which keep a NaN. An empty segment gives zeros."""
    return _over_segments("max", x, lengths)


@_in_programs
def det(x: Any) -> Any:
    """Gives the determinant of each matrix in ``x[..., n, n]``. That of a lone matrix has the shape [1]."""
    return Determinant(), _batch_of(x) or (1,)


@_in_programs
def inv(x: Any) -> Any:
    """Gives the inverse of each matrix in ``x[..., n, n]``. The run raises ``shoal.Error`` if one is singular."""
    return Inverse(), (*_batch_of(x), *x.shape[-2:])
