"""What a build needs of the machine that runs it, and whether this one has it."""

import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from libnodes.build import processor, toolchain
from libnodes.collectives import mpi
from libnodes.errors import MachineError

#: Linux's names for the features of Arm processors, where they differ from those in the compilers' macros.
_ON_ARM = {
    "BF16_VECTOR_ARITHMETIC": "bf16",
    "COMPLEX": "fcma",
    "DOTPROD": "asimddp",
    "FP16_FML": "asimdfhm",
    "FP16_SCALAR_ARITHMETIC": "fphp",
    "FP16_VECTOR_ARITHMETIC": "asimdhp",
    "JCVT": "jscvt",
    "MATMUL_INT8": "i8mm",
    "QRDMX": "asimdrdm",
    "RCPC": "lrcpc",
    "SVE_MATMUL_INT8": "svei8mm",
}


def _plain(feature: str) -> str:
    if feature.startswith("ARM_FEATURE_"):
        feature = _ON_ARM.get(name := feature.removeprefix("ARM_FEATURE_"), name)
    return feature.lower().replace("_", "")


def _features() -> dict[str, str]:
    """This processor's features, by the names that compilers' macros also reduce to."""
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {_plain(name): name for name in (listed[1].split() if listed else ())}


def processor_features() -> list[str]:
    """The features of this processor that the C++ compiler may use."""
    known = _features()
    return sorted(known[name] for name in set(map(_plain, processor.switches())) if name in known)


def needs(folder: Path, descriptions: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """For the code in ``folder``, which was made on this machine and has these ``descriptions``."""
    code = b"".join(path.read_bytes() for path in folder.rglob("*.so"))
    linked = [vendor for vendor in toolchain.VENDORS if vendor.library_pattern.rstrip("*").encode() in code]
    return {
        "machine": platform.machine(),
        "features": sorted({name for description in descriptions for name in description["features"]}),
        "libraries": {vendor.name: version for vendor in linked if (version := vendor.version())},
        "mpi": _kind_of_mpi() if b"libmpi" in code else None,
    }


def _kind_of_mpi() -> str:
    """Those that descend from MPICH share its interface."""
    return "Open MPI" if mpi.require().is_open_mpi else "MPICH"


def check(needs: Mapping[str, Any], what: str) -> None:
    """Raises MachineError, which speaks of ``what``, unless this machine meets ``needs``."""
    if needs["machine"] != platform.machine():
        raise MachineError(f"{what} was built for {needs['machine']}, not {platform.machine()}. Compile it here.")
    if missing := sorted(set(needs["features"]) - set(_features().values())):
        older = "armv8-a" if platform.machine() == "aarch64" else "x86-64-v3"
        raise MachineError(
            f"{what} uses instructions that this processor lacks: {', '.join(missing)}. "
            f"Compile it here, or for older processors with `shoal compile --cpu {older}`."
        )
    if (kind := needs.get("mpi")) and kind != _kind_of_mpi():  # the first release recorded none
        raise MachineError(
            f"{what} was built for {kind}, and this machine has {_kind_of_mpi()}. Compile it here, or set MPICC to "
            f"the mpicc of {kind}."
        )
    for vendor in toolchain.VENDORS:
        if wanted := needs["libraries"].get(vendor.name):
            found = vendor.version()
            if not found or found[0] != wanted[0] or found[1] < wanted[1]:
                here = f"this machine has {'.'.join(map(str, found))}" if found else "it was not found"
                raise MachineError(
                    f"{what} needs {vendor.name} {wanted[0]}.{wanted[1]} or a later {wanted[0]}.x, and {here}. "
                    f"{vendor.remedy}."
                )
