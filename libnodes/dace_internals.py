"""All that libnodes needs of DaCe's private names and habits."""

import sys
from typing import Any

import dace
from dace.transformation.auto.auto_optimize import set_fast_implementations
from dace.transformation.transformation import ExpandTransformation


def matched_node(expansion: ExpandTransformation, state: dace.SDFGState) -> Any:
    """The library node that ``expansion`` is about to replace."""
    return state.node(expansion.subgraph[type(expansion)._match_node])


class KeepsItsExpansion:
    """For library nodes. Ignores the implementation that ``auto_optimize`` chooses.

    That knows only the names of DaCe's own libraries. So it would set ``pure`` in place of a library's kernel, of the
    user's choice, and of the transport of a collective. Only who assigns the name tells this from a real choice.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "implementation" or sys._getframe(1).f_code is not set_fast_implementations.__code__:
            super().__setattr__(name, value)


def as_symbol(visitor: Any, scalar: str) -> dace.symbol:
    """A new symbol that has the value of ``scalar`` from here on, in the program that ``visitor`` is parsing."""
    sdfg, dtype = visitor.sdfg, visitor.sdfg.arrays[scalar].dtype
    name = sdfg.add_symbol(f"_value_of_{scalar.lstrip('_')}", dtype, find_new_name=True)
    state = visitor._add_state(name)
    state.parent_graph.in_edges(state)[0].data.assignments = {name: scalar}
    return dace.symbol(name, dtype)
