"""A DaCe program, compiled for one device or several."""

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import dace
import numpy as np
from dace.frontend.python.parser import DaceProgram

from libnodes.errors import InputError
from shoal._compiler import saved
from shoal._compiler.build import Build
from shoal._compiler.builder import Builder, transforming
from shoal._compiler.progress import Report
from shoal._compiler.recipe import Recipe
from shoal._compiler.sources import ProgramSource
from shoal._devices import Device
from shoal._runtime.call import Call
from shoal._runtime.fork import CallLock, Closing
from shoal._runtime.parameters import Parameters
from shoal._runtime.program_plan import ProgramPlan, complaint, plan_of
from shoal._runtime.ranks import launch
from shoal._runtime.sharded.array import Array
from shoal._runtime.sharded.placer import Placer
from shoal._runtime.sharded.sources import Source
from transforms.dace_faults.reach import Reach


class SdfgProgram(Closing):
    """A compiled SDFG or ``@dace.program``, as :func:`shoal.compile` gives it. Calls of several threads take turns.

    It is a context manager that calls :meth:`close`.
    """

    def __init__(
        self,
        source: dace.SDFG | DaceProgram | saved.Saved,
        devices: Sequence[Device],
        timeout: float,
        report: Report,
        recipe: Recipe,
        passes: Callable | None = None,
    ) -> None:
        self._lock, self._devices = CallLock(devices), devices
        self._source = source if isinstance(source, DaceProgram) else None
        with transforming():
            report("Reading the program")
            own = source.unpack(devices) if isinstance(source, saved.Saved) else ProgramSource(source)
            sdfg = dace.SDFG.from_json(own.interface["sdfg"]) if isinstance(own, Build) else own.sdfg
            self._parameters, reach = Parameters(sdfg, len(devices)), Reach(sdfg)
        stored = source.defaults if isinstance(source, saved.Saved) else {}
        self._defaults = {n: np.frombuffer(bytes.fromhex(v), self._parameters.scalars[n])[0] for n, v in stored.items()}
        builder = Builder(devices, passes=passes, recipe=recipe)
        self._build = own if isinstance(own, Build) else builder.build(own, report)
        self._renamed = self._build.interface["renamed"]
        self._call = functools.lru_cache(64)(functools.partial(_checked_call, self._parameters, reach, self._build))
        self._last: Call | None = None
        if found := complaint(self._build):
            warnings.warn(found, stacklevel=3)
        report("Starting the ranks")
        self._executor = launch(self._build, devices, timeout)
        self._placer = Placer(self._build, devices, self._executor)

    @property
    def sdfg(self) -> dace.SDFG:
        """The graph that each rank runs, with its collectives. Changing it does not change the program."""
        return self._build.sdfg

    @property
    def bytes_sent(self) -> list[int]:
        """The bytes that each rank gave to messages and collectives in the last call."""
        with self._lock:
            return list(self._executor.bytes_sent)

    @property
    def plan(self) -> ProgramPlan | None:
        """What is split and what runs whole, with each array's bytes in the last call. None on one device."""
        if len(self._devices) == 1:
            return None
        with self._lock:
            return plan_of(self._build, self._last.symbols if self._last else None, self._executor.sent_by_array())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the program to its end, writing to its arrays in place, and gives what it returns.

        Arrays are NumPy's, or anything with DLPack or ``__cuda_array_interface__``, and may have any strides. A symbol
        that the shape of an array shows may be left out. If an argument is an :class:`Array`, so is each result of more
        than one element.

        :raises shoal.Error: If an argument's name, type or shape is wrong, or a rank fails or times out.
        """
        parameters = self._parameters
        if args:
            kwargs = self._named(args, kwargs)
        if self._source is not None or self._defaults:
            kwargs = self._implied() | kwargs
        key, arrays, values = parameters.check(kwargs)
        call = self._call(key)
        with self._lock:
            if parameters.returned:
                arrays |= self._placer.results(call, parameters.returned, arrays)
            renamed, self._last = self._renamed, call
            self._placer.run(call, *(_under(renamed, arrays), _under(renamed, values)) if renamed else (arrays, values))
        if parameters.returned in ([], ["__return"]):
            return arrays.get("__return")
        return tuple(arrays[name] for name in parameters.returned)

    def put(self, name: str, values: Any, /, **symbols: int) -> Array:
        """Makes an :class:`Array` on the ranks, laid out as the argument ``name`` is.

        :param values: An array, the path of an .npy file, or a function that gives the elements at a tuple of slices.
            No process reads or asks for more than its ranks' parts, and those in pieces of some megabytes.
        :param symbols: Those of the array's shape, for a function.
        :raises shoal.Error: If the name, the shape or the type is wrong.
        """
        source = Source.of(name, values)
        layout, known = self._parameters.alone(name, source.shape, symbols)
        with self._lock:
            return self._placer.put(self._renamed.get(name, name), layout, _under(self._renamed, known), source)

    def _named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        names = self._parameters.positional
        if len(args) > len(names):
            raise InputError(f"The program takes {names} by position, but got {len(args)} values. Name the others.")
        if twice := kwargs.keys() & names[: len(args)]:
            raise InputError(f"The argument {min(twice)!r} is given both by position and by name.")
        return dict(zip(names, args, strict=False)) | kwargs

    def _implied(self) -> dict[str, Any]:
        """The default arguments of a ``@dace.program``, and the arrays that it takes from around it."""
        if self._source is None:
            return self._defaults
        found = self._source.default_args | self._source.__sdfg_closure__()
        return {n: v for n, v in found.items() if n in self._parameters.arrays or n in self._parameters.scalars}

    def save(self, path: str | os.PathLike) -> None:
        """Writes the code and the default arguments into one file, for :func:`shoal.load`.

        :raises shoal.Error: If the file cannot be written, or the program has an array that is no argument.
        """
        implied, types = self._implied(), self._parameters.scalars
        if arrays := sorted(implied.keys() - types.keys()):
            raise InputError(
                f"The program takes the array {arrays[0].removeprefix('__g_')!r} from around it, which a file cannot "
                "hold. Make it an argument without a default."
            )
        defaults = {name: np.array(value, types[name]).tobytes().hex() for name, value in implied.items()}
        saved.write(Path(path), self._build, self._devices, defaults)

    def _release(self) -> None:
        self._placer.close()


def _under(renamed: Mapping[str, str], values: Mapping[str, Any]) -> dict[str, Any]:
    return {renamed.get(name, name): value for name, value in values.items()}


def _checked_call(parameters: Parameters, reach: Reach, build: Build, key: tuple) -> Call:
    call, renamed = parameters.call(key), build.interface["renamed"]
    reach.check(call.symbols)
    symbols, layouts, scalars = (_under(renamed, table) for table in (call.symbols, call.layouts, call.scalars))
    return Call.of(build, symbols, layouts, scalars=scalars)
