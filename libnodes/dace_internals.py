"""All that libnodes needs of DaCe's private names and habits."""

from typing import Any

import dace
from dace.transformation.transformation import ExpandTransformation


def matched_node(expansion: ExpandTransformation, state: dace.SDFGState) -> Any:
    """The library node that ``expansion`` is about to replace."""
    return state.node(expansion.subgraph[type(expansion)._match_node])
