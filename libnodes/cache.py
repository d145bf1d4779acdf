"""The cache on disk. An entry is a folder that appears whole or not at all, and is built by one process only."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from libnodes.errors import MachineError

_CONTENTS = "contents.json"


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


def _contents(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != _CONTENTS)
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}


def is_whole(folder: Path) -> bool:
    """Whether ``folder`` is an entry that has lost no file and has none cut short."""
    try:
        return json.loads((folder / _CONTENTS).read_text()).items() <= _contents(folder).items()
    except (OSError, ValueError, AttributeError):
        return False


def entry(kind: str, name: str, fill: Callable[[Path], None]) -> Path:
    """The folder of an entry. If it is missing or damaged, ``fill`` first writes its files into an empty folder."""
    folder = root() / kind / name
    if is_whole(folder):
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
    return folder
