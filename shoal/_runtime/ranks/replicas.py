"""Ranks that each work on arrays of their own. The caller holds that memory, so it outlasts a rank that fails."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal._runtime.devices import Device
from shoal._runtime.host import Host
from shoal._runtime.ranks import joined, launch
from shoal._runtime.ranks.call import Call, Layout
from shoal._runtime.ranks.in_process import InProcess
from shoal._runtime.ranks.job import Job
from shoal._runtime.ranks.local import LocalRanks
from shoal._runtime.ranks.segments import GpuSegment, HostSegment
from transforms.placement.plan_memory import aligned


@dataclass(frozen=True)
class Slot:
    """Where an array lies in each rank's copy of the memory called ``block``."""

    block: str
    offset: int
    layout: Layout


class OwnReplica:
    """This process is one rank: the only one, or one of those that an mpiexec started."""

    def __init__(self, job: Job, devices: Sequence[Device], timeout: float) -> None:
        executor = launch(job, devices, timeout)
        assert isinstance(executor, InProcess)
        self._executor = executor
        self._memory: Host = self._executor.rank.memory
        self._blocks: dict[str, Any] = {}
        #: The ranks whose memory this process holds.
        self.ranks = [self._executor.rank.index]

    def allocate(self, block: str, size: int) -> list[Any]:
        """``size`` bytes on the device of each of ``ranks``, in place of an earlier block of that name."""
        with self._memory.current():
            self._blocks[block] = self._memory.allocate(size)
        return [self._blocks[block]]

    def broadcast(self, array: np.ndarray) -> None:
        """Overwrites a gapless array with that of rank 0."""
        if isinstance(self._executor, joined.JoinedRanks):
            self._executor.broadcast(array)

    def agreed(self, value: Any) -> Any:
        """The ``value`` of rank 0."""
        return self._executor.agreed(value)

    def run(self, symbols: dict[str, int], own: Sequence[dict[str, int]], slots: Mapping[str, Slot]) -> None:
        """``own`` holds, for each of ``ranks``, the symbols in which it differs from ``symbols``."""
        arrays = {name: slot.layout.on(self._blocks[slot.block], slot.offset) for name, slot in slots.items()}
        self._executor.run(Call(symbols, {name: slot.layout for name, slot in slots.items()}, own=own[0]), arrays, {})

    def close(self) -> None:
        self._executor.close()
        self._blocks.clear()


class LocalReplicas(LocalRanks):
    """As :class:`OwnReplica`, for ranks that this process starts."""

    def __init__(self, job: Job, devices: Sequence[Device], timeout: float) -> None:
        self.ranks = list(range(len(devices)))
        self._blocks: dict[str, tuple[list[Any], int]] = {}
        super().__init__(job, devices, timeout)

    def _forget_memory(self) -> None:
        #: What the ranks have open. CUDA forbids freeing it before they let go.
        self._mapped: dict[str, list[Any]] = {}

    def allocate(self, block: str, size: int) -> list[Any]:
        size = aligned(size)
        if self._all_gpus:
            segments: list[Any] = [GpuSegment(size, device.gpu or 0) for device in self._devices]
            parts = [segment.bytes for segment in segments]
        else:
            segments = [HostSegment(size * len(self.ranks))]
            parts = [segments[0].bytes[rank * size : (rank + 1) * size] for rank in self.ranks]
        self._blocks[block] = (segments, size)
        return parts

    def broadcast(self, array: np.ndarray) -> None:
        pass

    def run(self, symbols: dict[str, int], own: Sequence[dict[str, int]], slots: Mapping[str, Slot]) -> None:  # type: ignore[override]
        if self.processes.closed:
            self._start()
        for block, (segments, size) in self._blocks.items():
            if self._mapped.get(block) is segments:
                continue
            if self._all_gpus:
                self.processes.ask([{"do": "map", "block": block, "handle": one.handle} for one in segments])
            else:
                self.processes.ask(
                    [{"do": "map", "block": block, "start": r * size} for r in self.ranks], [segments[0].file]
                )
            self._mapped[block] = segments
        places = {name: (slot.block, slot.offset) for name, slot in slots.items()}
        self.processes.ask([{"do": "place", "symbols": symbols | mine, "places": places} for mine in own])
        self.processes.run(self._watch.stuck)

    def close(self) -> None:
        super().close()
        self._blocks.clear()


def replicate(job: Job, devices: Sequence[Device], timeout: float) -> OwnReplica | LocalReplicas:
    is_own = len(devices) == 1 or joined.launched_size() > 1
    return (OwnReplica if is_own else LocalReplicas)(job, devices, timeout)
