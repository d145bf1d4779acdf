"""Finds an MPI, through its compiler wrapper."""

import functools
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from libnodes.errors import MachineError

REMEDY = "Install Shoal's extra `mpi` (pip install '.[mpi]'), or load an MPI module so that mpicc is on PATH"


@dataclass(frozen=True)
class Mpi:
    wrapper: Path
    includes: tuple[Path, ...]
    library: Path
    is_open_mpi: bool

    @property
    def mpiexec(self) -> str:
        return shutil.which("mpiexec", path=self.wrapper.parent) or "mpiexec"


def find() -> Mpi | None:
    """The MPI of ``MPICC``, else of the first mpicc on ``PATH``, else the one installed beside this Python.

    In a process that an mpiexec started, only an MPI of that mpiexec's family will do.
    """
    folders = (*os.get_exec_path(), str(Path(sys.prefix) / "bin"))
    names = (os.environ.get("MPICC"), *(str(Path(folder).absolute() / "mpicc") for folder in folders))
    for wrapper in (shutil.which(name) for name in names if name):
        found = _ask(Path(wrapper).absolute()) if wrapper else None
        if found and ("MPI_LOCALRANKID" if found.is_open_mpi else "OMPI_COMM_WORLD_SIZE") not in os.environ:
            return found
    return None


def require() -> Mpi:
    if (found := find()) is None:
        raise MachineError(f"CPU ranks talk through MPI, and none was found. {REMEDY}.")
    return found


@functools.cache
def _ask(wrapper: Path) -> Mpi | None:
    try:
        flags = shlex.split(subprocess.run([wrapper, "-show"], capture_output=True, text=True, check=True).stdout)
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None

    def folders(prefix: str) -> list[Path]:
        return [Path(flag[2:]) for flag in flags if flag.startswith(prefix)]

    includes = folders("-I") or [Path("/usr/include")]
    system = [Path("/usr/lib") / (sysconfig.get_config_var("MULTIARCH") or ""), Path("/usr/lib64")]
    headers = [path for folder in includes if (path := folder / "mpi.h").is_file()]
    # Intel's wrapper also names the bindings for Fortran, as libmpifort. The library for C has the shortest name.
    names = sorted((f"lib{flag[2:]}.so" for flag in flags if flag.startswith("-lmpi")), key=len)
    libraries = [path for name in names for folder in (*folders("-L"), *system) if (path := folder / name).is_file()]
    if not headers or not libraries:
        return None
    library = libraries[0]
    if not library.is_symlink():  # a wheel cannot hold a link, so it has a linker script in its place
        library = min(library.parent.glob(f"{library.name}.*"), default=library)
    return Mpi(wrapper, tuple(includes), library, "define OPEN_MPI" in headers[0].read_text(errors="replace"))
