"""Keeps DaCe from deciding comparisons of floats.

Its simplification takes every name for an integer. So it finds that ``x == 0.5`` and ``x != x`` never hold, and removes
the branches that depend on them. Where a branch stays for another reason, it removes the assignment to ``x``.
"""

import ast
import contextlib
import math
import numbers
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import dace
import numpy as np
import sympy
from dace import data, symbolic
from dace.properties import CodeBlock

from transforms.dace_faults import statements
from transforms.dace_faults.promotion import cast, type_cast_to
from transforms.dace_faults.source import Function, Source
from transforms.dace_faults.temporaries import is_number


def hide_floats(sdfg: dace.SDFG) -> None:
    """Puts casts around the floats that conditions and scalar statements compare. DaCe's algebra stops at a cast."""
    for tasklet, state in statements.tasklets(sdfg):
        results = [state.sdfg.arrays[edge.data.data] for edge in state.out_edges(tasklet) if edge.data.data]
        if state.entry_node(tasklet) is None and any(isinstance(desc, data.Scalar) for desc in results):
            edges = (edge for edge in state.in_edges(tasklet) if edge.data.data)
            types = {edge.dst_conn: state.sdfg.arrays[edge.data.data].dtype for edge in edges}
            _hide(tasklet.code, state.sdfg.symbols | types)
    for nested in sdfg.all_sdfgs_recursive():
        for code in _conditions(nested):
            _hide(code, nested.symbols | {name: desc.dtype for name, desc in nested.arrays.items()})


def refuse_decided(sdfg: dace.SDFG, source: Source) -> None:
    """Refuses a graph that lacks a comparison of its source which DaCe's algebra can decide."""
    written = [(f, node, mark) for f in source.functions for node, mark in _decidable(f.tree, f, source)]
    lost = Counter(mark for *_, mark in written) - Counter(map(_mark, _kept(sdfg) if written else ()))
    unread = list(_unread(sdfg)) if written else []
    for function, node, mark in written:
        needed = max([1, *(function.assignments[name] for name in statements.names_in(node))])
        if mark in lost or any(mark == own and writes < needed for own, writes in unread):
            raise function.refusal(
                node,
                "was decided by DaCe's simplification, which takes every number for an integer. Pass the program "
                "itself, or the graph from to_sdfg(simplify=False).",
            )


def _conditions(sdfg: dace.SDFG) -> list[CodeBlock]:
    codes = [code for region in sdfg.all_control_flow_regions() for code in region.get_meta_codeblocks()]
    codes += [edge.data.condition for edge in sdfg.all_interstate_edges() if not edge.data.is_unconditional()]
    return [code for code in codes if code.language == dace.Language.Python]


def _comparisons(tree: ast.AST) -> list[ast.Compare]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Compare) and len(node.ops) == 1]


def _hide(code: CodeBlock, types: Mapping[str, dace.typeclass]) -> None:
    """The right side gets two casts, so that it never looks like the left."""
    tree = ast.parse(code.as_string)
    for node in _comparisons(tree):
        (right,), named = node.comparators, [types[name] for name in statements.names_in(node) & types.keys()]
        is_hidden = isinstance(right, ast.Call) and all(type_cast_to(part) is not None for part in (right, *right.args))
        if is_hidden or not all(map(is_number, named)):
            continue
        held = [dtype.as_numpy_dtype() for dtype in named]
        if any(dtype.kind in "fc" for dtype in held):
            casts = [dtype for part in ast.walk(node) if (dtype := type_cast_to(part)) is not None]
            literals = [p.value for p in ast.walk(node) if isinstance(p, ast.Constant) and type(p.value) is complex]
            common = np.result_type(*held, *casts, *literals)
            node.left, node.comparators = cast(common, node.left), [cast(common, cast(common, right))]
            code.as_string = ast.unparse(tree)


def _kept(sdfg: dace.SDFG) -> Iterator[ast.Compare]:
    """The comparisons of the graph, without those that have lost an operand."""
    texts = [code.as_string for nested in sdfg.all_sdfgs_recursive() for code in _conditions(nested)]
    texts += [str(text) for edge in sdfg.all_interstate_edges(True) for text in edge.data.assignments.values()]
    yield from (node for text in texts for node in _comparisons(ast.parse(text)))
    for tasklet, state in statements.tasklets(sdfg):
        if found := _comparisons(ast.parse(tasklet.code.as_string)):
            lost = tasklet.free_symbols - {*state.symbols_defined_at(tasklet), *state.sdfg.constants}
            yield from (node for node in found if not lost & statements.names_in(node))


def _unread(sdfg: dace.SDFG) -> Iterator[tuple[Any, int]]:
    """For each temporary in a comparison that DaCe's algebra decides, the mark and how often the graph writes it."""
    for nested in sdfg.all_sdfgs_recursive():
        writes = Counter(node.data for state in nested.states() for node in state.data_nodes() if state.in_degree(node))
        given = {name for name, desc in nested.arrays.items() if not desc.transient}
        removed = nested.free_symbols - nested.symbols.keys()
        temporaries = (nested.arrays.keys() - given) | removed
        for node in (node for code in _conditions(nested) for node in _comparisons(ast.parse(code.as_string))):
            if _is_decided(node):
                yield from ((_mark(node), writes[name]) for name in statements.names_in(node) & temporaries)


def _is_decided(comparison: ast.Compare) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return symbolic.pystr_to_symbolic(ast.unparse(comparison)) in (sympy.true, sympy.false)
    return False


def _mark(node: ast.Compare) -> tuple[type, frozenset[complex]]:
    """What a comparison keeps on its way into the graph: its operator, and the number that it compares with."""
    values = set()
    for side in (node.left, *node.comparators):
        while isinstance(side, ast.Call) and type_cast_to(side) is not None:
            side = side.args[0]
        if statements.names_in(side) <= {"inf"}:
            with contextlib.suppress(ArithmeticError, TypeError, ValueError):
                values.add(complex(eval(ast.unparse(side), {"inf": math.inf})))
    return type(node.ops[0]), frozenset(values)


def _decidable(node: ast.AST, function: Function, source: Source) -> Iterator[tuple[ast.Compare, Any]]:
    """The comparisons under ``node`` that DaCe's algebra can decide though they depend on data, each with its mark."""
    if isinstance(node, ast.If | ast.IfExp | ast.Compare):
        names = statements.names_in(node if isinstance(node, ast.Compare) else node.test)
        has_symbols = any(isinstance(source.around(function, name), dace.symbol) for name in names)
        if not has_symbols and not names & (function.variables - function.compile_time_arguments):
            for part in _left_by_the_parser(node, function, source):  # which decides the test, and rightly
                yield from _decidable(part, function, source)
            return
    if isinstance(node, ast.Compare) and len(node.ops) == 1:
        plain = _Operands(function, source).visit(ast.parse(ast.unparse(node), mode="eval").body)
        if _is_decided(plain):
            yield node, _mark(plain)
    for child in ast.iter_child_nodes(node):
        yield from _decidable(child, function, source)


def _left_by_the_parser(node: ast.If | ast.IfExp | ast.Compare, function: Function, source: Source) -> list[Any]:
    """The branch that a test on constants takes, or both where their values are no longer known."""
    if isinstance(node, ast.Compare):
        return []
    taken, other = (part if isinstance(part, list) else [part] for part in (node.body, node.orelse))
    values = {name: source.around(function, name) for name in statements.names_in(node.test) - function.variables}
    if not any(isinstance(part, ast.Call) for part in ast.walk(node.test)):
        with contextlib.suppress(Exception):
            return taken if eval(ast.unparse(node.test), {n: v for n, v in values.items() if v is not None}) else other
    return taken + other


class _Operands(ast.NodeTransformer):
    """Leaves only arithmetic on numbers and names, as DaCe's algebra gets it."""

    def __init__(self, function: Function, source: Source) -> None:
        self._function, self._source, self._names = function, source, dict[str, str]()

    def visit(self, node: Any) -> Any:
        if not isinstance(node, ast.expr) or isinstance(node, ast.Compare | ast.BinOp | ast.UnaryOp | ast.Constant):
            return self.generic_visit(node)
        name, *attributes = (text := ast.unparse(node)).split(".")
        value = None if name in self._function.variables else self._source.around(self._function, name)
        for attribute in attributes:
            value = getattr(value, attribute, None)
        if isinstance(value, numbers.Real) and not math.isnan(value):
            return ast.Constant(float(value))
        return ast.Name(self._names.setdefault(text, f"operand{len(self._names)}"))
