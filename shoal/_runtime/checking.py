"""The checking mode, in which a program that reads unwritten memory or leaves its arrays gives itself away.

Memory is filled with poison before a call, so such a read gives NaN or -1. The bytes between arrays are their guards,
and must still hold the poison afterwards.
"""

import contextlib
import ctypes
import enum
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from libnodes.errors import InputError, MachineError
from shoal._gpus import selected
from shoal._runtime.arrays import gpu_of
from shoal._runtime.host import BYTE, Host
from transforms.placement.plan_memory import ALIGNMENT

#: Any number of these bytes is a NaN of that width.
POISON = 0xFF
#: The least number of bytes on each side of a guarded array.
GUARD = 2 * ALIGNMENT
_M_PERTURB = -6  # of glibc's <malloc.h>


class Mode(enum.Enum):
    OFF = "0"
    #: Arrays lie where they always do, so temporaries take turns in the arena.
    POISON = "poison"
    #: Each temporary and a copy of each argument has memory of its own, between guards.
    GUARDS = "1"


def mode() -> Mode:
    """What ``SHOAL_CHECK`` asks for."""
    value = os.environ.get("SHOAL_CHECK") or Mode.OFF.value
    try:
        return Mode(value)
    except ValueError:
        raise InputError(f"SHOAL_CHECK is {value!r}. Set it to 1, to poison, or to 0 for no checks.") from None


class Guards:
    """The guards of the arrays in ``memory``, a NumPy or CuPy array of bytes. ``spans`` has their starts and sizes."""

    def __init__(self, memory: Any, spans: Mapping[str, tuple[int, int]]) -> None:
        self._memory, self._names = memory, list(spans)
        starts, sizes = np.array(list(spans.values()), np.int64).reshape(-1, 2, 1).swapaxes(0, 1)
        # Each array answers for the nearer half of the guard on either side.
        half = np.arange(GUARD // 2)
        self._places = np.concatenate([starts - 1 - half, starts + sizes + half], axis=1)

    def verify(self) -> None:
        with selected(gpu_of(self._memory)):
            is_intact = (self._memory[self._places] == POISON).all(axis=1).tolist()
        if not all(is_intact):
            raise MachineError(
                f"The program wrote outside the array {self._names[is_intact.index(False)]!r}. Check the indices "
                "and sizes in your own programs, passes and operators. If they are right, this is a fault of Shoal."
            )


class Arguments:
    """Gives a call's arguments memory on ``device``, as :class:`Host` does. It is guarded until :meth:`verify`."""

    def __init__(self, device: Host, mode: Mode) -> None:
        self._device, self._mode, self._guards = device, mode, list[Guards]()

    def allocate(self, name: str, size: int) -> Any:
        if self._mode is Mode.OFF:
            return self._device.empty((size,), BYTE)
        memory = self._device.empty((size + 2 * GUARD,), BYTE)
        memory.fill(POISON)
        self._guards.append(Guards(memory, {name: (GUARD, size)}))
        return memory[GUARD : GUARD + size]

    def verify(self) -> None:
        while self._guards:
            self._guards.pop().verify()


@contextlib.contextmanager
def poisoned_heap() -> Iterator[None]:
    """Has glibc poison what it hands out meanwhile, for the temporaries that DaCe allocates itself."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_PERTURB, 0x100 | POISON ^ 0xFF)  # it fills with the complement of the lowest byte; zero would mean off
    try:
        yield
    finally:
        mallopt(_M_PERTURB, int(os.environ.get("MALLOC_PERTURB_") or 0))
