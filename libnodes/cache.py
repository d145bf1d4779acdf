"""The cache on disk. An entry is a folder that appears whole or not at all, and is built by one process only."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from libnodes.errors import InputError, MachineError

_CONTENTS = "contents.json"
_LARGEST_CHECKED = 1 << 25
_DEFAULT_GIGABYTES = 20
#: An entry that was used this recently may be about to be loaded, so it stays even if the cache is too large.
_GRACE_SECONDS = 600


def root() -> Path:
    """``SHOAL_CACHE_DIR``, else ``shoal`` in the user's cache folder."""
    if chosen := os.environ.get("SHOAL_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shoal"


def tuning_folder() -> Path:
    """Where the support libraries note which kernel was fastest. They do without, if it cannot be written."""
    with contextlib.suppress(OSError):
        (root() / "tuning").mkdir(parents=True, exist_ok=True)
    return root() / "tuning"


def key(*parts: Any) -> str:
    """A name that differs whenever ``parts`` do. They must be JSON data, or have a stable ``str``."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def files_of(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.name != _CONTENTS)


def _contents(folder: Path) -> dict[str, list[int]]:
    """Each file's size, and its checksum unless it is too large to read at each use."""
    sizes = {path: path.stat().st_size for path in files_of(folder)}
    return {
        str(path.relative_to(folder)): [size, zlib.crc32(path.read_bytes()) if size < _LARGEST_CHECKED else 0]
        for path, size in sizes.items()
    }


def is_whole(folder: Path) -> bool:
    """Whether ``folder`` is an entry that has lost no file and has none changed."""
    try:
        return json.loads((folder / _CONTENTS).read_text()) == _contents(folder)
    except (OSError, ValueError):
        return False


def entry(kind: str, name: str, fill: Callable[[Path], None]) -> Path:
    """The folder of an entry. If it is missing or damaged, ``fill`` first writes its files into an empty folder."""
    folder = root() / kind / name
    if is_whole(folder):
        with contextlib.suppress(OSError):  # a cache may be read-only
            os.utime(folder)
        return folder
    partial = folder.with_name(f".{name}.partial")
    try:
        root().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.parent.mkdir(exist_ok=True)
        with folder.with_name(f".{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if is_whole(folder):
                return folder
            for stale in (partial, folder):
                shutil.rmtree(stale, ignore_errors=True)
            try:
                partial.mkdir()
                fill(partial)
                (partial / _CONTENTS).write_text(json.dumps(_contents(partial)))
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise MachineError(
            f"Cannot write to the cache in {root()}: {error}. Free some space, or set SHOAL_CACHE_DIR to another place."
        ) from error
    _trim()
    return folder


def _limit() -> float:
    chosen = os.environ.get("SHOAL_CACHE_GB") or _DEFAULT_GIGABYTES
    try:
        return float(chosen) * 1e9
    except ValueError:
        raise InputError(f"SHOAL_CACHE_GB is {chosen!r}. Set it to a number of gigabytes.") from None


def _trim() -> None:
    """Removes what killed builds left, and then the programs that were used longest ago, down to the limit."""
    found = []
    for folder in (*root().glob("models/*"), *root().glob("code/*"), *root().glob("support/.*.partial")):
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            if folder.suffix == ".partial":
                _remove(folder, folder.stem[1:])
            elif folder.is_dir():
                size = sum(size for size, _ in json.loads((folder / _CONTENTS).read_text()).values())
                found.append((folder.stat().st_mtime, size, folder))
    excess = sum(size for _, size, _ in found) - _limit()
    for used, size, folder in sorted(found):
        if excess > 0 and used < time.time() - _GRACE_SECONDS:
            with contextlib.suppress(OSError):
                _remove(folder, folder.name)
                excess -= size


def _remove(folder: Path, name: str) -> None:
    """Raises OSError if a process is building the entry ``name``."""
    with folder.with_name(f".{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)
