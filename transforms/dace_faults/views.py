"""Follows an access through views and nested SDFGs, to the array that holds the data."""

from collections.abc import Sequence
from typing import Any

import dace
from dace import data, subsets
from dace.sdfg import nodes
from dace.sdfg import utils as sdfg_utils

from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size

#: An array, by its SDFG and its name there.
Array = tuple[dace.SDFG, str]


def viewed(state: dace.SDFGState, node: nodes.AccessNode) -> tuple[nodes.AccessNode, subsets.Range] | None:
    """The node that ``node`` is a view of, and the part that it shows."""
    if not isinstance(node.desc(state.sdfg), data.View) or (edge := sdfg_utils.get_view_edge(state, node)) is None:
        return None
    path = state.memlet_path(edge)
    other = path[0].src if edge.dst is node else path[-1].dst
    if not isinstance(other, nodes.AccessNode):
        return None
    # DaCe's parser declares some results as views of nothing. Such a one would seem to show its own slice.
    is_named = (edge.dst_conn if edge.dst is node else edge.src_conn) == "views"
    if not is_named and any(defines(state, other, step) for step in path):
        return None
    subset = edge.data.subset if edge.data.data == other.data else edge.data.other_subset
    return other, subset or subsets.Range.from_array(other.desc(state.sdfg))


def is_definition(state: dace.SDFGState, edge: Any) -> bool:
    """Whether ``edge`` says what a view shows, and so moves no data."""
    return defines(state, edge.src, edge) or defines(state, edge.dst, edge)


def defines(state: dace.SDFGState, node: nodes.Node, edge: Any) -> bool:
    is_view = isinstance(node, nodes.AccessNode) and isinstance(node.desc(state.sdfg), data.View)
    return is_view and sdfg_utils.get_view_edge(state, node) is edge


def is_copy(state: dace.SDFGState, edge: Any) -> bool:
    are_arrays = isinstance(edge.src, nodes.AccessNode) and isinstance(edge.dst, nodes.AccessNode)
    return are_arrays and not edge.data.is_empty() and not is_definition(state, edge)


def side_of(edge: Any, array: str, writes: bool) -> str:
    """Which subset of the memlet addresses ``array``. On a copy, it may name the other end, or both."""
    memlet = edge.data
    if all(isinstance(end, nodes.AccessNode) and end.data == array for end in (edge.src, edge.dst)):
        names_source = memlet.src_subset is memlet.subset
        return "subset" if names_source != writes else "other_subset"
    return "subset" if memlet.data == array else "other_subset"


def subset_on(edge: Any, array: str, writes: bool) -> subsets.Range | None:
    """The part of ``array`` that ``edge`` reads or writes."""
    subset = getattr(edge.data, side_of(edge, array, writes))
    return None if subset is None else subsets.Range(subset.ndrange())


def outside(sdfg: dace.SDFG, name: str) -> nodes.AccessNode | None:
    """The node of the parent SDFG that the array ``name`` of a nested one stands for."""
    if sdfg.parent is None or sdfg.arrays[name].transient:
        return None
    for edge in sdfg.parent.edges_by_connector(sdfg.parent_nsdfg_node, name):
        path = sdfg.parent.memlet_path(edge)
        if isinstance(end := path[0].src if edge.dst is sdfg.parent_nsdfg_node else path[-1].dst, nodes.AccessNode):
            return end
    return None


def root(state: dace.SDFGState, node: nodes.AccessNode) -> Array:
    return element(state, node, None)[0]


def element(
    state: dace.SDFGState, node: nodes.AccessNode, index: Sequence[Size] | None
) -> tuple[Array, Sequence[Size] | None]:
    """The array behind ``node``, and its element at ``index`` of ``node``. That is None behind a reshaping view."""
    while True:
        if found := viewed(state, node):
            index = index and through(node.desc(state.sdfg), found[0].desc(state.sdfg), found[1], index)
            node = found[0]
        elif outer := outside(state.sdfg, node.data):
            node, state = outer, state.sdfg.parent
        else:
            return (state.sdfg, node.data), index


def through(view: data.Data, array: data.Data, subset: subsets.Range, index: Sequence[Size]) -> list[Size] | None:
    """The element of ``array`` at ``index`` of ``view``, if that is just the slice ``subset``."""
    own = [(at, stride) for at, stride, extent in zip(index, view.strides, view.shape, strict=True) if extent != 1]
    if len(own) != sum(extent != 1 for extent in subset.size()) or view.dtype != array.dtype:
        return None
    found = []
    for (first, _, step), extent, stride in zip(subset, subset.size(), array.strides, strict=True):
        at, own_stride = own.pop(0) if extent != 1 else (0, stride * step)
        if not sizes.same(own_stride, stride * step):
            return None
        found.append(sizes.plain(first) + at * step)
    return found
