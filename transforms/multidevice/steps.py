"""Gives each multi-device map a state of its own in the outermost SDFG, so that data can move before and after it."""

import copy
from typing import Any

import dace
from dace import Memlet, data, subsets
from dace.sdfg import dealias
from dace.sdfg import utils as sdfg_utils
from dace.sdfg.replace import replace_datadesc_names
from dace.transformation.dataflow import MapExpansion, MapToForLoop
from dace.transformation.interstate import InlineMultistateSDFG, InlineSDFG

from libnodes.collectives.node import Communication
from libnodes.errors import InputError
from transforms import flow
from transforms.multidevice.schedule import enclosing_scopes, is_multidevice, is_sequential, map_of, multidevice_maps


def turn_sequential_maps_into_loops(sdfg: dace.SDFG) -> None:
    """Those around a multi-device map, or around a call to other ranks."""
    while True:
        talking = (
            pair for pair in sdfg.all_nodes_recursive() if is_multidevice(pair[0]) or isinstance(pair[0], Communication)
        )
        entry = next(
            (scope for node, state in talking for scope in enclosing_scopes(state, node) if is_sequential(scope)), None
        )
        if entry is None:
            return
        home = next(state.sdfg for node, state in sdfg.all_nodes_recursive() if node is entry)
        change = MapExpansion if len(entry.map.params) > 1 else MapToForLoop
        change.apply_to(home, map_entry=entry, verify=False, annotate=False, save=False)


def inline_holders(sdfg: dace.SDFG) -> None:
    """Inlines the nested SDFGs that hold multi-device maps."""
    while holder := next((state.sdfg for _, state in multidevice_maps(sdfg) if state.sdfg is not sdfg), None):
        parent, node = holder.parent_sdfg, holder.parent_nsdfg_node
        node.no_inline = False
        flow.split(holder.parent)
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
            flow.split(state)
            flow.remove(state)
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
        fill(flow.state_before(first if is_local else sdfg.start_block), name, "0")


def every_index(shape: Any) -> tuple[dict[str, subsets.Range], list[Any]]:
    """The ranges of a map over ``shape``, and its parameters."""
    ranges = {f"_k{dim}": subsets.Range([(0, extent - 1, 1)]) for dim, extent in enumerate(shape)}
    return ranges, [dace.symbol(name) for name in ranges]


def fill(state: dace.SDFGState, name: str, value: str) -> None:
    ranges, at = every_index(state.sdfg.arrays[name].shape)
    outputs = {"_y": Memlet(data=name, subset=subsets.Range.from_indices(at))}
    state.add_mapped_tasklet("fill", ranges, {}, f"_y = {value}", outputs, external_edges=True)
