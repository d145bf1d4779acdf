"""Changes the type of a temporary, along with that of its views and of the nested SDFGs' arrays that stand for it."""

import ast
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import dace
import networkx as nx
import numpy as np
from dace import data
from dace.libraries.blas import MatMul
from dace.libraries.linalg import Transpose
from dace.libraries.standard import Reduce
from dace.libraries.standard.nodes import MergeLibraryNode
from dace.libraries.standard.nodes.cshift import CShift
from dace.sdfg import nodes

from libnodes.errors import InputError
from libnodes.formulas import dtypes
from transforms.dace_faults import statements, views
from transforms.dace_faults.operators import is_boolean
from transforms.dace_faults.source import Source
from transforms.dace_faults.views import Array

_ALLOCATION = re.compile(r"zeros|ones|empty|full|ndarray|define_local")
_KEEPING_TYPES = {"PyMod", "int_floor", "abs", "max", "min"}
_MOVE = re.compile(r"^__out = (__\w+)(\[.*\])?\Z", re.MULTILINE)
#: One that changes more often than there are types to pass through is going round in circles.
_MOST_CHANGES = 32


class Temporaries:
    def __init__(self, sdfg: dace.SDFG, source: Source) -> None:
        #: Counts the changes.
        self.changes, self._changed, self._sdfg = 0, Counter[Array](), sdfg
        self._same, self._writers, self._has_source = nx.Graph(), Counter[Array](), bool(source.functions)
        #: The arrays whose types the user chose, or that code with types of its own uses.
        self._fixed: set[Array] = set()
        self._former: dict[Array, dace.typeclass] = {}
        #: The types that each scalar variable must hold, by what assigns them.
        self._held: dict[Array, dict[Hashable, np.dtype]] = {}
        #: Arrays that get the values of others as they are, and whether by a statement of the program.
        self._moves: list[tuple[list[Array], Array, bool]] = []
        declared = _declared(source)
        stored = (node for _, node in source.walk() if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        self._variables = {node.id for node in stored} - declared
        for node, state in sdfg.all_nodes_recursive():
            if isinstance(node, nodes.AccessNode):
                self._add(state, node)
                if {node.data, re.sub(r"(_\d+)+$", "", node.data)} & declared and node.desc(state.sdfg).transient:
                    self._fixed.add((state.sdfg, node.data))

    def _add(self, state: dace.SDFGState, node: nodes.AccessNode) -> None:
        sdfg, desc = state.sdfg, node.desc(state.sdfg)
        array, behind = (sdfg, node.data), views.root(state, node)
        self._same.add_edge(array, behind)
        is_argument = sdfg.parent is None and not desc.transient and not node.data.startswith("__return")
        if is_argument or _type_of(behind) != desc.dtype or node.data in sdfg.constants:
            self._fixed.add(array)
        for edge in (edge for edge in state.all_edges(node) if edge.data.data and not views.is_definition(state, edge)):
            writes = edge.dst is node
            for leaf in state.memlet_tree(edge).leaves():
                user, connector = (leaf.src, leaf.src_conn) if writes else (leaf.dst, leaf.dst_conn)
                if isinstance(user, nodes.NestedSDFG):
                    self._same.add_edge(array, (user.sdfg, connector))
                    continue
                if isinstance(user, CShift | Transpose):
                    self._same.add_edges_from((array, (sdfg, other.data.data)) for other in state.all_edges(user))
                elif isinstance(user, nodes.CodeNode) and not _takes_any_type(user):
                    self._fixed.add(array)
                if writes:
                    self._writers[behind] += not re.search("augassign|reduce_init", user.label)
                    if origins := [(sdfg, origin.data) for origin in _origins(state, leaf) if origin is not node]:
                        self._moves.append((origins, array, user.label.startswith("assign_")))

    def change(self, array: Array, dtype: np.dtype) -> None:
        """Gives ``array`` that type, if it is a temporary that can take it."""
        same = nx.node_connected_component(self._same, array) if array in self._same else {array}
        dtype = np.result_type(dtype, *(held for one in same for held in self._held.get(one, {}).values()))
        old, new = _type_of(array), dtypes.to_dace(dtype.name)
        if old == new or same & self._fixed:
            return
        if any(self._writers[one] > 1 for one in same) and not np.can_cast(old.type, dtype):
            return
        self._count_change(array)
        for sdfg, name in same:
            self._former.setdefault((sdfg, name), old)
            sdfg.arrays[name].dtype = new
            for edge in (edge for state in sdfg.states() for edge in state.edges() if edge.data.data == name):
                _forget_type(edge.src.out_connectors, edge.src_conn)
                _forget_type(edge.dst.in_connectors, edge.dst_conn)

    def _count_change(self, array: Array) -> None:
        self.changes += 1
        self._changed[array] += 1
        if self._changed[array] > _MOST_CHANGES:
            raise InputError(
                f"No one type suits all uses of {array[1]}. Give each of its values a variable of its own."
            )

    def hold(self, array: Array, dtype: np.dtype, writer: Hashable) -> None:
        """Widens ``array`` if it is a scalar variable, which in Python takes the type of what is assigned to it."""
        if self._has_source and isinstance(array[0].arrays[array[1]], data.Scalar) and is_number(_type_of(array)):
            self._held.setdefault(array, {})[writer] = dtype
            self.change(array, _type_of(array).as_numpy_dtype())

    def follow_moves(self) -> None:
        for origins, target, is_assignment in self._moves:
            if not all(is_number(_type_of(array)) for array in (*origins, target)):
                continue
            before = np.result_type(*(self._former.get(array, _type_of(array)).type for array in origins))
            now = np.result_type(*(_type_of(array).type for array in origins))
            if before != now and self._former.get(target, _type_of(target)).type == before:
                self.change(target, now)
            if is_assignment:
                self.hold(target, now, tuple(origins))

    def follow_symbols(self) -> None:
        """Widens the symbols that stand for variables, and those computed from a value whose type has changed."""
        for sdfg, name, text in self._assignments():
            parts = list(ast.walk(value := ast.parse(text, mode="eval").body))
            indices = {node for part in parts if isinstance(part, ast.Subscript) for node in ast.walk(part.slice)}
            names = {part.id for part in parts if isinstance(part, ast.Name) and part not in indices}
            known = {source: dtype for source in names if is_number(dtype := _type_of((sdfg, source)))}
            calls = {ast.unparse(part.func) for part in parts if isinstance(part, ast.Call)}
            types = [dtype.type for source, dtype in known.items() if (sdfg, source) in self._former]
            if name in self._variables and calls <= _KEEPING_TYPES:
                types += [dtype.type for dtype in known.values()]
                types += [float for part in parts if isinstance(part, ast.Constant) and type(part.value) is float]
            if types and not is_boolean(value, known):
                self.widen_symbol(sdfg, name, np.result_type(sdfg.symbols[name].type, *types))

    def widen_unsigned_symbols(self) -> None:
        """Simplification merges the operations on symbols and drops their casts, so C would make the rest unsigned."""
        for sdfg, name, _ in self._assignments() if self._has_source else ():
            if sdfg.symbols[name] == dace.uint32:
                self.widen_symbol(sdfg, name, np.dtype(np.int64))

    def _assignments(self) -> Iterator[tuple[dace.SDFG, str, str]]:
        for sdfg in self._sdfg.all_sdfgs_recursive():
            for edge in sdfg.all_interstate_edges():
                yield from ((sdfg, n, str(text)) for n, text in edge.data.assignments.items() if n in sdfg.symbols)

    def widen_symbol(self, sdfg: dace.SDFG, name: str, dtype: np.dtype) -> None:
        if (old := sdfg.symbols[name]).as_numpy_dtype() != dtype:
            self._count_change((sdfg, name))
            for nested in (nested for nested in sdfg.all_sdfgs_recursive() if nested.symbols.get(name) == old):
                self._former.setdefault((nested, name), old)
                nested.symbols[name] = dtypes.to_dace(dtype.name)


def is_number(dtype: dace.typeclass) -> bool:
    """Whether it is one of the types that NumPy and C++ both compute in."""
    is_plain = type(dtype) is dace.typeclass and dtype.type is not None
    return is_plain and dtype.as_numpy_dtype().kind in "biufc" and dtype != dace.float16


def _type_of(array: Array) -> dace.typeclass:
    sdfg, name = array
    return sdfg.arrays[name].dtype if name in sdfg.arrays else sdfg.symbols.get(name)


def _forget_type(connectors: dict[str, dace.typeclass], connector: str | None) -> None:
    if connector in connectors:
        connectors[connector] = dace.typeclass(None)


def _declared(source: Source) -> set[str]:
    """The variables that the program gives a type, or fills in parts."""
    found = set()
    for _, node in source.walk():
        if isinstance(node, ast.AnnAssign):
            found.add(ast.unparse(node.target))
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
            found.update(map(ast.unparse, node.targets) if _ALLOCATION.search(ast.unparse(node.value.func)) else ())
    return found


def _takes_any_type(node: nodes.CodeNode) -> bool:
    is_python = isinstance(node, nodes.Tasklet) and node.language == dace.Language.Python
    return is_python or isinstance(node, Reduce | MatMul | MergeLibraryNode)


def _origins(state: dace.SDFGState, edge: Any) -> list[nodes.AccessNode]:
    """The nodes whose common type the values on ``edge`` have."""
    edges = [edge]
    if isinstance(edge.src, nodes.Tasklet):
        moved = _MOVE.search(edge.src.code.as_string)
        edges = [statements.edge_on(state, edge.src, moved[1])] if moved else []
    elif isinstance(edge.src, MatMul | MergeLibraryNode):
        edges = [found for found in state.in_edges(edge.src) if found.dst_conn != MergeLibraryNode.MASK_CONNECTOR_NAME]
    starts = (state.memlet_path(found)[0].src for found in edges if found is not None)
    return [node for node in starts if isinstance(node, nodes.AccessNode)]
