"""A model or an SDFG with its inputs: something that can be built in different ways and run."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import dace
import numpy as np
from dace.sdfg import nodes

import shoal
from libnodes import Operator
from libnodes.build import cache
from libnodes.errors import InputError
from libnodes.formulas import dtypes, sizes
from sdfg_frontend.reading import loading
from shoal._compiler.pipeline import default_passes
from shoal._compiler.recipe import Recipe, optional_passes
from shoal._compiler.sources import Unit
from shoal._devices import parse_devices
from shoal._runtime.arrays import on_host
from shoal._tools import inputs
from transforms.placement.choices import ScheduleMaps, named_maps

#: A change in words, and what it makes of a recipe.
Change = tuple[str, Callable[[Recipe], Recipe]]
#: How many of the nodes with the most work get choices of their own.
_LARGEST_NODES = 8


@dataclasses.dataclass(frozen=True)
class Built:
    """``call`` is what is timed, and ``results`` gives NumPy arrays from the original inputs."""

    call: Callable[[], object]
    results: Callable[[], dict[str, np.ndarray]]
    sdfg: dace.SDFG


class Subject(Protocol):
    precision: str | None

    def identity(self) -> str:
        """Differs whenever earlier timings would no longer hold."""

    def built(self, recipe: Recipe) -> contextlib.AbstractContextManager[Built]: ...

    def changes(self, recipe: Recipe, built: Built) -> Iterator[Change]:
        """What is worth trying, from ``recipe`` and its build, the likeliest first."""


def _setting(field: str, key: str, value: Any) -> Callable[[Recipe], Recipe]:
    return lambda recipe: dataclasses.replace(recipe, **{field: getattr(recipe, field) | {key: value}})


class OnnxSubject:
    def __init__(self, path: Path, sources: Sequence[str], seed: int, options: Mapping[str, Any]) -> None:
        """``options`` are arguments of ``shoal.compile``."""
        self.path, self.ranks = path, parse_devices(options["devices"])
        self._options = {name: options[name] for name in ("parallel", "precision", "shapes")}
        self.precision, self.shapes = options["precision"], options["shapes"]
        self._sources, self._seed = sources, seed
        self._inputs: dict[str, Any] | None = None

    def compile(self, **options: Any) -> shoal.Program:
        devices = list(map(str, self.ranks))
        return shoal.compile(self.path, devices=devices, **self._options, **options)

    def inputs_for(self, program: shoal.Program) -> dict[str, Any]:
        if self._inputs is None:
            given = inputs.completed(
                inputs.read(self._sources, program.inputs), program.inputs, self.shapes, self._seed
            )
            self._inputs = inputs.on_device(given, self.ranks[0])
        return self._inputs

    def identity(self) -> str:
        shapes = {name: array.shape for name, array in (self._inputs or {}).items()}
        return cache.key(loading.fingerprint(self.path), self.ranks, self._options, shapes)

    @contextlib.contextmanager
    def built(self, recipe: Recipe) -> Iterator[Built]:
        with self.compile(recipe=recipe, progress=False) as program:
            call = functools.partial(program.run, self.inputs_for(program))
            call()
            yield Built(call, lambda: {name: on_host(array) for name, array in call().items()}, program.sdfg)

    def changes(self, recipe: Recipe, built: Built) -> Iterator[Change]:
        found = [(node, state) for node, state in built.sdfg.all_nodes_recursive() if isinstance(node, Operator)]

        def others(node: Operator, state: dace.SDFGState) -> list[str]:
            usable = [name for name in node.implementations if node.obstacle(state, name) is None]
            # Plain loops are no match for a library's products, and can take minutes to show it.
            slow = ("maps", "pure") if hasattr(node, "activation") else ("maps",)
            return [name for name in usable if name not in (node.implementation, *slow)]

        def work(pair: tuple[Operator, dace.SDFGState]) -> int:
            flops = pair[0].space(pair[1]).volume
            return int(sizes.evaluate(flops, dict.fromkeys(sizes.names(flops), 8)))

        for name in ("data", "tensor", "spatial", "pipeline") if len(self.ranks) > 1 else ():
            if self._options["parallel"] == "auto":
                yield f"parallel: {name}", functools.partial(dataclasses.replace, parallel=name)
        for kind, name in dict.fromkeys((type(n).__name__, name) for n, state in found for name in others(n, state)):
            yield f"{kind}: {name}", _setting("expansions", kind, name)
        default = default_passes(Unit(built.sdfg), self.ranks, self.ranks[0].is_gpu, self.precision)
        for name in filter(optional_passes().__contains__, (type(step).__name__ for step in default)):
            yield f"skip {name}", lambda recipe, name=name: dataclasses.replace(recipe, skip=[*recipe.skip, name])  # type: ignore[misc]
        generated = Counter(type(n).__name__ for n, state in found if n.implementation == "pure" and n.on_gpu(state))
        for kind, size in itertools.product(generated, (128, 512)):
            yield f"{kind}: blocks of {size}", _setting("block_sizes", kind, size)
        for node, state in sorted(found, key=work, reverse=True)[:_LARGEST_NODES]:
            for name in others(node, state):
                yield f"{node.origin}: {name}", _setting("expansions", node.origin, name)


class SdfgSubject:
    precision: str | None = None

    def __init__(
        self, path: Path, devices: str | None, symbols: Sequence[str], sources: Sequence[str], seed: int
    ) -> None:
        self.path, self.ranks = path, parse_devices(devices)
        try:
            self.sdfg = dace.SDFG.from_file(str(path))
        except Exception as error:  # DaCe reports a malformed file with many kinds of exception
            raise InputError(f"Cannot read the SDFG '{path}': {error}. Write it with sdfg.save().") from error
        self._values = dict(map(_assignment, symbols))
        arguments = self.sdfg.arglist()
        arrays = {n: d for n, d in arguments.items() if isinstance(d, dace.data.Array) and not n.startswith("__return")}
        self._arrays, rng = inputs.read(sources, arrays), np.random.default_rng(seed)
        for name in sorted(arrays.keys() - self._arrays.keys()):
            if missing := sizes.names(*arrays[name].shape) - self._values.keys():
                raise InputError(
                    f"The size of {name!r} depends on {min(missing)}. Give it, as in --symbol {min(missing)}=1024."
                )
            shape = [int(sizes.evaluate(size, self._values)) for size in arrays[name].shape]
            self._arrays[name] = inputs.random_array(rng, shape, dtypes.from_dace(arrays[name].dtype))

    def identity(self) -> str:
        shapes = {name: array.shape for name, array in self._arrays.items()}
        return cache.key(hashlib.sha256(self.path.read_bytes()).hexdigest(), self.ranks, self._values, shapes)

    @contextlib.contextmanager
    def built(self, recipe: Recipe) -> Iterator[Built]:
        with shoal.compile(self.sdfg, devices=list(map(str, self.ranks)), recipe=recipe, progress=False) as program:  # type: ignore[arg-type]

            def results() -> dict[str, np.ndarray]:
                arrays = inputs.on_device(self._arrays, self.ranks[0])
                returned = program(**arrays, **self._values)
                parts = () if returned is None else returned if isinstance(returned, tuple) else (returned,)
                return {
                    name: on_host(a) for name, a in (arrays | {f"result {n}": a for n, a in enumerate(parts)}).items()
                }

            scratch = inputs.on_device(self._arrays, self.ranks[0])
            yield Built(functools.partial(program, **scratch, **self._values), results, program.sdfg)

    def changes(self, recipe: Recipe, built: Built) -> Iterator[Change]:
        if not recipe.maps:
            yield "fuse maps", lambda recipe: dataclasses.replace(recipe, fuse_maps=True)
        ScheduleMaps({}, recipe.fuse_maps).apply_pass(sdfg := copy.deepcopy(self.sdfg), {})
        for name, (entry, _) in named_maps(sdfg).items():
            for key, value in self._schedules(entry):

                def change(recipe: Recipe, name: str = name, choice: dict = {key: value}) -> Recipe:  # noqa: B006
                    return _setting("maps", name, recipe.maps.get(name, {}) | choice)(recipe)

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
