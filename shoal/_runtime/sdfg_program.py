"""A DaCe program, compiled for one device or several."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import dace
from dace.frontend.python.parser import DaceProgram
from dace.sdfg.validation import InvalidSDFGError

from libnodes.build.settings import dace_settings
from libnodes.collectives import RANKS
from libnodes.errors import InputError
from libnodes.formulas import sizes
from shoal._compiler.progress import Report
from shoal._compiler.recipe import Recipe
from shoal._runtime import ranks
from shoal._runtime.devices import Device
from shoal._runtime.fork import CallLock
from shoal._runtime.parameters import Parameters
from shoal._runtime.ranks.call import Call, Executor, new_arrays
from shoal._runtime.ranks.job import Job, build_job
from transforms import LowerMultidevice, PlanMemory
from transforms.dace_faults import names, repairs, typed_numbers
from transforms.dace_faults.reach import Reach
from transforms.multidevice import inference
from transforms.multidevice.schedule import multidevice_maps
from transforms.multidevice.windows import can_evaluate


class SdfgProgram:
    """A compiled SDFG or ``@dace.program``, as :func:`shoal.compile` gives it. Calls of several threads take turns.

    It is a context manager that calls :meth:`close`.
    """

    def __init__(
        self, source: dace.SDFG | DaceProgram, devices: Sequence[Device], timeout: float, report: Report, recipe: Recipe
    ) -> None:
        self._lock, self._source = CallLock(devices), source if isinstance(source, DaceProgram) else None
        with dace_settings(), typed_numbers.sortable():
            report("Reading the program")
            sdfg = _graph_of(source)
            recipe.apply(sdfg)
            if len(devices) > 1 and not multidevice_maps(sdfg):
                raise InputError(
                    f"{sdfg.name} has no GPU_Multidevice map, so it cannot use {len(devices)} devices. Apply "
                    "transforms.GPUMultiTransformMap to it; GPUMultiTransformMap.explain(sdfg) says where that works."
                )
            self._parameters = Parameters(copy.deepcopy(sdfg), len(devices))
            reach, self._renamed = Reach(sdfg), names.make_safe(sdfg)
            place = functools.partial(_place, is_spread=bool(multidevice_maps(sdfg)))
            lowered = LowerMultidevice(len(devices), any(device.is_gpu for device in devices)).lower(sdfg)
            self._job, self._sdfg = build_job(sdfg, lowered, devices, place, report)
        self._job.check_maps({RANKS.name: len(devices)})
        self._call = functools.lru_cache(64)(
            functools.partial(_checked_call, self._parameters, reach, self._renamed, self._job)
        )
        report("Starting the ranks")
        self._executor: Executor | None = ranks.launch(self._job, devices, timeout)

    @property
    def sdfg(self) -> dace.SDFG:
        """The graph that each rank runs, with its collectives. Changing it does not change the program."""
        return self._sdfg

    @property
    def bytes_sent(self) -> list[int]:
        """The bytes that each rank gave to messages and collectives in the last call."""
        with self._lock:
            return self._open().bytes_sent

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the program to its end, writing to its arrays in place, and gives what it returns.

        Arrays are NumPy's, or anything with DLPack or ``__cuda_array_interface__``, and may have any strides. A symbol
        that the shape of an array shows may be left out.

        :raises shoal.Error: If an argument's name, type or shape is wrong, or a rank fails or times out.
        """
        parameters = self._parameters
        if args:
            kwargs = self._named(args, kwargs)
        if self._source is not None:
            kwargs = self._implied() | kwargs
        key, arrays, values = parameters.check(kwargs)
        call = self._call(key)
        if parameters.returned:
            arrays |= new_arrays(call, parameters.returned, arrays)
        given = (_under(self._renamed, arrays), _under(self._renamed, values)) if self._renamed else (arrays, values)
        with self._lock:
            self._open().run(call, *given)
        if parameters.returned in ([], ["__return"]):
            return arrays.get("__return")
        return tuple(arrays[name] for name in parameters.returned)

    def _named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        names = self._parameters.positional
        if len(args) > len(names):
            raise InputError(f"The program takes {names} by position, but got {len(args)} values. Name the others.")
        if twice := kwargs.keys() & names[: len(args)]:
            raise InputError(f"The argument {min(twice)!r} is given both by position and by name.")
        return dict(zip(names, args, strict=False)) | kwargs

    def _implied(self) -> dict[str, Any]:
        """The default arguments of a ``@dace.program``, and the arrays that it takes from around it."""
        assert self._source is not None
        found = self._source.default_args | self._source.__sdfg_closure__()
        return {n: v for n, v in found.items() if n in self._parameters.arrays or n in self._parameters.scalars}

    def _open(self) -> Executor:
        if self._executor is None:
            raise InputError("The program is closed. Compile it again; the cache makes that quick.")
        return self._executor

    def close(self) -> None:
        """Ends the ranks and frees the program's memory."""
        if self._lock.is_disowned:
            return
        with self._lock:
            if self._executor is not None:
                self._executor.close()
            self._executor = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _graph_of(source: dace.SDFG | DaceProgram) -> dace.SDFG:
    sdfg = copy.deepcopy(source) if isinstance(source, dace.SDFG) else repairs.parse(source)
    try:
        repairs.repair(sdfg)
        sdfg.validate()
    except InvalidSDFGError as error:
        raise InputError(f"DaCe cannot use {source.name}: {error}") from error
    return sdfg


def _place(sdfg: dace.SDFG, on_gpu: bool, is_spread: bool) -> None:
    if not on_gpu:
        inference.place_on_cpu(sdfg)
    elif is_spread or not inference.uses_gpu(sdfg):  # a program that was tuned for the GPU stays as it is
        inference.place_on_gpu(sdfg)
    # The launcher can plan memory only if it can work out the sizes, and see every use of an array.
    descs = sdfg.arrays.values()
    is_plain = all(can_evaluate(desc.total_size) and not isinstance(desc, dace.data.Reference) for desc in descs)
    hidden = sizes.names(*(desc.total_size for desc in descs)) & {*sdfg.arrays, *sdfg.constants}
    if is_spread and is_plain and not hidden:
        PlanMemory().apply_pass(sdfg, {})


def _under(renamed: Mapping[str, str], values: Mapping[str, Any]) -> dict[str, Any]:
    return {renamed.get(name, name): value for name, value in values.items()}


def _checked_call(parameters: Parameters, reach: Reach, renamed: Mapping[str, str], job: Job, key: tuple) -> Call:
    call = parameters.call(key)
    reach.check(call.symbols)
    call = Call(*(_under(renamed, table) for table in (call.symbols, call.layouts, call.scalars)))
    job.check_maps(call.symbols)
    call.layouts.update(job.scratch_layouts(call.symbols))
    return call
