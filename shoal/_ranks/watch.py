"""Notices ranks that have waited too long for each other."""

import ctypes
import time
from collections.abc import Sequence

#: Seconds between two looks at the ranks.
INTERVAL = 0.1


class Status(ctypes.Structure):
    """What a rank is doing, as its C++ writes it (libnodes/collectives/native/rank.h)."""

    _fields_ = [
        ("entered", ctypes.c_int64),
        ("left", ctypes.c_int64),
        ("bytes_sent", ctypes.c_int64),
        ("waiting_in", ctypes.c_char * 96),
    ]


class Watch:
    """Watches the ranks in ``statuses``, the first of which is rank ``first``."""

    def __init__(self, statuses: Sequence[Status], timeout: float, first: int = 0) -> None:
        self._statuses, self._timeout, self._first = statuses, timeout, first
        self._since: dict[int, tuple[int, float]] = {}

    def stuck(self) -> str | None:
        """Says who waits for whom, if a rank has been in one communication for longer than the timeout."""
        now, waiting = time.monotonic(), {}
        for rank, status in enumerate(self._statuses, self._first):
            left = status.left
            if status.entered == left:
                self._since.pop(rank, None)
                continue
            if self._since.get(rank, (None,))[0] != left:
                self._since[rank] = (left, now)
            waiting[rank] = status.waiting_in.decode(errors="replace")
        late = [rank for rank in waiting if now - self._since[rank][1] > self._timeout]
        if not late:
            return None
        absent = [str(rank) for rank in range(self._first, self._first + len(self._statuses)) if rank not in waiting]
        others = f" Rank {' and rank '.join(absent)} did not come." if absent else ""
        return (
            f"Rank {late[0]} timed out after {self._timeout:g} s in {waiting[late[0]]}.{others} "
            "Make the same collective calls on every rank, or give shoal.compile a longer `timeout`."
        )
