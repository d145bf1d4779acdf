"""The collectives as functions, for the body of a ``GPU_Multidevice`` map in a ``@dace.program``.

Every rank must make the same calls in the same order, on arrays of one shape. Where the shape of the result depends
on the number of ranks, ``ranks`` is that number: :data:`RANKS`, or the size of the map if it was written otherwise.
"""

import functools
from collections.abc import Callable
from typing import Any

import dace
import sympy
from dace import Memlet
from dace.frontend.common import op_repository
from dace.frontend.python.common import StringLiteral

from libnodes.collectives.collective import Collective
from libnodes.collectives.messages import Recv, Send
from libnodes.collectives.node import RANKS, Communication
from libnodes.errors import InputError
from libnodes.formulas.sizes import Size


def _in_programs(make_node: Callable[..., Communication]) -> Callable[..., Any]:
    """Turns a function from a data descriptor to a node into one that DaCe's parser replaces by that node."""
    name = make_node.__name__

    @functools.wraps(make_node)
    def outside_a_program(*args: Any, **kwargs: Any) -> Any:
        raise InputError(f"libnodes.{name} can only be called in a @dace.program, inside a GPU_Multidevice map.")

    def replacement(visitor: Any, sdfg: dace.SDFG, state: dace.SDFGState, /, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(x, str) or x not in sdfg.arrays:
            raise InputError(f"libnodes.{name} takes an array or a scalar variable, not {x}.")
        desc, options = sdfg.arrays[x], {key: _value(name, value) for key, value in kwargs.items()}
        node = make_node(desc, *(_value(name, value) for value in args), **options)
        _declare_symbols(sdfg, node)
        state.add_node(node)
        if "_in" in node.in_connectors:
            state.add_edge(state.add_read(x), None, node, "_in", Memlet.from_array(x, desc))
        if "_out" not in node.out_connectors:
            return None
        shape, dtype = desc.shape, desc.dtype
        if isinstance(node, Collective):
            shape, dtype = node.result_shape, node.result_type(dtype)
        result, result_desc = sdfg.add_transient(visitor.get_target_name(), shape, dtype, find_new_name=True)
        state.add_edge(node, "_out", state.add_write(result), None, Memlet.from_array(result, result_desc))
        return result

    for module in ("libnodes", "libnodes.collectives", __name__):
        op_repository.replaces(f"{module}.{name}")(replacement)
    return outside_a_program


def _value(function: str, argument: Any) -> Any:
    """An argument as DaCe's parser hands it over, as plain text, an integer or a symbolic expression."""
    if isinstance(argument, list | tuple) and len(argument) == 1:
        return _value(function, argument[0])
    if isinstance(argument, StringLiteral):
        return str(argument)
    if isinstance(argument, str):
        raise InputError(
            f"libnodes.{function} got the variable {argument} as a rank or an axis. "
            "Use a number, a dace.symbol, a loop variable or an expression of those."
        )
    return argument if isinstance(argument, sympy.Basic) and not argument.is_Integer else int(argument)


def _declare_symbols(sdfg: dace.SDFG, node: Communication) -> None:
    for _, value in node.properties():
        for symbol in value.free_symbols if isinstance(value, sympy.Basic) else ():
            if symbol.name not in sdfg.symbols:
                sdfg.add_symbol(symbol.name, getattr(symbol, "dtype", dace.int64))


@_in_programs
def allreduce(x: Any, op: str = "sum") -> Any:
    """Gives every rank the elementwise "sum", "prod", "min", "max" or "mean" of all ranks' ``x``."""
    return Collective("allreduce", x.shape, op=op)


@_in_programs
def reduce(x: Any, op: str = "sum", root: Size = 0) -> Any:
    """As :func:`allreduce` on rank ``root``. Gives zeros on the others."""
    return Collective("reduce", x.shape, op=op, root=root)


@_in_programs
def broadcast(x: Any, root: Size = 0) -> Any:
    """Gives every rank the ``x`` of rank ``root``."""
    return Collective("broadcast", x.shape, root=root)


@_in_programs
def allgather(x: Any, axis: int = 0, ranks: Size = RANKS) -> Any:
    """Gives every rank all ranks' ``x``, joined along ``axis`` in rank order."""
    return Collective("allgather", x.shape, concat_axis=axis, ranks=ranks)


@_in_programs
def gather(x: Any, axis: int = 0, root: Size = 0, ranks: Size = RANKS) -> Any:
    """As :func:`allgather` on rank ``root``. Gives zeros on the others."""
    return Collective("gather", x.shape, concat_axis=axis, root=root, ranks=ranks)


@_in_programs
def scatter(x: Any, axis: int = 0, root: Size = 0, ranks: Size = RANKS) -> Any:
    """Cuts the ``x`` of rank ``root`` into equal parts along ``axis``, and gives rank *g* part *g*."""
    return Collective("scatter", x.shape, split_axis=axis, root=root, ranks=ranks)


@_in_programs
def reduce_scatter(x: Any, op: str = "sum", axis: int = 0, ranks: Size = RANKS) -> Any:
    """Cuts the result of :func:`allreduce` into equal parts along ``axis``, and gives rank *g* part *g*."""
    return Collective("reduce_scatter", x.shape, op=op, split_axis=axis, ranks=ranks)


@_in_programs
def alltoall(x: Any, split_axis: int = 0, concat_axis: int = 0, ranks: Size = RANKS) -> Any:
    """Cuts each ``x`` evenly along ``split_axis``. Gives rank *g* all parts *g*, joined on ``concat_axis``."""
    return Collective("alltoall", x.shape, split_axis=split_axis, concat_axis=concat_axis, ranks=ranks)


@_in_programs
def send(x: Any, dest: Size) -> Any:
    """Sends a copy of ``x`` to rank ``dest``, without waiting. It must be received before the next collective."""
    return Send(x.shape, dest)


@_in_programs
def recv(x: Any, source: Size) -> Any:
    """Gives the next message from rank ``source``, which must have the shape and type of ``x``. ``x`` is not read."""
    return Recv(x.shape, source)
