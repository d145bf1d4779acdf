"""``shoal.load``."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from libnodes.errors import InputError
from shoal._compiler.api import started
from shoal._compiler.saved import Saved
from shoal._runtime.compiled_model import CompiledModel
from shoal._runtime.devices import parse_devices
from shoal._runtime.program import Program


def load(path: str | os.PathLike, *, devices: Any = None, timeout: float = 300.0) -> Program:
    """Gives back a program that :meth:`Program.save` wrote. It needs no compiler and no ONNX file.

    The file holds native code, which this runs. Load only files that you trust.

    :param devices: As for :func:`compile`, of the same kinds as when it was saved. The default is those devices.
    :param timeout: The seconds that a rank may wait for another before the call fails.
    :raises shoal.Error: If the file is damaged, or needs another processor, GPU or version of a library.
    """
    saved = Saved.open(Path(path))
    ranks = parse_devices([name for name, _ in saved.devices] if devices is None else devices)
    folder = saved.unpack(ranks)

    def build(values: Mapping[str, np.ndarray], overridden: frozenset[str]) -> CompiledModel:
        if overridden:
            raise InputError(
                f"{min(overridden)!r} is a constant in a saved program. Leave it out, or compile the model."
            )
        return started(folder, ranks, timeout)

    return Program(build, ranks)
