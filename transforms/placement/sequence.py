"""Fixes the order in which a state's work runs, and cuts large states into small ones."""

import copy

import dace
from dace import properties
from dace.sdfg import nodes
from dace.sdfg.utils import get_view_edge

from transforms.base import Pass, is_of_dace
from transforms.graph import in_dependency_order


@properties.make_properties
class Sequence(Pass):
    """Chains the steps of each state with empty memlets, and spreads them over a line of states.

    A fixed order lets :class:`PlanMemory` reuse memory. Small states keep DaCe's code generation, which is quadratic
    in a state's size, fast. A state that copies between arrays, writes through a view or has one of DaCe's library
    nodes is left as it is.
    """

    ensures = ("sequenced",)
    steps_per_state = properties.Property(dtype=int, default=16)

    def __init__(self, steps_per_state: int = 16) -> None:
        self.steps_per_state = steps_per_state

    def transform(self, sdfg: dace.SDFG) -> int:
        return sum(self._split(state) for state in list(sdfg.states()))

    def _split(self, state: dace.SDFGState) -> int:
        scopes = state.scope_dict()
        outer = [node for node in in_dependency_order(state) if scopes[node] is None]
        steps = [node for node in outer if not isinstance(node, nodes.AccessNode | nodes.ExitNode)]
        if len(steps) < 2 or any(map(is_of_dace, steps)):  # its library nodes count their edges, the empty ones too
            return 0
        if not all(_is_only_data(state, node) for node in outer if isinstance(node, nodes.AccessNode)):
            return 0
        # A scope is ready when its entry is, and is finished before anything that reads its results.
        members = {
            step: state.scope_subgraph(step).nodes() if isinstance(step, nodes.EntryNode) else [step] for step in steps
        }
        lasts = {step: state.exit_node(step) if isinstance(step, nodes.EntryNode) else step for step in steps}
        if any(
            edge.dst in members and not edge.data.is_empty() for step in steps for edge in state.out_edges(lasts[step])
        ):
            return 0

        region, previous = state.parent_graph, state
        for first in range(0, len(steps), self.steps_per_state):
            previous = region.add_state_after(previous, f"{state.label}_{first}")
            previous.nosync = state.nosync
            part = _Part(state, previous)
            for step in steps[first : first + self.steps_per_state]:
                part.take(step, members[step], lasts[step])
        state.remove_nodes_from(state.nodes())
        for nested in (node for step in steps for node in members[step] if isinstance(node, nodes.NestedSDFG)):
            home = next(other for other in region.states() if nested in other.nodes())
            nested.sdfg.parent, nested.sdfg.parent_sdfg, nested.sdfg.parent_nsdfg_node = home, home.sdfg, nested
        return len(steps)


def _is_only_data(state: dace.SDFGState, access: nodes.AccessNode) -> bool:
    """Whether nothing happens at ``access``, beyond perhaps making a view to read from."""
    desc = access.desc(state.sdfg)
    if access.setzero or desc.lifetime == dace.AllocationLifetime.State:
        return False
    if isinstance(desc, dace.data.View):
        edge = get_view_edge(state, access)
        return edge is not None and edge.dst is access and state.in_degree(access) == 1
    return not any(
        isinstance(edge.src, nodes.AccessNode) and not edge.data.is_empty() for edge in state.in_edges(access)
    )


class _Part:
    """A new state that takes over some steps of an old one, in order."""

    def __init__(self, old: dace.SDFGState, new: dace.SDFGState) -> None:
        self.old, self.new = old, new
        self.accesses: dict[nodes.AccessNode, nodes.AccessNode] = {}
        self.previous: nodes.Node | None = None

    def take(self, first: nodes.Node, members: list[nodes.Node], last: nodes.Node) -> None:
        inside = set(members)
        self.new.add_nodes_from(members)
        edges = [*self.old.in_edges(first), *(edge for node in members for edge in self.old.out_edges(node))]
        for edge in self.old.out_edges(last):  # the chain would lead back into a node that an earlier step wrote
            if not edge.data.is_empty():
                self.accesses.pop(edge.dst, None)
        for edge in edges:
            if not edge.data.is_empty() or {edge.src, edge.dst} <= inside:  # the chain below replaces other empty ones
                source, target = (node if node in inside else self._access(node) for node in (edge.src, edge.dst))
                self.new.add_edge(source, edge.src_conn, target, edge.dst_conn, edge.data)
        if self.previous is not None:
            results = self.new.successors(self.previous) or [self.previous]
            if not set(results) & set(self.new.predecessors(first)):
                self.new.add_nedge(results[0], first, dace.Memlet())
        self.previous = last

    def _access(self, original: nodes.AccessNode) -> nodes.AccessNode:
        if original not in self.accesses:
            access = self.accesses[original] = copy.deepcopy(original)
            self.new.add_node(access)
            if isinstance(original.desc(self.old.sdfg), dace.data.View):
                (edge,) = self.old.in_edges(original)
                self.new.add_edge(
                    self._access(edge.src), edge.src_conn, access, edge.dst_conn, copy.deepcopy(edge.data)
                )
        return self.accesses[original]
