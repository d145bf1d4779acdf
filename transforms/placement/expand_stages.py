"""Replaces the operators that have no fast expansion here by their stages."""

import dace

from libnodes import Operator
from libnodes.nodes.staged import Staged
from transforms.base import Pass


class ExpandStages(Pass):
    """Expands each :class:`Staged` node for which ``pure`` is the choice, and each node that takes ``maps``.

    Code generation would do so too, but too late for :class:`PlanMemory` to see the temporaries. Run it after
    :class:`Offload` and before :class:`SelectExpansions`.
    """

    def transform(self, sdfg: dace.SDFG) -> int:
        found = [
            (node, state)
            for node, state in sdfg.all_nodes_recursive()
            if isinstance(node, Operator)
            if node.choose_expansion(state) in (("pure", "maps") if isinstance(node, Staged) else ("maps",))
        ]
        for node, state in found:
            node.expand(state)
        return len(found)
