"""Runs a model over a data set, so that loading, transfers, computing and using the results overlap."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from libnodes.errors import InputError
from libnodes.formulas import dtypes
from sdfg_frontend.model import Port
from shoal._runtime.call import assign

#: The batches that may be loaded or computed before their results are asked for.
_AHEAD = 4
_END = object()


class Transfers:
    """Takes a batch from its loader, and its results to the caller."""

    def load(self, batch: Any) -> tuple[Any, bool]:
        """A copy, since a loader may fill the same buffers again; and whether the results need :meth:`unload`."""
        return {name: _copy(value) for name, value in batch.items()} if hasattr(batch, "items") else batch, False

    def unload(self, results: Any) -> Any:
        return results


class GpuTransfers(Transfers):
    """Copies NumPy arrays to a GPU and back on streams of its own, beside the kernels of another batch."""

    def __init__(self, gpu: int, inputs: Mapping[str, Port]) -> None:
        from shoal._runtime.cuda import Cuda, cupy

        self._device, self._types = Cuda(gpu), {name: dtypes.to_numpy(port.dtype) for name, port in inputs.items()}
        with self._device.current():
            self._up, self._down = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))

    def load(self, batch: Any) -> tuple[Any, bool]:
        is_plain = isinstance(batch, Mapping) and batch and all(type(x) is np.ndarray for x in batch.values())
        if not is_plain or {name: array.dtype for name, array in batch.items()} != self._types:
            return super().load(batch)  # `run` converts it, or says what is wrong
        with self._device.current(), self._up:
            moved = {name: self._device.empty(array.shape, array.dtype) for name, array in batch.items()}
            for name, array in moved.items():
                assign(array, batch[name])
        return moved, True

    def unload(self, results: Any) -> Any:
        with self._device.current(), self._down:
            moved = {name: np.empty(array.shape, array.dtype) for name, array in results.items()}
            for name, array in moved.items():
                assign(array, results[name])
        return moved


def stream(run: Callable[[Any], Any], batches: Iterable[Any], transfers: Transfers) -> Iterator[Any]:
    """Gives ``run(batch)`` for each batch, in order. An error is raised in the place of its batch."""
    source, pending, process = iter(batches), deque[Future](), os.getpid()
    pools = loader, runner, unloader = [ThreadPoolExecutor(1, f"shoal-{job}") for job in ("load", "run", "unload")]

    def load() -> tuple[Any, bool]:
        return transfers.load(next(source, _END))

    def compute(loading: Future) -> tuple[Any, bool]:
        batch, is_moved = loading.result()
        return batch if batch is _END else run(batch), is_moved

    def unload(computing: Future) -> Any:
        results, is_moved = computing.result()
        return transfers.unload(results) if is_moved else results

    try:
        while True:
            while len(pending) < _AHEAD:
                pending.append(unloader.submit(unload, runner.submit(compute, loader.submit(load))))
            if (result := pending.popleft().result()) is _END:
                return
            yield result
            if os.getpid() != process:
                raise InputError("A forked child cannot go on with its parent's `map`. Call `map` again in the child.")
    finally:
        for pool in pools if os.getpid() == process else ():  # a child has none of their threads
            pool.shutdown(wait=False, cancel_futures=True)


def _copy(value: Any) -> Any:
    make = getattr(value, "clone", None) or getattr(value, "copy", None)
    return make() if make else value
