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
from libnodes.conv_gradients import ConvInputGradient, ConvWeightGradient  # noqa: F401  (for DaCe to register)
from libnodes.errors import Error
from libnodes.functions import det, inv, segment_max, segment_mean, segment_sum
from libnodes.gemm import Gemm
from libnodes.layer_norm import LayerNorm
from libnodes.matrices import Determinant, Inverse  # noqa: F401  (DaCe registers the nodes that it finds here)
from libnodes.pool import Pool
from libnodes.reshape import Reshape
from libnodes.routine import Routine
from libnodes.segments import SegmentReduce  # noqa: F401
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
    "det",
    "gather",
    "inv",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "segment_max",
    "segment_mean",
    "segment_sum",
    "send",
]
