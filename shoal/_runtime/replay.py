"""The short way through a call on a GPU. Checking a call in full can take as long as running a small network."""

import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import cupy
from cupy.cuda import runtime

from libnodes.errors import MachineError


def _reader(value: Any, gpu: int) -> Callable[[Any, int], tuple[int, tuple]] | None:
    """A function that gives the address and the form of arrays like ``value``, when the work is on a given stream."""
    if type(value) is cupy.ndarray:
        return lambda x, stream: (x.data.ptr, (x.shape, x.dtype, x.strides))
    torch = sys.modules.get("torch")
    if torch is not None and type(value) is torch.Tensor:
        # The public call builds a stream object, which takes ten times as long.
        own = getattr(torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)
        return lambda x, stream: (x.data_ptr(), (x.shape, x.dtype, x.stride(), x.is_neg(), own(gpu) == stream))
    return None


class Replay:
    """Repeats a call, for inputs of the same form at addresses that have a CUDA graph."""

    def __init__(
        self, gpu: int, inputs: list[tuple], outputs: list[tuple], graphs: Mapping[Hashable, Any], check: Callable
    ) -> None:
        self._gpu, self._inputs, self._outputs, self._graphs, self._check = gpu, inputs, outputs, graphs, check

    @classmethod
    def of(
        cls,
        given: Mapping[str, Any],
        taken: Mapping[str, Any],
        results: Mapping[str, Any],
        graphs: Mapping[Hashable, Any],
        check: Callable[[], None],
    ) -> "Replay | None":
        """For the call that has just read ``given`` as ``taken``, unless it had to copy or wait for one of them.

        The keys of ``graphs`` are the addresses of ``taken`` and then of ``results``. ``check`` raises after a fault.
        """
        gpu, stream, inputs = runtime.getDevice(), cupy.cuda.get_current_stream().ptr, []
        for name, array in taken.items():
            if (read := _reader(given[name], gpu)) is None:
                return None
            address, form = read(given[name], stream)
            if address != array.data.ptr or form[-1] is False:
                return None
            inputs.append((name, type(given[name]), read, form))
        outputs = [(name, result.shape, result.dtype) for name, result in results.items()]
        return cls(gpu, inputs, outputs, graphs, check) if inputs else None

    def __call__(self, given: Mapping[str, Any]) -> dict[str, Any] | None:
        """The results, or None if this call must go the long way."""
        if len(given) != len(self._inputs) or runtime.getDevice() != self._gpu:
            return None
        stream, addresses, results = cupy.cuda.get_current_stream(), [], {}
        for name, kind, read, form in self._inputs:
            if type(value := given.get(name)) is not kind:
                return None
            try:
                address, found = read(value, stream.ptr)
            except RuntimeError:  # a tensor without storage
                return None
            if found != form:
                return None
            addresses.append(address)
        try:
            for name, shape, dtype in self._outputs:
                result = results[name] = cupy.ndarray(shape, dtype)
                addresses.append(result.data.ptr)
            if (graph := self._graphs.get(tuple(addresses))) is None:
                return None
            graph.launch(stream)
            stream.synchronize()
        except cupy.cuda.memory.OutOfMemoryError:
            return None
        except runtime.CUDARuntimeError as error:
            raise MachineError(f"cuda:{self._gpu} failed: {error}.") from error
        self._check()
        return results
