"""The expansions that every operator gets from its formula."""

from libnodes.codegen.maps import InMaps
from libnodes.codegen.pure import Pure
from libnodes.operator import Expansion


def generated(node_name: str) -> dict[str, type[Expansion]]:
    """The entries for the ``implementations`` of one class of nodes."""
    return {"pure": Pure.of(node_name, "Pure"), "maps": InMaps.of(node_name, "Maps")}
