"""What ``put`` can make an array of: an array, a function of an index, or an .npy file."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from libnodes.errors import InputError
from shoal._runtime.arrays import OnRanks, as_array, gpu_of, shared
from shoal._runtime.sharded import boxes
from shoal._runtime.sharded.boxes import Box


@dataclass(frozen=True)
class Source:
    name: str
    #: None for a function.
    shape: tuple[int, ...] | None
    part: Callable[[tuple], Any]

    @classmethod
    def of(cls, name: str, given: Any, shape: Sequence[int] | None = None) -> "Source":
        if isinstance(given, OnRanks):
            raise InputError(f"What was given for {name!r} is on the ranks already. Pass it to the call as it is.")
        if callable(given):
            if shape is not None and not all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
                raise InputError(f"`shape` must be a list of whole numbers from 0, not {shape!r}.")
            return cls(name, None if shape is None else tuple(map(int, shape)), given)
        if isinstance(given, str | os.PathLike):  # mapped anew for each part, so that no pages stay in memory
            found = cls(name, _mapped(given).shape, lambda index: _mapped(given)[(*index, ...)])
        else:
            array = shared(name, given)
            found = cls(name, array.shape, lambda index: array[(*index, ...)])
        if shape is not None and tuple(shape) != found.shape:
            raise InputError(f"What was given for {name!r} does not have the shape {list(shape)}. Leave `shape` out.")
        return found

    def values(self, box: Box, dtype: np.dtype) -> Any:
        index, shape = boxes.slices(box), boxes.shape_of(box)
        values = as_array(self.name, self.part(index), dtype.name)
        try:
            if gpu_of(values) is None:
                return np.broadcast_to(values, shape)
            import cupy

            return cupy.broadcast_to(values, shape)
        except ValueError:
            raise InputError(
                f"For the part {list(shape)} of {self.name!r}, the function gave the shape {list(values.shape)}. "
                "It must give only the elements at the slices that it gets."
            ) from None


def _mapped(path: str | os.PathLike) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"Cannot read '{path}': {reason}. Give a file that numpy.save or Array.save wrote.") from error
