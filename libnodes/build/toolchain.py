"""Finds compilers and vendor libraries, without running any of them."""

import dataclasses
import functools
import importlib.metadata
import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dace.config import Config

from libnodes.errors import MachineError

CXX_REMEDY = "Install g++ 11 or newer (for example `apt install g++`), or set CXX to a C++20 compiler."
NVCC_REMEDY = "Install the CUDA toolkit or load its module, and put nvcc on PATH or set CUDA_HOME."
GPU_EXTRA = "Install Shoal's extra `cuda13` (or `cuda12`, to match your toolkit): pip install '.[cuda13]'"


def _programs(candidates: Iterable[str | None]) -> list[Path]:
    return [Path(found).absolute() for name in candidates if name and (found := shutil.which(name))]


def find_cxx() -> Path | None:
    """The C++ compiler that DaCe's settings or ``CXX`` name, else the system's."""
    chosen = Config.get("compiler", "cpu", "executable") or os.environ.get("CXX")
    return next(iter(_programs([chosen] if chosen else ["c++", "g++", "clang++"])), None)


def find_nvcc() -> Path | None:
    """The first nvcc that lies in a toolkit. A wrapper script elsewhere does not show where the headers are."""
    homes = [Config.get("compiler", "cuda", "path"), os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    named = [os.environ.get("CUDACXX"), *(f"{home}/bin/nvcc" for home in homes if home)]
    found = (path.resolve() for path in _programs([*named, "nvcc", "/usr/local/cuda/bin/nvcc"]))
    return next((path for path in found if (cuda_home(path) / "include" / "cuda_runtime.h").is_file()), None)


def cuda_home(compiler: Path) -> Path:
    """The folder above the toolkit's headers and libraries. conda has them under ``targets`` alone."""
    home = compiler.parent.parent
    folders = (home, *sorted(home.glob("targets/*")))
    return next((folder for folder in folders if (folder / "include" / "cuda_runtime.h").is_file()), home)


def cxx() -> Path:
    if (found := find_cxx()) is None:
        raise MachineError(f"No C++ compiler was found. {CXX_REMEDY}")
    return found


def nvcc() -> Path:
    if (found := find_nvcc()) is None:
        raise MachineError(f"The CUDA compiler nvcc was not found. {NVCC_REMEDY}")
    return found


def cuda_library_folders(compiler: Path | None = None) -> list[Path]:
    """The folders of the toolkit that hold the CUDA runtime."""
    home = cuda_home(compiler or nvcc())
    return [folder for folder in (home / "lib64", home / "lib") if folder.is_dir()]


def file_identity(path: Path | None) -> str | None:
    """Text that changes when the file at ``path`` is replaced."""
    if path is None:
        return None
    status = path.stat()
    return f"{path.resolve()}:{status.st_size}:{status.st_mtime_ns}"


@dataclass(frozen=True)
class Installation:
    include: Path
    library: Path


@dataclass(frozen=True)
class Vendor:
    """A library that can come from a wheel, a module or the system. A folder named in ``variables`` wins."""

    name: str
    header: str
    library_pattern: str
    variables: tuple[str, ...]
    remedy: str
    #: The header that states the version, and the prefix of its MAJOR, MINOR and PATCH macros.
    version_header: str
    version_prefix: str

    def version(self) -> list[int]:
        """That of the installation that is found, or nothing."""
        found = self.find()
        if found is None or not (path := found.include / self.version_header).is_file():
            return []
        text = path.read_text()
        if single := re.search(rf"#define {self.version_prefix} +(\d+)", text):  # CUDA's, as in 13000
            return [int(single[1]) // 1000, int(single[1]) % 1000 // 10]
        if named := re.search(rf'#define {self.version_prefix}_VERSION "\D*(\d+)\.(\d+)\.(\d+)', text):  # OpenBLAS's
            return list(map(int, named.groups()))
        return list(map(int, re.findall(rf"#define {self.version_prefix}_(?:MAJOR|MINOR|PATCH\w*) +(\d+)", text)))

    def find(self) -> Installation | None:
        named = tuple(os.environ[variable] for variable in self.variables if os.environ.get(variable))
        return _search(self.header, self.library_pattern, named)


@functools.cache
def _search(header: str, library_pattern: str, named: tuple[str, ...]) -> Installation | None:
    arch = sysconfig.get_config_var("MULTIARCH") or ""
    for prefix in (*map(Path, named), *_prefixes()):
        includes = [folder for folder in (prefix / "include", prefix / "include" / arch) if (folder / header).is_file()]
        folders = (prefix / "lib", prefix / "lib64", prefix / "lib" / arch)
        if includes and (libraries := [path for folder in folders for path in sorted(folder.glob(library_pattern))]):
            return Installation(includes[0], libraries[0])
    return None


def _cuda_major() -> str | None:
    """That of CuPy, which Shoal's extra chose. Beside it, torch may have installed the libraries of another."""
    installed = (major for major in ("13", "12") if any(importlib.metadata.distributions(name=f"cupy-cuda{major}x")))
    return next(installed, None)


def _prefixes() -> Iterator[Path]:
    if spec := importlib.util.find_spec("nvidia"):
        major = _cuda_major()
        for location in spec.submodule_search_locations or ():
            for folder in sorted(Path(location).iterdir()):  # as cu13, or as cublas up to CUDA 12
                if not major or folder.name == f"cu{major}" or not re.fullmatch(r"cu\d+", folder.name):
                    yield folder
    if spec := importlib.util.find_spec("scipy_openblas32"):
        yield from map(Path, spec.submodule_search_locations or ())
    yield Path(sys.prefix)
    for wheel in importlib.metadata.distributions(name="onednn-cpu-gomp"):  # it installs outside site-packages
        yield from (Path(file.locate()).resolve().parent.parent for file in wheel.files or () if ".so" in file.name)
    if compiler := find_nvcc():
        yield cuda_home(compiler)
    yield from (Path(folder).parent for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder)
    yield from (Path("/usr/local"), Path("/usr"))


ONEDNN = Vendor(
    "oneDNN",
    "oneapi/dnnl/dnnl.hpp",
    "libdnnl.so.3",
    ("DNNLROOT",),
    "Install onednn-cpu-gomp and onednn-devel-cpu-gomp with pip, or set DNNLROOT to a oneDNN 3 built with OpenMP",
    "oneapi/dnnl/dnnl_version.h",
    "DNNL_VERSION",
)
OPENBLAS = Vendor(
    "OpenBLAS",
    "cblas.h",
    "libscipy_openblas.so",
    (),
    "Install scipy-openblas32 with pip",
    "openblas_config.h",
    "OPENBLAS",
)
CUDNN = Vendor(
    "cuDNN",
    "cudnn.h",
    "libcudnn.so.9",
    ("CUDNN_HOME", "CUDNN_ROOT"),
    f"{GPU_EXTRA}, or set CUDNN_HOME",
    "cudnn_version.h",
    "CUDNN",
)
CUBLASLT = Vendor(
    "cuBLASLt",
    "cublasLt.h",
    "libcublasLt.so.*",
    ("CUBLAS_HOME",),
    f"{GPU_EXTRA}, or set CUBLAS_HOME",
    "cublas_api.h",
    "CUBLAS_VER",
)
CUBLAS = dataclasses.replace(CUBLASLT, name="cuBLAS", header="cublas_v2.h", library_pattern="libcublas.so.*")
CUSOLVER = Vendor(
    "cuSOLVER",
    "cusolverDn.h",
    "libcusolver.so.*",
    ("CUSOLVER_HOME",),
    f"{GPU_EXTRA}, or set CUSOLVER_HOME",
    "cusolver_common.h",
    "CUSOLVER_VER",
)
CUFFT = Vendor(
    "cuFFT", "cufft.h", "libcufft.so.*", ("CUFFT_HOME",), f"{GPU_EXTRA}, or set CUFFT_HOME", "cufft.h", "CUFFT_VER"
)
NCCL = Vendor(
    "NCCL", "nccl.h", "libnccl.so.2", ("NCCL_HOME", "NCCL_ROOT"), f"{GPU_EXTRA}, or set NCCL_HOME", "nccl.h", "NCCL"
)
CUDART = Vendor(
    "the CUDA runtime",
    "cuda_runtime_api.h",
    "libcudart.so.*",
    ("CUDA_HOME",),
    NVCC_REMEDY.rstrip("."),
    "cuda_runtime_api.h",
    "CUDART_VERSION",
)
VENDORS = (ONEDNN, OPENBLAS, CUDNN, CUBLASLT, CUBLAS, CUSOLVER, CUFFT, NCCL, CUDART)
