"""Reads the ``devices`` argument, and finds out which GPUs there are."""

import functools
import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from libnodes.build.toolchain import GPU_EXTRA
from libnodes.errors import InputError, MachineError
from shoal import _gpus

_MOST_THREADS = 1024
_AFTER_FORK = (
    "No GPU can be used, since CUDA does not start in a forked child of a process that used it. Start the process "
    "with multiprocessing's method 'spawn', or choose the device 'cpu'."
)


@dataclass(frozen=True)
class Device:
    """The CPU, or the GPU with the number ``gpu``."""

    gpu: int | None = None
    #: The compute capability to build for, if the GPU need not be here.
    assumed: str | None = None
    #: How many threads a CPU rank uses, if the user said.
    threads: int | None = None

    @property
    def is_gpu(self) -> bool:
        return self.gpu is not None

    def __str__(self) -> str:
        return f"cuda:{self.gpu}" if self.is_gpu else "cpu"

    def architecture(self) -> str | None:
        """The GPU's compute capability, such as ``"90"``."""
        return self.assumed if self.gpu is None or self.assumed else _gpus.compute_capability(self.gpu)


def threads(sharers: int, cores: int) -> int:
    """The threads of each of ``sharers`` ranks on ``cores`` cores. ``OMP_NUM_THREADS`` can lower it."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return max(1, min(cores // max(sharers, 1), int(asked) if asked.isdecimal() else cores))


def gpu_count() -> int:
    """Raises MachineError, with the reason, rather than give 0."""
    try:
        import cupy
    except ImportError as error:
        reason = "is not installed" if error.name == "cupy" else "cannot be loaded"
        raise MachineError(f"No GPU can be used, because CuPy {reason}. {GPU_EXTRA}.") from error
    try:
        count = int(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError as error:
        if "cudaErrorInitializationError" in str(error):  # as when another library started CUDA in the parent
            raise MachineError(_AFTER_FORK) from error
        raise MachineError(
            f"No GPU can be used ({error}). Check the NVIDIA driver with nvidia-smi and the variable "
            "CUDA_VISIBLE_DEVICES, or choose the device 'cpu'."
        ) from error
    if _process_that_started_cuda() != os.getpid():
        raise MachineError(_AFTER_FORK)
    return count


@functools.cache
def _process_that_started_cuda() -> int:
    return os.getpid()


def parse_devices(devices: Any, architecture: str | None = None) -> list[Device]:
    """One device for each rank. Raises an error if one does not exist, unless the GPUs' ``architecture`` is given."""
    if architecture is not None and not re.fullmatch(r"(sm_)?\d{2,3}", architecture):
        raise InputError(f"There is no GPU architecture {architecture!r}. Name one as in sm_90.")
    devices = "cuda" if devices is None and architecture else devices
    if devices is None:
        try:
            return [Device(0 if gpu_count() else None)]
        except MachineError:
            return [Device()]
    entries = (
        devices.split(",") if isinstance(devices, str) else devices if isinstance(devices, list | tuple) else [devices]
    )
    found = list(map(_device, entries))
    if not found:
        raise InputError("`devices` is empty. Name at least one, such as 'cpu' or 'cuda:0'.")
    if architecture:
        return [Device(d.gpu, architecture.removeprefix("sm_")) if d.is_gpu else d for d in found]
    for device in set(found):
        if device.gpu is not None and device.gpu >= (count := gpu_count()):
            raise InputError(
                f"There is no {device}: this process sees {count} GPU{'s' * (count != 1)}, numbered from 0."
            )
    return found


def with_threads(devices: list[Device], count: Any) -> list[Device]:
    """For the argument ``threads``."""
    if count is None:
        return devices
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or not 1 <= count <= _MOST_THREADS:
        raise InputError(f"`threads` must be a whole number from 1 to {_MOST_THREADS}, not {count!r}.")
    return [device if device.is_gpu else Device(threads=int(count)) for device in devices]


def _device(entry: Any) -> Device:
    if type(entry).__module__.startswith("cupy") and hasattr(entry, "id"):
        entry = entry.id
    if isinstance(entry, int | np.integer) and not isinstance(entry, bool):
        entry = f"cuda:{entry}"
    match = re.fullmatch(r"(cpu)|cuda(?::(\d+))?", str(entry).strip().lower())  # a torch device prints as its name
    if match is None:
        raise InputError(f"There is no device {entry!r}. Use 'cpu', 'cuda', or 'cuda:N' with a GPU's number.")
    return Device(None if match[1] else int(match[2] or 0))
