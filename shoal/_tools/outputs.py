"""Writes arrays into NumPy's files."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from libnodes.build.files import replacing


def storable(array: np.ndarray) -> np.ndarray:
    """NumPy's files cannot name bfloat16, whose values float32 holds exactly."""
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def write_outputs(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes an .npz file, whole or not at all. ``numpy.savez`` would reject some names, such as ``file``."""
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, storable(array))
