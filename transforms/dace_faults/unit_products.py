"""DaCe's matmul drops all axes of length 1, and so fails where one operand has a single element. That is a scaling."""

import dace
from dace import Memlet, subsets
from dace.libraries.blas import Dot, MatMul

from transforms.dace_faults.copies import element


def turn_into_maps(sdfg: dace.SDFG) -> None:
    """The operands and the result must have one type."""
    for node, state in list(sdfg.all_nodes_recursive()):
        is_plain = (isinstance(node, MatMul) and (node.alpha, node.beta) == (1, 0)) or (
            isinstance(node, Dot) and not node.conjugate
        )
        if not is_plain or any(edge.data.is_empty() for edge in state.all_edges(node)):
            continue
        (left, right), (result,) = state.in_edges(node), state.out_edges(node)
        if 1 not in (left.data.subset.num_elements(), right.data.subset.num_elements()):
            continue
        ranges = {f"__at{n}": (0, extent - 1, 1) for n, extent in enumerate(_long(result.data))}
        entry, exit = state.add_map("scale", ranges or {"__once": (0, 0, 1)})
        tasklet = state.add_tasklet("scale", {"__a": None, "__b": None}, {"__c": None}, "__c = __a * __b")
        for edge, name in ((left, "__a"), (right, "__b")):
            path = (edge.src, entry, tasklet)
            state.add_memlet_path(*path, memlet=_element(edge.data), src_conn=edge.src_conn, dst_conn=name)
        path = (tasklet, exit, result.dst)
        state.add_memlet_path(*path, memlet=_element(result.data), src_conn="__c", dst_conn=result.dst_conn)
        state.remove_node(node)


def _long(memlet: Memlet) -> list:
    return [extent for extent in memlet.subset.size() if extent != 1]


def _element(memlet: Memlet) -> Memlet:
    at = (dace.symbol(f"__at{n}") for n in range(len(_long(memlet))))
    return Memlet(data=memlet.data, subset=subsets.Range.from_indices(element(memlet.subset, at)), wcr=memlet.wcr)
