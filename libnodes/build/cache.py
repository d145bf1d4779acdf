"""The cache on disk. An entry is a folder that appears whole or not at all.

A lock spares other processes from building the same entry. Nothing else depends on it, since a cluster's file system
may have no locks, or locks that each node keeps to itself.
"""

import contextlib
import errno
import fcntl
import functools
import hashlib
import json
import os
import secrets
import shutil
import socket
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from libnodes.errors import InputError, MachineError, is_out_of_space

_CONTENTS = "contents.json"
_LARGEST_CHECKED = 1 << 25
_DEFAULT_GIGABYTES = 20
#: An entry that was used this recently may be about to be loaded, so it stays even if the cache is too large.
_GRACE_SECONDS = 600
#: No build takes this long, so what is older was left by one that was killed.
_ABANDONED_SECONDS = 86400
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
#: With fewer free bytes than the first, a disk is full. With more than the second, it has not stopped a compiler.
_LEAST_ROOM, _ROOM_FOR_COMPILERS = 1 << 20, 1 << 28


def root() -> Path:
    """``SHOAL_CACHE_DIR``, else ``shoal`` in the user's cache folder."""
    if chosen := os.environ.get("SHOAL_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shoal"


@functools.cache
def own_code() -> str:
    """A digest of this version of Shoal."""
    digest, home = hashlib.sha256(), Path(__file__).parents[2]
    for package in ("shoal", "libnodes", "sdfg_frontend", "transforms"):
        for path in sorted((home / package).rglob("*")):
            if path.suffix in (".py", ".h", ".cpp", ".cu", ".cuh"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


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
    try:
        root().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.parent.mkdir(exist_ok=True)
        with _locked(folder, name):
            if is_whole(folder):
                return folder
            _build(folder, fill)
    except OSError as error:
        raise _unwritable(error.strerror or str(error), is_out_of_space(error)) from error
    _trim()
    return folder


def _build(folder: Path, fill: Callable[[Path], None]) -> None:
    partial = folder.with_name(f".{folder.name}.{_host()}.{secrets.token_hex(4)}.partial")
    try:
        partial.mkdir()
        try:
            fill(partial)
        except (OSError, MachineError) as error:
            if (clearer := _explained(error)) is error:
                raise
            raise clearer from error
        (partial / _CONTENTS).write_text(json.dumps(_contents(partial)))
        if folder.exists() and not is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
        try:
            partial.rename(folder)
        except OSError:
            if not is_whole(folder):  # or else another process was first
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _host() -> str:
    return key(socket.gethostname())[:8]


def _explained(error: OSError | MachineError) -> MachineError:
    """What to raise for a build that has just failed, while its files are still there."""
    free = {place: shutil.disk_usage(place).free for place in (root(), Path(tempfile.gettempdir()))}
    fullest = min(free, key=free.__getitem__)
    if is_out_of_space(error) or free[root()] < _LEAST_ROOM:  # a linker may only crash
        if fullest == root() or free[fullest] >= _ROOM_FOR_COMPILERS:
            return _unwritable("No space left on its disk", is_full=True)
        return MachineError(
            f"No space left in {fullest}, where compilers keep their temporary files. Free some space, or set TMPDIR "
            "to another place."
        )
    if isinstance(error, MachineError):
        return error
    if isinstance(error.filename, str | os.PathLike) and Path(error.filename).is_relative_to(root()):
        return _unwritable(str(error), is_full=False)
    return MachineError(f"The system stopped the build: {error}. Correct that, and compile again.")


def _unwritable(reason: str, is_full: bool) -> MachineError:
    remedy = "Free some space, or set" if is_full else "Set"
    return MachineError(f"Cannot write to the cache in {root()}: {reason}. {remedy} SHOAL_CACHE_DIR to another place.")


@contextlib.contextmanager
def _locked(folder: Path, name: str, waits: bool = True) -> Iterator[bool]:
    """Keeps other processes from building or removing the entry ``name``, which lies beside ``folder``.

    Gives False if the file system has no locks.
    """
    with folder.with_name(f".{name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            is_held = False
        else:
            is_held = True
        try:
            yield is_held
        finally:
            if is_held:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing would not do, if this process has forked meanwhile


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
                _remove_if_abandoned(folder)
            elif folder.is_dir():
                size = sum(size for size, _ in json.loads((folder / _CONTENTS).read_text()).values())
                found.append((folder.stat().st_mtime, size, folder))
    excess = sum(size for _, size, _ in found) - _limit()
    for used, size, folder in sorted(found):
        if excess > 0 and used < time.time() - _GRACE_SECONDS:
            with contextlib.suppress(OSError):
                _remove(folder, folder.name)
                excess -= size


def _remove_if_abandoned(partial: Path) -> None:
    """A free lock shows only that no process on this host is building."""
    name, _, builder = partial.stem[1:].partition(".")
    with _locked(partial, name, waits=False) as is_held:
        if (is_held and builder.startswith(_host())) or partial.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
            shutil.rmtree(partial)


def _remove(folder: Path, name: str) -> None:
    """Raises OSError if a process is building the entry ``name``."""
    with _locked(folder, name, waits=False):
        shutil.rmtree(folder)
