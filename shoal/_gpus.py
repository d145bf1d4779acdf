"""Selects and describes GPUs. CUDA opens a context on each GPU that a process selects, so none is selected in vain."""

import contextlib
import ctypes
import itertools
from collections.abc import Collection, Iterator

_CAPABILITY_ATTRIBUTES = (75, 76)  # cudaDevAttrComputeCapabilityMajor and Minor
_NVLINK = 2  # NVML_P2P_CAPS_INDEX_NVLINK


@contextlib.contextmanager
def selected(gpu: int | None) -> Iterator[None]:
    """Makes ``gpu`` the thread's GPU, if it is not None. The one before comes back only if the process uses it.

    CuPy's ``with Device`` would go back to GPU 0 in any case.
    """
    if gpu is None:
        yield
        return
    from cupy.cuda import runtime

    before = runtime.getDevice()
    runtime.setDevice(gpu)
    try:
        yield
    finally:
        if before != gpu and _has_context(before):
            runtime.setDevice(before)


def _has_context(gpu: int) -> bool:
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(gpu, ctypes.pointer(flags), ctypes.pointer(is_active))
    return bool(is_active.value)


def compute_capability(gpu: int) -> str:
    from cupy.cuda import runtime

    return "".join(str(runtime.deviceGetAttribute(attribute, gpu)) for attribute in _CAPABILITY_ATTRIBUTES)


def visible_buses() -> list[str]:
    """Each GPU's PCI address, which tells GPUs apart even where each process sees its own as number 0."""
    from cupy.cuda import runtime

    return [str(runtime.deviceGetPCIBusId(gpu)) for gpu in range(runtime.getDeviceCount())]


def have_nvlink(buses: Collection[str]) -> bool:
    """Whether NVLink joins each two of the GPUs at these addresses."""
    if len(set(buses)) < 2:
        return True
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    handles, status = {bus: ctypes.c_void_p() for bus in buses}, ctypes.c_int()
    find, ask = nvml.nvmlDeviceGetHandleByPciBusId_v2, nvml.nvmlDeviceGetP2PStatus
    if nvml.nvmlInit_v2() or any(find(bus.encode(), ctypes.pointer(handle)) for bus, handle in handles.items()):
        return False
    pairs = itertools.combinations(handles.values(), 2)
    return not any(ask(a, b, _NVLINK, ctypes.pointer(status)) or status.value for a, b in pairs)
