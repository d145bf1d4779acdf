"""The inputs that commands give to a model: from files, or random."""

import contextlib
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from libnodes.errors import InputError, MachineError
from libnodes.formulas import dtypes, sizes
from sdfg_frontend.model import Port
from sdfg_frontend.reading import data_sets
from shoal._devices import Device
from shoal._gpus import selected


def split(source: str) -> tuple[str, Path]:
    """The input that ``source`` names, if any, and its file."""
    name, _, path = ("", "", source) if Path(source).exists() or "=" not in source else source.partition("=")
    return name, Path(path)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read '{path}': {error.strerror or error}. Give an .npz or .npy file.") from error
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"'{path}' is not a file of plain arrays, or is damaged. Write it with numpy.savez."
        ) from error
    except MemoryError as error:
        raise InputError(f"'{path}' does not fit into memory. Stream it with `shoal run --batch`.") from error


def add_named(arrays: dict[str, Any], found: Mapping[str, Any], path: Path, names: Collection[str]) -> None:
    """Adds what was ``found`` in ``path``. With one input, its name may be left out."""
    if "" in found:
        if len(names) != 1:
            raise InputError(f"Say which of the inputs {list(names)} '{path}' is, as in --input NAME={path}.")
        found = dict.fromkeys(names, found[""])
    if repeated := sorted(arrays.keys() & found.keys()):
        raise InputError(f"The input {repeated[0]!r} is given twice. Give it once.")
    arrays |= found


def read(sources: Sequence[str], names: Collection[str]) -> dict[str, np.ndarray]:
    """Each source is an .npz file of arrays by name, ``name=file.npy``, or a folder of ONNX's ``input_N.pb`` files."""
    arrays: dict[str, np.ndarray] = {}
    for name, path in map(split, sources):
        with reading(path):
            loaded = data_sets.read(path, "input", list(names)) if path.is_dir() else np.load(path, allow_pickle=False)
            add_named(arrays, {name: loaded} if isinstance(loaded, np.ndarray) else dict(loaded), path, names)
    return arrays


def random_array(rng: np.random.Generator, shape: Sequence[int], dtype: str) -> np.ndarray:
    """Floats are normal. Integers are 0 or 1, which suits both indices and masks."""
    try:
        values = (
            rng.standard_normal(shape, np.float32) if dtype in dtypes.FLOATS else rng.integers(0, 2, shape, np.int8)
        )
        return np.asarray(values).astype(dtypes.to_numpy(dtype), copy=False)
    except (MemoryError, ValueError) as error:
        raise MachineError(f"Out of memory for an input of shape {list(shape)}. Use a smaller one.") from error


def completed(
    arrays: Mapping[str, np.ndarray], ports: Mapping[str, Port], shapes: Mapping[str, Sequence[int]] | None, seed: int
) -> dict[str, np.ndarray]:
    """``arrays``, and random ones for the other ``ports``. An open size that nothing settles is 1."""
    known = {**(shapes or {}), **{name: np.shape(array) for name, array in arrays.items()}}
    if unknown := [name for name in shapes or () if name not in ports]:
        raise InputError(f"The model has no input {unknown[0]!r}. Its inputs are {list(ports)}.")
    values = dict.fromkeys(sizes.names(*(size for port in ports.values() for size in port.shape)), 1)
    for name in known.keys() & ports.keys():
        values |= {str(size): extent for size, extent in zip(ports[name].shape, known[name], strict=False)}
    rng, result = np.random.default_rng(seed), dict(arrays)
    for name, port in ports.items():
        if name not in result:
            shape = known.get(name) or [int(sizes.evaluate(size, values)) for size in port.shape]
            result[name] = random_array(rng, shape, port.dtype)
    return result


def forms(arrays: Mapping[str, Any]) -> dict[str, str]:
    """The type and shape of each, as text."""
    return {name: f"{array.dtype.name}{list(array.shape)}" for name, array in arrays.items() if hasattr(array, "dtype")}


def on_device(arrays: Mapping[str, np.ndarray], device: Device) -> dict[str, Any]:
    """Copies of ``arrays`` on ``device``."""
    if device.gpu is None:
        return {name: np.array(array) for name, array in arrays.items()}
    import cupy

    with selected(device.gpu):
        return {name: cupy.asarray(array, blocking=True) for name, array in arrays.items()}
