"""``shoal.compile``."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from dace.transformation.pass_pipeline import Pass

from libnodes.errors import InputError
from sdfg_frontend import Model, loading
from shoal import _devices
from shoal._compiled_model import CompiledModel
from shoal._model_builder import ModelBuilder
from shoal._program import Program
from shoal._progress import reporting


def compile(
    source: Any,
    *,
    devices: Any = None,
    precision: str | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    passes: Callable[[list[Pass]], Sequence[Pass]] | None = None,
    progress: bool | None = None,
) -> Program:
    """Compiles a model to native code, or takes it from the cache.

    :param source: The path of an ONNX file, its bytes, an ``onnx.ModelProto``, or what ``import_onnx`` returned.
        It is not changed.
    :param devices: ``"cpu"``, ``"cuda"``, ``"cuda:1"``, a GPU's number, or a CuPy or torch device. The default is the
        first GPU if there is one, else the CPU.
    :param precision: ``"tf32"``, ``"fp16"`` or ``"bf16"`` for convolutions and matrix products. The default keeps the
        model's own types, as inputs and outputs always do.
    :param shapes: Fixes open dimensions, as ``{input name: shape}``. None in a shape leaves that dimension open.
    :param passes: A function that takes the list of default passes and gives the ones to run.
    :param progress: Whether to show the steps on standard error. The default shows them on a terminal only.
    :raises shoal.Error: If the model or an argument cannot be used, or the machine lacks a tool or a device.
    """
    if not isinstance(source, Model) and not loading.is_source(source):
        raise InputError(f"Cannot compile a {type(source).__name__}. Give an ONNX model, or the path of one.")
    if shapes is not None and (isinstance(source, Model) or not isinstance(shapes, Mapping)):
        raise InputError("`shapes` must be a dict by input name. For an imported model, give it to import_onnx.")
    if passes is not None and not callable(passes):
        raise InputError("`passes` must be a function that takes the list of default passes and gives the ones to run.")
    device, *others = _devices.parse(devices)
    if others:
        raise InputError("A model runs on one device. Name just one.")
    source = source if isinstance(source, Model) else loading.frozen(source)
    builder = ModelBuilder(source, device.architecture(), precision, shapes and dict(shapes), passes)

    def build(values: Mapping[str, np.ndarray], overridden: frozenset[str]) -> CompiledModel:
        with reporting(progress) as report:
            return CompiledModel(builder.folder(values, overridden, report), device)

    return Program(build)
