"""The parser gives the result of ``np.flip`` the descriptor of its operand, so that of a slice is a view of nothing."""

import dace
from dace import Memlet, data

from libnodes import sizes
from transforms.dace_faults import statements


def give_memory(sdfg: dace.SDFG) -> None:
    for tasklet, state in statements.tasklets(sdfg, "_numpy_flip_|_rot90_"):
        result = state.memlet_path(state.out_edges(tasklet)[0])[-1].dst
        if isinstance(view := result.desc(state.sdfg), data.View) and state.out_degree(result) == 0:
            desc = state.sdfg.arrays[result.data] = view.as_array()
            last = sum(sizes.maximum(n - 1, 0) * step for n, step in zip(view.shape, view.strides, strict=True))
            desc.total_size = last + 1
            for reader in (node for node in state.data_nodes() if node.data == result.data and node is not result):
                state.add_nedge(result, reader, Memlet())
