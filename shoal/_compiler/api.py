"""``shoal.compile``."""

import dataclasses
import functools
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import dace
import numpy as np
from dace.frontend.python.parser import DaceProgram
from dace.transformation.pass_pipeline import Pass

from libnodes.errors import InputError
from sdfg_frontend import Model
from sdfg_frontend.model import Port, Signature
from sdfg_frontend.reading import loading
from shoal._compiler.model_builder import ModelBuilder
from shoal._compiler.parallel import Parallel, hardware_of
from shoal._compiler.progress import reporting, silent
from shoal._compiler.recipe import Recipe
from shoal._compiler.spread_builder import SpreadBuilder
from shoal._runtime.compiled_model import CompiledModel
from shoal._runtime.devices import Device, parse_devices
from shoal._runtime.program import Builder, Form, Program
from shoal._runtime.sdfg_program import SdfgProgram
from shoal._runtime.spread_model import SpreadModel
from transforms.sharding import Hardware, Plan


def compile(
    source: Any,
    *,
    devices: Any = None,
    parallel: str | Plan = "auto",
    precision: str | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    passes: Callable[[list[Pass]], Sequence[Pass]] | None = None,
    memory_limit: int | None = None,
    annotations: Mapping[str, Mapping[str, int]] | None = None,
    recipe: str | os.PathLike | None = None,
    timeout: float = 300.0,
    progress: bool | None = None,
) -> Any:
    """Compiles a model or a DaCe program to native code, or takes it from the cache.

    :param source: The path of an ONNX file, its bytes, an ``onnx.ModelProto``, what ``import_onnx`` returned, a
        ``dace.SDFG`` or a ``@dace.program``. It is not changed.
    :param devices: ``"cpu"``, ``"cuda"``, ``"cuda:1"``, a GPU's number, a CuPy or torch device, or a list with one
        of those for each rank. Entries may repeat. The default is the first GPU if there is one, else the CPU.
    :param parallel: How a model is spread over several devices: ``"auto"``, ``"data"``, ``"tensor"``, ``"spatial"``,
        ``"pipeline"``, ``"annotated"``, or a :class:`Plan`.
    :param precision: ``"tf32"``, ``"fp16"`` or ``"bf16"`` for convolutions and matrix products. The default keeps the
        model's own types, as inputs and outputs always do.
    :param shapes: Fixes open dimensions, as ``{input name: shape}``. None in a shape leaves that dimension open.
    :param passes: A function that takes the list of default passes and gives the ones to run.
    :param memory_limit: The bytes of weights and tensors that each device may hold, at the sizes that the plan assumes.
    :param annotations: For ``"annotated"``: ``{"rank": n}`` or ``{"axis": n}`` by the name of a node or tensor. The
        default is the model's own multi-device annotations.
    :param recipe: The file of choices that ``shoal tune`` wrote.
    :param timeout: The seconds that a rank may wait for another before the call fails.
    :param progress: Whether to show the steps on standard error. The default shows them on a terminal only.
    :return: A :class:`Program` for a model, and an :class:`SdfgProgram` for a DaCe program.
    :raises shoal.Error: If the model or an argument cannot be used, or the machine lacks a tool or a device.
    """
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not timeout > 0:
        raise InputError(f"`timeout` must be a positive number of seconds, not {timeout!r}.")
    options = Parallel(parallel, memory_limit, annotations)
    if isinstance(source, dace.SDFG | DaceProgram):
        given = vars(options) | {"parallel": None if parallel == "auto" else parallel}
        for name, value in (given | {"precision": precision, "shapes": shapes, "passes": passes}).items():
            if value is not None:
                raise InputError(f"`{name}` is for ONNX models. Transform or specialize the SDFG itself instead.")
        with reporting(progress) as report:
            return SdfgProgram(source, parse_devices(devices), timeout, report, Recipe.read(recipe or Recipe()))
    ranks = parse_devices(devices)
    builder = builder_for(
        source, ranks, precision=precision, shapes=shapes, passes=passes, options=options, recipe=recipe
    )

    def build(
        builder: ModelBuilder | SpreadBuilder, values: Mapping[str, np.ndarray], overridden: frozenset[str]
    ) -> CompiledModel:
        with reporting(progress) as report:
            if isinstance(builder, ModelBuilder) and (memory_limit is not None or isinstance(parallel, Plan)):
                options.planned(builder, hardware_of(ranks), report, values, overridden)  # raises if it does not fit
            return started(builder.folder(values, overridden, report), ranks, timeout)

    def untie(form: Form, inputs: Mapping[str, Port]) -> tuple[Signature, Builder]:
        single = builder if isinstance(builder, ModelBuilder) else builder.single
        single = single.untied(form.untied, inputs)
        loose = single if isinstance(builder, ModelBuilder) else dataclasses.replace(builder, single=single)
        return single.signature(form.overridden), functools.partial(build, loose)

    # An imported model has its symbols already, and a plan fits one graph.
    is_settled = isinstance(source, Model) or isinstance(parallel, Plan)
    return Program(functools.partial(build, builder), ranks, None if is_settled else untie)


def plan(
    source: Any,
    *,
    devices: Any = None,
    parallel: str = "auto",
    precision: str | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    passes: Callable[[list[Pass]], Sequence[Pass]] | None = None,
    memory_limit: int | None = None,
    annotations: Mapping[str, Mapping[str, int]] | None = None,
) -> Plan:
    """The plan that :func:`compile` would follow with the same arguments. Nothing is compiled or started.

    ``devices`` may also be a :class:`Hardware` that is not here, such as ``Hardware.h100(64, nodes=8)``.

    :raises shoal.Error: If the model cannot be used, the strategy does not apply to it, or nothing fits.
    """
    if isinstance(devices, Hardware):
        machine, architecture = devices, "90" if devices.on_gpu else None
    else:
        ranks = parse_devices(devices)
        machine, architecture = hardware_of(ranks), min(ranks, key=lambda device: device.is_gpu).architecture()
    builder = _builder(source, architecture, precision, shapes, passes)
    if (found := Parallel(parallel, memory_limit, annotations).planned(builder, machine, silent)[1]) is None:
        raise InputError("The model has multi-device maps already, so there is nothing to plan. Compile it as it is.")
    return found


def builder_for(
    source: Any,
    ranks: Sequence[Device],
    *,
    precision: str | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    passes: Callable[[list[Pass]], Sequence[Pass]] | None = None,
    options: Parallel | None = None,
    recipe: Recipe | str | os.PathLike | None = None,
) -> ModelBuilder | SpreadBuilder:
    """What builds a model for ``ranks``. It never uses the devices, so they need not exist."""
    device = min(ranks, key=lambda device: device.is_gpu)  # what suits a CPU runs on a GPU too
    builder = _builder(source, device.architecture(), precision, shapes, passes)
    options = options or Parallel()
    if recipe is not None:
        chosen = Recipe.read(recipe)
        builder.passes = functools.partial(chosen.passes, then=passes)
        if chosen.parallel and options.parallel == "auto":
            options = dataclasses.replace(options, parallel=chosen.parallel)
    return SpreadBuilder(builder, ranks, options) if len(ranks) > 1 else builder


def _builder(source: Any, architecture: str | None, precision: str | None, shapes: Any, passes: Any) -> ModelBuilder:
    if not isinstance(source, Model) and not loading.is_source(source):
        raise InputError(f"Cannot compile a {type(source).__name__}. Give an ONNX model, its path, or an SDFG.")
    if shapes is not None and (isinstance(source, Model) or not isinstance(shapes, Mapping)):
        raise InputError("`shapes` must be a dict by input name. For an imported model, give it to import_onnx.")
    if passes is not None and not callable(passes):
        raise InputError("`passes` must be a function that takes the list of default passes and gives the ones to run.")
    source = source if isinstance(source, Model) else loading.frozen(source)
    return ModelBuilder(source, architecture, precision, shapes and dict(shapes), passes)


def started(folder: Path, ranks: Sequence[Device], timeout: float) -> CompiledModel:
    """The build in ``folder``, ready to run."""
    return SpreadModel(folder, ranks, timeout) if len(ranks) > 1 else CompiledModel(folder, ranks[0])
