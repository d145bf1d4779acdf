"""One build of a model for one device: its folder in the cache, and how to call it."""

import functools
import json
import math
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dace
import numpy as np

from libnodes.codegen.emit import FAULT_ARRAY
from libnodes.errors import InputError
from sdfg_frontend.model import Model, Signature
from shoal._compiler import weights
from shoal._compiler.codegen import link_or_copy
from shoal._runtime import shapes as _shapes
from shoal._runtime.arrays import gpu_of
from shoal._runtime.checking import Mode
from shoal._runtime.devices import Device
from shoal._runtime.native import DESCRIPTION
from shoal._runtime.runner import Runner

_MANIFEST, _WEIGHTS, _GRAPH = "model.json", "weights.bin", "graph.sdfgz"
#: How many elements a result whose size depends on data may have before the first call has to run twice.
_FIRST_CAPACITY = 1 << 16


def store(folder: Path, model: Model, code: Path) -> None:
    """Fills ``folder`` with a transformed model and its build ``code``."""
    offsets = weights.write(folder / _WEIGHTS, model.sdfg, model.weights)
    signature = model.signature
    given = {
        FAULT_ARRAY,
        signature.seed,
        *offsets,
        *signature.derived,
        *signature.capacities,
        *signature.reports.values(),
    }
    for port in (*model.inputs.values(), *model.outputs.values()):
        given |= {port.array, *map(str, port.shape)}
    if missing := [name for name, _ in json.loads((code / DESCRIPTION).read_text())["arguments"] if name not in given]:
        raise InputError(f"The SDFG takes {missing}, which no input, output or weight gives. Add them to the weights.")
    shutil.copytree(
        code, folder, ignore=shutil.ignore_patterns("contents.json"), copy_function=link_or_copy, dirs_exist_ok=True
    )
    model.sdfg.save(str(folder / _GRAPH), hash=False, compress=True)
    (folder / _MANIFEST).write_text(json.dumps({"signature": model.signature.to_json(), "weights": offsets}))


class CompiledModel:
    """A stored model, loaded onto its device."""

    def __init__(self, folder: Path, device: Device) -> None:
        manifest = json.loads((folder / _MANIFEST).read_text())
        self.folder, self.signature = folder, Signature.from_json(manifest["signature"])
        self._runner = runner = Runner(folder, device)
        with runner.device.current():
            self._weights = runner.device.load(folder / _WEIGHTS)
        base = runner.device.address(self._weights)
        runner.fixed.update({name: base + offset for name, offset in manifest["weights"].items()})
        signature = self.signature
        self._capacities = dict.fromkeys(signature.capacities, _FIRST_CAPACITY)
        self._solve = functools.lru_cache(256)(
            lambda *shapes: _shapes.solve(signature, dict(zip(signature.inputs, shapes, strict=True)))
        )

    @functools.cached_property
    def sdfg(self) -> dace.SDFG:
        return dace.SDFG.from_file(str(self.folder / _GRAPH))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """``inputs`` holds a NumPy or CuPy array of the right type for each input."""
        signature, device, memory = self.signature, self._runner.device, self._runner.arguments[True]
        symbols, shapes = self._solve(*(inputs[name].shape for name in signature.inputs))
        gpu = next((gpu for gpu in map(gpu_of, inputs.values()) if gpu is not None), None)
        with device.current():
            arrays = {port.array: memory.take(name, inputs[name]) for name, port in signature.inputs.items()}
            for name, shape in shapes.items():
                arrays[signature.outputs[name].array] = memory.empty(name, shape, signature.outputs[name].dtype)
            if signature.seed:
                arrays[signature.seed] = device.take(np.array([secrets.randbits(64)], np.uint64))
            if signature.reports or signature.capacities:
                self._run_until_it_fits(symbols, arrays)
            else:
                self._runner.run(symbols, {name: device.address(array) for name, array in arrays.items()})
            return {name: device.give(arrays[port.array], gpu) for name, port in signature.outputs.items()}

    def shortcut(self, given: Mapping[str, Any], taken: Mapping[str, Any], results: Mapping[str, Any]) -> Any:
        """A quicker way to repeat the run that has just made ``results`` of ``taken``, or None."""
        signature, runner = self.signature, self._runner
        if signature.seed or signature.reports or signature.capacities or None in map(gpu_of, taken.values()):
            return None
        if runner.checking is not Mode.OFF:
            return None
        with runner.device.current():
            return runner.device.shortcut(given, taken, results, runner.raise_fault)

    def _run_until_it_fits(self, symbols: Mapping[str, int], arrays: dict[str, Any]) -> None:
        """Runs a program in which sizes depend on data, and adds the outputs of such sizes to ``arrays``."""
        signature, device, capacities = self.signature, self._runner.device, self._capacities
        vectors = {port: port.capacity for port in signature.outputs.values() if port.capacity}
        empty = self._runner.arguments[True].empty
        while True:
            arrays |= {port.array: empty(port.array, (capacities[n],), port.dtype) for port, n in vectors.items()}
            reports = device.take(np.zeros(len(signature.reports), np.int64))
            addresses = {name: device.address(array) for name, array in arrays.items()}
            addresses |= {name: device.address(reports) + 8 * n for n, name in enumerate(signature.reports.values())}
            self._runner.run({**symbols, **capacities}, addresses)
            found = dict(zip(signature.reports, device.give(reports, None).tolist(), strict=True))
            if not (needed := {name: found[name] for name in capacities if found.get(name)}):
                break
            capacities.update({name: 2 * size for name, size in needed.items()})
        for port in vectors:
            shape = _shapes.shape_of(port, {**symbols, **found})
            arrays[port.array] = arrays[port.array][: math.prod(shape)].reshape(shape).copy()

    def close(self) -> None:
        self._runner.close()
        self._weights = None
