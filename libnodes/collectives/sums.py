"""Sums over all ranks that travel while the program goes on."""

from typing import Any

import dace
from dace.sdfg import nodes

from libnodes.collectives.node import Communication, expansions, in_stream
from libnodes.formulas import sizes
from libnodes.operator import extents_of


class _InPlace(Communication):
    """``_in`` and ``_out`` are the same gapless part of a float32 or float64 vector in the transport's memory."""

    def __init__(self) -> None:
        super().__init__(type(self).__name__, inputs={"_in": None}, outputs={"_out": None})

    def call(self, count: sizes.Size, itemsize: int) -> str:
        raise NotImplementedError

    def lower(self, state: dace.SDFGState, environment: Any) -> nodes.Tasklet:
        memlet = next(state.out_edges_by_connector(self, "_out")).data
        desc = state.sdfg.arrays[memlet.data]
        code = in_stream(self.call(*extents_of(memlet.subset), desc.dtype.bytes), desc)  # type: ignore[call-arg]
        pointer = dace.pointer(desc.dtype)
        return nodes.Tasklet(
            self.label, {"_in": pointer}, {"_out": pointer}, code, dace.Language.CPP, side_effects=True
        )


@dace.library.node
class StartSum(_InPlace):
    """Starts to sum its operand over all ranks. Nothing may touch that part before a :class:`FinishSums`."""

    implementations = expansions("StartSum")

    def call(self, count: sizes.Size, itemsize: int) -> str:
        return f"shoal::ranks::start_sum(_out, {sizes.to_cpp(count)}, {itemsize});"


@dace.library.node
class FinishSums(_InPlace):
    """Waits for all sums that were started. Its operand must cover theirs."""

    implementations = expansions("FinishSums")

    def call(self, count: sizes.Size, itemsize: int) -> str:
        return "shoal::ranks::finish_sums();"
