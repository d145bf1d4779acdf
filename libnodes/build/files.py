"""Writes files whole or not at all."""

import contextlib
import fcntl
import glob
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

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


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
