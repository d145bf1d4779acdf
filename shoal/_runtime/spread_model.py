"""A model that runs on several ranks."""

import functools
import json
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import dace
import numpy as np

from libnodes.collectives import RANKS
from libnodes.formulas import dtypes
from sdfg_frontend.model import Signature
from shoal._compiler.spread_builder import GRAPH, MANIFEST
from shoal._runtime import ranks
from shoal._runtime import shapes as _shapes
from shoal._runtime.compiled_model import CompiledModel
from shoal._runtime.devices import Device
from shoal._runtime.ranks.call import Call, Layout, new_arrays
from shoal._runtime.ranks.job import Job
from transforms.sharding import Plan


class SpreadModel(CompiledModel):
    """What :class:`shoal._compiler.spread_builder.SpreadBuilder` stored, loaded onto its ranks."""

    def __init__(self, folder: Path, devices: Sequence[Device], timeout: float) -> None:
        manifest = json.loads((folder / MANIFEST).read_text())
        self.folder, self.signature = folder, Signature.from_json(manifest["signature"])
        self.job = job = Job.from_json(manifest["job"], folder)
        self.plan = manifest["plan"] and Plan.from_json(manifest["plan"])
        job.check_maps({RANKS.name: len(devices)})
        self._call = functools.lru_cache(256)(functools.partial(_call, self.signature, job))
        self.ranks = ranks.launch(job, devices, timeout)

    @functools.cached_property
    def sdfg(self) -> dace.SDFG:
        return dace.SDFG.from_file(str(self.folder / GRAPH))

    @property
    def bytes_sent(self) -> list[int]:
        return self.ranks.bytes_sent

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        signature = self.signature
        call = self._call(*(inputs[name].shape for name in signature.inputs))
        arrays = {port.array: inputs[name] for name, port in signature.inputs.items()}
        if signature.seed:
            arrays[signature.seed] = np.array([self.ranks.agreed(secrets.randbits(64))], np.uint64)
        arrays |= new_arrays(call, [port.array for port in signature.outputs.values()], arrays)
        self.ranks.run(call, arrays, {})
        return {name: arrays[port.array] for name, port in signature.outputs.items()}

    def shortcut(self, given: Mapping[str, Any], taken: Mapping[str, Any], results: Mapping[str, Any]) -> None:
        return None

    def close(self) -> None:
        self.ranks.close()


def _call(signature: Signature, job: Job, *shapes: tuple[int, ...]) -> Call:
    given = dict(zip(signature.inputs, shapes, strict=True))
    symbols, results = _shapes.solve(signature, given)
    symbols |= {RANKS.name: len(job.builds)}
    job.check_maps(symbols)
    layouts = {
        port.array: Layout.row_major(dtypes.to_numpy(port.dtype), found[name], is_output)
        for ports, found, is_output in ((signature.inputs, given, False), (signature.outputs, results, True))
        for name, port in ports.items()
    }
    if signature.seed:
        layouts[signature.seed] = Layout.row_major(np.dtype(np.uint64), (1,), is_output=False)
    return Call(symbols, layouts | job.scratch_layouts(symbols))
