"""Everything, beyond the program itself, on which a build depends."""

import hashlib
import os
import sys
from collections.abc import Mapping
from typing import Any

import dace
import numpy as np
from dace.codegen.compiler import host_isa_id

from libnodes.build import cache, toolchain
from shoal._shadowing import PACKAGES
from transforms.dace_faults import symbolic_math

_VARIABLES = ("CXXFLAGS", "CUDAFLAGS", "LDFLAGS", "NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS")
_INCIDENTAL = ("guid", "debuginfo", "orig_sdfg", "transformation_hist")


def environment(gpu_architecture: str | None) -> str:
    """A digest of the hardware, the libraries and the settings. Compilers are left to :func:`compilers`."""
    on_gpu = (toolchain.CUDNN, toolchain.CUBLASLT, toolchain.CUSOLVER, toolchain.CUFFT, toolchain.NCCL)
    vendors = on_gpu if gpu_architecture else (toolchain.ONEDNN, toolchain.OPENBLAS)
    libraries = [found and toolchain.file_identity(found.library) for found in (vendor.find() for vendor in vendors)]
    settings = [dace.Config.get(section) for section in ("compiler", "optimizer", "library")]
    variables = [os.environ.get(name) for name in _VARIABLES]
    return cache.key(
        cache.own_code(), dace.__version__, host_isa_id(), gpu_architecture, libraries, settings, variables
    )


def compilers(on_gpu: bool) -> str | None:
    """A digest of the compilers, or None if one is missing."""
    found = [toolchain.find_cxx(), *([toolchain.find_nvcc()] if on_gpu else [])]
    return cache.key(list(map(toolchain.file_identity, found)))[:8] if all(found) else None


def with_expansions(base: type, *parts: Any) -> str | None:
    """A digest of ``parts`` and of the default expansion of each kind of ``base``.

    None if such a node or expansion is the user's own, and so may change unseen.
    """
    classes, defaults = [base], set()
    for node in classes:
        classes += node.__subclasses__()
        known = getattr(node, "implementations", {})
        if not all(cls.__module__.partition(".")[0] in (*PACKAGES, "dace") for cls in (node, *known.values())):
            return None
        defaults.add((node.__name__, getattr(node, "default_implementation", None)))
    modules = [(name, module) for name, module in list(sys.modules.items()) if _is_library(name)]
    defaults.update((name, vars(module).get("default_implementation")) for name, module in modules if module)
    return of_json(sorted(pair for pair in defaults if pair[1]), *parts)


def _is_library(module: str) -> bool:
    return module == "libnodes" or module.startswith("dace.libraries.")


def of_json(*parts: Any) -> str:
    """A digest that leaves out what differs between two imports of one model, or two parses of one program."""

    def stripped(data: Any) -> Any:
        if isinstance(data, dict):
            return {key: stripped(value) for key, value in data.items() if key not in _INCIDENTAL}
        return list(map(stripped, data)) if isinstance(data, list) else data

    return cache.key(stripped(list(parts)))


@symbolic_math.adjusted()
def graph(sdfg: dace.SDFG) -> str:
    """Instrumented code names the folder for its reports."""
    return of_json(sdfg.to_json(), sdfg.is_instrumented() and os.path.abspath(sdfg.build_folder))


def arrays(values: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(values.items()):
        array = np.asarray(value)
        digest.update(repr((name, array.dtype.str, array.dtype.name, array.shape)).encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
