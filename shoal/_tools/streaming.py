"""Runs a program over arrays on disk, holding one batch in memory at a time."""

import contextlib
import math
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from libnodes.build.files import replacing, storable
from libnodes.errors import InputError
from libnodes.formulas import sizes
from shoal._compiler.progress import Report
from shoal._runtime.program import Program
from shoal._tools import inputs


class _Rows:
    """An array in an .npy stream, read from the front."""

    def __init__(self, stream: IO[bytes], path: Path) -> None:
        self._stream, self._path = stream, path
        is_old = np.lib.format.read_magic(stream) == (1, 0)
        header = (np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0)(stream)
        self.shape, is_fortran, self.dtype = header
        #: The rows that are left of an array in Fortran order, which do not follow each other in the stream.
        self._mapped = self._map() if is_fortran and 0 not in self.shape and not self.dtype.hasobject else None

    def _map(self) -> np.ndarray:
        if not isinstance(self._stream, zipfile.ZipExtFile):
            return np.memmap(self._path, self.dtype, "r", self._stream.tell(), self.shape, "F")
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(self._stream, unpacked, 1 << 22)
            unpacked.flush()
            return np.memmap(unpacked, self.dtype, "r", 0, self.shape, "F")

    def take(self, count: int | None = None) -> np.ndarray:
        """The next ``count`` rows, or the whole array."""
        if self._mapped is not None:
            rows, self._mapped = self._mapped[:count], self._mapped[count:]
            return np.asarray(rows)
        shape = self.shape if count is None else (count, *self.shape[1:])
        with inputs.reading(self._path):
            return np.frombuffer(self._stream.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)


class _Collected:
    """An output's rows so far, in a file that has no name and so cannot be left behind."""

    def __init__(self, name: str, first: np.ndarray, file: IO[bytes]) -> None:
        self.name, self.file, self.dtype, self.shape = name, file, first.dtype, [0, *first.shape[1:]]

    def add(self, rows: np.ndarray, count: int) -> None:
        if list(rows.shape) != [count, *self.shape[1:]]:
            raise InputError(
                f"The output {self.name!r} has the shape {list(rows.shape)} for {count} rows of input, so its batches "
                "cannot be joined. Run without --batch."
            )
        self.file.write(rows.tobytes())
        self.shape[0] += count

    def write(self, archive: zipfile.ZipFile) -> None:
        header = {"descr": np.lib.format.dtype_to_descr(self.dtype), "fortran_order": False, "shape": tuple(self.shape)}
        with archive.open(f"{self.name}.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_2_0(member, header)
            self.file.seek(0)
            shutil.copyfileobj(self.file, member, 1 << 22)


def run(
    program: Program, sources: Sequence[str], output: Path, batch: int, report: Report
) -> dict[str, tuple[str, list]]:
    """Writes all outputs to ``output``, and gives their types and shapes.

    Inputs whose first size is open are cut into batches, or else those whose first size is ``batch``.
    """
    with contextlib.ExitStack() as stack:
        files = _opened(sources, program, stack)
        firsts = {name: port.shape[0] for name, port in program.inputs.items() if port.shape and name in files}
        cut = [name for name, size in firsts.items() if not sizes.is_static(size)]
        lengths = {name: files[name].shape[:1] for name in cut or [name for name in firsts if firsts[name] == batch]}
        if len(set(lengths.values())) != 1 or () in lengths.values():
            raise InputError(
                f"Cannot cut the inputs into batches of {batch}: those that take them have the rows {lengths}."
            )
        (total,) = next(iter(lengths.values()))
        if not cut and total % batch:
            raise InputError(
                f"The model takes exactly {batch} rows, and {total} is no multiple. Leave its batch size open."
            )
        whole = {name: file.take() for name, file in files.items() if name not in lengths}
        collected: dict[str, _Collected] = {}
        with replacing(output) as partial:
            for first in range(0, max(total, 1), batch):
                report(f"Running row {first:,} of {total:,}")
                count = min(batch, total - first)
                for name, result in program.run(whole | {name: files[name].take(count) for name in lengths}).items():
                    rows = storable(result)
                    if name not in collected:
                        file = stack.enter_context(tempfile.TemporaryFile(dir=partial.parent))
                        collected[name] = _Collected(name, rows, file)
                    collected[name].add(rows, count)
            with zipfile.ZipFile(partial, "w") as archive:
                for one in collected.values():
                    one.write(archive)
        return {name: (one.dtype.name, one.shape) for name, one in collected.items()}


def _opened(sources: Sequence[str], program: Program, stack: contextlib.ExitStack) -> dict[str, _Rows]:
    files: dict[str, _Rows] = {}
    for name, path in map(inputs.split, sources):
        with inputs.reading(path):
            streams: dict[str, IO[bytes]]
            if zipfile.is_zipfile(path):
                archive = stack.enter_context(zipfile.ZipFile(path))
                streams = {member.removesuffix(".npy"): archive.open(member) for member in archive.namelist()}
            else:
                streams = {name: path.open("rb")}
            found = {key: _Rows(stack.enter_context(stream), path) for key, stream in streams.items()}
            inputs.add_named(files, found, path, program.inputs)
    return files
