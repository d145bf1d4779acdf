"""DaCe takes a map's parameter for an argument once the shape of a temporary inside that map names it.

``InLocalStorage`` makes such shapes. The parameter hides the argument, so a call need not give it a value.
"""

import dace
from dace.sdfg import nodes

from libnodes.formulas import sizes
from transforms.flow import names_in_control_flow


def stray_symbols(sdfg: dace.SDFG) -> set[str]:
    """The symbols of ``sdfg`` that are used only inside maps whose parameters they are."""
    entries = (node for state in sdfg.states() for node in state.nodes() if isinstance(node, nodes.MapEntry))
    if not (found := sdfg.symbols.keys() & {name for entry in entries for name in entry.map.params}):
        return set()
    in_arguments = (sizes.names(*desc.shape, *desc.strides) for desc in sdfg.arrays.values() if not desc.transient)
    return found.difference(names_in_control_flow(sdfg), *in_arguments, *(s.free_symbols for s in sdfg.states()))
