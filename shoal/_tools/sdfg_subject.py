"""A DaCe program in a file, with its arguments: what the commands run, check, time and tune."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import dace
import numpy as np
from dace.sdfg import nodes

import shoal
from libnodes.build import cache
from libnodes.collectives import RANKS
from libnodes.errors import InputError
from libnodes.formulas import dtypes, sizes
from shoal._compiler import saved
from shoal._compiler.builder import transforming
from shoal._compiler.recipe import Recipe, optional_passes
from shoal._devices import parse_devices
from shoal._tools import inputs, program_checks
from shoal._tools.checking import Verdict
from shoal._tools.subjects import Built, Change, setting
from transforms.multidevice.schedule import multidevice_maps
from transforms.placement.choices import ScheduleMaps, named_maps


def is_sdfg(path: Path) -> bool:
    return path.suffix in (".sdfg", ".sdfgz")


def read_sdfg(path: Path) -> dace.SDFG:
    try:
        with transforming():
            return dace.SDFG.from_file(str(path))
    except Exception as error:  # DaCe reports a malformed file with many kinds of exception
        raise InputError(f"Cannot read the SDFG '{path}': {error}. Write it with sdfg.save().") from error


class SdfgSubject:
    """``path`` is an SDFG, or a saved program, which has the ``signature`` of the graph that it was made from."""

    precision: str | None = None

    def __init__(self, path: Path, devices: str | None, signature: Mapping[str, Any] | None = None) -> None:
        self.path, self._devices = path, devices
        with transforming():
            self.sdfg = dace.SDFG.from_json(signature) if signature else read_sdfg(path)
        names = [name for name, _ in saved.Saved.open(path).devices] if signature and devices is None else devices
        self.ranks = parse_devices(names)
        self._values: dict[str, Any] = {}
        self._arrays: dict[str, np.ndarray] = {}

    def take(self, symbols: Sequence[str], sources: Sequence[str], seed: int | None) -> None:
        """Reads the arguments. With a ``seed``, the arrays that no source has are random."""
        arguments = self.sdfg.arglist()
        arrays = {n: d for n, d in arguments.items() if isinstance(d, dace.data.Array) and not n.startswith("__return")}
        found, rng = inputs.read(sources, arrays), np.random.default_rng(seed)
        self._arrays = {name: array for name, array in found.items() if name in arrays or array.ndim}
        self._values = {name: found[name].item() for name in found.keys() - self._arrays.keys()}
        self._values |= dict(map(_assignment, symbols))
        known = {RANKS.name: len(self.ranks)}
        for name in self._arrays.keys() & arrays.keys():
            known |= {str(size): extent for size, extent in zip(arrays[name].shape, found[name].shape, strict=False)}
        known |= self._values
        for name in sorted(arrays.keys() - self._arrays.keys()):
            if seed is None:
                raise InputError(f"The argument {name!r} is missing. Give it with --input, or use --random.")
            if missing := sizes.names(*arrays[name].shape) - known.keys():
                raise InputError(
                    f"The size of {name!r} depends on {min(missing)}. Give it, as in --symbol {min(missing)}=1024."
                )
            shape = [int(sizes.evaluate(size, known)) for size in arrays[name].shape]
            self._arrays[name] = inputs.random_array(rng, shape, dtypes.from_dace(arrays[name].dtype))

    def compile(self, **options: Any) -> shoal.SdfgProgram:
        if not is_sdfg(self.path):
            return shoal.load(self.path, devices=self._devices)
        options.setdefault("devices", list(map(str, self.ranks)))
        return shoal.compile(self.sdfg, **options)

    def caller(self, program: shoal.SdfgProgram, from_host: bool = False) -> Callable[[], object]:
        """Each call goes on from the arrays that the last one left."""
        arrays = inputs.on_device(self._arrays, parse_devices("cpu")[0] if from_host else self.ranks[0])
        return functools.partial(program, **arrays, **self._values)

    def arguments(self) -> dict[str, Any]:
        return self._arrays | self._values

    def symbols(self, program: shoal.SdfgProgram) -> Mapping[str, int]:
        assert program._last
        return program._build.lowered.symbols_of(0, len(self.ranks), program._last.symbols)

    def results(self, program: shoal.SdfgProgram) -> dict[str, np.ndarray]:
        return program_checks.results(program, self.arguments())

    def forms(self) -> dict[str, str]:
        return inputs.forms(self._arrays)

    def check(self, reference: str, limit: float | None, recipe: Path | None) -> Verdict:
        """Compares with a NumPy function, with saved results, or with the program as it is written, on a CPU."""

        def found_with(**options: Any) -> dict[str, np.ndarray]:
            with self.compile(progress=False, **options) as program:
                return self.results(program)

        function = program_checks.function_in(reference)
        if reference != "numpy" and not function and not Path(reference).exists():
            raise InputError(f"An SDFG has no reference {reference!r}. Give an .npz file or FILE.py:FUNCTION, or none.")
        results, plain = found_with(recipe=recipe), Recipe(skip=optional_passes())
        if function:
            return program_checks.against_function(results, function, self.arguments(), limit)
        # A program with collectives gives other results on another number of ranks.
        cpus = ["cpu"] * (len(self.ranks) if multidevice_maps(self.sdfg) else 1)
        expected = found_with(recipe=plain, devices=cpus) if reference == "numpy" else inputs.read([reference], results)
        return program_checks.compared(results, expected, self.arguments(), limit)

    def identity(self) -> str:
        shapes = {name: array.shape for name, array in self._arrays.items()}
        return cache.key(hashlib.sha256(self.path.read_bytes()).hexdigest(), self.ranks, self._values, shapes)

    @contextlib.contextmanager
    def built(self, recipe: Recipe) -> Iterator[Built]:
        with self.compile(recipe=recipe, progress=False) as program:
            arrays = program.plan.arrays if program.plan else {}
            dims = {name: found.dim for name, found in arrays.items() if found.dim is not None}
            yield Built(self.caller(program), functools.partial(self.results, program), program.sdfg, dims)

    def changes(self, recipe: Recipe, built: Built) -> Iterator[Change]:
        for name in sorted(built.dims.keys() & self._arrays.keys(), key=lambda name: (-self._arrays[name].size, name)):
            for dim in (*(dim for dim in range(self._arrays[name].ndim) if dim != built.dims[name]), None):
                yield f"{name}: {'whole' if dim is None else f'split in dimension {dim}'}", setting("split", name, dim)
        if not recipe.maps:
            yield "fuse maps", lambda recipe: dataclasses.replace(recipe, fuse_maps=True)
        ScheduleMaps({}, recipe.fuse_maps).apply_pass(sdfg := copy.deepcopy(self.sdfg), {})
        for name, (entry, _) in named_maps(sdfg).items():
            for key, value in self._schedules(entry):

                def change(recipe: Recipe, name: str = name, choice: dict = {key: value}) -> Recipe:  # noqa: B006
                    return setting("maps", name, recipe.maps.get(name, {}) | choice)(recipe)

                yield f"{name}: {key} {value}", change

    def _schedules(self, entry: nodes.MapEntry) -> Iterator[tuple[str, Any]]:
        params = list(entry.map.params)
        for inner in params[:-1]:
            yield "order", [*(name for name in params if name != inner), inner]
        if self.ranks[0].is_gpu:
            blocks = [[64, 1, 1], [256, 1, 1], [1024, 1, 1], *[[32, 8, 1], [16, 16, 1]] * (len(params) > 1)]
            yield from (("block", block) for block in blocks)
        else:
            yield "schedule", "CPU_Multicore" if entry.schedule == dace.ScheduleType.Sequential else "Sequential"
            yield from (("tile", [size] * len(params)) for size in (16, 64) if len(params) > 1)


def _assignment(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return name, kind(value)
    raise InputError(f"Cannot read --symbol {text!r}. Write it as NAME=1024.")
