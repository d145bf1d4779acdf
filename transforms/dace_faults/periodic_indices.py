"""DaCe takes the first and the last value of an index for its bounds, so that ``(i + 1) % 8`` seems to cover 2:1.

Simplification then finds that the map touches nothing that another statement does, and drops their order.
"""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any
from unittest import mock

import dace
import sympy
from dace import symbolic
from dace.sdfg import nodes
from dace.sdfg.propagation import GenericSMemlet

from libnodes.formulas import sizes

_dace_applies = GenericSMemlet.can_be_applied


@contextlib.contextmanager
def covering_whole_arrays() -> Iterator[None]:
    """Meanwhile, DaCe takes a map with such an index to touch all of its array."""

    def applies(pattern: Any, indices: list[Any], names: list[Any], *rest: Any) -> bool:
        ends = [end for index in indices for end in (index[:2] if isinstance(index, tuple) else [index])]
        parameters = set(map(str, names[-1]))
        return not any(_may_fall(end, parameters) for end in ends) and _dace_applies(pattern, indices, names, *rest)

    with mock.patch.object(GenericSMemlet, "can_be_applied", applies):
        yield


def misjudged_dims(state: dace.SDFGState, edge: Any) -> set[int]:
    """The dimensions in which the memlet on ``edge``, outside a map, may leave out what the map touches."""
    if not isinstance(edge.src, nodes.MapExit) and not isinstance(edge.dst, nodes.MapEntry):
        return set()
    tree = list(state.memlet_tree(edge))
    maps = (
        end.map for inner in tree for end in (inner.src, inner.dst) if isinstance(end, nodes.MapEntry | nodes.MapExit)
    )
    parameters = {name for scope in maps for name in scope.params}
    parts = (inner.data.subset for inner in tree if inner.data.data == edge.data.data and inner.data.subset)
    spans = ((dim, span) for part in parts for dim, span in enumerate(part.ndrange()))
    return {dim for dim, span in spans if any(_may_fall(end, parameters) for end in span[:2])}


def _may_fall(index: Any, parameters: Collection[str]) -> bool:
    """Whether ``index`` has a remainder, an absolute value or a power of a parameter."""
    if sizes.is_static(index):
        return False
    parts = (part for part in sympy.preorder_traversal(sizes.plain(index)) if part.is_Function or part.is_Pow)
    rising = symbolic.int_floor | symbolic.int_ceil | sympy.floor | sympy.ceiling
    others = (part for part in parts if not isinstance(part, rising))
    return any(sizes.names(part).intersection(parameters) for part in others)
