"""Stores a program's weights in one file, each in the layout in which the program reads it."""

from collections.abc import Mapping
from pathlib import Path

import dace
import numpy as np

from libnodes.errors import InputError
from libnodes.formulas import dtypes, sizes
from transforms.placement.plan_memory import ALIGNMENT


def check(sdfg: dace.SDFG, weights: Mapping[str, np.ndarray]) -> None:
    """Raises InputError unless each weight has the shape and type of its argument."""
    for name in weights.keys() & sdfg.arrays.keys():
        desc, value = sdfg.arrays[name], weights[name]
        wanted = (dtypes.from_dace(desc.dtype), list(desc.shape))
        if not isinstance(value, np.ndarray) or (value.dtype.name, list(value.shape)) != wanted:
            raise InputError(f"The weight {name!r} must be a NumPy array of type {wanted[0]} and shape {wanted[1]}.")


def write(path: Path, sdfg: dace.SDFG, weights: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Gives the offset of each weight."""
    offsets = {}
    with path.open("wb") as file:
        for name in sorted(weights.keys() & sdfg.arrays.keys()):
            desc = sdfg.arrays[name]
            file.write(bytes(-file.tell() % ALIGNMENT))
            offsets[name] = file.tell()
            order = sizes.memory_order(desc.strides)
            if not sizes.has_strides(desc.shape, desc.strides, sizes.dense_strides(desc.shape, order)):
                raise InputError(f"The weight {name!r} has the strides {desc.strides}. Use strides that leave no gaps.")
            laid_out = np.ascontiguousarray(
                weights[name].transpose(order), dtypes.to_numpy(dtypes.from_dace(desc.dtype))
            )
            file.write(laid_out.reshape(-1).view(np.uint8).data)
    return offsets
