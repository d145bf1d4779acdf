"""Decides how each operator will be expanded."""

import warnings

import dace

from libnodes import Operator
from libnodes.codegen.vendor import VendorExpansion
from transforms.base import Pass


class SelectExpansions(Pass):
    """Sets the ``implementation`` of each operator that has none to the fastest one that applies.

    Warns if a vendor's library would have been used but is not installed. Run it after :class:`Offload`.
    """

    ensures = ("set on its expansions",)

    def transform(self, sdfg: dace.SDFG) -> int:
        count, missing = 0, set()
        for node, state in sdfg.all_nodes_recursive():
            if isinstance(node, Operator) and node.implementation is None:
                node.implementation = node.choose_expansion(state)
                count += 1
                for name, expansion in node.implementations.items():
                    if name == node.implementation:
                        break
                    if issubclass(expansion, VendorExpansion) and (
                        reason := expansion.environments[0].library.missing()
                    ):
                        missing |= {reason} & {node.obstacle(state, name)}
        for reason in sorted(missing):
            warnings.warn(f"{reason}. Until then Shoal uses plain loops, which are many times slower.", stacklevel=2)
        return count
