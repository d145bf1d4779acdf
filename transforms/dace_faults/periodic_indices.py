"""DaCe takes the first and the last value of an index for its bounds, so that ``(i + 1) % 8`` seems to cover 2:1.

It does the same with an index that falls, such as ``i - j``, or ``6 - i`` in a map with a step.
Simplification then finds that the map touches nothing that another statement does, and drops their order.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any
from unittest import mock

import dace
import sympy
from dace import symbolic
from dace.sdfg import nodes
from dace.sdfg.propagation import ConstantRangeMemlet, GenericSMemlet

from libnodes.formulas import sizes
from transforms.multidevice import intervals
from transforms.multidevice.intervals import Interval

_dace_applies = GenericSMemlet.can_be_applied


@contextlib.contextmanager
def covering_whole_arrays() -> Iterator[None]:
    """Meanwhile, DaCe takes a map with such an index to touch all of its array."""

    def applies(pattern: Any, indices: list[Any], names: list[Any], *rest: Any) -> bool:
        ends = [end for index in indices for end in (index[:2] if isinstance(index, tuple) else [index])]
        parameters = set(map(str, names[-1]))
        return not any(_may_fall(end, parameters) for end in ends) and _dace_applies(pattern, indices, names, *rest)

    # For fixed sizes DaCe would next try each point of the map, and leave out the last index of each dimension.
    never = mock.patch.object(ConstantRangeMemlet, "can_be_applied", lambda *args: False)
    with mock.patch.object(GenericSMemlet, "can_be_applied", applies), never:
        yield


def misjudged_spans(state: dace.SDFGState, edge: Any) -> dict[int, Interval | None]:
    """The dimensions in which the memlet on ``edge``, outside a map, may leave out what the map touches.

    Each comes with bounds on all that the map touches there, if any are known.
    """
    if not isinstance(edge.src, nodes.MapExit) and not isinstance(edge.dst, nodes.MapEntry):
        return {}
    spans: dict[int, list[Interval | None]] = defaultdict(list)
    misjudged = set()
    for inner in state.memlet_tree(edge).leaves():
        if inner.data.data != edge.data.data or not inner.data.subset:
            continue
        path = [step.src for step in state.memlet_path(inner)[1:]]
        maps = [end.map for end in (path if isinstance(edge.src, nodes.MapExit) else path[::-1])]
        parameters = [pair for scope in maps for pair in zip(scope.params, scope.range.ndrange(), strict=True)]
        # A slice in a map is another map, whose memlet has the index only outside it.
        parts = [step.data.subset for step in state.memlet_path(inner) if step.data.data == edge.data.data]
        for dim, (first, last, _) in enumerate(inner.data.subset.ndrange()):
            if any(_may_fall(end, dict(parameters)) for part in parts for end in part.ndrange()[dim][:2]):
                misjudged.add(dim)
            span: Interval | None = sizes.plain(first), sizes.plain(last)
            for name, (start, stop, _) in parameters:
                ends = [(sizes.plain(end),) * 2 for end in (start, stop)]
                span = intervals.sweep(span, name, intervals.hull(ends), frozenset())
            spans[dim].append(span)
    found = {dim: intervals.hull(spans[dim]) for dim in misjudged}
    outer = [(sizes.plain(first), sizes.plain(last)) for first, last, _ in edge.data.subset.ndrange()] if found else []
    return {dim: span for dim, span in found.items() if span != outer[dim]}


def _may_fall(index: Any, parameters: Collection[str]) -> bool:
    """Whether ``index`` has a negative multiple, a remainder, an absolute value or a power of a parameter."""
    if sizes.is_static(index):
        return False
    rising = symbolic.int_floor | symbolic.int_ceil | sympy.floor | sympy.ceiling

    def falls(part: Any) -> bool:
        if isinstance(part, rising):
            return bool(sizes.names(*part.args[1:]).intersection(parameters))
        if part.is_Mul:
            return any(factor.could_extract_minus_sign() for factor in part.args)
        return bool(part.is_Function or part.is_Pow)

    parts = sympy.preorder_traversal(sizes.plain(index))
    return any(falls(part) for part in parts if sizes.names(part).intersection(parameters))
