"""Everything, beyond the program itself, on which a build depends."""

import functools
import hashlib
import os
from pathlib import Path
from typing import Any

import dace
from dace.codegen.compiler import host_isa_id

import libnodes
from libnodes.build import cache, toolchain
from shoal._shadowing import PACKAGES

_VARIABLES = ("CXXFLAGS", "CUDAFLAGS", "LDFLAGS", "NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS")


@functools.cache
def _own_code() -> str:
    digest, home = hashlib.sha256(), Path(libnodes.__file__).parent.parent
    for package in ("shoal", *PACKAGES):
        for path in sorted((home / package).rglob("*")):
            if path.suffix in (".py", ".h", ".cpp", ".cu", ".cuh"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


def environment(gpu_architecture: str | None) -> str:
    """A digest of the hardware, the libraries and the settings. Compilers are left to :func:`compilers`."""
    vendors = (toolchain.CUDNN, toolchain.CUBLASLT, toolchain.NCCL) if gpu_architecture else (toolchain.ONEDNN,)
    libraries = [found and toolchain.file_identity(found.library) for found in (vendor.find() for vendor in vendors)]
    settings = [dace.Config.get(section) for section in ("compiler", "optimizer", "library")]
    variables = [os.environ.get(name) for name in _VARIABLES]
    return cache.key(_own_code(), dace.__version__, host_isa_id(), gpu_architecture, libraries, settings, variables)


def compilers(on_gpu: bool) -> str | None:
    """A digest of the compilers, or None if one is missing."""
    found = [toolchain.find_cxx(), *([toolchain.find_nvcc()] if on_gpu else [])]
    return cache.key(list(map(toolchain.file_identity, found)))[:8] if all(found) else None


def expansions() -> list | None:
    """The default expansion of each operator. None if one is defined outside Shoal, and may change unseen."""
    classes, found = [libnodes.Operator], [libnodes.default_implementation]  # type: ignore[attr-defined]
    for node in classes:
        classes += node.__subclasses__()
        known = getattr(node, "implementations", {})
        if not all(cls.__module__.partition(".")[0] in PACKAGES for cls in (node, *known.values())):
            return None
        if getattr(node, "default_implementation", None):
            found.append([node.__name__, node.default_implementation])
    return found


def graph(sdfg: dace.SDFG) -> str:
    """A digest of all that ``sdfg`` says, leaving out what differs between two imports of one model."""

    def stripped(data: Any) -> Any:
        if isinstance(data, dict):
            return {
                k: stripped(v)
                for k, v in data.items()
                if k not in ("guid", "debuginfo", "orig_sdfg", "transformation_hist")
            }
        return list(map(stripped, data)) if isinstance(data, list) else data

    return cache.key(stripped(sdfg.to_json()))
