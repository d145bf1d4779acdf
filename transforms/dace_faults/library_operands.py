"""DaCe multiplies matrices of two types by C's conversions, in which an unsigned one wins over a signed one."""

import re
from typing import Any

import dace
import numpy as np
from dace import Memlet, subsets
from dace.libraries.blas import Dot, MatMul
from dace.properties import CodeBlock

from libnodes import dtypes
from transforms.dace_faults import statements
from transforms.dace_faults.temporaries import is_number
from transforms.multidevice.conflicts import cast


def convert_operands(sdfg: dace.SDFG) -> None:
    """The copies that this adds are to be turned into maps."""
    for node, state in list(sdfg.all_nodes_recursive()):
        for edge, dtype in _mismatched(state, node) if isinstance(node, MatMul | Dot) else ():
            name, desc = state.sdfg.add_transient("converted", edge.data.subset.size(), dtype, find_new_name=True)
            converted, whole = state.add_access(name), subsets.Range.from_array(desc)
            taken = Memlet(data=edge.data.data, subset=edge.data.subset, other_subset=whole)
            state.add_edge(edge.src, edge.src_conn, converted, None, taken)
            state.add_edge(converted, None, node, edge.dst_conn, Memlet.from_array(name, desc))
            state.remove_edge(edge)
    for tasklet, state in statements.tasklets(sdfg, "gemm|_GEMV_|dot|_BatchedMatMult_"):
        for edge, dtype in _mismatched(state, tasklet):
            code = re.sub(rf"(?<!\w\(){edge.dst_conn}\b", cast(dtype, edge.dst_conn), tasklet.code.as_string)
            tasklet.code = CodeBlock(code)


def _mismatched(state: dace.SDFGState, node: dace.nodes.Node) -> list[tuple[Any, dace.typeclass]]:
    """The operands that lack the common type of all, each with that type."""
    types = {edge: state.sdfg.arrays[edge.data.data].dtype for edge in state.in_edges(node) if edge.data.data}
    if not types or not all(map(is_number, types.values())):
        return []
    common = dtypes.to_dace(np.result_type(*(dtype.type for dtype in types.values())).name)
    return [(edge, common) for edge, dtype in types.items() if dtype != common]
