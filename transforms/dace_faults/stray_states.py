"""DaCe's parser puts the states of ``np.mean`` and ``np.argmin`` at the top level, also from inside a loop or a branch.

The first and the last of them are then in both graphs, and neither graph leads through them all.
"""

import dace
import networkx as nx


def move_into_their_regions(sdfg: dace.SDFG) -> None:
    for nested in list(sdfg.all_sdfgs_recursive()):
        regions = {block: r for r in nested.all_control_flow_regions() if r is not nested for block in r.nodes()}
        for blocks in list(nx.weakly_connected_components(nested.nx)):
            if (region := next((regions[block] for block in blocks if block in regions), None)) is None:
                continue
            ordered = [block for block in nested.nodes() if block in blocks]
            edges = [edge for edge in nested.edges() if edge.src in blocks]
            nested.remove_nodes_from(ordered)
            for block in ordered:
                if block not in regions:
                    region.add_node(block, ensure_unique_name=True)
                block.parent_graph, block.sdfg = region, nested
            for edge in edges:
                # The parser took the first state for an end of the body, and led it to the next test of a `while`.
                for shortcut in region.out_edges(edge.src):
                    region.remove_edge(shortcut)
                region.add_edge(edge.src, edge.dst, edge.data)
