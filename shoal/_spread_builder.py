"""Takes a model through import, passes and compiler for several ranks, unless the cache has the outcome already."""

import dataclasses
import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import dace
import numpy as np
from dace.transformation.pass_pipeline import Pass

from libnodes import cache
from libnodes.errors import InputError
from libnodes.settings import dace_settings
from sdfg_frontend import Model, registry
from shoal import _identity, _weights
from shoal._build import link_or_copy
from shoal._devices import Device
from shoal._model_builder import ModelBuilder, _digest, _model_digest
from shoal._pipeline import default_passes
from shoal._progress import Report
from shoal._ranks.job import Job, build_job, transport_of
from transforms import LowerMultidevice
from transforms.multidevice.schedule import multidevice_maps

MANIFEST, GRAPH, _WEIGHTS = "ranks.json", "graph.sdfgz", "weights.bin"


@dataclass
class SpreadBuilder:
    """The passes before :class:`LowerMultidevice` run once, and those after it once for each kind of device."""

    single: ModelBuilder
    devices: Sequence[Device]

    def __post_init__(self) -> None:
        self._front = dataclasses.replace(self.single, passes=lambda passes: self._halves(passes)[0])

    def folder(self, values: Mapping[str, np.ndarray], overridden: frozenset[str], report: Report) -> Path:
        """As :meth:`ModelBuilder.folder`."""
        report("Reading the model")
        single, front, expansions = self.single, self._front, _identity.expansions()
        hardware = [self._identity_of(device) for device in self.devices]
        if single.passes is None and expansions is not None and not registry.outside_lowerings():
            options = (single.precision, single.shapes, _digest(values), sorted(overridden))
            key = cache.key(hardware, front._source_digest(), expansions, *options)
            prepare = lambda: self._built(front._transformed(values, overridden, report), report)  # noqa: E731
        else:  # the user's own code may have changed, so only its outcome can be the key
            built = self._built(front._transformed(values, overridden, report), report)
            key, prepare = cache.key(hardware, _model_digest(built[0]), built[1].to_json()), lambda: built
        return cache.entry("models", f"ranks-{key}", lambda folder: _store(folder, *prepare()))

    def _identity_of(self, device: Device) -> list:
        library = transport_of(device, self.devices).build()
        return [_identity.environment(device.architecture()), _identity.compilers(device.is_gpu), str(library)]

    def _halves(self, default: list[Pass]) -> tuple[list[Pass], list[Pass]]:
        passes = list(default if self.single.passes is None else self.single.passes(default))
        for at, step in enumerate(passes):
            if isinstance(step, LowerMultidevice):
                return passes[:at], passes[at + 1 :]
        raise InputError("Several devices need the pass LowerMultidevice. Let `passes` keep it.")

    def _built(self, model: Model, report: Report) -> tuple[Model, Job]:
        if model.signature.reports or model.signature.capacities:
            raise InputError("Some of this model's sizes depend on its data, which ranks cannot share. Use one device.")
        if not multidevice_maps(model.sdfg):
            raise InputError(
                f"The model has no GPU_Multidevice map, so it cannot use {len(self.devices)} devices. "
                "Apply transforms.GPUMultiTransformMap to what import_onnx gives."
            )

        def place(sdfg: dace.SDFG, on_gpu: bool) -> None:
            for step in self._halves(default_passes(dict(model.weights), on_gpu, self.single.precision))[1]:
                report(f"Transforming: {type(step).__name__}")
                step.apply_pass(sdfg, {})

        with dace_settings():
            report("Transforming: LowerMultidevice")
            lowered = LowerMultidevice(len(self.devices), any(d.is_gpu for d in self.devices)).lower(model.sdfg)
            job, sdfg = build_job(model.sdfg, lowered, self.devices, place, report)
        return dataclasses.replace(model, sdfg=sdfg), job


def _store(folder: Path, model: Model, job: Job) -> None:
    names = {build.folder: Path(build.folder).name for build in job.builds}
    for code, name in names.items():
        shutil.copytree(code, folder / name, ignore=shutil.ignore_patterns("contents.json"), copy_function=link_or_copy)
    libraries = {build.library: Path(build.library).name for build in job.builds if build.library}
    for library, name in libraries.items():
        link_or_copy(library, folder / name)
    builds = [
        dataclasses.replace(b, folder=names[b.folder], library=libraries.get(b.library or "")) for b in job.builds
    ]
    weights = _weights.write(folder / _WEIGHTS, model.sdfg, model.weights)
    job = dataclasses.replace(job, builds=builds, weights_file=_WEIGHTS, weights=weights)
    model.sdfg.save(str(folder / GRAPH), hash=False, compress=True)
    (folder / MANIFEST).write_text(json.dumps({"signature": model.signature.to_json(), "job": job.to_json()}))
