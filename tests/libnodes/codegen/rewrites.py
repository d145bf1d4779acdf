"""DaCe's transformations, each applied wherever it matches in the ``maps`` expansion of a graph."""

from dace.sdfg import nodes
from dace.transformation import dataflow

from libnodes import Operator


def expand(sdfg):
    for node, state in [pair for pair in sdfg.all_nodes_recursive() if isinstance(pair[0], Operator)]:
        node.expand(state, "maps")


def entries(sdfg):
    return [(node, state) for node, state in sdfg.all_nodes_recursive() if isinstance(node, nodes.MapEntry)]


def applied(transformation, state, options=None, **where):
    """Applies it if it matches, and says whether it does."""
    match = transformation()
    places = {getattr(transformation, name): state.node_id(node) for name, node in where.items()}
    match.setup_match(state.sdfg, state.parent_graph.cfg_id, state.block_id, places, 0, options=options)
    if not match.can_be_applied(state, 0, state.sdfg):
        return False
    match.apply(state, state.sdfg)
    return True


def nested(sdfg):
    """Each map entry with another just inside it."""
    return [(outer, inner, state) for inner, state in entries(sdfg) if (outer := state.entry_node(inner))]


def tile(sdfg, only_outermost=False):
    """Three divides few sizes, so most maps end in a partial tile."""
    chosen = [(entry, state) for entry, state in entries(sdfg) if not (only_outermost and state.entry_node(entry))]
    return sum(applied(dataflow.MapTiling, state, {"tile_sizes": (3,)}, map_entry=entry) for entry, state in chosen)


def fuse(sdfg):
    return sdfg.apply_transformations_repeated(dataflow.MapFusionVertical, validate=False)


def interchange(sdfg):
    return sum(
        applied(dataflow.MapInterchange, state, outer_map_entry=outer, inner_map_entry=inner)
        for outer, inner, state in nested(sdfg)
    )


def vectorize(sdfg):
    return sum(applied(dataflow.Vectorization, state, map_entry=entry) for entry, state in entries(sdfg))


def interchange_and_vectorize(sdfg):
    interchange(sdfg)
    return vectorize(sdfg)


def copy_in(sdfg):
    tile(sdfg, only_outermost=True)
    return sum(
        applied(dataflow.InLocalStorage, state, {"array": name}, node_a=outer, node_b=inner)
        for outer, inner, state in nested(sdfg)
        if state.entry_node(outer) is None
        for name in [edge.data.data for edge in state.edges_between(outer, inner) if not edge.data.is_empty()]
    )


def copy_out(sdfg):
    tile(sdfg, only_outermost=True)
    count = 0
    for outer, inner, state in nested(sdfg):
        last, first = state.exit_node(outer), state.exit_node(inner)
        for memlet in [edge.data for edge in state.edges_between(first, last)]:
            if not (memlet.dynamic or memlet.wcr):
                count += applied(dataflow.OutLocalStorage, state, {"array": memlet.data}, node_a=first, node_b=last)
    return count


REWRITES = {
    "MapTiling": tile,
    "MapFusion": fuse,
    "MapInterchange": interchange,
    "Vectorization": vectorize,
    "Vectorization after MapInterchange": interchange_and_vectorize,
    "InLocalStorage": copy_in,
    "OutLocalStorage": copy_out,
}
