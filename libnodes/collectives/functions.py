"""The collectives as functions, for the body of a ``GPU_Multidevice`` map in a ``@dace.program``.

Every rank must make the same calls in the same order, on arrays of one shape. Where the shape of the result depends
on the number of ranks, ``ranks`` is that number: :data:`RANKS`, or the size of the map if it was written otherwise.
"""

from typing import Any

import sympy

from libnodes.collectives.collective import Collective
from libnodes.collectives.messages import Recv, Send
from libnodes.collectives.node import RANKS
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.parsing import Call, in_programs


def _collective(kind: str, x: Any, **options: Any) -> Call:
    node = Collective(kind, tuple(sizes.plain(sympy.expand(extent)) for extent in x.shape), **options)
    return Call(node, {"_in": "x"}, node.result_shape, node.result_type(x.dtype))


@in_programs("x")
def allreduce(x: Any, op: str = "sum") -> Any:
    """Gives every rank the elementwise "sum", "prod", "min", "max" or "mean" of all ranks' ``x``."""
    return _collective("allreduce", x, op=op)


@in_programs("x")
def reduce(x: Any, op: str = "sum", root: Size = 0) -> Any:
    """As :func:`allreduce` on rank ``root``. Gives zeros on the others."""
    return _collective("reduce", x, op=op, root=root)


@in_programs("x")
def broadcast(x: Any, root: Size = 0) -> Any:
    """Gives every rank the ``x`` of rank ``root``."""
    return _collective("broadcast", x, root=root)


@in_programs("x")
def allgather(x: Any, axis: int = 0, ranks: Size = RANKS) -> Any:
    """Gives every rank all ranks' ``x``, joined along ``axis`` in rank order."""
    return _collective("allgather", x, concat_axis=axis, ranks=ranks)


@in_programs("x")
def gather(x: Any, axis: int = 0, root: Size = 0, ranks: Size = RANKS) -> Any:
    """As :func:`allgather` on rank ``root``. Gives zeros on the others."""
    return _collective("gather", x, concat_axis=axis, root=root, ranks=ranks)


@in_programs("x")
def scatter(x: Any, axis: int = 0, root: Size = 0, ranks: Size = RANKS) -> Any:
    """Cuts the ``x`` of rank ``root`` into equal parts along ``axis``, and gives rank *g* part *g*."""
    return _collective("scatter", x, split_axis=axis, root=root, ranks=ranks)


@in_programs("x")
def reduce_scatter(x: Any, op: str = "sum", axis: int = 0, ranks: Size = RANKS) -> Any:
    """Cuts the result of :func:`allreduce` into equal parts along ``axis``, and gives rank *g* part *g*."""
    return _collective("reduce_scatter", x, op=op, split_axis=axis, ranks=ranks)


@in_programs("x")
def alltoall(x: Any, split_axis: int = 0, concat_axis: int = 0, ranks: Size = RANKS) -> Any:
    """Cuts each ``x`` evenly along ``split_axis``. Gives rank *g* all parts *g*, joined on ``concat_axis``."""
    return _collective("alltoall", x, split_axis=split_axis, concat_axis=concat_axis, ranks=ranks)


@in_programs("x")
def send(x: Any, dest: Size) -> Any:
    """Sends a copy of ``x`` to rank ``dest``, without waiting. It must be received before the next collective."""
    return Call(Send(x.shape, dest), {"_in": "x"}, x.shape, x.dtype)


@in_programs("x")
def recv(x: Any, source: Size) -> Any:
    """Gives the next message from rank ``source``, which must have the shape and type of ``x``. ``x`` is not read."""
    return Call(Recv(x.shape, source), {}, x.shape, x.dtype)
