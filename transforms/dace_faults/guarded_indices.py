"""Counts a negative index under a condition on data from the end. No call can be refused for it, as it may not be used.

Any index could be wrapped, but that costs a division and hides a halo. So only those are that are negative in a trial.
"""

import ast

import dace
from dace import symbolic

from libnodes.collectives import RANKS
from libnodes.formulas import sizes
from transforms.dace_faults.reach import Lookup, Reach
from transforms.dace_faults.source import items_of

_TRIAL_SIZE = 64


def count_from_the_end(sdfg: dace.SDFG) -> None:
    symbols = dict.fromkeys(sdfg.free_symbols, _TRIAL_SIZE) | sdfg.constants | {RANKS.name: 1}
    for place, dim in Reach(sdfg).negative_indices(symbols):
        if isinstance(place, Lookup):
            _wrap_lookup(place, dim)
            continue
        index, extent = place.subset[dim][0], place.state.sdfg.arrays[place.array].shape[dim]
        _widen(place.state, place.state.memlet_path(place.edge), place.array, dim, but=place.subset)
        place.subset[dim] = (wrapped := sizes.wrapped(index, extent), wrapped, 1)


def _wrap_lookup(lookup: Lookup, dim: int) -> None:
    items, extent = items_of(lookup.subscript), lookup.sdfg.arrays[lookup.array].shape[dim]
    items[dim] = ast.parse(f"Mod({ast.unparse(items[dim])}, {symbolic.symstr(extent)})", mode="eval").body
    lookup.subscript.slice = ast.Tuple(items) if len(items) > 1 else items[0]
    lookup.edge.assignments[lookup.symbol] = ast.unparse(lookup.value)
    _widen_around(lookup.sdfg, lookup.array, dim)


def _widen(state: dace.SDFGState, path: list, array: str, dim: int, but: object = None) -> None:
    """Lets the memlets on ``path``, and those around its nested SDFG, cover all of a dimension of ``array``."""
    sdfg = state.sdfg
    for edge in path:
        if edge.data.data == array and edge.data.subset is not but:
            edge.data.subset[dim] = (0, sdfg.arrays[array].shape[dim] - 1, 1)
    _widen_around(sdfg, array, dim)


def _widen_around(sdfg: dace.SDFG, array: str, dim: int) -> None:
    if sdfg.parent is not None and not sdfg.arrays[array].transient:
        for outer in sdfg.parent.edges_by_connector(sdfg.parent_nsdfg_node, array):
            _widen(sdfg.parent, sdfg.parent.memlet_path(outer), outer.data.data, dim)
