"""DaCe's node for ``np.linalg.solve`` fails on a right-hand side that is a vector or a single column."""

import dace
from dace import Memlet, subsets
from dace.libraries.linalg import Solve

from libnodes import dataflow


def solve_for_two_columns(sdfg: dace.SDFG) -> None:
    """Both are that side. The second costs little beside the factorization."""
    for node, state in list(sdfg.all_nodes_recursive()):
        for edge in state.all_edges(node) if isinstance(node, Solve) else ():
            lengths = [] if edge.data.is_empty() else [n for n in edge.data.subset.size() if n != 1]
            if len(lengths) != 1:
                continue
            dtype = state.sdfg.arrays[edge.data.data].dtype
            name, desc = state.sdfg.add_transient("columns", [*lengths, 2], dtype, find_new_name=True)
            columns = (subsets.Range([(0, lengths[0] - 1, 1), (n, n, 1)]) for n in range(2))
            first, second = (Memlet(data=edge.data.data, subset=edge.data.subset, other_subset=one) for one in columns)
            ends = (first, Memlet.from_array(name, desc))
            dataflow.interpose(state, edge, name, *(ends if edge.dst is node else ends[::-1]))
            if edge.dst is node:
                state.add_nedge(edge.src, next(state.in_edges_by_connector(node, edge.dst_conn)).src, second)
