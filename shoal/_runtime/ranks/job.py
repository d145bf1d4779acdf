"""Builds a lowered program once for each kind of device, and describes the outcome for the ranks."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dace
import numpy as np

from libnodes.build.settings import dace_settings
from libnodes.collectives import transport
from libnodes.collectives.node import Communication
from libnodes.errors import InputError
from libnodes.formulas import sizes
from shoal._compiler.codegen import build
from shoal._compiler.progress import Report
from shoal._runtime.devices import Device
from shoal._runtime.ranks.call import Layout
from transforms.multidevice.lowering import Lowered, Spread


@dataclass(frozen=True)
class Build:
    """The program's folder, its library for communication if it needs one, and the arrays that it takes on the GPU."""

    folder: str
    library: str | None
    on_gpu: list[str]
    #: A file with the rank's weights, and the offset of each in it.
    weights_file: str | None = None
    weights: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    #: One for each rank.
    builds: list[Build]
    lowered: Lowered

    def to_json(self) -> dict[str, Any]:
        return {"builds": list(map(vars, self.builds)), "lowered": self.lowered.to_json()}

    @classmethod
    def from_json(cls, stored: dict[str, Any], home: Path = Path()) -> "Job":
        """Relative paths start in ``home``."""
        paths = ("folder", "library", "weights_file")
        builds = [
            Build(**part | {key: part[key] and str(home / part[key]) for key in paths}) for part in stored["builds"]
        ]
        return cls(builds, Lowered.from_json(stored["lowered"]))

    def scratch_layouts(self, symbols: Mapping[str, int]) -> dict[str, Layout]:
        counts = {name: max(int(sizes.evaluate(size, symbols)), 0) for name, size in self.lowered.scratch.items()}
        return {name: Layout(np.dtype(np.uint8), (count,), (1,), is_read=False) for name, count in counts.items()}

    def check_maps(self, symbols: Mapping[str, int]) -> None:
        """Raises InputError if a multi-device map does not suit the ranks. Those with other symbols are skipped."""
        for spread in self.lowered.maps:
            if sizes.names(spread.first, spread.last) <= symbols.keys():
                first, last = (int(sizes.evaluate(end, symbols)) for end in (spread.first, spread.last))
                _check_map(spread, range(first, last + 1, spread.step), len(self.builds))


def _check_map(spread: Spread, iterations: range, ranks: int) -> None:
    if not iterations or (ranks == 1 and not spread.communicates):
        return
    problem = f"The multi-device map {spread.label} runs on ranks {iterations[0]} to {iterations[-1]}"
    if iterations[0] < 0 or iterations[-1] >= ranks:
        raise InputError(
            f"{problem}, but `devices` has {ranks} {'entry' if ranks == 1 else 'entries'}. "
            "List one device for each rank; an entry may repeat."
        )
    if spread.has_collective and len(iterations) != ranks:
        raise InputError(f"{problem}, but its collectives need all {ranks}. Let it run over 0:libnodes.RANKS.")


def transport_of(device: Device, devices: Sequence[Device]) -> transport.Transport:
    if len(devices) == 1:
        return transport.SINGLE
    if all(other.is_gpu for other in devices):
        return transport.NCCL
    return transport.STAGED_MPI if device.is_gpu else transport.MPI


def build_job(
    sdfg: dace.SDFG,
    lowered: Lowered,
    devices: Sequence[Device],
    place: Callable[[dace.SDFG, bool], None],
    report: Report,
) -> tuple[Job, dace.SDFG]:
    """Gives the job, and the graph that rank 0 runs. ``place`` readies a copy of ``sdfg`` for a GPU or for the CPU."""
    unreceived = [spread.label for spread in lowered.maps if spread.only_sends]
    if unreceived and transport_of(devices[0], devices) is transport.NCCL:
        raise InputError(
            f"The multi-device map {unreceived[0]} sends messages but receives none. NCCL could take them for parts of "
            "arrays that move between maps. Receive them in the same map."
        )
    expanded = (node for node, _ in sdfg.all_nodes_recursive() if isinstance(node, dace.nodes.CodeNode))
    if len(devices) > 1 and any(transport.SingleRank.full_class_path() in node.environments for node in expanded):
        raise InputError(
            f"The collectives of {sdfg.name} were expanded for one rank, but `devices` has {len(devices)} entries. "
            "Leave their `implementation` unset, and Shoal chooses it."
        )
    builds: dict[str | None, Build] = {}
    graphs = []
    for architecture, device in {device.architecture(): device for device in devices}.items():
        own, chosen, library = copy.deepcopy(sdfg), transport_of(device, devices), None
        talkers = [node for node, _ in own.all_nodes_recursive() if isinstance(node, Communication)]
        for node in talkers:
            node.implementation = chosen.name
        if talkers or len(devices) > 1:
            report("Building the library for communication (once)")
            library = str(chosen.build())
            own.append_global_code(f"// {Path(library).name}\n")  # so that another MPI or NCCL gives another build
        with dace_settings(architecture):
            place(own, device.is_gpu)
        arguments = {name: desc for name, desc in own.arrays.items() if not desc.transient}
        on_gpu = [name for name, desc in arguments.items() if desc.storage == dace.StorageType.GPU_Global]
        builds[architecture] = Build(str(build(own, architecture, report)), library, on_gpu)
        graphs.append(own)
    return Job([builds[device.architecture()] for device in devices], lowered), graphs[0]
