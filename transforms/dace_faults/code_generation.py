"""Runs DaCe's code generator with some of its parts replaced, for the length of the call.

- It prints a floor division as ``/``, which rounds toward zero, and its ``Min`` and ``Max`` narrow to the type of
  their first argument. It derives sizes of its own meanwhile, so no rewrite of the graph would reach all of them.
- It writes a function that places the arena's arrays one after another. Shoal places them itself, and with open sizes
  that function's text is quadratic in their number.
- It writes the headers and fields of environments in the order of a set, so that the code, on which the cache is keyed,
  differs from process to process.
- It gives a kernel's parameter the type of a value that was assigned to that symbol, and not the symbol's own.
- It starts OpenMP's threads for a map of any size. A generated kernel gets them only for large operands.
- Once it has tiled kernels into thread blocks, it derives the memlets around them again, and then refuses those that
  came out wider than their array, as they do for partial tiles. No code is generated from them.
- It interleaves the threads' copies of a large local array, but leaves the strides of its views as they were.
- It leaves out atomics that are needed; see ``write_conflicts.py``.
- It saves reports of instrumentation in the folder of the build, under one name for all ranks.
- For each GPU kernel it gathers the symbols of all arrays again, which is quadratic in a graph's size.
- It warns of each persistent kernel: that its threads' numbers are unused, before the nodes that use them are expanded,
  and that its temporaries, which it writes and then reads, are uninitialized.
"""

import contextlib
import functools
import itertools
import re
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import dace.library
import networkx as nx
import sympy
from dace import symbolic
from dace.codegen import codegen, common
from dace.codegen.codeobject import CodeObject
from dace.codegen.targets import cpp
from dace.codegen.targets.cpu import CPUCodeGen
from dace.codegen.targets.framecode import DaCeCodeGenerator
from dace.sdfg.scope import is_devicelevel_gpu
from dace.transformation.passes.move_array_out_of_kernel import MoveArrayOutOfKernel

from libnodes.build.support_library import SOURCES
from libnodes.environments import Primitives
from libnodes.formulas import sizes
from libnodes.operator import extents_of
from transforms.dace_faults import cuda_code, repeated_code, symbolic_math, write_conflicts

_LOCK = threading.RLock()
_DACE_HEADER = "#include <dace/dace.h>"
_dace_intdiv_fix = symbolic.sympy_intdiv_fix
_dace_new_symbols = dace.InterstateEdge.new_symbols
_PARALLEL, _FEWEST_SHARED = "#pragma omp parallel for", 1 << 12
_dace_map_entry = CPUCodeGen._generate_MapEntry
_dace_environments = dace.library.get_environments_and_dependencies
_dace_move_arrays = MoveArrayOutOfKernel.apply_pass
_dace_frame_code, _dace_sdfg_symbols = DaCeCodeGenerator.generate_code, dace.SDFGState.sdfg_symbols
_SAVE = re.compile(r"__state->report\.save\(.*\);")
_FALSE_ALARMS = (
    r"\w+ maps to unused symbol\(s\): \{('_(block|thread)'(, )?)+\}",
    r'WARNING: Use of uninitialized transient "\w+" in state "\w+_kernel"',
)
_unvalidated = functools.partialmethod(dace.SDFG.apply_transformations_once_everywhere, validate=False)


class _Printer(symbolic.DaceSympyPrinter):
    def _print_Function(self, expr: Any) -> str:
        if self.cpp_mode and type(expr).__name__ in ("int_floor", "__int_floor"):
            return f"int_floor({self._print(expr.args[0])}, {self._print(expr.args[1])})"
        return str(super()._print_Function(expr))


def _with_integer_divisions(expr: Any) -> Any:
    """DaCe finds the division inside a ``floor`` or a ``ceiling`` by patterns, and takes the others for C's."""
    if not isinstance(expr, sympy.Basic) or not expr.has(sympy.floor, sympy.ceiling):
        return expr
    return _dace_intdiv_fix(sizes.with_integer_divisions(expr))


def _sorted_environments(names: set[str]) -> list[Any]:
    needs = nx.DiGraph({environment: environment.dependencies for environment in _dace_environments(names)})
    return list(nx.lexicographical_topological_sort(needs.reverse(), lambda found: found.full_class_path()))


def _with_declared_types(edge: dace.InterstateEdge, sdfg: Any, symbols: Mapping[str, Any]) -> dict[str, Any]:
    return {name: symbols.get(name) or dtype for name, dtype in _dace_new_symbols(edge, sdfg, symbols).items()}


def _with_a_threshold(generator: Any, sdfg: Any, cfg: Any, scope: Any, state_id: int, entry: Any, *streams: Any) -> Any:
    """The generated function has no symbol that only a memlet names."""
    state, write, clause = cfg.state(state_id), streams[1].write, _PARALLEL
    tasklets = (node for node in state.scope_children()[entry] if isinstance(node, dace.nodes.Tasklet))
    if code := " ".join(t.code.as_string for t in tasklets if Primitives.full_class_path() in t.environments):
        known = {*re.findall(r"\w+", code), *entry.map.range.free_symbols}
        edges = (*state.in_edges(entry), *state.out_edges(state.exit_node(entry)))
        shapes = [extents_of(edge.data.subset) for edge in edges if edge.data.data]
        if sizes.names(*itertools.chain(*shapes)) <= known:
            counts = (" * ".join(f"double({sizes.to_cpp(extent)})" for extent in shape) for shape in shapes)
            clause += f" if({' + '.join(dict.fromkeys(counts))} > {_FEWEST_SHARED})"
    with mock.patch.object(streams[1], "write", lambda text, *rest: write(text.replace(_PARALLEL, clause), *rest)):
        return _dace_map_entry(generator, sdfg, cfg, scope, state_id, entry, *streams)


def _with_kept_symbols(generator: DaCeCodeGenerator, *arguments: Any, **options: Any) -> Any:
    """Code is written after all transformations, so the arrays that are there no longer change."""
    known: dict[tuple, dict[str, Any]] = {}

    def symbols(state: dace.SDFGState) -> dict[str, Any]:
        if (key := (id(state.sdfg), len(state.sdfg.arrays), *state.sdfg.symbols.items())) not in known:
            known[key] = _dace_sdfg_symbols(state)
        return known[key].copy()

    with mock.patch.object(dace.SDFGState, "sdfg_symbols", symbols):
        return _dace_frame_code(generator, *arguments, **options)


def _with_valid_views(mover: MoveArrayOutOfKernel, sdfg: dace.SDFG, results: Any) -> Any:
    for node, state in sdfg.all_nodes_recursive():
        is_view = isinstance(node, dace.nodes.AccessNode) and isinstance(node.desc(state.sdfg), dace.data.View)
        if is_view and is_devicelevel_gpu(state.sdfg, state, node):
            mover.layout = "contiguous"
    return _dace_move_arrays(mover, sdfg, results)


def _with_reports_by_rank(code: str, sdfg: dace.SDFG) -> str:
    rank = "shoal::ranks::this_rank()" if "shoal_ranks.h" in code else "0"
    code, count = _SAVE.subn(f'shoal::save_report(__state->report, "{sdfg.name}", __HASH_{sdfg.name}, {rank});', code)
    assert "report.save(" not in code
    return f'#include "{SOURCES / "include" / "reports.h"}"\n' * bool(count) + code


def _forget_printed_sizes() -> None:
    symbolic.symstr.cache_clear()
    common._sym2cpp.cache_clear()


@contextlib.contextmanager
def _replaced_parts() -> Iterator[None]:
    with (
        _LOCK,
        symbolic_math.adjusted(),
        mock.patch.multiple(symbolic, DaceSympyPrinter=_Printer, sympy_intdiv_fix=_with_integer_divisions),
        mock.patch.object(DaCeCodeGenerator, "generate_external_memory_management", lambda *arguments: None),
        mock.patch.object(DaCeCodeGenerator, "generate_code", _with_kept_symbols),
        mock.patch.object(CPUCodeGen, "_generate_MapEntry", _with_a_threshold),
        mock.patch.object(cpp, "_check_map_conflicts", write_conflicts.iterations_are_apart),
        mock.patch.object(MoveArrayOutOfKernel, "apply_pass", _with_valid_views),
        mock.patch.object(dace.library, "get_environments_and_dependencies", _sorted_environments),
        mock.patch.object(dace.InterstateEdge, "new_symbols", _with_declared_types),
        mock.patch.object(dace.SDFG, "apply_transformations_once_everywhere", _unvalidated),
        warnings.catch_warnings(),
    ):
        for message in _FALSE_ALARMS:
            warnings.filterwarnings("ignore", message)
        _forget_printed_sizes()
        try:
            yield
        finally:
            _forget_printed_sizes()


def generate_code(sdfg: dace.SDFG) -> list[CodeObject]:
    """DaCe's files for ``sdfg``, in which each size has the value that :func:`sizes.evaluate` gives."""
    cuda_code.shorten_view_edges(sdfg)
    with _replaced_parts():
        objects: list[CodeObject] = codegen.generate_code(sdfg)
    for code in (code for code in objects if code.linkable):
        assert _DACE_HEADER in code.code
        code.code = code.clean_code.replace(
            _DACE_HEADER, f'{_DACE_HEADER}\n#include "{SOURCES / "include" / "sizes.h"}"', 1
        )
        code.code = _with_reports_by_rank(code.code, sdfg)
    objects[0].code = repeated_code.with_shared_tasklets(objects[0].code, sdfg)
    cuda_code.edit(objects)
    return objects
