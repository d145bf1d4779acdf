"""The options that say how a source is sharded, and the way from its graph to a plan."""

import copy
import dataclasses
import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import dace

from libnodes.errors import InputError
from shoal._compiler.sources import Unit
from shoal._devices import Device
from shoal._job import Seat
from transforms.multidevice.schedule import multidevice_maps
from transforms.sharding import STRATEGIES, Hardware, Plan, hardware, make_plan
from transforms.sharding.annotations import Annotations
from transforms.sharding.shard import Planner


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

    @property
    def limits_one_device(self) -> bool:
        return self.memory_limit is not None or isinstance(self.parallel, Plan)

    def planner(self, unit: Unit, machine: Hardware | None, keeps: bool) -> Planner:
        """Call it before any pass. Unless it ``keeps`` its plan, the planner only raises InputError if none fits."""
        if machine is None or unit.has_statements:
            return lambda sdfg: None
        if unit.planner:
            return unit.planner
        ranks = len(machine.processors)
        annotations = self._annotations(unit, ranks) if self.parallel == "annotated" else None

        def planned(sdfg: dace.SDFG) -> Plan | None:
            if multidevice_maps(sdfg):
                if self != Parallel():
                    raise InputError(
                        "The graph has multi-device maps already. Leave out `parallel` and `memory_limit`."
                    )
                return None
            if isinstance(self.parallel, Plan):
                plan = self._checked(self.parallel, ranks)
            else:
                plan = make_plan(sdfg, machine, self.parallel, self.memory_limit, annotations, not unit.is_for_one_call)
            return plan if keeps else None

        return planned

    def _annotations(self, unit: Unit, ranks: int) -> Annotations:
        optional = unit.names() if unit.is_for_one_call else ()
        own = Annotations(unit.sdfg, unit.arrays, self.annotations or {}, optional)
        stored = unit.wishes(ranks) if self.annotations is None else {}
        # Import leaves no array for a tensor that it has folded away, such as a shape.
        kept = {name: wish for name, wish in stored.items() if name in unit.arrays or name in optional}
        return own or Annotations(unit.sdfg, unit.arrays, kept, optional)

    def _checked(self, plan: Plan, ranks: int) -> Plan:
        if (planned := plan.mesh[0] * plan.mesh[1]) != ranks:
            raise InputError(f"The plan is for {planned} ranks, but `devices` has {ranks}. List one for each rank.")
        if (peak := max((load.peak_memory for load in plan.ranks), default=0)) > (self.memory_limit or peak):
            raise InputError(f"The plan needs {peak} bytes on one rank, which is over `memory_limit`. Make it again.")
        return copy.copy(plan)


def hardware_of(devices: Sequence[Device], seats: Sequence[Seat]) -> Hardware:
    """The cost model takes every GPU for an H100. A node is a run of ranks on one host."""
    count, cpus = len(devices), sum(not device.is_gpu for device in devices)
    nodes = count // math.gcd(*(len(list(run)) for _, run in itertools.groupby(seat.host for seat in seats)))
    if not cpus:
        found = Hardware.h100(count, nodes)
        if all(seat.has_nvlink for seat in seats):
            return found
        return dataclasses.replace(found, name=f"{found.name} over PCIe", within_node=hardware.PCIE)
    threads = min(seat.threads for seat, device in zip(seats, devices, strict=True) if not device.is_gpu)
    found = Hardware.cpus(count, threads, nodes)
    if cpus == count:
        return found
    processors = tuple(hardware.H100 if device.is_gpu else found.processors[0] for device in devices)
    return dataclasses.replace(found, name=f"{cpus} x CPU and {count - cpus} x H100", processors=processors)
