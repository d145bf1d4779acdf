"""Connects operators to whole arrays."""

import copy
import itertools
from collections.abc import Mapping, Sequence

import dace
from dace.sdfg import nodes

from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT
from libnodes.operator import Operator, is_constant, set_constant


def add_array(
    state: dace.SDFGState,
    name: str,
    shape: Sequence[Size],
    dtype: str,
    order: Sequence[int] | None = None,
    transient: bool = True,
) -> nodes.AccessNode:
    """A new gapless array, named after ``name``, with its dimensions laid out in ``order`` (default: row-major)."""
    sdfg, unique = state.sdfg, name
    number = len(sdfg.arrays)
    while unique in sdfg.arrays or unique in sdfg.symbols:
        unique, number = f"{name}_{number}", number + 1
    strides, total = sizes.dense_strides(shape, order), sizes.product(shape)
    sdfg.add_datadesc(
        unique, dace.data.Array(dtypes.to_dace(dtype), shape, transient, strides=strides, total_size=total)
    )
    access = nodes.AccessNode(unique)
    state.add_node(access)
    return access


def connect(state: dace.SDFGState, node: Operator, connector: str, access: nodes.AccessNode) -> None:
    """Puts the whole array of ``access`` on ``connector``, in place of what was there."""
    if old := node.edges(state).get(connector):
        state.remove_edge(old)
    memlet = dace.Memlet.from_array(access.data, access.desc(state.sdfg))
    if connector == RESULT:
        state.add_edge(node, RESULT, access, None, memlet)
    else:
        node.add_in_connector(connector)
        state.add_edge(access, None, node, connector, memlet)


def add_operator(
    state: dace.SDFGState, node: Operator, inputs: Mapping[str, nodes.AccessNode], result: nodes.AccessNode
) -> nodes.AccessNode:
    """Adds ``node``, reading ``inputs`` by connector and writing ``result``, which it returns.

    A transient result that depends on constants alone is marked as a constant itself.
    """
    state.add_node(node)
    for connector, access in {**inputs, RESULT: result}.items():
        connect(state, node, connector, access)
    sdfg = state.sdfg
    desc = result.desc(sdfg)
    if desc.transient and sizes.is_static(*desc.shape) and all(is_constant(a.desc(sdfg)) for a in inputs.values()):
        set_constant(desc, not node.own_symbols())
    return result


def add_path(
    state: dace.SDFGState, path: Sequence[nodes.Node], first: str | None, last: str | None, memlet: dace.Memlet
) -> None:
    """Takes ``memlet`` as it is from the connector ``first`` to ``last``, through the scopes inside ``path``."""
    ends: list[str | None] = [first]
    for scope in path[1:-1]:
        name = None if memlet.is_empty() else scope.next_connector()
        if name is not None:
            scope.add_scope_connectors(name)
        ends += [name and f"IN_{name}", name and f"OUT_{name}"]
    for (source, target), start, end in zip(itertools.pairwise(path), ends[::2], [*ends[1::2], last], strict=True):
        state.add_edge(source, start, target, end, copy.deepcopy(memlet))
