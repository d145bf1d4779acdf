"""Messages from one rank to another. Unlike DaCe's, a send is buffered, so ranks may all send before they receive."""

from typing import Any

import dace
from dace import properties
from dace.codegen.targets.cpp import sym2cpp

from libnodes.collectives.node import Communication, expansions, in_stream
from libnodes.collectives.wire import GPU, Wiring
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Shape, Size


@properties.make_properties
class Message(Communication):
    shape = properties.ShapeProperty(default=())
    peer = properties.SymbolicProperty(default=0, desc="The rank at the other end")

    def __init__(self, shape: Shape, peer: Size, **connectors: Any) -> None:
        super().__init__(type(self).__name__.lower(), **connectors)
        self.shape, self.peer = tuple(shape), peer

    def _call(self, wiring: Wiring, function: str, buffer: str) -> str:
        desc = wiring.sdfg.arrays[buffer]
        size = f"int64_t({desc.dtype.bytes}) * ({sym2cpp(desc.total_size)})"
        on_gpu = str(desc.storage == GPU).lower()
        return in_stream(f"shoal::ranks::{function}({buffer}_, {size}, {on_gpu}, {sym2cpp(self.peer)});", desc)


@dace.library.node
class Send(Message):
    """Sends a copy of ``_in`` to rank ``peer``, and does not wait for it to arrive."""

    implementations = expansions("Send")

    def __init__(self, shape: Shape, peer: Size) -> None:
        super().__init__(shape, peer, inputs={"_in": None})

    def lower(self, state: dace.SDFGState, environment: Any) -> dace.SDFG:
        wiring = Wiring(self, state, environment)
        packed = wiring.pack(self.shape, wiring.operand("_in", self.shape))
        wiring.call(self._call(wiring, "send", packed), inputs=[packed])
        return wiring.sdfg


@dace.library.node
class Recv(Message):
    """Gives ``_out`` the oldest message from rank ``peer`` that has not been received yet."""

    implementations = expansions("Recv")

    def __init__(self, shape: Shape, peer: Size) -> None:
        super().__init__(shape, peer, outputs={"_out": None})

    def lower(self, state: dace.SDFGState, environment: Any) -> dace.SDFG:
        wiring = Wiring(self, state, environment)
        packed = wiring.buffer([sizes.product(self.shape)], wiring.operand("_out", self.shape))
        wiring.call(self._call(wiring, "recv", packed), outputs=[packed])
        wiring.unpack(packed, self.shape)
        return wiring.sdfg
