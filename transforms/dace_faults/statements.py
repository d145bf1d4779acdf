"""The form that DaCe's parser gives a NumPy statement: a map over ``__i0``, ``__i1``, ... around one tasklet."""

import ast
import re
from collections.abc import Iterator
from typing import Any

import dace
from dace.sdfg import nodes, propagation

from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from transforms.multidevice.schedule import is_multidevice


def is_parameter(name: str) -> bool:
    return re.fullmatch(r"__i(nd)?\d+", name) is not None


def names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def tasklets(sdfg: dace.SDFG, label: str = ".*") -> Iterator[tuple[nodes.Tasklet, dace.SDFGState]]:
    """The Python tasklets of ``sdfg`` and of the SDFGs in it whose labels match."""
    for node, state in list(sdfg.all_nodes_recursive()):
        if (
            isinstance(node, nodes.Tasklet)
            and node.language == dace.Language.Python
            and re.fullmatch(label, node.label)
        ):
            yield node, state


def map_around(state: dace.SDFGState, tasklet: nodes.Tasklet) -> nodes.MapEntry | None:
    """The map of the statement that ``tasklet`` computes, if it has one."""
    entry = state.entry_node(tasklet)
    is_statement = isinstance(entry, nodes.MapEntry) and all(map(is_parameter, entry.map.params))
    return entry if is_statement else None


def scopes_of(state: dace.SDFGState, entry: nodes.MapEntry) -> list[nodes.MapEntry]:
    """``entry``, after the map that splits it over the ranks if there is one."""
    outer = state.entry_node(entry)
    is_split = is_multidevice(outer) and len(state.scope_children()[outer]) == 2 and outer.label.endswith("_ranks")
    return [outer, entry] if is_split else [entry]


def first_iteration(state: dace.SDFGState, entry: nodes.MapEntry, dim: int) -> Size:
    """Where a dimension of a map started before it was split."""
    ranks = {outer.map.params[0]: 0 for outer in scopes_of(state, entry)[:-1]}
    return sizes.substitute(sizes.plain(entry.map.range[dim][0]), ranks)


def edge_on(state: dace.SDFGState, node: nodes.Node, connector: str) -> Any:
    return next(iter(state.edges_by_connector(node, connector)), None)


def update_outer_memlets(state: dace.SDFGState, tasklet: nodes.Tasklet) -> None:
    if isinstance(entry := state.entry_node(tasklet), nodes.MapEntry):
        propagation.propagate_memlets_map_scope(state.sdfg, state, entry)
