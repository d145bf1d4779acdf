"""Renames what DaCe would write into C++ under a name that means something else there."""

import ast
import functools
import keyword
import re
import subprocess
from pathlib import Path

import dace
from dace.sdfg import nodes
from dace.sdfg.replace import replace_datadesc_names

from libnodes.build import cache, toolchain
from libnodes.collectives import RANKS
from transforms.flow import assigned_symbols

_KEYWORDS = """
    alignas alignof and_eq asm atomic_cancel atomic_commit atomic_noexcept auto bitand bitor bool case catch char
    char8_t char16_t char32_t co_await co_return co_yield compl concept const const_cast consteval constexpr constinit
    decltype default delete do double dynamic_cast enum explicit export extern false float friend goto inline int long
    mutable namespace new noexcept not_eq nullptr operator or_eq private protected public register reinterpret_cast
    requires restrict short signed sizeof static static_assert static_cast struct switch synchronized template this
    thread_local throw true typedef typeid typename typeof union unsigned using virtual void volatile wchar_t xor xor_eq
"""
#: What generated code calls or names beside the program's variables, which would hide it.
_RUNTIME = """
    dace std shoal thrust cub math min max Min Max Abs IfExpr Mod PyMod abs fabs pow ipow sqrt cbrt exp exp2 expm1 log
    log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh hypot floor ceil ceiling trunc
    round fmax fmin fmod conj sign heaviside reciprocal gcd lcm isnan isinf isfinite signbit copysign nextafter ldexp
    deg2rad rad2deg int_floor int_ceil py_floor py_mod c_mod memcpy memset range half dim3 threadIdx blockIdx blockDim
    gridDim warpSize
"""
_WORDS = frozenset(f"{_KEYWORDS} {_RUNTIME}".split())
#: Types, the names of CUDA, MPI and NCCL, and those of the code that DaCe and Shoal add.
_FAMILIES = re.compile(
    r"(u?int\w*|size|ptrdiff)_t|(cuda|nccl)[A-Z]\w*|(CU|CUDA|CUDART|MPI|MPICH|OMPI|NCCL|DACE|SHOAL)_\w+"
    r"|__(rank|state|dace\w*)"
)
#: CMake has targets of these names, and DaCe names one after the program.
_TARGETS = frozenset(
    ["all", "clean", "help", "install", "package", "test", "depend", "preinstall", "edit_cache", "rebuild_cache"]
)


def make_safe(sdfg: dace.SDFG) -> dict[str, str]:
    """Renames what must be in ``sdfg``, and gives the new name of each of its own arrays and symbols that has one."""
    taken = {name for nested in sdfg.all_sdfgs_recursive() for name in _names_of(nested)}
    own = {*sdfg.arrays, *sdfg.symbols}
    # Connectors and parameters that Shoal and DaCe's expansions add start with one underscore.
    clashing = {name for name in own if re.fullmatch(r"_[^_]\w*", name)} | ({RANKS.name} & sdfg.arrays.keys())
    new: dict[str, str] = {}
    for name in sorted(clashing.union(filter(_is_reserved, taken))):
        new[name] = dace.utils.find_new_name(f"my_{name.strip('_')}", {*taken, *new.values()})
    for nested in list(sdfg.all_sdfgs_recursive()) if new else ():
        _rename(nested, new)
    if sdfg.name in _TARGETS:
        sdfg.name = f"my_{sdfg.name}"
    return {name: new[name] for name in own & new.keys()}


def _is_reserved(name: str) -> bool:
    return name in _WORDS or name in _macros() or keyword.iskeyword(name) or bool(_FAMILIES.fullmatch(name))


@functools.cache
def _macros() -> frozenset[str]:
    """Those without arguments that DaCe's header defines with this compiler, such as ``EOF`` and ``linux``."""
    header, compiler = Path(dace.__file__).parent / "runtime" / "include" / "dace" / "dace.h", toolchain.cxx()

    def list_them(folder: Path) -> None:
        command = [str(compiler), "-std=gnu++20", "-fopenmp", "-x", "c++", "-dM", "-E", str(header)]
        defined = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
        (folder / "macros").write_text(" ".join(re.findall(r"^#define (\w+)(?: |$)", defined, re.MULTILINE)))

    key = cache.key("macros", dace.__version__, toolchain.file_identity(compiler))
    return frozenset((cache.entry("support", key, list_them) / "macros").read_text().split())


def _python_tasklets(state: dace.SDFGState) -> list[nodes.Tasklet]:
    return [n for n in state.nodes() if isinstance(n, nodes.Tasklet) and n.language == dace.Language.Python]


def _names_in(tasklet: nodes.Tasklet) -> list[ast.Name]:
    return [part for statement in tasklet.code.code for part in ast.walk(statement) if isinstance(part, ast.Name)]


def _variables(tasklet: nodes.Tasklet) -> set[str]:
    local = {part.id for part in _names_in(tasklet) if isinstance(getattr(part, "ctx", 0), ast.Store)}
    return {*local, *tasklet.in_connectors, *tasklet.out_connectors}


def _names_of(sdfg: dace.SDFG) -> set[str]:
    found = {*sdfg.arrays, *sdfg.symbols, *sdfg.constants_prop, *assigned_symbols(sdfg)}
    for state in sdfg.states():
        found.update(name for node in state.nodes() if isinstance(node, nodes.MapEntry) for name in node.map.params)
        found.update(name for tasklet in _python_tasklets(state) for name in _variables(tasklet))
    return found


def _rename(sdfg: dace.SDFG, new: dict[str, str]) -> None:
    """Renames the variables of ``sdfg`` itself, and what they are called where it is nested."""
    own = {*sdfg.arrays, *sdfg.symbols, *sdfg.constants_prop, *assigned_symbols(sdfg)}
    arrays = {name: new[name] for name in sdfg.arrays.keys() & new.keys()}
    for state in sdfg.states():
        own.update(name for node in state.nodes() if isinstance(node, nodes.MapEntry) for name in node.map.params)
        for tasklet in _python_tasklets(state):
            if local := {name: new[name] for name in _variables(tasklet) if _is_reserved(name)}:
                for part in _names_in(tasklet):
                    part.id = local.get(part.id, part.id)
                _rename_connectors(state, tasklet, local)
    replace_datadesc_names(sdfg, arrays)
    symbols = {name: new[name] for name in own & new.keys() - arrays.keys()}
    typed = {dace.symbol(old): dace.symbol(name, sdfg.symbols.get(old, dace.int64)) for old, name in symbols.items()}
    sdfg.replace_dict(symbols, typed)
    sdfg.arg_names = [new.get(name, name) for name in sdfg.arg_names]
    if (node := sdfg.parent_nsdfg_node) is not None:
        node.symbol_mapping = {new.get(name, name): value for name, value in node.symbol_mapping.items()}
        _rename_connectors(sdfg.parent, node, arrays)


def _rename_connectors(state: dace.SDFGState, node: nodes.Node, new: dict[str, str]) -> None:
    node.in_connectors = {new.get(name, name): dtype for name, dtype in node.in_connectors.items()}
    node.out_connectors = {new.get(name, name): dtype for name, dtype in node.out_connectors.items()}
    for edge in state.in_edges(node):
        edge.dst_conn = new.get(edge.dst_conn, edge.dst_conn)
    for edge in state.out_edges(node):
        edge.src_conn = new.get(edge.src_conn, edge.src_conn)
