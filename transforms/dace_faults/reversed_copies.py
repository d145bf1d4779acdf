"""Simplification can reverse a copy within one array, when it removes the temporary in the middle.

It puts the part that is read into the memlet's subset, and leaves the mark that this subset is the one that is written.
"""

import ast
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import dace
from dace import subsets
from dace.transformation.dataflow import RedundantSecondArray

from libnodes.formulas import sizes
from transforms.dace_faults import statements, views
from transforms.dace_faults.source import Function, Source, items_of

_dace_apply = RedundantSecondArray.apply


@contextlib.contextmanager
def keeping_directions() -> Iterator[None]:
    """For a simplification of Shoal's own."""

    def apply(match: Any, state: dace.SDFGState, sdfg: dace.SDFG) -> Any:
        memlets, name = [edge.data for edge in state.out_edges(match.out_array)], match.in_array.data
        parts = [memlet.subset for memlet in memlets]
        result = _dace_apply(match, state, sdfg)
        for memlet, part in zip(memlets, parts, strict=True):
            if memlet.data == name and memlet.subset is not part:
                memlet._is_data_src = True
        return result

    with mock.patch.object(RedundantSecondArray, "apply", apply):
        yield


def restore(sdfg: dace.SDFG, source: Source) -> None:
    """Turns such a copy round if the program has an assignment in the other direction, and none in its own."""
    for edge, state in sdfg.all_edges_recursive():
        if isinstance(state, dace.SDFGState) and views.is_copy(state, edge) and edge.src.data == edge.dst.data:
            with contextlib.suppress(KeyError, TypeError):  # an index is no size
                _restore(edge.data, edge.dst.desc(state.sdfg).shape, source)


def _restore(memlet: dace.Memlet, shape: sizes.Shape, source: Source) -> None:
    parts = memlet.subset, memlet.other_subset
    if memlet._is_data_src is not False or parts[1] is None or parts[0] == parts[1]:
        return
    names = sorted({*sizes.names(*shape), *parts[0].free_symbols, *parts[1].free_symbols})
    values = {name: 1009 * 7**n for n, name in enumerate(names)}  # so that different formulas differ
    own = [[_indices(span, values) for span in part.ndrange()] for part in parts]
    found = list(_assignments(source, memlet.data, [sizes.evaluate(n, values) for n in shape], values))
    if not (opposite := [(function, node) for function, node, ends in found if ends == own[::-1]]):
        return
    if all(ends != own for *_, ends in found):
        memlet._is_data_src = True
    elif subsets.intersects(*parts) is not False:  # Otherwise the parser made no temporary.
        function, node = opposite[0]
        raise function.refusal(
            node,
            "cannot be told from its opposite once DaCe has simplified the graph. Pass the program itself, or the "
            "graph from to_sdfg(simplify=False).",
        )


def _indices(span: tuple[sizes.Size, ...], values: Mapping[str, int]) -> range:
    first, last, step = (sizes.evaluate(size, values) for size in span)
    return range(first, last + 1, step)


def _assignments(
    source: Source, array: str, shape: list[int], values: Mapping[str, int]
) -> Iterator[tuple[Function, ast.AST, list]]:
    """Each assignment of a slice to a slice of ``array``, with the indices that the two have in such an array."""
    for function, node in source.walk():
        if isinstance(node, ast.Assign | ast.AugAssign) and isinstance(node.value, ast.Subscript):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Subscript) and ast.unparse(target.value) == array:
                around = {name: source.around(function, name) for name in statements.names_in(node)}
                known = {name: values.get(getattr(value, "name", name), value) for name, value in around.items()}
                yield function, node, [_selected(side, shape, known) for side in (target, node.value)]


def _selected(side: ast.Subscript, shape: list[int], known: Mapping[str, Any]) -> list[range] | None:
    """None unless its items are arithmetic on what is ``known``."""
    found = list(map(range, shape))
    if any(isinstance(part, ast.Call) for part in ast.walk(side)):
        return None
    with contextlib.suppress(Exception):
        for dim, item in enumerate(items_of(side)):
            taken = eval(f"_all[{ast.unparse(item)}]", {**known, "_all": found[dim]})
            found[dim] = taken if isinstance(taken, range) else range(taken, taken + 1)
        return found
    return None
