"""Reads files, and writes them whole or not at all."""

import contextlib
import fcntl
import glob
import json
import os
import secrets
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from libnodes.errors import InputError, is_out_of_space


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which takes the place of ``path`` only once it is whole and on the disk."""
    folder, stem = path.absolute().parent, f".{path.name[:100]}."
    partial = folder / f"{stem}{secrets.token_hex(6)}.partial"
    try:
        for old in folder.glob(f"{glob.escape(stem)}{'?' * 12}.partial"):
            with contextlib.suppress(OSError), old.open("rb") as file:  # unless its writer was killed, it is locked
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                old.unlink()
        try:
            with partial.open("wb") as held:
                with contextlib.suppress(OSError):  # some file systems have no locks
                    fcntl.flock(held, fcntl.LOCK_EX)
                yield partial
                os.fsync(held.fileno())
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        remedy = "Free some space, or choose another path" if is_out_of_space(error) else "Choose another path"
        raise InputError(f"Cannot write '{path}': {error.strerror or error}. {remedy}.") from error


def storable(array: np.ndarray) -> np.ndarray:
    """NumPy's files cannot name bfloat16, whose values float32 holds exactly."""
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], texts: Mapping[str, str] | None = None) -> None:
    """Writes an .npz file, with ``texts`` in front. ``numpy.savez`` would reject some names, such as ``file``."""
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, text in (texts or {}).items():
            archive.writestr(name, text)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, storable(array))


def read_json(path: str | os.PathLike, kind: str, remedy: str) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the {kind} '{path}': {error.strerror}. {remedy}") from error
    except (ValueError, TypeError) as error:
        raise InputError(f"The {kind} '{path}' is not a JSON file: {error}. Correct it.") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
