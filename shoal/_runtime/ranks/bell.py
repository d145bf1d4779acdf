"""Starts and ends the calls of local ranks through semaphores in shared memory. A short call makes no system call."""

import ctypes
import time
from typing import Any

#: The seconds for which either side looks before it sleeps, since waking up takes longer than a small call does.
SPIN = 2e-4
#: The bytes of each part, so that no two share a cache line.
_SLOT = 128

_libc = ctypes.CDLL(None)
_post, _try = _libc.sem_post, _libc.sem_trywait


class _Flags(ctypes.Structure):
    _fields_ = [("is_call", ctypes.c_bool), ("has_failed", ctypes.c_bool)]


class Bell:
    """One side's view of ``memory``, which holds :meth:`size` bytes. The launcher calls :meth:`prepare` first."""

    def __init__(self, memory: Any, ranks: int, spin: float) -> None:
        self._memory, self._spin = memory, spin
        #: Whether the latest request is a call, not a message; and whether a rank has sent an error about that call.
        self.flags = _Flags.from_buffer(memory.data)
        self._done, *self._requests = (ctypes.c_void_p(memory.ctypes.data + _SLOT * n) for n in range(1, ranks + 2))
        #: For each rank, a number that keeps rising while its process runs, whatever its main thread does.
        self.pulses = memory[_SLOT * (ranks + 2) : self.size(ranks)].view("int64")

    @staticmethod
    def size(ranks: int) -> int:
        return _SLOT * (ranks + 2) + 8 * ranks

    def prepare(self) -> None:
        for semaphore in (self._done, *self._requests):
            _libc.sem_init(semaphore, 1, 0)

    def ring(self, is_call: bool) -> None:
        """Wakes every rank."""
        self.flags.is_call, self.flags.has_failed = is_call, False
        for request in self._requests:
            _post(request)

    def await_request(self, rank: int) -> bool:
        """Whether it is a call."""
        request = self._requests[rank]
        if not self._spin_for(request):
            while _libc.sem_wait(request):  # a signal interrupts it
                pass
        return self.flags.is_call

    def answer(self) -> None:
        _post(self._done)

    def await_answer(self, seconds: float) -> bool:
        """Whether one more rank has ended the call within about ``seconds``."""
        if not _try(self._done) or self._spin_for(self._done):
            return True
        deadline = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
        return not _libc.sem_timedwait(self._done, deadline)

    def _spin_for(self, semaphore: ctypes.c_void_p) -> bool:
        deadline = time.perf_counter() + self._spin
        while _try(semaphore):
            if time.perf_counter() > deadline:
                return False
        return True
