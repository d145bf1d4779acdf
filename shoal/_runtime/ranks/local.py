"""Ranks in processes that the caller starts on its own machine. Arrays reach them through shared memory."""

import ctypes
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from libnodes.collectives import mpi
from libnodes.errors import MachineError
from libnodes.formulas import dtypes
from shoal._runtime import checking
from shoal._runtime.arrays import gpu_of
from shoal._runtime.devices import Device
from shoal._runtime.ranks import environment, pmi
from shoal._runtime.ranks.call import Call, assign
from shoal._runtime.ranks.job import Job
from shoal._runtime.ranks.processes import Processes
from shoal._runtime.ranks.segments import GpuSegment, HostSegment
from shoal._runtime.ranks.watch import Status, Watch
from transforms.placement.plan_memory import ALIGNMENT, aligned


class LocalRanks:
    """After a failure all ranks are gone, and the next call starts new ones."""

    def __init__(self, job: Job, devices: Sequence[Device], timeout: float) -> None:
        self._job, self._devices, self._timeout = job, devices, timeout
        self._guard = 0 if checking.mode() is checking.Mode.OFF else checking.GUARD
        self._all_gpus = all(device.is_gpu for device in devices)
        #: The GPU through which arrays reach the ranks, if all of them can read its memory.
        self._hub = devices[0].gpu if self._all_gpus and not _without_peer_access(devices) else None
        if job.lowered.shared and self._hub is None and any(device.is_gpu for device in devices):
            cut_off = _without_peer_access(devices)[0]
            raise MachineError(
                f"use_p2p needs every rank to reach the memory of {devices[0]}, and {cut_off} cannot. "
                "Leave use_p2p off, or use devices that `nvidia-smi topo -p2p r` shows as connected."
            )
        pmi.unlink_own_memory()  # DaCe's parser starts MPI in this process, wherever mpi4py is installed
        self._start()

    def _start(self) -> None:
        devices, count = self._devices, len(self._devices)
        self._forget_memory()
        board = HostSegment(ctypes.sizeof(Status) * count)
        self._statuses = list((Status * count).from_buffer(board.bytes.data))
        self._watch = Watch(self._statuses, self._timeout)
        names, shares = list(map(str, devices)), environment.share_cores(devices)
        self.processes = Processes(
            names, None if self._all_gpus else mpi.require(), environment.of_local_ranks(count), self._timeout
        )
        threads = environment.threads(sum(not device.is_gpu for device in devices), len(os.sched_getaffinity(0)))

        def load(rank: int) -> dict[str, Any]:
            variables = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
            variables |= environment.for_nccl(rank, devices) if self._all_gpus else {}
            own = {"gpu": devices[rank].gpu, "cores": shares[rank], "variables": variables}
            return {"do": "load", "job": self._job.to_json(), "name_group": self._all_gpus and rank == 0, **own}

        unique_id = self.processes.ask(list(map(load, range(count))), [board.file], is_start=True)[0]["unique_id"]
        self.processes.ask([{"do": "connect", "unique_id": unique_id}] * count, is_start=True)

    def _forget_memory(self) -> None:
        self._host: HostSegment | None = None
        self._gpu: GpuSegment | None = None
        self._arranged: tuple[Call, list[str]] | None = None
        self._loads: list[tuple[str, Any]] = []
        self._stores: list[tuple[str, Any]] = []
        self._scalars: list[tuple[str, np.ndarray]] = []
        #: In the checking mode, each shared memory and the guards of the arrays in it.
        self._guarded: list[tuple[Any, checking.Guards]] = []

    @property
    def bytes_sent(self) -> list[int]:
        return [status.bytes_sent for status in self._statuses]

    def agreed(self, value: Any) -> Any:
        return value

    def run(self, call: Call, arrays: Mapping[str, Any], values: Mapping[str, np.generic]) -> None:
        if self.processes.closed:
            self._start()
        try:
            shared = self._job.lowered.shared
            on_gpu = (
                [] if self._hub is None else [n for n in call.layouts if n in shared or gpu_of(arrays[n]) is not None]
            )
            if self._arranged != (call, on_gpu):
                self._arrange(call, on_gpu)
            for memory, _ in self._guarded:
                assign(memory, np.full(memory.shape, checking.POISON, np.uint8))
            for name, view in self._loads:
                assign(view, arrays[name])
            for name, view in self._scalars:
                view[0] = values[name]
            self.processes.run(self._watch.stuck)
            for _, guards in self._guarded:
                guards.verify()
            for name, view in self._stores:
                assign(arrays[name], view)
        except BaseException:
            if self.processes.closed:
                self._forget_memory()
            raise

    def _arrange(self, call: Call, on_gpu: list[str]) -> None:
        """Gives each array a place in shared memory, and tells the ranks."""
        self._arranged, places, ends = None, {}, [self._guard] * 2
        for name, layout in call.layouts.items():
            side = name in on_gpu
            places[name] = (ends[side], side)
            ends[side] += aligned(layout.size) + self._guard
        scalars = {name: (ends[False] + n * ALIGNMENT, dtype) for n, (name, dtype) in enumerate(call.scalars.items())}
        ends[False] += len(scalars) * ALIGNMENT
        host, gpu = self._host, self._gpu
        if host is None or host.bytes.size < ends[False]:
            host = HostSegment(ends[False])
        if on_gpu and self._hub is not None and (gpu is None or gpu.bytes.size < ends[True]):
            gpu = GpuSegment(ends[True], self._hub)
        message: dict[str, Any] = {"do": "arrange", "symbols": call.symbols, "places": places, "scalars": scalars}
        message["handle"] = gpu.handle if gpu and gpu is not self._gpu else None
        self.processes.ask([message] * len(self._devices), [] if host is self._host else [host.file])
        self._host, self._gpu = host, gpu

        memories = (host.bytes, gpu and gpu.bytes)
        views = [(name, call.layouts[name].on(memories[side], offset)) for name, (offset, side) in places.items()]
        self._loads = [(name, view) for name, view in views if call.layouts[name].is_read and view.size]
        self._stores = [(name, view) for name, view in views if call.layouts[name].is_written and view.size]
        self._scalars = [(n, np.ndarray(1, dtypes.to_numpy(t), host.bytes, at)) for n, (at, t) in scalars.items()]
        self._guarded = []
        for side, memory in zip((False, True), memories if self._guard else (), strict=False):
            if spans := {n: (at, call.layouts[n].size) for n, (at, where) in places.items() if where == side}:
                self._guarded.append((memory, checking.Guards(memory, spans)))
        self._arranged = (call, on_gpu)

    def close(self) -> None:
        sent = self.bytes_sent
        self.processes.close()
        self._forget_memory()
        self._statuses = [Status(bytes_sent=count) for count in sent]


def _without_peer_access(devices: Sequence[Device]) -> list[Device]:
    """The devices that cannot reach the memory of the first."""
    first = devices[0]

    def reaches(device: Device) -> bool:
        if device == first or not (device.is_gpu and first.is_gpu):
            return device == first
        import cupy

        return bool(cupy.cuda.runtime.deviceCanAccessPeer(device.gpu, first.gpu))

    return [device for device in devices if not reaches(device)]
