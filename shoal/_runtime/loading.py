"""``shoal.load``."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from libnodes.errors import InputError
from shoal._compiler.saved import Saved
from shoal._devices import parse_devices, with_threads
from shoal._runtime.loaded_model import LoadedModel
from shoal._runtime.program import Program


def load(path: str | os.PathLike, *, devices: Any = None, timeout: float = 300.0, threads: int | None = None) -> Any:
    """Gives back a :class:`Program` or an :class:`SdfgProgram` that ``save`` wrote. It needs no compiler and no source.

    The file holds native code, which this runs. Load only files that you trust.

    :param devices: As for :func:`compile`, of the same kinds as when it was saved. The default is those devices.
    :param timeout: The seconds that a rank may wait for another before the call fails.
    :param threads: As for :func:`compile`.
    :raises shoal.Error: If the file is damaged, or needs another processor, GPU or version of a library.
    """
    saved = Saved.open(Path(path))
    ranks = with_threads(parse_devices([name for name, _ in saved.devices] if devices is None else devices), threads)
    build = saved.unpack(ranks)
    if build.interface["kind"] == "program":
        from shoal._compiler.progress import silent  # a model starts sooner without the compiler's modules
        from shoal._compiler.recipe import Recipe
        from shoal._runtime.sdfg_program import SdfgProgram

        return SdfgProgram(saved, ranks, timeout, silent, Recipe())
    if build.interface["kind"] != "model":
        raise InputError(f"'{path}' is a training step. Give it to shoal.Trainer as `compiled`.")

    def start(values: Mapping[str, np.ndarray], overridden: frozenset[str]) -> LoadedModel:
        if overridden:
            raise InputError(
                f"{min(overridden)!r} is a constant in a saved program. Leave it out, or compile the model."
            )
        return LoadedModel(build, ranks, timeout)

    return Program(start, ranks, carry=saved.carry)
