"""Turns the views that DaCe gets wrong into arrays, and so the edges that define them into copies.

Simplification makes the temporary in ``a[:, 1:] = np.sum(b, axis=2)`` a view of the slice, but leaves it the strides
and the type of an array of its own. In ``a -= a[0]`` it makes the operand a view of the target. And the parser gives
the result of ``np.flip`` or ``np.fft.fft`` the descriptor of its operand, so that of a slice is a view of nothing,
which simplification may remove along with the call.
"""

import ast
import copy
from collections import Counter

import dace
from dace import Memlet, data, subsets
from dace.libraries.fft.nodes import FFT, IFFT
from dace.sdfg import dealias, nodes

from libnodes.formulas import sizes
from transforms.dace_faults import statements, views
from transforms.dace_faults.source import Source, place_of


def turn_into_arrays(sdfg: dace.SDFG, source: Source) -> None:
    flips = list(statements.tasklets(sdfg, "_numpy_flip_|_rot90_"))
    _refuse_lost_flips([place_of(tasklet) for tasklet, _ in flips], source)
    for step, state in (*flips, *(found for found in sdfg.all_nodes_recursive() if isinstance(found[0], FFT | IFFT))):
        result = state.memlet_path(state.out_edges(step)[0])[-1].dst
        if isinstance(result.desc(state.sdfg), data.View) and "views" not in result.out_connectors:
            _give_memory(state, result)
            for reader in (node for node in state.data_nodes() if node.data == result.data and node is not result):
                state.add_nedge(result, reader, Memlet())
    for nested in sdfg.all_sdfgs_recursive():
        uses = [(node, state) for state in nested.states() for node in state.data_nodes()]
        counts = Counter(node.data for node, _ in uses)
        for node, state in uses:
            if not isinstance(node.desc(nested), data.ArrayView) or not _is_wrong(state, node, source):
                continue
            found = views.viewed(state, node)
            if counts[node.data] == 1 or (found and found[0].desc(nested).dtype != node.desc(nested).dtype):
                for other, home in uses:
                    if other.data == node.data:
                        _give_memory(home, other)
            elif found:
                _take_strides(nested, node.data, found[0].desc(nested), found[1])


def _refuse_lost_flips(kept: list[dace.dtypes.DebugInfo | None], source: Source) -> None:
    places = [(place.filename, place.start_line) for place in kept if place]
    calls = [(function, node) for function, node in source.walk() if isinstance(node, ast.Call) and node.args]
    flips = [(function, call) for function, call in calls if ast.unparse(call.func).endswith((".flip", ".rot90"))]
    for function, call in flips if len(places) == len(kept) else ():
        own = {(function.file, line) for line in range(call.lineno, (call.end_lineno or 0) + 1)}
        is_lost = sum(place in own for place in places) < sum((f.file, other.lineno) in own for f, other in flips)
        if is_lost and isinstance(call.args[0], ast.Subscript | ast.Name):
            raise function.refusal(call, "was removed by DaCe's simplification. Flip a copy, made with np.copy.")


def _give_memory(state: dace.SDFGState, node: nodes.AccessNode) -> None:
    """The strides stay, since nested SDFGs and other views have taken them over."""
    if isinstance(desc := node.desc(state.sdfg), data.View):
        desc = state.sdfg.arrays[node.data] = desc.as_array()
    if not sizes.has_strides(desc.shape, desc.strides, sizes.dense_strides(desc.shape)):
        desc.total_size = 1 + sum(sizes.maximum(n - 1, 0) * s for n, s in zip(desc.shape, desc.strides, strict=True))
    else:
        desc.total_size = sizes.product(desc.shape)
    node.in_connectors, node.out_connectors = {}, {}
    for edge in state.in_edges(node):
        edge.dst_conn = None
    for edge in state.out_edges(node):
        edge.src_conn = None


def _take_strides(sdfg: dace.SDFG, name: str, array: data.Data, subset: subsets.Range) -> None:
    """For a view that several states use, as in the expansion of a library node."""
    view, old = sdfg.arrays[name], copy.deepcopy(sdfg.arrays[name])
    dims = zip(array.strides, subset, subset.size(), strict=True)
    steps = iter([stride * step for stride, (_, _, step), extent in dims if extent != 1])
    view.strides = tuple(
        own if extent == 1 else next(steps) for own, extent in zip(view.strides, view.shape, strict=True)
    )
    dealias.rebase_descendants(sdfg, name, old, view)


def _is_wrong(state: dace.SDFGState, node: nodes.AccessNode, source: Source) -> bool:
    if any(edge.src_conn == "views" and edge.data.wcr and edge.data.wcr_nonatomic for edge in state.out_edges(node)):
        plain = [edge for edge in state.in_edges(node) if not edge.data.wcr]
        return len(plain) == state.in_degree(node) or any(isinstance(edge.src, nodes.AccessNode) for edge in plain)
    if (found := views.viewed(state, node)) is None:
        return False
    view, array, subset = node.desc(state.sdfg), found[0].desc(state.sdfg), found[1]
    if not sizes.same_shape(*([sizes.plain(n) for n in shape if n != 1] for shape in (view.shape, subset.size()))):
        return False
    if view.dtype != array.dtype:
        reinterprets = any(isinstance(part, ast.Attribute) and part.attr == "view" for _, part in source.walk())
        return view.dtype.bytes != array.dtype.bytes or (bool(source.functions) and not reinterprets)
    is_gapless = sizes.has_strides(view.shape, view.strides, sizes.dense_strides(view.shape))
    may_transpose = not (_is_row_major(view.strides, view.shape) and _is_row_major(array.strides, subset.size()))
    if may_transpose or not (is_gapless or source.functions):
        return False
    return views.through(view, array, subset, [0] * len(view.shape)) is None


def _is_row_major(strides: sizes.Shape, shape: sizes.Shape) -> bool:
    order = [dim for dim in sizes.memory_order(strides) if shape[dim] != 1]
    return order == sorted(order)
