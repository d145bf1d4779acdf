"""Communication between ranks: collectives, messages, and the nodes that keep a sharded array coherent."""

import dace

from libnodes.collectives.collective import Collective
from libnodes.collectives.functions import (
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
from libnodes.collectives.messages import Recv, Send
from libnodes.collectives.node import RANKS
from libnodes.collectives.sums import FinishSums, StartSum  # noqa: F401  (DaCe registers the nodes that it finds here)
from libnodes.collectives.synchronize import Barrier, Synchronize

__all__ = [
    "RANKS",
    "Barrier",
    "Collective",
    "Recv",
    "Send",
    "Synchronize",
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

dace.library.register_library(__name__, "shoal_collectives")
