"""In ``a += b * 2`` for a row ``b``, DaCe's simplification removes the operand, as if it had the target's shape.

Its map then writes one value to a whole column. If the operand has an axis of length 1, the target shrinks.
"""

import ast
import copy
from collections.abc import Mapping
from typing import Any

import dace
import numpy as np
from dace import Memlet, subsets
from dace.sdfg import nodes

from libnodes.formulas import sizes
from transforms.dace_faults import positions, statements
from transforms.dace_faults.source import Source
from transforms.dace_faults.unit_slices import Placing
from transforms.dace_faults.views import subset_on
from transforms.multidevice.accesses import branch

_SHRUNK = (
    "has lost a part of its target in DaCe's simplification. Write it as `target = target + value`, with its own "
    "operator, or use to_sdfg(simplify=False)."
)


def restore_operands(sdfg: dace.SDFG, source: Source, placings: Mapping[ast.AugAssign, Placing | None]) -> None:
    """Leaves a copy from the operand to the target, as the parser made it."""
    for state in [state for nested in sdfg.all_sdfgs_recursive() for state in nested.states()]:
        for edge in state.edges():
            if not (isinstance(edge.dst, nodes.AccessNode) and edge.data.wcr and edge.data.wcr_nonatomic):
                continue
            path = list(branch(state, edge, writes=True))
            writer = path[-1].src
            if isinstance(writer, nodes.AccessNode) and len(path) == 1:
                shape = writer.desc(state.sdfg).shape if edge.src_conn == "views" else ()
            elif isinstance(writer, nodes.Tasklet) and (entry := statements.map_around(state, writer)):
                shape = entry.map.range.size()
            else:
                continue
            if 1 in shape:
                _refuse_if_shrunk(edge, writer, source, placings)
            if isinstance(writer, nodes.Tasklet) and path[-1].data.subset.num_elements() != 1:
                _add_operand(state, path)


def _refuse_if_shrunk(
    edge: Any, writer: nodes.Node, source: Source, placings: Mapping[ast.AugAssign, Placing | None]
) -> None:
    if (written := subset_on(edge, edge.dst.data, writes=True)) is None:
        return
    rank = sum(extent != 1 for extent in written.size())
    for function, update in source.updates_at(writer) or source.updates_at(edge.dst):
        if (placing := placings.get(update)) and len(placing.dims) == rank < placing.rank:
            raise function.refusal(update, _SHRUNK)


def _add_operand(state: dace.SDFGState, path: list[Any]) -> None:
    """``path`` leads from the target back to the tasklet."""
    last, update = path[0], copy.deepcopy(path[0].data)
    dims = zip(update.subset.ndrange(), update.subset.size(), path[-1].data.subset.ndrange(), strict=True)
    own = [
        (extent, sizes.floor_div(sizes.plain(at - first), step))
        for (first, _, step), extent, (at, end, _) in dims
        if at == end and extent != 1
    ]
    shape, index = zip(*own or [(1, 0)], strict=True)
    name, desc = state.sdfg.add_transient("operand", shape, _wide_enough(state, path), find_new_name=True)
    for edge in path[1:]:
        edge.data = Memlet.from_array(name, desc)
    path[-1].data = Memlet(data=name, subset=subsets.Range.from_indices(index))
    path[-1].src.add_out_connector(path[-1].src_conn, force=True)
    operand = state.add_access(name, path[-1].src.debuginfo)
    state.add_edge(last.src, last.src_conn, operand, None, Memlet.from_array(name, desc))
    update.other_subset = subsets.Range.from_array(desc)
    state.add_edge(operand, None, last.dst, None, update)
    state.remove_edge(last)


def _wide_enough(state: dace.SDFGState, path: list[Any]) -> dace.typeclass:
    """The operand's own type is lost. This one is of the target's kind, and holds what the tasklet reads too."""
    wide = path[0].dst.desc(state.sdfg).dtype.as_numpy_dtype()
    for edge in (edge for edge in state.in_edges(path[-1].src) if edge.data.data):
        both = np.result_type(wide, positions.index_type(state.sdfg.arrays[edge.data.data].dtype).as_numpy_dtype())
        wide = both if np.can_cast(both, wide, "same_kind") else wide
    return dace.dtype_to_typeclass(wide.type)
