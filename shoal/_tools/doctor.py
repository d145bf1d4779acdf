"""``shoal doctor``: what Shoal finds on this machine, and how to get what is missing."""

import importlib.metadata
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from libnodes.build import cache, toolchain
from libnodes.errors import MachineError
from shoal import _devices

_PURPOSES = {
    toolchain.ONEDNN: "fast CPU kernels",
    toolchain.OPENBLAS: "float64 matmuls and factorizations on CPUs",
    toolchain.CUDNN: "fast GPU convolutions",
    toolchain.CUBLASLT: "fast GPU products",
    toolchain.CUSOLVER: "factorizations on GPUs",
    toolchain.CUFFT: "Fourier transforms on GPUs",
    toolchain.NCCL: "several GPUs",
}


@dataclass(frozen=True)
class Finding:
    """``detail`` says what was found, or else how to get it."""

    name: str
    needed_for: str
    found: bool
    detail: str


def findings() -> Iterator[Finding]:
    """The first finding is the one without which nothing can be compiled."""
    yield _program("C++ compiler", "compiling", toolchain.find_cxx(), toolchain.CXX_REMEDY)
    yield _gpu()
    yield _program("CUDA toolkit", "compiling for GPUs", toolchain.find_nvcc(), toolchain.NVCC_REMEDY)
    for vendor, needed_for in _PURPOSES.items():
        if found := vendor.find():
            yield Finding(vendor.name, needed_for, True, f"{'.'.join(map(str, vendor.version()))} at {found.library}")
        else:
            yield Finding(vendor.name, needed_for, False, vendor.remedy)
    yield _mpi()
    yield Finding("Cache", "keeping builds", True, f"{cache.root()} (SHOAL_CACHE_DIR moves it)")


def _program(name: str, needed_for: str, path: Path | None, remedy: str) -> Finding:
    if path is None:
        return Finding(name, needed_for, False, remedy)
    try:
        said = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return Finding(name, needed_for, False, f"{path} does not run. {remedy}")
    version = re.search(r"\d+\.\d+\.\d+", said)
    return Finding(name, needed_for, True, f"{version[0] if version else 'unknown version'} at {path}")


def _gpu() -> Finding:
    try:
        count = _devices.gpu_count()
    except MachineError as error:
        return Finding("GPU", "running on GPUs", False, str(error))
    import cupy

    names = (f"cuda:{n} {cupy.cuda.runtime.getDeviceProperties(n)['name'].decode()}" for n in range(count))
    return Finding("GPU", "running on GPUs", True, f"{', '.join(names)}, through CuPy {cupy.__version__}")


def _mpi() -> Finding:
    remedy = "Install Shoal's extra `mpi`: pip install '.[mpi]'. On a cluster, load its MPI and install mpi4py"
    launcher = shutil.which("mpiexec") or shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
    bindings = next(iter(importlib.metadata.distributions(name="mpi4py")), None)
    if launcher is None or bindings is None:
        return Finding("MPI", "several CPU ranks or nodes", False, remedy)
    return Finding("MPI", "several CPU ranks or nodes", True, f"{launcher}, through mpi4py {bindings.version}")
