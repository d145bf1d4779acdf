"""One build of a model for one device: its folder in the cache, and how to call it."""

import functools
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dace

from libnodes.emit import FAULT_ARRAY
from libnodes.errors import InputError
from sdfg_frontend.model import Model, Signature
from shoal import _shapes, _weights
from shoal._arrays import gpu_of
from shoal._build import link_or_copy
from shoal._devices import Device
from shoal._native import DESCRIPTION
from shoal._runner import Runner

_MANIFEST, _WEIGHTS, _GRAPH = "model.json", "weights.bin", "graph.sdfgz"


def store(folder: Path, model: Model, code: Path) -> None:
    """Fills ``folder`` with a transformed model and its build ``code``."""
    offsets = _weights.write(folder / _WEIGHTS, model.sdfg, model.weights)
    given = {FAULT_ARRAY, *offsets}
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
        self._solve = functools.lru_cache(256)(
            lambda *shapes: _shapes.solve(signature, dict(zip(signature.inputs, shapes, strict=True)))
        )

    @functools.cached_property
    def sdfg(self) -> dace.SDFG:
        return dace.SDFG.from_file(str(self.folder / _GRAPH))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """``inputs`` holds a NumPy or CuPy array of the right type for each input."""
        signature, device = self.signature, self._runner.device
        symbols, shapes = self._solve(*(inputs[name].shape for name in signature.inputs))
        gpu = next((gpu for gpu in map(gpu_of, inputs.values()) if gpu is not None), None)
        with device.current():
            arrays = {port.array: device.take(inputs[name]) for name, port in signature.inputs.items()}
            arrays |= {port.array: device.empty(shapes[name], port.dtype) for name, port in signature.outputs.items()}
            self._runner.run(symbols, {name: device.address(array) for name, array in arrays.items()})
            return {name: device.give(arrays[port.array], gpu) for name, port in signature.outputs.items()}

    def close(self) -> None:
        self._runner.close()
        self._weights = None
