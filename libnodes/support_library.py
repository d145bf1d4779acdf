"""Builds the C++ that wraps a vendor's library, once, so that no program has to parse the vendor's headers."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import dace
from dace.config import Config

from libnodes import cache, toolchain
from libnodes.errors import MachineError

SOURCES = Path(__file__).parent / "support"


@dataclass(frozen=True)
class SupportLibrary:
    """The functions of ``shoal::<namespace>``, which are defined in ``sources`` and call ``vendor``."""

    namespace: str
    vendor: toolchain.Vendor
    sources: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.vendor.name

    @property
    def on_gpu(self) -> bool:
        return any(source.endswith(".cu") for source in self.sources)

    @property
    def field(self) -> str:
        """The member of DaCe's state that holds the library's plans."""
        return f"shoal_{self.namespace}"

    def missing(self) -> str | None:
        return None if self.vendor.find() else f"{self.name} was not found. {self.vendor.remedy}"

    def build(self) -> Path:
        """The shared library, from the cache if it is there. ``link.cmake`` beside it links a program to it."""
        found = self.vendor.find()
        if found is None:
            raise MachineError(f"{self.missing()}.")
        tools = [toolchain.cxx(), found.library, *([toolchain.nvcc()] if self.on_gpu else [])]
        files = [*(SOURCES / source for source in self.sources), *sorted(SOURCES.rglob("*.h"))]
        identity = cache.key(
            [path.read_text() for path in files], list(map(toolchain.file_identity, tools)), self._targets()
        )
        file_name = f"libshoal_{self.namespace}_{identity}.so"
        return cache.entry("support", identity, lambda folder: self._compile(found, folder / file_name)) / file_name

    def _targets(self) -> list[str]:
        if not self.on_gpu:
            return []
        chosen = Config.get("compiler", "cuda", "cuda_arch").replace(",", " ").split()
        return [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in chosen] or ["-arch=all-major"]

    def _compile(self, found: toolchain.Installation, library: Path) -> None:
        cxx, folder = toolchain.cxx(), library.parent
        includes = [f"-I{SOURCES}", f"-I{found.include}", f"-I{Path(dace.__file__).parent}/runtime/include"]
        folders, libraries = [found.library.parent], [f"-l:{found.library.name}"]
        if self.on_gpu:
            includes.insert(0, f"-I{toolchain.nvcc().parent.parent / 'include'}")
            folders += toolchain.cuda_library_folders()
            libraries.append("-lcudart")

        def compile_one(source: str) -> Path:
            host: list = [cxx, "-fPIC", "-fopenmp"]
            if source.endswith(".cu"):
                host = [toolchain.nvcc(), "-ccbin", cxx, "-Xcompiler=-fPIC", *self._targets()]
            self._run([*host, "-std=c++20", "-O2", *includes, "-c", SOURCES / source, "-o", folder / f"{source}.o"])
            return folder / f"{source}.o"

        with ThreadPoolExecutor() as pool:
            objects = list(pool.map(compile_one, self.sources))
        search = [flag for path in folders for flag in (f"-L{path}", "-Xlinker", f"-rpath={path}")]
        self._run(
            [cxx, "-shared", "-fopenmp", f"-Wl,-soname,{library.name}", *objects, *search, *libraries, "-o", library]
        )
        for path in objects:
            path.unlink()
        (folder / "link.cmake").write_text(f'list(APPEND DACE_LIBS "${{CMAKE_CURRENT_LIST_DIR}}/{library.name}")\n')

    def _run(self, command: list) -> None:
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
        if done.returncode != 0:
            raise MachineError(
                f"Building Shoal's support library for {self.name} failed. `shoal doctor` shows what was found. "
                f"{command[0]} said:\n{(done.stdout + done.stderr)[-3000:]}"
            )
