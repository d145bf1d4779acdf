"""Stands in for CuPy and the driver on a machine with four GPUs, and records which of them get a context."""

import ctypes
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np

contexts = set()
_thread = threading.local()


def get_device():
    return getattr(_thread, "gpu", 0)


def set_device(gpu):
    _thread.gpu = gpu
    contexts.add(gpu)


class Device(SimpleNamespace):
    """As CuPy's, it goes back to GPU 0, and selects a GPU to describe it."""

    def __init__(self, gpu):
        super().__init__(id=gpu)

    def __enter__(self):
        set_device(self.id)

    def __exit__(self, *_):
        set_device(0)

    @property
    def compute_capability(self):
        with self:
            return "90"


class Array:
    __module__ = "cupy"

    def __init__(self, values):
        set_device(gpu := get_device())
        self._values, self.device = np.array(values), Device(gpu)

    def __getattr__(self, name):
        return getattr(self._values, name)

    def astype(self, dtype):
        return Array(self._values.astype(dtype))

    def get(self, out=None):
        set_device(get_device())  # CuPy selects the array's GPU, and then the earlier one
        if out is not None:
            out[...] = self._values
        return self._values.copy()

    def set(self, values):
        set_device(get_device())
        self._values[...] = values


def _context_state(gpu, flags, is_active):
    is_active.contents.value = gpu in contexts


def install():
    cupy = mock.MagicMock(ndarray=Array, asarray=lambda values, **_: Array(values))
    cupy.cuda.Device, runtime = Device, cupy.cuda.runtime
    runtime.configure_mock(
        getDevice=get_device,
        setDevice=set_device,
        getDeviceCount=lambda: 4,
        deviceGetAttribute=lambda attribute, gpu: {75: 9, 76: 0}[attribute],
        deviceGetPCIBusId=lambda gpu: f"0000:0{gpu}:00.0",
    )
    sys.modules.update({"cupy": cupy, "cupy.cuda": cupy.cuda, "cupyx": mock.MagicMock()})
    driver, load = SimpleNamespace(cuDevicePrimaryCtxGetState=_context_state), ctypes.CDLL
    ctypes.CDLL = lambda name, *rest, **named: driver if name == "libcuda.so.1" else load(name, *rest, **named)
