"""Takes a model through import, passes and compiler for several ranks, unless the cache has the outcome already."""

import dataclasses
import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dace
import numpy as np

from libnodes.build import cache
from libnodes.build.settings import dace_settings
from libnodes.collectives import RANKS
from libnodes.errors import InputError
from libnodes.formulas import sizes
from sdfg_frontend import Model
from sdfg_frontend.importing import registry
from shoal._compiler import identity, weights
from shoal._compiler.codegen import link_or_copy
from shoal._compiler.model_builder import ModelBuilder, _digest, _model_digest
from shoal._compiler.parallel import Parallel, halves, hardware_of
from shoal._compiler.pipeline import apply_passes
from shoal._compiler.progress import Report
from shoal._runtime.devices import Device
from shoal._runtime.ranks.job import Build, Job, build_job, transport_of
from transforms import LowerMultidevice, Shard
from transforms.multidevice.schedule import RANK
from transforms.sharding import Plan

MANIFEST, GRAPH = "ranks.json", "graph.sdfgz"


@dataclass
class SpreadBuilder:
    """The passes before :class:`LowerMultidevice` run once, and those after it once for each kind of device."""

    single: ModelBuilder
    devices: Sequence[Device]
    options: Parallel

    def folder(self, values: Mapping[str, np.ndarray], overridden: frozenset[str], report: Report) -> Path:
        """As :meth:`ModelBuilder.folder`."""
        report("Reading the model")
        single, expansions = self.single, identity.expansions()
        machine = [*(identity_of(device, self.devices) for device in self.devices), hardware_of(self.devices)]
        if single.passes is None and expansions is not None and not registry.outside_lowerings():
            options = (single.precision, single.shapes, _digest(values), sorted(overridden), self.options.key)
            key = cache.key(machine, single._source_digest(), expansions, *options)
            prepare = lambda: self._built(values, overridden, report)  # noqa: E731
        else:  # the user's own code may have changed, so only its outcome can be the key
            built = self._built(values, overridden, report)
            key, prepare = cache.key(machine, _model_digest(built[0]), built[1].to_json(), built[2]), lambda: built
        return cache.entry("models", f"ranks-{key}", lambda folder: store(folder, *prepare()))

    def _built(
        self, values: Mapping[str, np.ndarray], overridden: frozenset[str], report: Report
    ) -> tuple[Model, Job, Plan | None]:
        model, plan = self.options.planned(self.single, hardware_of(self.devices), report, values, overridden)
        if model.signature.reports or model.signature.capacities:
            raise InputError("Some of this model's sizes depend on its data, which ranks cannot share. Use one device.")

        def place(sdfg: dace.SDFG, on_gpu: bool) -> None:
            apply_passes(
                halves(self.single, dataclasses.replace(model, weights=dict(model.weights)), on_gpu)[1], sdfg, report
            )

        with dace_settings():
            if plan is not None:
                report("Transforming: Shard")
                Shard(plan).apply_pass(model.sdfg, {})
            report("Transforming: LowerMultidevice")
            lowering = LowerMultidevice(len(self.devices), any(device.is_gpu for device in self.devices), True)
            job, sdfg = build_job(model.sdfg, lowering.lower(model.sdfg), self.devices, place, report)
        return dataclasses.replace(model, sdfg=sdfg), job, plan


def identity_of(device: Device, devices: Sequence[Device]) -> list:
    """All of the machine on which the build for one of ``devices`` depends."""
    library = transport_of(device, devices).build() if len(devices) > 1 else None
    return [identity.environment(device.architecture()), identity.compilers(device.is_gpu), str(library)]


def store(folder: Path, model: Model, job: Job, plan: Plan | None) -> None:
    names = {build.folder: Path(build.folder).name for build in job.builds}
    for code, name in names.items():
        shutil.copytree(code, folder / name, ignore=shutil.ignore_patterns("contents.json"), copy_function=link_or_copy)
    libraries = {build.library: Path(build.library).name for build in job.builds if build.library}
    for library, name in libraries.items():
        link_or_copy(library, folder / name)
    builds, files = [], dict[str, dict[str, int]]()
    for rank, build in enumerate(job.builds):
        boxes = {name: piece.of(rank, len(job.builds)) for name, piece in job.lowered.pieces.items()}
        symbols = {RANK.name: rank, RANKS.name: len(job.builds)}
        if (file := f"weights-{cache.key(boxes)}.bin") not in files:  # ranks with the same weights share a file
            files[file] = _write_weights(folder / file, model, boxes, symbols)
        paths = (names[build.folder], libraries.get(build.library or ""))
        builds.append(Build(*paths, build.on_gpu, file, files[file]))
    model.sdfg.save(str(folder / GRAPH), hash=False, compress=True)
    parts: dict[str, Any] = {"signature": model.signature, "job": dataclasses.replace(job, builds=builds), "plan": plan}
    (folder / MANIFEST).write_text(json.dumps({name: part and part.to_json() for name, part in parts.items()}))


def _write_weights(
    path: Path, model: Model, boxes: Mapping[str, tuple[slice, ...] | None], symbols: Mapping[str, int]
) -> dict[str, int]:
    """Gives the offset of each weight, for the rank with these ``symbols``. What it does not read takes no room."""
    layouts, pieces, names = dace.SDFG("weights"), {}, model.weights.keys() & model.sdfg.arrays.keys()
    for name in names:
        desc, weight = model.sdfg.arrays[name], model.weights[name]
        if (box := boxes.get(name, tuple(slice(0, extent) for extent in weight.shape))) is not None:
            pieces[name] = piece = _cut(weight, box)
            strides = [sizes.evaluate(stride, symbols) for stride in desc.strides]
            layouts.add_array(name, piece.shape, desc.dtype, strides=strides)
    return dict.fromkeys(names, 0) | weights.write(path, layouts, pieces)


def _cut(weight: np.ndarray, box: tuple[slice, ...]) -> np.ndarray:
    outside = [(max(-part.start, 0), max(part.stop - n, 0)) for part, n in zip(box, weight.shape, strict=True)]
    if not np.any(outside):
        return weight[box]
    inside = tuple(
        slice(part.start + before, part.stop + before) for part, (before, _) in zip(box, outside, strict=True)
    )
    return np.pad(weight, outside)[inside]
