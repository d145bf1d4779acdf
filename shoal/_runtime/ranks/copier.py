"""Copies a caller's arrays to and from the memory that it shares with its ranks, whose cores are idle meanwhile."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from shoal._runtime.call import assign

#: Fewer bytes are copied sooner than a thread wakes up.
_SMALLEST_SHARE = 1 << 19
#: More would only wait for the memory.
_MOST_THREADS = 8


class Copier:
    def __init__(self, cores: int) -> None:
        self._count = min(cores, _MOST_THREADS)
        self._threads = ThreadPoolExecutor(max(self._count - 1, 1), "shoal-copy")

    def copy(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        """Assigns each source to its target. Targets must not overlap each other."""
        shares: list[list[tuple[Any, Any]]] = [[]]
        for target, source in pairs:
            is_on_host = isinstance(target, np.ndarray) and isinstance(source, np.ndarray)
            if not is_on_host or (count := min(self._count, target.nbytes // _SMALLEST_SHARE)) < 2:
                shares[0].append((target, source))
                continue
            dim = next((dim for dim, extent in enumerate(target.shape) if extent >= count), 0)
            shares += [[] for _ in range(count - len(shares))]
            for share, *parts in zip(shares, *(np.array_split(x, count, dim) for x in (target, source)), strict=False):
                share.append((parts[0], parts[1]))
        running = []
        for share in shares[1:]:
            try:
                running.append(self._threads.submit(_assign_each, share))
            except RuntimeError:  # the main thread has ended, and Python takes no more work
                shares[0] += share
        try:
            _assign_each(shares[0])
        finally:
            if running:
                wait(running)
        for future in running:
            future.result()

    def close(self) -> None:
        self._threads.shutdown()


def _assign_each(pairs: Sequence[tuple[Any, Any]]) -> None:
    for target, source in pairs:
        assign(target, source)
