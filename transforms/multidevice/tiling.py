"""The transformation that splits a map, a library node or a copy over the ranks."""

import math
from typing import Any

import dace
from dace import properties
from dace.sdfg import nodes
from dace.sdfg import utils as sdfg_utils
from dace.transformation import transformation

from libnodes.collectives import RANKS
from libnodes.errors import InputError
from libnodes.formulas import sizes
from libnodes.operator import Operator
from transforms.dace_faults import copies
from transforms.multidevice import grids, tile_library_node, tile_map, tile_operator
from transforms.multidevice.schedule import enclosing_scopes
from transforms.multidevice.tiles import Tiling

#: The place of a copy among the patterns.
_COPY = 2


@properties.make_properties
@transformation.explicit_cf_compatible
class GPUMultiTransformMap(transformation.SingleStateTransformation):
    """Splits a map, a library node or a copy over the ranks of a ``GPU_Multidevice`` map, into slabs or blocks.

    Each rank's slice and halo follow from the memlets. The result runs on CPU ranks as well as on GPUs.
    """

    map_entry = transformation.PatternNode(nodes.MapEntry)
    operator = transformation.PatternNode(nodes.LibraryNode)
    source = transformation.PatternNode(nodes.AccessNode)
    target = transformation.PatternNode(nodes.AccessNode)

    number_of_gpus = properties.Property(
        dtype=int, default=None, allow_none=True, desc="The number of ranks. None leaves it to the list of devices"
    )
    dim_idx = properties.Property(
        dtype=int,
        default=None,
        allow_none=True,
        desc="The dimension to split; negative counts from the end. None takes the first that is longer than one",
    )
    skip_scalar = properties.Property(dtype=bool, default=True, desc="Make no local copies of single values")
    new_dim_prefix = properties.Property(dtype=str, default="gpu", desc="Prefix of the new map's parameter")
    new_transient_prefix = properties.Property(dtype=str, default="gpu_multi", desc="Prefix of the local copies")
    use_p2p = properties.Property(dtype=bool, default=False, desc="Reach arrays where they lie, with no local copy")
    grid = properties.ListProperty(
        element_type=int, default=None, allow_none=True, desc="The ranks along each of several dimensions to split"
    )

    @classmethod
    def expressions(cls) -> list:
        patterns = ([cls.map_entry], [cls.operator], [cls.source, cls.target])
        return [sdfg_utils.node_path_graph(*pattern) for pattern in patterns]

    @staticmethod
    def annotates_memlets() -> bool:
        return True

    @classmethod
    def explain(cls, sdfg: dace.SDFG, **options: Any) -> dict[nodes.Node, str | None]:
        """For each map and library node of ``sdfg``, why this cannot apply with ``options``, or None if it can."""
        match = cls()
        for name, value in options.items():
            if name not in cls.__properties__:
                raise InputError(f"{cls.__name__} has no option {name!r}.")
            setattr(match, name, value)
        found = sdfg.all_nodes_recursive()
        return {n: match._obstacle(state, n) for n, state in found if isinstance(n, nodes.MapEntry | nodes.LibraryNode)}

    def can_be_applied(self, graph: dace.SDFGState, expr_index: int, sdfg: dace.SDFG, permissive: bool = False) -> bool:
        if expr_index == _COPY:
            return self._copy(graph) is not None
        try:
            return self._obstacle(graph, self.operator if expr_index else self.map_entry) is None
        except InputError:  # DaCe would only print a bad option here, so `apply` raises it
            return True

    def apply(self, graph: dace.SDFGState, sdfg: dace.SDFG) -> nodes.MapEntry:
        """Gives the entry of the new multi-device map."""
        tiling = self._tiling()
        if self.expr_index == _COPY:
            entry = copies.as_map(graph, self._copy(graph))
            return entry if tile_map.obstacle(graph, entry, tiling) else tile_map.tile(graph, entry, tiling)
        if self.expr_index:
            kind = tile_operator if isinstance(self.operator, Operator) else tile_library_node
            return kind.tile(graph, self.operator, tiling)
        return tile_map.tile(graph, self.map_entry, tiling)

    def _copy(self, state: dace.SDFGState) -> Any:
        """The edge of the matched copy, if it can be split."""
        if next(enclosing_scopes(state, self.target), None):
            return None
        for edge in state.edges_between(self.source, self.target):
            if copies.of_several_rows(state, edge):
                count = sum(extent != 1 for extent in edge.data.subset.size())
                return edge if self.dim_idx is None or -count <= self.dim_idx < count else None
        return None

    def _tiling(self) -> Tiling:
        if self.number_of_gpus is not None and self.number_of_gpus < 1:
            raise InputError(f"number_of_gpus must be at least 1, not {self.number_of_gpus}.")
        for prefix in (self.new_dim_prefix, self.new_transient_prefix):
            if not dace.dtypes.validate_name(prefix):
                raise InputError(f"The prefix {prefix!r} is not an identifier.")
        ranks = RANKS if self.number_of_gpus is None else sizes.plain(self.number_of_gpus)
        grid = grids.checked(self.grid or ())
        if grid and self.number_of_gpus not in (None, ranks := math.prod(grid)):
            raise InputError(f"The grid {list(grid)} has {ranks} ranks. Leave out number_of_gpus.")
        prefixes = (self.new_dim_prefix, self.new_transient_prefix)
        return Tiling(ranks, self.dim_idx, *prefixes, self.skip_scalar, self.use_p2p, grid)

    def _obstacle(self, state: dace.SDFGState, node: nodes.Node) -> str | None:
        if outer := next(enclosing_scopes(state, node), None):
            return f"it is inside the map {outer.label}"
        if isinstance(node, nodes.MapEntry):
            return tile_map.obstacle(state, node, self._tiling())
        if isinstance(node, Operator):
            return tile_operator.obstacle(state, node, self._tiling())
        return tile_library_node.obstacle(state, node, self._tiling())
