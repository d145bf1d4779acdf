"""``shoal.compile``."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import dace
import numpy as np
from dace.frontend.python.parser import DaceProgram
from dace.transformation.pass_pipeline import Pass

from libnodes.errors import InputError
from sdfg_frontend import Model, loading
from shoal import _devices
from shoal._compiled_model import CompiledModel
from shoal._devices import Device
from shoal._model_builder import ModelBuilder
from shoal._program import Program
from shoal._progress import reporting
from shoal._sdfg_program import SdfgProgram
from shoal._spread_builder import SpreadBuilder
from shoal._spread_model import SpreadModel


def compile(
    source: Any,
    *,
    devices: Any = None,
    precision: str | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    passes: Callable[[list[Pass]], Sequence[Pass]] | None = None,
    timeout: float = 300.0,
    progress: bool | None = None,
) -> Any:
    """Compiles a model or a DaCe program to native code, or takes it from the cache.

    :param source: The path of an ONNX file, its bytes, an ``onnx.ModelProto``, what ``import_onnx`` returned, a
        ``dace.SDFG`` or a ``@dace.program``. It is not changed.
    :param devices: ``"cpu"``, ``"cuda"``, ``"cuda:1"``, a GPU's number, a CuPy or torch device, or a list with one
        of those for each rank. Entries may repeat. The default is the first GPU if there is one, else the CPU.
    :param precision: ``"tf32"``, ``"fp16"`` or ``"bf16"`` for convolutions and matrix products. The default keeps the
        model's own types, as inputs and outputs always do.
    :param shapes: Fixes open dimensions, as ``{input name: shape}``. None in a shape leaves that dimension open.
    :param passes: A function that takes the list of default passes and gives the ones to run.
    :param timeout: The seconds that a rank may wait for another before the call fails.
    :param progress: Whether to show the steps on standard error. The default shows them on a terminal only.
    :return: A :class:`Program` for a model, and an :class:`SdfgProgram` for a DaCe program.
    :raises shoal.Error: If the model or an argument cannot be used, or the machine lacks a tool or a device.
    """
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not timeout > 0:
        raise InputError(f"`timeout` must be a positive number of seconds, not {timeout!r}.")
    if isinstance(source, dace.SDFG | DaceProgram):
        for name, value in {"precision": precision, "shapes": shapes, "passes": passes}.items():
            if value is not None:
                raise InputError(f"`{name}` is for ONNX models. Transform or specialize the SDFG itself instead.")
        with reporting(progress) as report:
            return SdfgProgram(source, _devices.parse(devices), timeout, report)
    ranks = _devices.parse(devices)
    builder = builder_for(source, ranks, precision=precision, shapes=shapes, passes=passes)

    def build(values: Mapping[str, np.ndarray], overridden: frozenset[str]) -> CompiledModel:
        with reporting(progress) as report:
            return started(builder.folder(values, overridden, report), ranks, timeout)

    return Program(build, ranks)


def builder_for(
    source: Any,
    ranks: Sequence[Device],
    *,
    precision: str | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    passes: Callable[[list[Pass]], Sequence[Pass]] | None = None,
) -> ModelBuilder | SpreadBuilder:
    """What builds a model for ``ranks``. It never uses the devices, so they need not exist."""
    if not isinstance(source, Model) and not loading.is_source(source):
        raise InputError(f"Cannot compile a {type(source).__name__}. Give an ONNX model, its path, or an SDFG.")
    if shapes is not None and (isinstance(source, Model) or not isinstance(shapes, Mapping)):
        raise InputError("`shapes` must be a dict by input name. For an imported model, give it to import_onnx.")
    if passes is not None and not callable(passes):
        raise InputError("`passes` must be a function that takes the list of default passes and gives the ones to run.")
    device = min(ranks, key=lambda device: device.is_gpu)  # what suits a CPU runs on a GPU too
    source = source if isinstance(source, Model) else loading.frozen(source)
    builder = ModelBuilder(source, device.architecture(), precision, shapes and dict(shapes), passes)
    return SpreadBuilder(builder, ranks) if len(ranks) > 1 else builder


def started(folder: Path, ranks: Sequence[Device], timeout: float) -> CompiledModel:
    """The build in ``folder``, ready to run."""
    return SpreadModel(folder, ranks, timeout) if len(ranks) > 1 else CompiledModel(folder, ranks[0])
