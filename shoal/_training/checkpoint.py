"""The checkpoint: a zip archive of ``checkpoint.json`` and one ``.npy`` file for each array. It holds no pickle."""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from libnodes.build.files import write_arrays
from libnodes.errors import InputError
from shoal._compiler.saved import DAMAGE
from shoal._training.optimizers import checked
from shoal._training.state import Contents

VERSION = 1
_MANIFEST = "checkpoint.json"
_LARGEST_MANIFEST = 1 << 26


@dataclass(frozen=True)
class Checkpoint:
    steps: int
    seed: int
    lr: float
    contents: Contents

    def write(self, path: Path) -> None:
        names = {vector: list(parts) for vector, parts in self.contents.items()}
        manifest = {"version": VERSION, "steps": self.steps, "seed": self.seed, "lr": self.lr, "arrays": names}
        arrays = {f"{v}/{n}": array for v, parts in self.contents.items() for n, array in enumerate(parts.values())}
        write_arrays(path, arrays, {_MANIFEST: json.dumps(manifest, indent=1)})

    @classmethod
    def read(cls, path: Path, shapes: Mapping[str, Mapping[str, tuple[int, ...]]]) -> "Checkpoint":
        """Raises InputError unless the file is whole, and holds exactly the arrays that ``shapes`` describes."""
        if not path.is_file():
            raise InputError(f"Cannot read '{path}': there is no such file. Give the path that Trainer.save wrote.")
        try:
            with zipfile.ZipFile(path) as archive:
                with archive.open(_MANIFEST) as member:
                    stored = json.loads(member.read(_LARGEST_MANIFEST))
                if (version := stored["version"]) != VERSION:
                    raise InputError(
                        f"'{path}' has the format {version}, and this Shoal reads up to {VERSION}. Upgrade Shoal."
                    )
                _check_names(path, stored["arrays"], shapes)
                contents = {
                    vector: {
                        name: _array(archive, f"{vector}/{n}.npy", name, shapes[vector][name])
                        for n, name in enumerate(names)
                    }
                    for vector, names in stored["arrays"].items()
                }
            return cls(
                int(checked("steps", stored["steps"])), int(stored["seed"]), checked("lr", stored["lr"]), contents
            )
        except InputError:
            raise
        except (*DAMAGE, AttributeError) as error:
            raise InputError(
                f"'{path}' is not a checkpoint, or is damaged or cut short ({error}). Use an earlier one."
            ) from error


def _check_names(path: Path, stored: Mapping[str, list[str]], shapes: Mapping[str, Mapping[str, object]]) -> None:
    remedy = "Make the trainer with the same model, kind of optimizer and frozen weights."
    for vector in dict.fromkeys([*shapes, *stored]):
        theirs, ours = set(stored.get(vector, ())), set(shapes.get(vector, ()))
        if different := sorted(theirs ^ ours):
            how = "has" if different[0] in theirs else "lacks"
            raise InputError(
                f"'{path}' {how} the {vector.replace('_', ' ')} of {different[0]!r}, unlike this trainer. {remedy}"
            )


def _array(archive: zipfile.ZipFile, file: str, name: str, shape: tuple[int, ...]) -> np.ndarray:
    with archive.open(file) as member:
        np.lib.format.read_magic(member)
        found, is_column_major, dtype = np.lib.format.read_array_header_1_0(member)
        if found != shape:
            raise InputError(
                f"'{archive.filename}' has {name!r} in the shape {list(found)}, not {list(shape)}. Use the same model."
            )
        if is_column_major or dtype.kind != "f":
            raise ValueError(f"{name!r} is no row-major array of floats")
        # Reading to the end has the archive verify its checksum.
        return np.frombuffer(member.read(int(np.prod(shape)) * dtype.itemsize + 1), dtype).reshape(shape)
