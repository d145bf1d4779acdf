"""Undoes the views that DaCe's simplification gets wrong.

It turns the temporary in ``a[:, 1:] = np.sum(b, axis=2)`` into a view of the slice, but leaves it the strides and the
type of an array of its own.
"""

import ast
from collections import Counter

import dace
from dace import data
from dace.sdfg import nodes
from dace.sdfg import utils as sdfg_utils

from libnodes import sizes
from transforms.dace_faults import views
from transforms.dace_faults.source import Source


def turn_into_arrays(sdfg: dace.SDFG, source: Source) -> None:
    reinterprets = not source.functions or any(
        isinstance(n, ast.Attribute) and n.attr == "view" for _, n in source.walk()
    )
    for nested in sdfg.all_sdfgs_recursive():
        uses = [(node, state) for state in nested.states() for node in state.data_nodes()]
        counts = Counter(node.data for node, _ in uses)
        for node, state in uses:
            if counts[node.data] == 1 and _is_wrong(state, node, reinterprets):
                edge = sdfg_utils.get_view_edge(state, node)
                nested.arrays[node.data] = node.desc(nested).as_array()
                node.in_connectors, node.out_connectors = {}, {}
                edge.src_conn, edge.dst_conn = (None if c == "views" else c for c in (edge.src_conn, edge.dst_conn))


def _is_wrong(state: dace.SDFGState, node: nodes.AccessNode, reinterprets: bool) -> bool:
    if (found := views.viewed(state, node)) is None:
        return False
    view, array, subset = node.desc(state.sdfg), found[0].desc(state.sdfg), found[1]
    shapes = ([sizes.plain(n) for n in shape if n != 1] for shape in (view.shape, subset.size()))
    is_gapless = sizes.has_strides(view.shape, view.strides, sizes.dense_strides(view.shape))
    if not isinstance(view, data.Array) or not is_gapless or not sizes.same_shape(*shapes):
        return False
    if view.dtype != array.dtype:
        return view.dtype.bytes != array.dtype.bytes or not reinterprets
    order = [dim for dim in sizes.memory_order(array.strides) if subset.size()[dim] != 1]
    return order == sorted(order) and views.through(view, array, subset, [0] * len(view.shape)) is None
