"""What a forked child may do with the programs that it inherits."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Self

from libnodes.errors import InputError
from shoal import _launcher
from shoal._devices import Device

_live: "weakref.WeakSet[CallLock]" = weakref.WeakSet()


class CallLock:
    """Lets the calls of several threads take turns. In a forked child, it refuses calls that could not work there.

    ``shares_memory`` says that the owner keeps its state in memory that a child would share with its parent.
    """

    def __init__(self, devices: Sequence[Device], shares_memory: bool = False) -> None:
        self._lock = threading.RLock()
        #: Why a forked child could not go on, if it could not.
        self._obstacle: str | None = None
        if any(device.is_gpu for device in devices):
            self._obstacle = "CUDA does not work after a fork"
        elif len(devices) > 1 and _launcher.launched_size() > 1:
            self._obstacle = "its parent is the rank of an MPI job"
        elif shares_memory:
            self._obstacle = "its state lies in memory that the parent shares with its ranks"
        #: Whether this process is such a child. What the lock guards is then the parent's, to use and to close.
        self.is_disowned = False
        #: Once that is closed, what to tell whoever goes on using it.
        self.refusal: str | None = None
        self._calls_outside = 0
        _live.add(self)

    def __enter__(self) -> None:
        if self.is_disowned:
            raise InputError(
                f"A forked child cannot use this program, since {self._obstacle}. Start the process with "
                "multiprocessing's method 'spawn', and compile or load the program there."
            )
        self._lock.acquire()
        if self.refusal:
            self._lock.release()
            raise InputError(self.refusal)

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Lets other threads take their turns meanwhile, also to close. This thread must have the turn."""
        self._calls_outside += 1
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()
            self._calls_outside -= 1

    def _note_fork(self) -> None:
        if not self._calls_outside and self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._obstacle = self._obstacle or "another thread was in the middle of a call at the fork"
        self.is_disowned = self._obstacle is not None


class Closing:
    """Something that is called under a lock. It is a context manager that calls :meth:`close`."""

    _lock: CallLock
    _CLOSED = "The program is closed. Compile it again; the cache makes that quick."

    def close(self) -> None:
        """Ends the ranks and frees the memory. Results that were given stay valid."""
        with contextlib.suppress(InputError), self._lock:  # it may be closed already, or a parent's
            self._lock.refusal = self._CLOSED
            self._release()

    def _release(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _in_child() -> None:
    for lock in list(_live):
        lock._note_fork()


os.register_at_fork(after_in_child=_in_child)
