"""Indices that select one element. The parser misreads such a slice if it has a step, and such a mask or array."""

import itertools
from typing import Any

import dace
import sympy
from dace import data, subsets, symbolic
from dace.sdfg import nodes
from sympy.core.relational import Relational
from sympy.logic.boolalg import BooleanFunction

from libnodes.errors import InputError
from libnodes.formulas import sizes
from transforms.dace_faults import views


def correct(sdfg: dace.SDFG) -> None:
    for edge, state in sdfg.all_edges_recursive():
        if not isinstance(edge.data, dace.Memlet) or not isinstance(edge.data.subset, subsets.Range):
            continue
        if any(_is_boolean(state.sdfg, first) for first, _, _ in edge.data.subset):
            raise InputError(
                f"{edge.data.data} has a mask of one element, which DaCe takes for an index. Use np.where, or an `if`."
            )
        if names := _arrays_as_indices(state.sdfg, edge.data.subset):
            if state.sdfg.arrays[edge.data.data].total_size != 1:
                raise InputError(
                    f"The index array {min(names)} has one element, which DaCe takes for a number. "
                    f"Write {min(names)}[0] in its place."
                )
            edge.data.subset = subsets.Range.from_array(state.sdfg.arrays[edge.data.data])
        if isinstance(edge.src, nodes.AccessNode) and views.defines(state, edge.dst, edge):
            _narrow(edge.dst.desc(state.sdfg), edge.src.desc(state.sdfg), edge.data, edge.src.data)


def _arrays_as_indices(sdfg: dace.SDFG, subset: subsets.Range) -> set[str]:
    names = (first.name for first, _, _ in subset if isinstance(first, sympy.Symbol))
    return {name for name in names if isinstance(sdfg.arrays.get(name), data.Array)}


def _is_boolean(sdfg: dace.SDFG, index: Any) -> bool:
    index = index.args[0] if isinstance(index, symbolic.Subscript) else index
    if isinstance(index, sympy.Symbol):
        desc = sdfg.arrays.get(index.name)
        return (desc.dtype if desc else sdfg.symbols.get(index.name)) == dace.bool_
    return isinstance(index, Relational | BooleanFunction)


def _narrow(view: data.Data, array: data.Data, memlet: dace.Memlet, name: str) -> None:
    """The parser prints ``a[4:5:3]`` as ``a[4:3]`` and reads that back. The view's shape tells where it has."""
    side = "subset" if memlet.data == name else "other_subset"
    if (subset := getattr(memlet, side)) is None or len(subset) != len(array.shape):
        return
    shape = [sizes.plain(n) for n in view.shape if n != 1]
    long = [dim for dim, n in enumerate(subset.size()) if n != 1]
    if len(long) <= len(shape) or sizes.same(sizes.product(shape), sizes.plain(subset.num_elements())):
        return
    suspects = [dim for dim in long if subset[dim][2] == 1 and sizes.is_static(sizes.plain(subset[dim][1]))]
    for dims in itertools.combinations(suspects, len(long) - len(shape)):
        narrow = subsets.Range([(span[0], span[0], 1) if dim in dims else span for dim, span in enumerate(subset)])
        fits = sizes.same_shape(shape, [sizes.plain(n) for n in narrow.size() if n != 1])
        if fits and views.through(view, array, narrow, [0] * len(view.shape)) is not None:
            setattr(memlet, side, narrow)
            return
