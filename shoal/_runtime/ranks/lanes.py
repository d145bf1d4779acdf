"""Lets several threads run one rank's code on the CPU at the same time."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from shoal._runtime.call import Call
from shoal._runtime.ranks.in_process import InProcess
from shoal._runtime.ranks.rank import Rank


class Lanes(InProcess):
    """Each call at a time gets temporaries of its own, which are kept for later calls. All share the weights."""

    allows_overlap = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._idle, self._is_closed, self._lock = [InProcess(rank)], False, threading.Lock()
        self._model = rank.twin()  # which never runs, and so may be copied at any time

    def run(self, call: Call, arrays: Mapping[str, Any], values: Mapping[str, np.generic]) -> None:
        with self._lock:
            lane = self._idle.pop() if self._idle else InProcess(self._model.twin())
        try:
            lane.run(call, arrays, values)
        finally:
            with self._lock:
                self._idle.append(lane)
                self._close_idle()

    def close(self) -> None:
        """Calls that have begun run to their end."""
        with self._lock:
            self._is_closed = True
            self._close_idle()

    def _close_idle(self) -> None:
        while self._is_closed and self._idle:
            self._idle.pop().close()
