"""The options that say how a model is spread, and the way from a model to its plan."""

import copy
import dataclasses
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dace.transformation.pass_pipeline import Pass

import transforms
from libnodes.build.settings import dace_settings
from libnodes.errors import InputError
from sdfg_frontend import Model
from sdfg_frontend.reading.annotations import device_annotations
from shoal._compiler.model_builder import ModelBuilder
from shoal._compiler.pipeline import apply_passes, default_passes
from shoal._compiler.progress import Report
from shoal._runtime.devices import Device
from shoal._runtime.ranks import environment
from transforms.multidevice.schedule import multidevice_maps
from transforms.sharding import STRATEGIES, Hardware, Plan, hardware, make_plan
from transforms.sharding.annotations import Annotations


@dataclass(frozen=True)
class Parallel:
    """The arguments of :func:`shoal.compile` of the same names."""

    parallel: str | Plan = "auto"
    memory_limit: int | None = None
    annotations: Mapping[str, Mapping[str, int]] | None = None

    def __post_init__(self) -> None:
        limit = self.memory_limit
        if not isinstance(self.parallel, Plan) and self.parallel not in STRATEGIES:
            raise InputError(f"`parallel` must be one of {', '.join(STRATEGIES)}, or a Plan, not {self.parallel!r}.")
        if limit is not None and (isinstance(limit, bool) or not isinstance(limit, numbers.Real) or not limit > 0):
            raise InputError(f"`memory_limit` must be a positive number of bytes, not {limit!r}.")
        if self.annotations is not None and (self.parallel != "annotated" or not isinstance(self.annotations, Mapping)):
            raise InputError("`annotations` must be a dict by name, and needs parallel='annotated'.")

    @property
    def key(self) -> list:
        chosen = self.parallel.to_json() if isinstance(self.parallel, Plan) else self.parallel
        return [chosen, self.memory_limit, list((self.annotations or {}).items())]

    def planned(
        self,
        builder: ModelBuilder,
        machine: Hardware,
        report: Report,
        values: Mapping[str, np.ndarray] | None = None,
        overridden: frozenset[str] = frozenset(),
    ) -> tuple[Model, Plan | None]:
        """The model after the passes that come before sharding, and its plan. None if the user has split it already."""
        ranks = len(machine.processors)
        model = dataclasses.replace(builder, passes=lambda _: [])._transformed(values or {}, overridden, report)
        with dace_settings(builder.gpu_architecture):
            annotations = self._read_annotations(builder, model, ranks) if self.parallel == "annotated" else None
            apply_passes(halves(builder, model, machine.on_gpu)[0], model.sdfg, report)
            if multidevice_maps(model.sdfg):
                if self != Parallel():
                    raise InputError(
                        "The model has multi-device maps already. Leave out `parallel` and `memory_limit`."
                    )
                return model, None
            if isinstance(self.parallel, Plan):
                return model, self._checked(self.parallel, ranks)
            report("Planning")
            return model, make_plan(model.sdfg, machine, self.parallel, self.memory_limit, annotations)

    def _read_annotations(self, builder: ModelBuilder, model: Model, ranks: int) -> Annotations:
        if isinstance(builder.source, Model):
            return Annotations(model.sdfg, builder.source.arrays, self.annotations or {})
        own = Annotations(model.sdfg, model.arrays, self.annotations or {})
        stored = device_annotations(builder.source, ranks) if self.annotations is None else {}
        # Import leaves no array for a tensor that it has folded away, such as a shape.
        return own or Annotations(
            model.sdfg, model.arrays, {n: wish for n, wish in stored.items() if n in model.arrays}
        )

    def _checked(self, plan: Plan, ranks: int) -> Plan:
        if (planned := plan.mesh[0] * plan.mesh[1]) != ranks:
            raise InputError(f"The plan is for {planned} ranks, but `devices` has {ranks}. List one for each rank.")
        if (peak := max((load.peak_memory for load in plan.ranks), default=0)) > (self.memory_limit or peak):
            raise InputError(f"The plan needs {peak} bytes on one rank, which is over `memory_limit`. Make it again.")
        return copy.copy(plan)


def halves(builder: ModelBuilder, model: Model, on_gpu: bool) -> tuple[list[Pass], list[Pass]]:
    """The passes before :class:`LowerMultidevice`, and those after it."""
    # Queries, keys and values that are one product cannot be split by head.
    default = default_passes(model.weights, on_gpu, builder.precision)
    passes = [step for step in default if not isinstance(step, transforms.MergeProducts)]
    passes = list(passes if builder.passes is None else builder.passes(passes))
    for at, step in enumerate(passes):
        if isinstance(step, transforms.LowerMultidevice):
            return passes[:at], passes[at + 1 :]
    raise InputError("Several devices need the pass LowerMultidevice. Let `passes` keep it.")


def hardware_of(devices: Sequence[Device]) -> Hardware:
    """The cost model takes every GPU for an H100."""
    count, cpus = len(devices), sum(not device.is_gpu for device in devices)
    if not cpus:
        return Hardware.h100(count)
    found: Any = Hardware.cpus(count, environment.threads(cpus, len(os.sched_getaffinity(0))))
    if cpus == count:
        return found
    processors = tuple(hardware.H100 if device.is_gpu else found.processors[0] for device in devices)
    return dataclasses.replace(found, name=f"{cpus} x CPU and {count - cpus} x H100", processors=processors)
