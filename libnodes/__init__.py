"""Library nodes, their expansions and their C++ support code."""

import dace.library

from libnodes.attention import Attention
from libnodes.collectives import (
    RANKS,
    allgather,
    allreduce,
    alltoall,
    broadcast,
    gather,
    recv,
    reduce,
    reduce_scatter,
    scatter,
    send,
)
from libnodes.compute import Compute
from libnodes.conv import Conv
from libnodes.errors import Error
from libnodes.gemm import Gemm
from libnodes.layer_norm import LayerNorm
from libnodes.pool import Pool
from libnodes.reshape import Reshape
from libnodes.routine import Routine
from libnodes.softmax import Softmax

dace.library.register_library(__name__, "shoal")

from libnodes.operator import Operator  # noqa: E402  (DaCe would try to register this abstract class as a node)

__all__ = [
    "RANKS",
    "Attention",
    "Compute",
    "Conv",
    "Error",
    "Gemm",
    "LayerNorm",
    "Operator",
    "Pool",
    "Reshape",
    "Routine",
    "Softmax",
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "gather",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
]
