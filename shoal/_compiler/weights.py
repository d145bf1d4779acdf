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


def write(
    path: Path,
    sdfg: dace.SDFG,
    weights: Mapping[str, np.ndarray],
    boxes: Mapping[str, tuple[slice, ...] | None],
    symbols: Mapping[str, int],
) -> dict[str, int]:
    """Gives the offset of each weight, for the rank with these ``symbols``.

    It takes only its box of those in ``boxes``, and nothing of one that has None.
    """
    offsets = {}
    with path.open("wb") as file:
        for name in sorted(weights.keys() & sdfg.arrays.keys()):
            file.write(bytes(-file.tell() % ALIGNMENT))
            offsets[name], desc = file.tell(), sdfg.arrays[name]
            if (box := boxes.get(name, ())) is None:
                continue
            piece = _cut(weights[name], box) if box else weights[name]
            strides = [sizes.evaluate(stride, symbols) for stride in desc.strides]
            order = sizes.memory_order(strides)
            if not sizes.has_strides(piece.shape, strides, sizes.dense_strides(piece.shape, order)):
                raise InputError(f"The weight {name!r} has the strides {desc.strides}. Use strides that leave no gaps.")
            laid_out = np.ascontiguousarray(piece.transpose(order), dtypes.to_numpy(dtypes.from_dace(desc.dtype)))
            file.write(laid_out.reshape(-1).view(np.uint8).data)
    return offsets


def _cut(weight: np.ndarray, box: tuple[slice, ...]) -> np.ndarray:
    """What lies outside the weight is zero."""
    outside = [(max(-part.start, 0), max(part.stop - n, 0)) for part, n in zip(box, weight.shape, strict=True)]
    inside = (slice(part.start + before, part.stop + before) for part, (before, _) in zip(box, outside, strict=True))
    return (np.pad(weight, outside) if np.any(outside) else weight)[tuple(inside)]
