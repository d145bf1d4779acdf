"""Reads an SDFG of library nodes in program order."""

from collections.abc import Iterator
from typing import Any

import dace
import networkx as nx
from dace.sdfg import nodes
from dace.sdfg.state import ConditionalBlock, ControlFlowBlock, ControlFlowRegion

from transforms.flow import read_by_control_flow
from transforms.graph import in_dependency_order


def blocks_of(region: ControlFlowRegion) -> list[ControlFlowBlock]:
    return list(nx.topological_sort(region.nx))


def steps_of(block: ControlFlowBlock) -> Iterator[tuple[Any, dace.SDFGState]]:
    """Each library node with its state, in an order in which they can run. Each has one result."""
    if isinstance(block, dace.SDFGState):
        yield from ((node, block) for node in in_dependency_order(block) if isinstance(node, nodes.LibraryNode))
    elif isinstance(block, ConditionalBlock):
        yield from (step for _, branch in block.branches for step in steps_of(branch))
    elif isinstance(block, ControlFlowRegion):
        yield from (step for inner in blocks_of(block) for step in steps_of(inner))


def reads_of(node: nodes.Node, state: dace.SDFGState) -> list[str]:
    return [edge.data.data for edge in state.in_edges(node) if not edge.data.is_empty()]


def result_of(node: nodes.Node, state: dace.SDFGState) -> str:
    return str(state.out_edges(node)[0].data.data)


def remove_unused(sdfg: dace.SDFG) -> None:
    """Removes the nodes on which no argument and no branch depends, and their arrays."""
    steps, flow = list(steps_of(sdfg)), nx.DiGraph()
    flow.add_edges_from((result_of(*step), name) for step in steps for name in reads_of(*step))
    roots = {name for name, desc in sdfg.arrays.items() if not desc.transient} | read_by_control_flow(sdfg)
    flow.add_edges_from((0, name) for name in roots)
    needed = nx.descendants(flow, 0)
    for node, state in steps:
        if result_of(node, state) not in needed:
            state.remove_node(node)
    for state in sdfg.states():
        state.remove_nodes_from([access for access in state.data_nodes() if state.degree(access) == 0])
    for name in sdfg.arrays.keys() - needed:
        sdfg.remove_data(name, validate=False)
