"""Builds the C++ behind the fast expansions, once, so that no program has to compile it or parse a vendor's headers."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import dace
from dace.codegen.compiler import host_isa_id
from dace.config import Config

from libnodes.build import cache, processor, toolchain
from libnodes.errors import MachineError

SOURCES = Path(__file__).parents[1] / "support"
_VECTORIZING = ("-O3", "-fno-math-errno", "-fno-trapping-math")


@dataclass(frozen=True)
class Tools:
    """The compilers and GPU architectures to build with. Other threads do not see this one's DaCe settings."""

    cxx: Path
    nvcc: Path | None
    targets: tuple[str, ...]
    instructions: tuple[str, ...]

    @classmethod
    def current(cls) -> "Tools":
        chosen = Config.get("compiler", "cuda", "cuda_arch").replace(",", " ").split()
        targets = tuple(f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in chosen)
        return cls(toolchain.cxx(), toolchain.find_nvcc(), targets or ("-arch=all-major",), processor.flags())


@dataclass(frozen=True)
class SupportLibrary:
    """The functions of ``shoal::<namespace>``. They are defined in ``sources``, and call ``vendor`` and ``uses``."""

    namespace: str
    vendor: toolchain.Vendor | None
    sources: tuple[str, ...]
    uses: tuple["SupportLibrary", ...] = ()

    @property
    def name(self) -> str:
        return self.vendor.name if self.vendor else f"Shoal's {self.namespace} library"

    @property
    def on_gpu(self) -> bool:
        return any(source.endswith(".cu") for source in self.sources)

    @property
    def field(self) -> str:
        """The member of DaCe's state that holds the library's plans."""
        return f"shoal_{self.namespace}"

    def missing(self) -> str | None:
        if self.vendor and not self.vendor.find():
            return f"{self.name} was not found. {self.vendor.remedy}"
        return next(filter(None, (other.missing() for other in self.uses)), None)

    def build(self, tools: Tools | None = None) -> Path:
        """The shared library, from the cache if it is there. ``link.cmake`` beside it links a program to it."""
        if reason := self.missing():
            raise MachineError(f"{reason}.")
        tools = tools or Tools.current()
        identity = self._identity(tools)
        file_name = f"libshoal_{self.namespace}_{identity}.so"
        return cache.entry("support", identity, lambda folder: self._compile(tools, folder / file_name)) / file_name

    def _installations(self) -> list[toolchain.Installation]:
        return [found] if self.vendor and (found := self.vendor.find()) else []

    def _identity(self, tools: Tools) -> str:
        files = [tools.cxx, tools.nvcc if self.on_gpu else None, *(found.library for found in self._installations())]
        pending, texts = [SOURCES / source for source in self.sources], dict[Path, str]()
        for path in pending:
            if path not in texts:
                texts[path] = path.read_text()
                pending += [(path.parent / name).resolve() for name in re.findall(r'#include "(.*)"', texts[path])]
        others = [other._identity(tools) for other in self.uses]
        machine = tools.targets if self.on_gpu else [host_isa_id(), tools.instructions]
        return cache.key(list(texts.values()), list(map(toolchain.file_identity, files)), machine, others)

    def _compile(self, tools: Tools, library: Path) -> None:
        cxx, folder, vendors = tools.cxx, library.parent, self._installations()
        includes = [*(found.include for found in vendors), Path(dace.__file__).parent / "runtime" / "include"]
        host: list = [
            cxx,
            "-fPIC",
            "-fopenmp",
            "-Wno-attributes",
            *(["-O1"] if self.on_gpu else [*_VECTORIZING, *tools.instructions]),
        ]
        device: list = []
        if self.on_gpu:
            nvcc = tools.nvcc or toolchain.nvcc()
            includes.append(toolchain.cuda_home(nvcc) / "include")
            device = [nvcc, "-ccbin", cxx, "-Xcompiler=-fPIC", "--expt-relaxed-constexpr", "-O2", *tools.targets]

        def compile_one(source: str) -> Path:
            command = [*(device if source.endswith(".cu") else host), "-std=c++20", *(f"-I{path}" for path in includes)]
            target = folder / f"{source.replace('/', '_')}.o"
            run_compiler(self.name, [*command, "-c", SOURCES / source, "-o", target])
            return target

        with ThreadPoolExecutor() as pool:
            others = pool.map(lambda other: other.build(tools), self.uses)
            objects = list(pool.map(compile_one, self.sources))
        linked = [*others, *(found.library for found in vendors)]
        folders = [
            *(path.parent for path in linked),
            *(toolchain.cuda_library_folders(tools.nvcc) if self.on_gpu else []),
        ]
        flags = [flag for path in folders for flag in (f"-L{path}", "-Xlinker", f"-rpath={path}")]
        flags += [*(f"-l:{path.name}" for path in linked), *(["-lcudart"] if self.on_gpu else [])]
        flags += ["-shared", "-fopenmp", f"-Wl,-soname,{library.name}"]
        run_compiler(self.name, [cxx, *objects, *flags, "-o", library])
        for path in objects:
            path.unlink()
        (folder / "link.cmake").write_text(f'list(APPEND DACE_LIBS "${{CMAKE_CURRENT_LIST_DIR}}/{library.name}")\n')


def run_compiler(what: str, command: list) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        raise MachineError(
            f"Building Shoal's support library for {what} failed. `shoal doctor` shows what was found. "
            f"{command[0]} said:\n{(done.stdout + done.stderr)[-3000:]}"
        )
