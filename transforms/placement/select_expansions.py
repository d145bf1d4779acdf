"""Decides how each operator will be expanded."""

import warnings

import dace

from libnodes import Operator
from libnodes.codegen.vendor import VendorExpansion
from transforms.base import Pass


class SelectExpansions(Pass):
    """Sets the ``implementation`` of each operator that has none to the fastest one that applies.

    Warns if a node gets plain loops because a vendor's library is not installed. Run it after :class:`Offload`.
    """

    ensures = ("set on its expansions",)

    def transform(self, sdfg: dace.SDFG) -> int:
        count, missing = 0, set()
        for node, state in sdfg.all_nodes_recursive():
            if isinstance(node, Operator) and node.implementation is None:
                node.implementation = node.choose_expansion(state)
                count += 1
                is_generated = not issubclass(node.implementations[node.implementation], VendorExpansion)
                for name, expansion in node.implementations.items() if is_generated else ():
                    if name == node.implementation:
                        break
                    if issubclass(expansion, VendorExpansion) and (
                        reason := expansion.environments[0].library.missing()
                    ):
                        missing |= {reason} & {node.obstacle(state, name)}
        for reason in sorted(missing):
            warnings.warn(f"{reason}. Until then Shoal uses plain loops, which are many times slower.", stacklevel=2)
        return count
