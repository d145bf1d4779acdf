"""A model with its inputs: something that can be built in different ways and run."""

import contextlib
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import dace
import numpy as np

import shoal
from libnodes import Operator, QuantizedGemm
from libnodes.build import cache
from libnodes.formulas import sizes
from libnodes.nodes.contraction import Contraction
from sdfg_frontend.reading import loading
from shoal._compiler.pipeline import default_passes
from shoal._compiler.recipe import Recipe, optional_passes
from shoal._compiler.sources import Unit
from shoal._devices import Device, parse_devices
from shoal._runtime.arrays import on_host
from shoal._runtime.shapes import solve
from shoal._tools import inputs
from shoal._tools.guesses import useful_inputs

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
    #: The dimension in which each array of a DaCe program is split.
    dims: Mapping[str, int] = dataclasses.field(default_factory=dict)


class Subject(Protocol):
    precision: str | None
    ranks: list[Device]

    def compile(self, **options: Any) -> Any: ...

    def caller(self, program: Any) -> Callable[[], object]:
        """Calls ``program`` on arrays that are on its device."""

    def symbols(self, program: Any) -> Mapping[str, int]:
        """The sizes in that call, once it has been made."""

    def forms(self) -> dict[str, str]:
        """The type and shape of each array in that call."""

    def identity(self) -> str:
        """Differs whenever earlier timings would no longer hold."""

    def built(self, recipe: Recipe) -> contextlib.AbstractContextManager[Built]: ...

    def changes(self, recipe: Recipe, built: Built) -> Iterator[Change]:
        """What is worth trying, from ``recipe`` and its build, the likeliest first."""


def setting(field: str, key: str, value: Any) -> Callable[[Recipe], Recipe]:
    return lambda recipe: dataclasses.replace(recipe, **{field: getattr(recipe, field) | {key: value}})


class OnnxSubject:
    def __init__(
        self, path: Path, sources: Sequence[str], seed: int, options: Mapping[str, Any], guesses_sizes: bool = False
    ) -> None:
        """``options`` are arguments of ``shoal.compile``. Open sizes are 1, unless it ``guesses_sizes``."""
        self.path, self.ranks = path, parse_devices(options["devices"])
        self._options = {name: options[name] for name in ("parallel", "precision", "shapes")}
        self.precision, self.shapes = options["precision"], options["shapes"]
        self._sources, self._seed, self._guesses_sizes = sources, seed, guesses_sizes
        self._inputs: dict[str, Any] | None = None

    def compile(self, **options: Any) -> shoal.Program:
        devices = list(map(str, self.ranks))
        return shoal.compile(self.path, devices=devices, **self._options, **options)

    def inputs_for(self, program: shoal.Program) -> dict[str, Any]:
        if self._inputs is None:
            given = inputs.read(self._sources, program.inputs)
            if self._guesses_sizes:
                given = useful_inputs(program, given, self.shapes, self._seed)
            else:
                given = inputs.completed(given, program.inputs, self.shapes, self._seed)
            self._inputs = inputs.on_device(given, self.ranks[0])
        return self._inputs

    def caller(self, program: shoal.Program) -> Callable[[], Any]:
        return functools.partial(program.run, self.inputs_for(program))

    def symbols(self, program: shoal.Program) -> Mapping[str, int]:
        return solve(program._latest().signature, self._shapes_of_inputs)[0]

    def forms(self) -> dict[str, str]:
        return inputs.forms(self._inputs or {})

    @property
    def _shapes_of_inputs(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in (self._inputs or {}).items()}

    def identity(self) -> str:
        return cache.key(loading.fingerprint(self.path), self.ranks, self._options, self._shapes_of_inputs)

    @contextlib.contextmanager
    def built(self, recipe: Recipe) -> Iterator[Built]:
        with self.compile(recipe=recipe, progress=False) as program:
            (call := self.caller(program))()
            yield Built(call, lambda: {name: on_host(array) for name, array in call().items()}, program.sdfg)

    def changes(self, recipe: Recipe, built: Built) -> Iterator[Change]:
        found = [(node, state) for node, state in built.sdfg.all_nodes_recursive() if isinstance(node, Operator)]

        def others(node: Operator, state: dace.SDFGState) -> list[str]:
            usable = [name for name in node.implementations if node.obstacle(state, name) is None]
            # Plain loops are no match for a library's products, and can take minutes to show it.
            slow = ("maps", "pure") if isinstance(node, Contraction | QuantizedGemm) else ("maps",)
            return [name for name in usable if name not in (node.implementation, *slow)]

        def work(pair: tuple[Operator, dace.SDFGState]) -> int:
            flops = pair[0].space(pair[1]).volume
            return int(sizes.evaluate(flops, dict.fromkeys(sizes.names(flops), 8)))

        for name in ("data", "tensor", "spatial", "pipeline") if len(self.ranks) > 1 else ():
            if self._options["parallel"] == "auto":
                yield f"parallel: {name}", functools.partial(dataclasses.replace, parallel=name)
        for kind, name in dict.fromkeys((type(n).__name__, name) for n, state in found for name in others(n, state)):
            yield f"{kind}: {name}", setting("expansions", kind, name)
        default = default_passes(Unit(built.sdfg), self.ranks, self.ranks[0].is_gpu, self.precision)
        for name in filter(optional_passes().__contains__, (type(step).__name__ for step in default)):
            yield f"skip {name}", lambda recipe, name=name: dataclasses.replace(recipe, skip=[*recipe.skip, name])  # type: ignore[misc]
        generated = Counter(type(n).__name__ for n, state in found if n.implementation == "pure" and n.on_gpu(state))
        for kind, size in itertools.product(generated, (128, 512)):
            yield f"{kind}: blocks of {size}", setting("block_sizes", kind, size)
        for node, state in sorted(found, key=work, reverse=True)[:_LARGEST_NODES]:
            for name in others(node, state):
                yield f"{node.origin}: {name}", setting("expansions", node.origin, name)
