"""Reads and writes the arrays of ``shoal run``."""

import contextlib
import os
import threading
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from libnodes.errors import InputError


def read_inputs(sources: Sequence[str], names: Collection[str]) -> dict[str, np.ndarray]:
    """Each source is an .npz file of arrays by name, or ``name=file.npy``. With one input, the name may be left out."""
    arrays: dict[str, np.ndarray] = {}
    for source in sources:
        name, _, path = ("", "", source) if Path(source).exists() or "=" not in source else source.partition("=")
        try:
            loaded = np.load(path, allow_pickle=False)
            found = {name: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except OSError as error:
            raise InputError(f"Cannot read '{path}': {error.strerror or error}. Give an .npz or .npy file.") from error
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"'{path}' is not a file of plain arrays, or is damaged. Write it with numpy.savez."
            ) from error
        if "" in found:
            if len(names) != 1:
                raise InputError(f"Say which of the inputs {list(names)} '{path}' is, as in --input NAME={path}.")
            found = dict.fromkeys(names, found[""])
        if repeated := sorted(arrays.keys() & found.keys()):
            raise InputError(f"The input {repeated[0]!r} is given twice. Give it once.")
        arrays |= found
    return arrays


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which takes the place of ``path`` only once it is whole and on the disk."""
    partial = path.absolute().with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}.partial")
    try:
        try:
            yield partial
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write '{path}': {error.strerror}. Free some space, or choose another path."
        ) from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_outputs(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes an .npz file, whole or not at all. ``numpy.savez`` would reject some names, such as ``file``."""
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                # The format cannot name bfloat16, whose values float32 holds exactly.
                np.lib.format.write_array(member, array.astype(np.float32) if array.dtype.name == "bfloat16" else array)
