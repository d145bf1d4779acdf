"""Reads and extends an SDFG of library nodes in program order."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dace
import networkx as nx
from dace.sdfg import nodes
from dace.sdfg.state import ConditionalBlock, ControlFlowBlock, ControlFlowRegion

from libnodes import Compute, dataflow
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import Operand
from transforms.base import read_by_control_flow
from transforms.graph import in_dependency_order

#: The (start, stop) of some dimensions of an array.
Part = Mapping[int, tuple[Size, Size]]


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


def operand(sdfg: dace.SDFG, name: str) -> Operand:
    """The whole array, under its own name."""
    desc = sdfg.arrays[name]
    return Operand(name, dtypes.from_dace(desc.dtype), tuple(map(sizes.plain, desc.shape)), tuple(desc.strides))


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


def restrict(memlet: dace.Memlet, part: Part) -> None:
    ranges = [(part[d][0], part[d][1] - 1, 1) if d in part else whole for d, whole in enumerate(memlet.subset.ranges)]
    memlet.subset = dace.subsets.Range(ranges)
    memlet.volume = memlet.subset.num_elements()


class Appender:
    """Adds nodes after all that ``state`` holds, which must be the last state of its region."""

    def __init__(self, state: dace.SDFGState) -> None:
        self.sdfg = state.sdfg
        self._enter(state)

    def _enter(self, state: dace.SDFGState) -> None:
        self.state, self._accesses = state, {access.data: access for access in state.data_nodes()}

    def next_state(self, after: ControlFlowBlock | None = None, **assignments: Any) -> None:
        """Goes on in a new state, once the block ``after`` has run and the ``assignments`` are made."""
        region, last = self.state.parent_graph, self.state
        if after is not None:
            region.add_node(after, ensure_unique_name=True)
            region.add_edge(last, after, dace.InterstateEdge())
            last = after
        self._enter(region.add_state(f"step_{len(list(self.sdfg.states()))}"))
        region.add_edge(last, self.state, dace.InterstateEdge(assignments={k: str(v) for k, v in assignments.items()}))

    @contextlib.contextmanager
    def inside(self, region: ControlFlowRegion) -> Iterator[None]:
        """Fills the new ``region``, and then goes on after it."""
        self.next_state(after=region)
        following = self.state
        self._enter(region.add_state(f"{region.label}_start", is_start_block=True))
        yield
        self._enter(following)

    def array(self, name: str, shape: Sequence[Size], dtype: str, transient: bool = True) -> Operand:
        access = dataflow.add_array(self.state, name, shape or [1], dtype, transient=transient)
        self.state.remove_node(access)
        return operand(self.sdfg, access.data)

    def write(self, node: Any, inputs: Mapping[str, str], result: str, part: Part | None = None) -> None:
        """Adds ``node``, which reads the arrays ``inputs`` and writes ``part`` of ``result``."""
        if result in self._accesses:  # whatever uses the old value comes first
            self.next_state()
        for name in inputs.values():
            if name not in self._accesses:
                self._accesses[name] = self.state.add_access(name)
        sources = {connector: self._accesses[name] for connector, name in inputs.items()}
        target = self._accesses[result] = self.state.add_access(result)
        self.state.add_node(node)
        for connector, access in sources.items():
            node.add_in_connector(connector)
            self.state.add_edge(access, None, node, connector, self.sdfg.make_array_memlet(access.data))
        (connector,) = node.out_connectors
        restrict(
            self.state.add_edge(node, connector, target, None, self.sdfg.make_array_memlet(result)).data, part or {}
        )

    def assign(self, result: str, body: Expr, origin: str, part: Part | None = None) -> None:
        """Gives each element of ``result`` the value of ``body``, whose loads name arrays."""
        self.write(*Compute.over_arrays(body, origin), result, part)
