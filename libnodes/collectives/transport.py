"""The ways in which ranks can talk, each with its build of the C++ in ``native``."""

from dataclasses import dataclass
from pathlib import Path

import dace

from libnodes import environments
from libnodes.build import cache, toolchain
from libnodes.build.support_library import run_compiler
from libnodes.collectives import mpi
from libnodes.errors import MachineError

SOURCES = Path(__file__).parent / "native"


@dataclass(frozen=True)
class Transport:
    """``name`` is the implementation that a node takes to use this transport, and ``backend`` that of DaCe's nodes."""

    name: str
    backend: str | None
    on_gpu: bool

    def build(self) -> Path:
        """The shared library, from the cache if it is there. ``link.cmake`` beside it links a program to it."""
        flags, libraries = self._needs()
        sources = [path.read_text() for path in sorted(SOURCES.glob("*.[hc]*"))]
        identity = cache.key(sources, flags, list(map(toolchain.file_identity, (toolchain.cxx(), *libraries))))
        name = f"libshoal_ranks_{identity}.so"
        return cache.entry("support", identity, lambda folder: _compile(folder / name, flags, libraries)) / name

    def _needs(self) -> tuple[list[str], list[Path]]:
        flags: list[str] = []
        libraries: list[Path] = []
        if self.backend == "MPI":
            found = mpi.require()
            flags += ["-DSHOAL_MPI", *(f"-I{folder}" for folder in found.includes)]
            libraries.append(found.library)
        if self.backend == "NCCL":
            if (nccl := toolchain.NCCL.find()) is None:
                raise MachineError(f"GPU ranks talk through NCCL, which was not found. {toolchain.NCCL.remedy}.")
            flags += ["-DSHOAL_NCCL", f"-I{nccl.include}"]
            libraries.append(nccl.library)
        if self.on_gpu:
            flags += ["-DSHOAL_CUDA", f"-I{toolchain.cuda_home(toolchain.nvcc()) / 'include'}"]
            libraries += [path for folder in toolchain.cuda_library_folders() for path in folder.glob("libcudart.so")][
                :1
            ]
        return flags, libraries


def _compile(library: Path, flags: list[str], libraries: list[Path]) -> None:
    search = [flag for path in libraries for flag in ("-Xlinker", f"-rpath={path.parent}")]
    command = [toolchain.cxx(), "-std=c++20", "-O2", "-fPIC", "-shared", f"-Wl,-soname,{library.name}", *flags]
    run_compiler("communication", [*command, SOURCES / "ranks.cpp", *libraries, *search, "-o", library])
    linked = [f"${{CMAKE_CURRENT_LIST_DIR}}/{library.name}", *map(str, libraries)]
    (library.parent / "link.cmake").write_text("".join(f'list(APPEND DACE_LIBS "{path}")\n' for path in linked))


SINGLE = Transport("pure", None, on_gpu=False)
MPI = Transport("MPI", "MPI", on_gpu=False)
#: For a GPU rank among CPU ranks: messages pass through host memory.
STAGED_MPI = Transport("StagedMPI", "MPI", on_gpu=True)
NCCL = Transport("NCCL", "NCCL", on_gpu=True)


def between(is_gpu: bool, gpus: int, ranks: int) -> Transport:
    """That of one of ``ranks`` ranks, of which ``gpus`` have a GPU."""
    if ranks == 1:
        return SINGLE
    return NCCL if gpus == ranks else STAGED_MPI if is_gpu else MPI


class _Ranks(environments.Environment):
    transport: Transport
    headers = environments.Primitives.headers | {
        "frame": [*environments.Primitives.headers["frame"], str(SOURCES / "shoal_ranks.h")]
    }

    def __init_subclass__(cls) -> None:
        cls.cmake_files = staticmethod(lambda: [str(cls.transport.build().with_name("link.cmake"))])


@dace.library.environment
class SingleRank(_Ranks):
    transport = SINGLE


@dace.library.environment
class MpiRanks(_Ranks):
    transport = MPI


@dace.library.environment
class StagedMpiRanks(_Ranks):
    transport = STAGED_MPI


@dace.library.environment
class NcclRanks(_Ranks):
    transport = NCCL


@dace.library.environment
class MpiHeader(environments.Environment):
    """Stands in for DaCe's MPI environment, whose search by CMake could settle on another MPI than the ranks use."""

    headers = {"frame": ["mpi.h"]}
    cmake_compile_flags = ["-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX"]

    @staticmethod
    def cmake_includes() -> list[str]:  # type: ignore[override]
        return list(map(str, mpi.require().includes))


ENVIRONMENTS: tuple[type[_Ranks], ...] = (SingleRank, MpiRanks, StagedMpiRanks, NcclRanks)
