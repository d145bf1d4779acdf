"""Gives each multi-device map a state of its own in the outermost SDFG, so that data can move before and after it."""

import copy
from collections.abc import Callable
from typing import Any

import dace
from dace import Memlet, data, subsets
from dace.sdfg import dealias, nodes
from dace.sdfg import utils as sdfg_utils
from dace.sdfg.replace import replace_datadesc_names
from dace.transformation.interstate import InlineMultistateSDFG, InlineSDFG

from libnodes.errors import InputError
from transforms.graph import in_dependency_order
from transforms.multidevice.accesses import subset_on
from transforms.multidevice.schedule import map_of, multidevice_maps


def inline_holders(sdfg: dace.SDFG) -> None:
    """Inlines the nested SDFGs that hold multi-device maps."""
    while holder := next((state.sdfg for _, state in multidevice_maps(sdfg) if state.sdfg is not sdfg), None):
        parent, node = holder.parent_sdfg, holder.parent_nsdfg_node
        node.no_inline = False
        split(holder.parent)
        _take_views_inside(holder)
        # These are the names of connectors, which DaCe's expansions also give their arrays.
        taken, clashing = (
            {*holder.arrays, *parent.arrays},
            [n for n, d in holder.arrays.items() if d.transient and n[0] == "_"],
        )
        replace_datadesc_names(holder, {name: dace.utils.find_new_name(f"local{name}", taken) for name in clashing})
        for inline in (InlineSDFG, InlineMultistateSDFG):
            if inline.can_be_applied_to(parent, nested_sdfg=node):
                inline.apply_to(parent, nested_sdfg=node, verify=False, annotate=False, save=False)
                break
        else:
            raise InputError(
                f"The nested SDFG {node.label} holds a multi-device map, but DaCe cannot inline it. "
                "Move the map into the outermost program."
            )


def _take_views_inside(nested: dace.SDFG) -> None:
    """Connects ``nested`` to arrays in place of their views, which keep DaCe from inlining it."""
    state, node = nested.parent, nested.parent_nsdfg_node
    while edges := [
        edge for edge in state.all_edges(node) if isinstance(state.sdfg.arrays.get(edge.data.data), data.View)
    ]:
        for edge in edges:
            view = edge.src if edge.dst is node else edge.dst
            outer = sdfg_utils.get_view_edge(state, view)
            if edge.dst is node:
                state.add_edge(outer.src, None, node, edge.dst_conn, copy.deepcopy(outer.data))
            else:
                state.add_edge(node, edge.src_conn, outer.dst, None, copy.deepcopy(outer.data))
            state.remove_node(view)
        dealias.integrate_nested_sdfg(nested)


def isolate(sdfg: dace.SDFG) -> None:
    """Splits each state that has a multi-device map into one state per map, node or copy."""
    for state in list(sdfg.states()):
        if map_of(state) is not None:
            split(state)
            remove(state)
    sdfg.reset_cfg_list()


def make_zeroing_explicit(sdfg: dace.SDFG) -> None:
    """Replaces ``setzero``, which acts at allocation, because splitting states moves the allocation."""
    users: dict[str, list[dace.SDFGState]] = {}
    zeroed = set()
    for state in sdfg.states():
        for node in state.data_nodes():
            users.setdefault(node.data, []).append(state)
            if node.setzero and state.entry_node(node) is None and node.desc(sdfg).transient:
                zeroed.add(node.data)
                node.setzero = False
    for name in sorted(zeroed):
        desc, first = sdfg.arrays[name], users[name][0]
        if desc.lifetime == dace.AllocationLifetime.Persistent:
            raise InputError(f"The persistent array {name} cannot use setzero on several ranks. Fill it explicitly.")
        is_local = len(set(users[name])) == 1 and desc.lifetime == dace.AllocationLifetime.Scope
        fill(state_before(first if is_local else sdfg.start_block), name, "0")


def state_before(block: Any) -> dace.SDFGState:
    graph = block.parent_graph
    return graph.add_state_before(block, is_start_block=graph.start_block is block)


def state_after(block: Any) -> dace.SDFGState:
    return block.parent_graph.add_state_after(block)


def remove(state: dace.SDFGState) -> None:
    """Removes an empty state that leads straight to the next block."""
    graph = state.parent_graph
    is_start, (following,) = graph.start_block is state, graph.successors(state)
    sdfg_utils.change_edge_dest(graph, state, following)
    graph.remove_node(state)
    if is_start:
        graph.start_block = graph.node_id(following)


def every_index(shape: Any) -> tuple[dict[str, subsets.Range], list[Any]]:
    """The ranges of a map over ``shape``, and its parameters."""
    ranges = {f"_k{dim}": subsets.Range([(0, extent - 1, 1)]) for dim, extent in enumerate(shape)}
    return ranges, [dace.symbol(name) for name in ranges]


def fill(state: dace.SDFGState, name: str, value: str) -> None:
    ranges, at = every_index(state.sdfg.arrays[name].shape)
    outputs = {"_y": Memlet(data=name, subset=subsets.Range.from_indices(at))}
    state.add_mapped_tasklet("fill", ranges, {}, f"_y = {value}", outputs, external_edges=True)


def split(
    state: dace.SDFGState, take: Callable[[nodes.Node, dace.SDFGState], dace.SDFGState | None] | None = None
) -> None:
    """Moves each map, node and copy of ``state`` to a new state, with access nodes of its own.

    ``take`` gets each node and the last state so far. If it gives a state, it has dealt with the node itself.
    """
    _store_direct_values(state)
    order = [node for node in in_dependency_order(state) if state.entry_node(node) is None]
    last = state
    for node in order:
        if isinstance(node, nodes.AccessNode):
            for edge in state.in_edges(node):
                if isinstance(edge.src, nodes.AccessNode) and not edge.data.is_empty() and not _is_view(state, edge):
                    last = state_after(last)
                    source, target = _clone(state, last, edge.src, False), _clone(state, last, node, True)
                    last.add_edge(source, edge.src_conn, target, edge.dst_conn, copy.deepcopy(edge.data))
        elif take and (taken := take(node, last)):
            last = taken
        else:
            last = state_after(last)
            _move(state, last, node)
    state.remove_nodes_from(state.nodes())


def _store_direct_values(state: dace.SDFGState) -> None:
    """Puts an access node on each top-level edge that goes straight from code to code."""
    for edge in state.edges():
        is_direct = not any(isinstance(end, nodes.AccessNode) for end in (edge.src, edge.dst))
        is_outer = state.entry_node(edge.dst) is None and not isinstance(edge.src, nodes.EntryNode)
        if is_direct and is_outer and not edge.data.is_empty():
            stored = state.add_access(edge.data.data)
            state.add_edge(edge.src, edge.src_conn, stored, None, copy.deepcopy(edge.data))
            state.add_edge(stored, None, edge.dst, edge.dst_conn, copy.deepcopy(edge.data))
            state.remove_edge(edge)


def _move(old: dace.SDFGState, new: dace.SDFGState, first: nodes.Node) -> None:
    is_scope = isinstance(first, nodes.EntryNode)
    members = old.scope_subgraph(first).nodes() if is_scope else [first]
    last = old.exit_node(first) if is_scope else first
    for node in members:
        new.add_node(node)
    for edge in (edge for node in members if node is not last for edge in old.out_edges(node)):
        new.add_edge(edge.src, edge.src_conn, edge.dst, edge.dst_conn, edge.data)
    for edge in old.in_edges(first):
        if not edge.data.is_empty():
            new.add_edge(_clone(old, new, edge.src, False), edge.src_conn, first, edge.dst_conn, edge.data)
    for edge in old.out_edges(last):
        if not edge.data.is_empty():
            new.add_edge(last, edge.src_conn, _clone(old, new, edge.dst, True), edge.dst_conn, edge.data)


def _is_view(state: dace.SDFGState, edge: Any) -> bool:
    ends = (end for end in (edge.src, edge.dst) if isinstance(end.desc(state.sdfg), data.View))
    return any(sdfg_utils.get_view_edge(state, end) is edge for end in ends)


def _clone(old: dace.SDFGState, new: dace.SDFGState, node: nodes.AccessNode, written: bool) -> nodes.AccessNode:
    """A node for the array of ``node`` in ``new``, with what it views if it is a view."""
    clone = nodes.AccessNode(node.data)
    new.add_node(clone)
    if isinstance(node.desc(old.sdfg), data.View):
        edge = sdfg_utils.get_view_edge(old, node)
        viewed = _clone(old, new, edge.src if edge.dst is node else edge.dst, written)
        subset = subset_on(edge, viewed.data, written) or subsets.Range.from_array(viewed.desc(old.sdfg))
        memlet = Memlet(data=viewed.data, subset=subset)
        if written:
            clone.add_out_connector("views")
            new.add_edge(clone, "views", viewed, None, memlet)
        else:
            clone.add_in_connector("views")
            new.add_edge(viewed, None, clone, "views", memlet)
    return clone
