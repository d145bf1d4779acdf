"""Replaces a multi-device map by its body."""

import copy

import dace
from dace.properties import CodeBlock
from dace.sdfg import nodes
from dace.sdfg.replace import replace_properties_dict
from dace.sdfg.state import ConditionalBlock, ControlFlowRegion
from dace.symbolic import symstr

from libnodes import expression
from libnodes.collectives import RANKS
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from transforms import flow
from transforms.multidevice.accesses import runs_on
from transforms.multidevice.schedule import RANK


def keep_own_iteration(state: dace.SDFGState, entry: nodes.MapEntry, ranks: int) -> None:
    """Leaves the iteration of rank :data:`RANK`. The map must be alone in ``state``."""
    first, last, step = map(sizes.plain, entry.map.range[0])
    everyone = first == 0 and step == 1 and (last == ranks - 1 or sizes.same(last, RANKS - 1))
    _remove_map(state, entry, RANK)
    if not everyone:
        condition = " and ".join(f"({symstr(value)}) > 0" for value in runs_on(entry, RANK))
        guard, body = ConditionalBlock(f"{entry.label}_guard"), ControlFlowRegion(f"{entry.label}_body")
        flow.put_in_place_of(state, guard)
        guard.add_branch(CodeBlock(condition), body)
        body.add_node(state, is_start_block=True)


def keep_all_iterations(state: dace.SDFGState, entry: nodes.MapEntry) -> None:
    """Leaves a loop over the iterations, for a single device. The map must be alone in ``state``."""
    first, last, step = (sizes.substitute(sizes.plain(bound), {RANKS.name: 1}) for bound in entry.map.range[0])
    if sizes.same(first, last):
        _remove_map(state, entry, first)
        return
    name = state.sdfg.add_symbol(f"_{entry.map.params[0]}", dace.int64, find_new_name=True)
    _remove_map(state, entry, sizes.symbol(name))
    flow.loop_around(state, f"{entry.label}_loop", name, first, last, step)


def substitute(state: dace.SDFGState, name: str, value: Size) -> None:
    """Replaces a symbol in the nodes, memlets and arrays of ``state``."""
    symbolic = {dace.symbol(name): dace.symbolic.pystr_to_symbolic(value)}
    state.replace_dict({name: str(value)}, symbolic)
    for node in state.nodes():
        for prop, old in node.properties():
            if isinstance(old, Expr):
                setattr(node, prop.attr_name, expression.rewrite(old, {name: value}))
    for desc in {node.data: node.desc(state.sdfg) for node in state.data_nodes()}.values():
        if name in map(str, desc.free_symbols):
            replace_properties_dict(desc, {name: str(value)}, symbolic)


def _remove_map(state: dace.SDFGState, entry: nodes.MapEntry, value: Size) -> None:
    exit_node = state.exit_node(entry)
    for scope in (entry, exit_node):
        for edge in state.in_edges(scope):
            for onward in state.out_edges_by_connector(scope, f"OUT_{(edge.dst_conn or '')[3:]}"):
                memlet = copy.deepcopy((onward if scope is entry else edge).data)
                state.add_edge(edge.src, edge.src_conn, onward.dst, onward.dst_conn, memlet)
        state.remove_node(scope)
    state.remove_nodes_from([node for node in state.data_nodes() if state.degree(node) == 0])
    if entry.map.params[0] != str(value):
        substitute(state, entry.map.params[0], value)
