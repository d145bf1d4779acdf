"""Splits one of DaCe's own library nodes, by way of the operator that does the same."""

import copy
from dataclasses import replace

import dace
from dace.libraries.blas import Dot, MatMul
from dace.libraries.linalg import TensorTranspose, Transpose
from dace.libraries.standard import CShift, MergeLibraryNode, Reduce
from dace.sdfg import nodes

from libnodes import Compute
from transforms import flow
from transforms.multidevice import tile_operator
from transforms.multidevice.tiles import Tiling

_KINDS = (CShift, Dot, MatMul, MergeLibraryNode, Reduce, TensorTranspose, Transpose)
_EXPAND = "Expand it into maps first, with sdfg.expand_library_nodes()"


def obstacle(state: dace.SDFGState, node: nodes.LibraryNode, tiling: Tiling) -> str | None:
    """Why ``node`` cannot be tiled, or None if it can."""
    if not isinstance(node, _KINDS):
        return f"it states no iteration space. {_EXPAND}"
    if state.sdfg.parent is not None:
        return f"it is inside a nested SDFG. {_EXPAND}"
    own = list(copy.deepcopy(state.sdfg).states())[list(state.sdfg.states()).index(state)]
    if found := _lifted(own, own.node(state.node_id(node))):
        return tile_operator.obstacle(*found, _on_a_long_axis(*found, tiling))
    return f"its expansion, schedule or operands are not the parser's. {_EXPAND}"


def tile(state: dace.SDFGState, node: nodes.LibraryNode, tiling: Tiling) -> nodes.MapEntry:
    found = _lifted(state, node)
    assert found
    return tile_operator.tile(*found, _on_a_long_axis(*found, tiling))


def _on_a_long_axis(state: dace.SDFGState, node: Compute, tiling: Tiling) -> Tiling:
    """That may be one that it reduces, as a dot product has no other."""
    if tiling.dim is not None:
        return tiling
    return replace(tiling, dim=tiling.choose([axis.extent != 1 for axis in node.space(state).axes]))


def _lifted(state: dace.SDFGState, node: nodes.LibraryNode) -> tuple[dace.SDFGState, Compute] | None:
    """Repairs the graph, since a formula needs NumPy's meaning, and puts an operator in the place of ``node``."""
    # These build on this package.
    from transforms.dace_faults import repairs
    from transforms.lifting import passes

    def home() -> dace.SDFGState | None:
        return next((found for found in sdfg.states() if node in found.nodes()), None)

    repairs.adopt(sdfg := state.sdfg)
    repairs.repair(sdfg)
    if (shared := home()) is None or not passes.can_split(shared):
        return None
    flow.split(shared)
    sdfg.reset_cfg_list()
    dace.sdfg.utils.set_nested_sdfg_parent_references(sdfg)
    return passes.lift_alone(home())
