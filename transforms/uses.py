"""Counts where an SDFG uses its arrays and symbols, to tell which are local to a part of it."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import dace
from dace.sdfg import nodes
from dace.sdfg.state import AbstractControlFlowRegion, ConditionalBlock, LoopRegion

from libnodes.collectives import Barrier
from transforms.dace_faults import views


class Uses:
    """Holds for the graph as it was at the start. A loop hides the uses of its own variable."""

    def __init__(self, sdfg: dace.SDFG) -> None:
        self._sdfg, self._counts = sdfg, dict[Any, Counter[str]]()
        self.everywhere = self.of(sdfg)

    def of(self, part: Any) -> Counter[str]:
        """``part`` is a block, or an edge between blocks."""
        if part not in self._counts:
            self._counts[part] = self._count(part)
        return self._counts[part]

    def of_all(self, parts: Iterable[Any]) -> Counter[str]:
        found = Counter[str]()
        for part in parts:
            found.update(self.of(part))
        return found

    def _count(self, part: Any) -> Counter[str]:
        if isinstance(part, dace.InterstateEdge):
            return Counter(part.read_symbols())
        if isinstance(part, dace.SDFGState):
            return self.of_nodes(part, part.nodes())
        if not isinstance(part, AbstractControlFlowRegion):
            return Counter()
        inner = [branch for _, branch in part.branches] if isinstance(part, ConditionalBlock) else part.nodes()
        found = self.of_all([*inner, *(edge.data for edge in part.edges())])
        found.update(name for code in part.get_meta_codeblocks() for name in code.get_free_symbols())
        if isinstance(part, LoopRegion) and part.init_statement:
            found.pop(part.loop_variable, None)
        return found

    def of_nodes(self, state: dace.SDFGState, members: Iterable[nodes.Node]) -> Counter[str]:
        found = Counter[str]()
        for node in members:
            hidden, scope = set[str](), node if isinstance(node, nodes.EntryNode) else state.entry_node(node)
            while isinstance(scope, nodes.MapEntry):
                hidden.update(scope.map.params)
                scope = state.entry_node(scope)
            names = set(node.free_symbols)
            if isinstance(node, nodes.AccessNode):
                names |= {node.data, *map(str, node.desc(self._sdfg).free_symbols)}
            for edge in state.out_edges(node):
                names |= edge.data.free_symbols
                if not any(
                    isinstance(end, nodes.AccessNode | nodes.EntryNode | nodes.ExitNode) for end in (edge.src, edge.dst)
                ):
                    names.add(edge.data.data)
            found.update(names - hidden)
        return found

    def written(self, part: Any) -> set[str]:
        """The arrays that ``part`` may write, and the symbols that it assigns."""
        if isinstance(part, dace.InterstateEdge):
            return set(part.assignments)
        if isinstance(part, dace.SDFGState):
            written = [node for node in part.data_nodes() if node.setzero or _is_written(part, node)]
            names = {node.data for node in written} | {views.root(part, node)[1] for node in written}
            if any(isinstance(node, Barrier) for node in part.nodes()):  # beyond it, other ranks write what they share
                names |= {name for name, desc in self._sdfg.arrays.items() if not desc.transient}
            return names
        if not isinstance(part, AbstractControlFlowRegion):
            return set()
        inner = [branch for _, branch in part.branches] if isinstance(part, ConditionalBlock) else part.nodes()
        own = {part.loop_variable} if isinstance(part, LoopRegion) and part.loop_variable else set()
        return own.union(*map(self.written, [*inner, *(edge.data for edge in part.edges())]))


def _is_written(state: dace.SDFGState, node: nodes.AccessNode) -> bool:
    return any(not edge.data.is_empty() and not views.defines(state, node, edge) for edge in state.in_edges(node))
