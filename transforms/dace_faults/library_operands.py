"""Gives DaCe's library nodes operands that their expansions can take.

Simplification connects them to slices with a step, which they ignore, and to a target of another type, or one that they
still read. They multiply two types by C's conversions, in which an unsigned one wins over a signed one.
"""

import re
from typing import Any

import dace
import numpy as np
from dace import Memlet, subsets
from dace.libraries.blas import Dot, MatMul
from dace.libraries.linalg import Transpose
from dace.libraries.standard import Reduce
from dace.libraries.standard.nodes import MergeLibraryNode
from dace.libraries.standard.nodes.cshift import CShift
from dace.properties import CodeBlock
from dace.sdfg import nodes

from libnodes import dataflow
from libnodes.formulas import dtypes
from transforms.base import is_of_dace
from transforms.dace_faults import statements, views
from transforms.dace_faults.temporaries import is_number
from transforms.multidevice.conflicts import cast

_OF_ONE_TYPE = MatMul | Dot | Transpose | CShift


def pass_through_temporaries(sdfg: dace.SDFG) -> None:
    """Some of the copies that this adds are to be turned into maps."""
    for node, state in list(sdfg.all_nodes_recursive()):
        if not is_of_dace(node):
            continue
        is_plain = isinstance(node, _OF_ONE_TYPE) and not (isinstance(node, MatMul) and node.beta)
        common = _common_type(state, node) if is_plain else None
        for edge in (edge for edge in state.all_edges(node) if edge.data.data and not edge.data.wcr):
            dtype, subset = state.sdfg.arrays[edge.data.data].dtype, edge.data.subset
            has_step = any(
                step != 1 and n != 1 for (_, _, step), n in zip(subset.ndrange(), subset.size(), strict=True)
            )
            # Nodes that may add to their target, and so need its old values, are left alone.
            is_whole = edge.dst is node or common is not None or _starts_anew(node)
            if is_whole and (has_step or dtype != (common or dtype) or (edge.src is node and _is_read(state, edge))):
                _add_temporary(state, edge, node, common or dtype)
    for tasklet, state in statements.tasklets(sdfg, "gemm|_GEMV_|dot|_BatchedMatMult_"):
        common, code = _common_type(state, tasklet), tasklet.code.as_string
        for edge in (edge for edge in state.in_edges(tasklet) if edge.data.data):
            if common not in (None, state.sdfg.arrays[edge.data.data].dtype):
                code = re.sub(rf"(?<!\w\(){edge.dst_conn}\b", cast(common, edge.dst_conn), code)
                tasklet.code = CodeBlock(code)


def _starts_anew(node: nodes.LibraryNode) -> bool:
    return isinstance(node, MergeLibraryNode) or (isinstance(node, Reduce) and node.identity is not None)


def _common_type(state: dace.SDFGState, node: nodes.Node) -> dace.typeclass | None:
    types = [state.sdfg.arrays[edge.data.data].dtype for edge in state.in_edges(node) if edge.data.data]
    if not types or not all(map(is_number, types)):
        return None
    return dtypes.to_dace(np.result_type(*(dtype.type for dtype in types)).name)


def _is_read(state: dace.SDFGState, written: Any) -> bool:
    ends = [state.memlet_path(edge)[0].src for edge in state.in_edges(written.src) if edge.data.data]
    read = {views.root(state, end) for end in ends if isinstance(end, nodes.AccessNode)}
    target = state.memlet_path(written)[-1].dst
    return isinstance(target, nodes.AccessNode) and views.root(state, target) in read


def _add_temporary(state: dace.SDFGState, edge: Any, node: nodes.Node, dtype: dace.typeclass) -> None:
    storage = state.sdfg.arrays[edge.data.data].storage
    name, desc = state.sdfg.add_transient("operand", edge.data.subset.size(), dtype, storage, find_new_name=True)
    whole = Memlet.from_array(name, desc)
    part = Memlet(data=edge.data.data, subset=edge.data.subset, other_subset=subsets.Range.from_array(desc))
    dataflow.interpose(state, edge, name, *((whole, part) if edge.src is node else (part, whole)))
