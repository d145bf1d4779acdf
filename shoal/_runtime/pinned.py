"""Copies large arrays to and from a GPU through pinned memory, in pieces, on several threads.

CUDA's own copy of ordinary memory takes the same way on one thread, which then sets its speed.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import SimpleQueue
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from shoal._gpus import selected

_PIECE = 1 << 21
_THREADS = min(8, len(os.sched_getaffinity(0)))
_HELPERS = ThreadPoolExecutor(_THREADS, "shoal-pinned")


def pays(on_host: np.ndarray) -> bool:
    """Not for a small array, nor for one that is pinned already."""
    return on_host.nbytes >= 2 * _PIECE and not runtime.pointerGetAttributes(on_host.ctypes.data).type


def copy(on_host: np.ndarray, on_gpu: Any, is_upload: bool) -> None:
    """Both are row-major. It starts after the work on the current stream, and has ended on return."""
    if (on_host.shape, on_host.dtype) != (on_gpu.shape, on_gpu.dtype):
        raise ValueError(f"{on_host.dtype}{on_host.shape} and {on_gpu.dtype}{on_gpu.shape} differ")
    with selected(on_gpu.device.id):
        cupy.cuda.get_current_stream().synchronize()
        lanes = _lanes(on_gpu.device.id)
    starts = iter(range(0, on_host.nbytes, _PIECE))
    work = functools.partial(_copy_pieces, lanes, starts, on_host, on_gpu, is_upload)
    running: list[Future] = []
    with contextlib.suppress(RuntimeError):  # once the main thread has ended, Python takes no more work
        running.extend(_HELPERS.submit(work) for _ in range(min(_THREADS, on_host.nbytes // _PIECE) - 1))
    try:
        work()
    finally:
        wait(running)
    for future in running:
        future.result()


@functools.cache
def _lanes(gpu: int) -> SimpleQueue:
    """A stream and a pinned piece for each thread that may copy at a time."""
    lanes: SimpleQueue = SimpleQueue()
    for _ in range(_THREADS):
        lanes.put((cupy.cuda.Stream(non_blocking=True), cupy.cuda.PinnedMemory(_PIECE)))
    return lanes


def _copy_pieces(lanes: SimpleQueue, starts: Iterator[int], on_host: np.ndarray, on_gpu: Any, is_upload: bool) -> None:
    stream, piece = lane = lanes.get()
    try:
        with selected(on_gpu.device.id):
            for start in starts:
                near, far, size = (
                    on_host.ctypes.data + start,
                    on_gpu.data.ptr + start,
                    min(_PIECE, on_host.nbytes - start),
                )
                if is_upload:
                    ctypes.memmove(piece.ptr, near, size)
                target, source = (far, piece.ptr) if is_upload else (piece.ptr, far)
                runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream.ptr)
                stream.synchronize()
                if not is_upload:
                    ctypes.memmove(near, piece.ptr, size)
    finally:
        lanes.put(lane)
