"""``shoal.compile`` and ``shoal.plan``."""

import dataclasses
import functools
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, Unpack, overload

import dace
import numpy as np
from dace.frontend.python.parser import DaceProgram
from dace.transformation.pass_pipeline import Pass

from libnodes.errors import InputError
from sdfg_frontend import Model
from sdfg_frontend.model import Port, Signature
from sdfg_frontend.reading.loading import Source
from shoal._compiler.builder import Builder
from shoal._compiler.parallel import Parallel, hardware_of
from shoal._compiler.progress import reporting
from shoal._compiler.recipe import Recipe
from shoal._compiler.sources import ModelSource
from shoal._devices import Device, parse_devices, with_threads
from shoal._job import local_seats
from shoal._runtime.loaded_model import LoadedModel
from shoal._runtime.program import Form, Loader, Program
from shoal._runtime.sdfg_program import SdfgProgram
from transforms.sharding import Hardware, Plan


class _Options(TypedDict, total=False):
    devices: Any
    threads: int | None
    passes: Callable[[list[Pass]], Sequence[Pass]] | None
    recipe: str | os.PathLike | None
    timeout: float
    progress: bool | None


class _ModelOptions(_Options, total=False):
    parallel: str | Plan
    precision: str | None
    shapes: Mapping[str, Sequence[int | None]] | None
    memory_limit: int | None
    annotations: Mapping[str, Mapping[str, int]] | None
    carry: bool | Mapping[str, str] | None


@overload
def compile(source: Source | Model, **options: Unpack[_ModelOptions]) -> Program: ...
@overload
def compile(source: dace.SDFG | DaceProgram, **options: Unpack[_Options]) -> SdfgProgram: ...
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
    carry: bool | Mapping[str, str] | None = None,
    threads: int | None = None,
) -> Program | SdfgProgram:
    """Compiles a model or a DaCe program to native code, or takes it from the cache.

    :param source: The path of an ONNX file, its bytes, an ``onnx.ModelProto``, what ``import_onnx`` returned, a
        ``dace.SDFG`` or a ``@dace.program``. It is not changed.
    :param devices: ``"cpu"``, ``"cuda"``, ``"cuda:1"``, a GPU's number, a CuPy or torch device, or a list with one
        of those for each rank. Entries may repeat. The default is the first GPU if there is one, else the CPU.
    :param parallel: How a model is sharded over several devices: ``"auto"``, ``"data"``, ``"tensor"``, ``"spatial"``,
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
    :param carry: For :meth:`Program.session`, the input that each output becomes in the next call. True pairs them by
        name, as ``present.0.key`` with ``past_key_values.0.key``.
    :param threads: How many threads each CPU rank uses. By default the ranks share out the cores.
    :return: A :class:`Program` for a model, and an :class:`SdfgProgram` for a DaCe program.
    :raises shoal.Error: If the model or an argument cannot be used, or the machine lacks a tool or a device.
    """
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not timeout > 0:
        raise InputError(f"`timeout` must be a positive number of seconds, not {timeout!r}.")
    options = Parallel(parallel, memory_limit, annotations)
    chosen, ranks = Recipe.read(recipe), with_threads(parse_devices(devices), threads)
    if isinstance(source, dace.SDFG | DaceProgram):
        given = vars(options) | {"parallel": chosen.parallel or None if parallel == "auto" else parallel}
        for name, value in (given | {"precision": precision, "shapes": shapes, "carry": carry or None}).items():
            if value is not None:
                raise InputError(f"`{name}` is for ONNX models. Transform or specialize the SDFG itself instead.")
        with reporting(progress) as report:
            return SdfgProgram(source, ranks, timeout, report, chosen, passes)
    builder = Builder(ranks, precision, options, passes, chosen)
    model = ModelSource.of(source, shapes, None if carry is False else carry)

    def start(model: ModelSource, values: Mapping[str, np.ndarray], override: frozenset[str]) -> LoadedModel:
        with reporting(progress) as report:
            build = builder.build(dataclasses.replace(model, values=values, override=override), report)
            return LoadedModel(build, builder.devices, timeout)

    def untie(form: Form, inputs: Mapping[str, Port]) -> tuple[Signature, Loader]:
        loose = dataclasses.replace(model.untied(form.untied, inputs), override=form.overridden)
        return loose.signature(), functools.partial(start, loose)

    # An imported model has its symbols already, and a plan fits one graph.
    is_settled = isinstance(source, Model) or isinstance(parallel, Plan)
    return Program(functools.partial(start, model), builder.devices, None if is_settled else untie, carry)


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
        machine, ranks = devices, [Device(0, "90") if devices.on_gpu else Device()] * len(devices.processors)
    else:
        ranks = parse_devices(devices)
        machine = hardware_of(ranks, local_seats(ranks))
    builder = Builder(ranks, precision, Parallel(parallel, memory_limit, annotations), passes, hardware=machine)
    if (found := builder.plan(ModelSource.of(source, shapes))) is None:
        raise InputError("The model has multi-device maps already, so there is nothing to plan. Compile it as it is.")
    return found
