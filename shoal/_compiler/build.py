"""A build: the folder with each rank's code and weights, the graph, and how to call it."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dace

from libnodes.errors import InputError
from libnodes.formulas import sizes
from transforms.dace_faults import symbolic_math
from transforms.multidevice.lowering import Lowered
from transforms.sharding import Plan

MANIFEST, GRAPH = "build.json", "graph.sdfgz"
#: The files in the folder of one kind of device.
LIBRARY, DESCRIPTION = "program.so", "program.json"


@dataclass(frozen=True)
class Part:
    """What one rank loads. Paths start in the build's folder."""

    folder: str
    #: Its library for communication, if it needs one.
    library: str | None
    #: The arrays that it takes on the GPU.
    on_gpu: list[str]
    #: The file with its weights, and the offset of each in it.
    weights_file: str
    weights: dict[str, int]
    #: The origin, shape and strides of each shard that is a buffer of the arena, and so can be put elsewhere.
    shards: dict[str, dict[str, Any]] = field(default_factory=dict)


class Build:
    def __init__(self, folder: Path) -> None:
        stored = json.loads((folder / MANIFEST).read_text()) if (folder / MANIFEST).exists() else _format_1(folder)
        self.folder, self.interface, self._plan = folder, stored["interface"], stored["plan"]
        self.parts, self.lowered = [Part(**part) for part in stored["parts"]], Lowered.from_json(stored["lowered"])

    @functools.cached_property
    @symbolic_math.adjusted()
    def sdfg(self) -> dace.SDFG:
        """The graph that rank 0 runs."""
        return dace.SDFG.from_file(str(self.folder / GRAPH))

    @functools.cached_property
    def plan(self) -> Plan | None:
        return self._plan and Plan.from_json(self._plan)

    def check_maps(self, symbols: Mapping[str, int]) -> None:
        """Raises InputError if a multi-device map does not suit the ranks. Those with other symbols are skipped."""
        ranks = len(self.parts)
        for found in self.lowered.maps:
            if not sizes.names(found.first, found.last) <= symbols.keys() or (ranks == 1 and not found.communicates):
                continue
            first, last = (int(sizes.evaluate(end, symbols)) for end in (found.first, found.last))
            if not (iterations := range(first, last + 1, found.step)):
                continue
            problem = f"The multi-device map {found.label} runs on ranks {first} to {iterations[-1]}"
            if first < 0 or iterations[-1] >= ranks:
                raise InputError(
                    f"{problem}, but `devices` has {ranks} {'entry' if ranks == 1 else 'entries'}. "
                    "List one device for each rank; an entry may repeat."
                )
            if found.has_collective and len(iterations) != ranks:
                raise InputError(f"{problem}, but its collectives need all {ranks}. Let it run over 0:libnodes.RANKS.")


def _format_1(folder: Path) -> dict[str, Any]:
    """The manifest of a saved program of format 1, which had one layout for several ranks and another for one."""
    if (folder / "ranks.json").exists():
        stored = json.loads((folder / "ranks.json").read_text())
        parts, lowered = stored["job"]["builds"], stored["job"]["lowered"]
    else:
        stored, lowered = json.loads((folder / "model.json").read_text()), Lowered().to_json()
        parts = [vars(Part(".", None, arguments_of(folder), "weights.bin", stored["weights"]))]
    interface = {"kind": "model", "signature": stored["signature"]}
    return {"interface": interface, "plan": stored.get("plan"), "parts": parts, "lowered": lowered}


def arguments_of(code: Path) -> list[str]:
    return [name for name, _ in json.loads((code / DESCRIPTION).read_text())["arguments"]]
