"""The file that ``save`` writes: a zip archive of a build's folder, and what a machine needs to run it."""

import hashlib
import json
import shutil
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from libnodes.build import cache
from libnodes.build.files import replacing
from libnodes.errors import InputError
from shoal._compiler import requirements
from shoal._compiler.build import DESCRIPTION, Build
from shoal._devices import Device

VERSION = 2
_MANIFEST, _FILES = "shoal.json", "files/"
_LARGEST_MANIFEST = 1 << 24


def is_saved(path: Path) -> bool:
    """Whether ``path`` looks like such a file, even one that is cut short."""
    try:
        with path.open("rb") as file:
            start = file.read(30 + len(_MANIFEST))
    except OSError:
        return False
    return start.startswith(b"PK\x03\x04") and start.endswith(_MANIFEST.encode())


def write(
    path: Path,
    build: Build,
    devices: Sequence[Device],
    defaults: Mapping[str, Any] | None = None,
    carry: Mapping[str, str] | None = None,
) -> None:
    """An earlier file at ``path`` stays until the new one is whole."""
    if not cache.is_whole(folder := build.folder):
        raise InputError(f"The program's build has been removed from the cache in {cache.root()}. Compile it again.")
    files = {str(file.relative_to(folder)): file for file in cache.files_of(folder)}
    manifest = {
        "version": VERSION,
        "devices": [[str(device), device.architecture()] for device in devices],
        "needs": requirements.needs(folder, [json.loads(file.read_text()) for file in folder.rglob(DESCRIPTION)]),
        "defaults": defaults or {},
        "carry": carry or {},
        "files": {name: [file.stat().st_size, _digest(file)] for name, file in files.items()},
    }
    with replacing(path) as partial, zipfile.ZipFile(partial, "w", strict_timestamps=False) as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest, indent=1))
        for name, file in files.items():
            archive.write(file, _FILES + name, zipfile.ZIP_STORED if file.suffix == ".bin" else zipfile.ZIP_DEFLATED)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Saved:
    """A saved program whose manifest has been read."""

    path: Path
    #: Each rank's device, and its architecture if it is a GPU.
    devices: list[tuple[str, str | None]]
    needs: dict[str, Any]
    files: dict[str, tuple[int, str]]
    #: The bytes of a DaCe program's default arguments, in hexadecimal.
    defaults: dict[str, str]
    #: The input that each of a model's carried outputs becomes.
    carry: dict[str, str]

    @classmethod
    def open(cls, path: Path) -> "Saved":
        if not path.is_file():
            raise InputError(f"Cannot read '{path}': there is no such file. Give the path of a saved program.")
        if not is_saved(path):
            raise InputError(f"'{path}' is not a saved program. Give ONNX files to shoal.compile.")
        try:
            with zipfile.ZipFile(path) as archive, archive.open(_MANIFEST) as member:
                stored = json.loads(member.read(_LARGEST_MANIFEST))
            if (version := stored["version"]) in range(1, VERSION + 1):
                devices = list(map(tuple, stored["devices"]))
                optional = (stored.get(name, {}) for name in ("defaults", "carry"))
                return cls(path, devices, stored["needs"], dict(stored["files"]), *optional)
        except DAMAGE as error:
            raise _damaged(path, error) from error
        raise InputError(f"'{path}' has the format {version}, and this Shoal reads up to {VERSION}. Upgrade Shoal.")

    def unpack(self, devices: Sequence[Device]) -> Build:
        """The build, in the cache. Raises an error if it cannot run here on ``devices``."""
        if len(devices) != len(self.devices):
            raise InputError(
                f"'{self.path}' runs on {len(self.devices)} devices, not {len(devices)}. Compile it again."
            )
        for device, (_, wanted) in zip(devices, self.devices, strict=True):
            if (found := device.architecture()) != wanted:
                names = [f"a GPU of the architecture sm_{name}" if name else "a CPU" for name in (wanted, found)]
                raise InputError(
                    f"'{self.path}' was built for {names[0]}, but {device} is {names[1]}. Compile it again."
                )
        requirements.check(self.needs, f"'{self.path}'")
        return Build(cache.entry("models", f"saved-{cache.key(self.files)}", self._extract))

    def _extract(self, folder: Path) -> None:
        with zipfile.ZipFile(self.path) as archive:
            for name, (size, digest) in self.files.items():
                if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                    raise _damaged(self.path, f"it names the file {name!r}")
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with (folder / name).open("wb") as file:
                    try:
                        member = archive.open(_FILES + name)
                    except DAMAGE as error:
                        raise _damaged(self.path, error) from error
                    try:
                        shutil.copyfileobj(member, file, 1 << 22)
                    except (zipfile.BadZipFile, zlib.error, EOFError) as error:  # not a full disk's OSError
                        raise _damaged(self.path, error) from error
                if (folder / name).stat().st_size != size or _digest(folder / name) != digest:
                    raise _damaged(self.path, f"{name} has changed")


DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, TypeError, ValueError)


def _damaged(path: Path, reason: object) -> InputError:
    return InputError(f"'{path}' is damaged or cut short ({reason}). Copy or compile it again.")
