"""The work that no formula for one element does in reasonable time: sorting, scattering, running sums."""

import copy
from collections.abc import Sequence
from typing import Any

import dace.library
from dace import Memlet, properties
from dace.sdfg import nodes
from dace.transformation.transformation import ExpandTransformation

from libnodes import dtypes, sizes
from libnodes.bounds import last_index
from libnodes.compute import Compute
from libnodes.environments import Environment, headers
from libnodes.operator import Operator, identifier
from libnodes.sizes import Size
from libnodes.space import RESULT

#: The optional input that the result is a copy of when the routine starts.
START = "_start"
_GPU_BLOCK = 64


@dace.library.environment
class Routines(Environment):
    headers = headers("primitives.h", "routines.h")


@dace.library.expansion
class ExpandRoutinePure(ExpandTransformation):
    environments = [Routines]

    def apply(self, state: dace.SDFGState, sdfg: dace.SDFG, *args: Any, **kwargs: Any) -> None:
        node = state.node(self.subgraph[type(self)._match_node])
        edges = node.edges(state)
        result, start = edges.pop(RESULT), edges.pop(START, None)
        desc = sdfg.arrays[result.data.data]
        on_gpu = desc.storage == dace.StorageType.GPU_Global
        schedule = dace.ScheduleType.GPU_Device if on_gpu else node.schedule
        entry, exit = state.add_map(node.label, {"_row": (0, last_index(node.extents[0]), 1)}, schedule)
        if on_gpu:
            entry.map.gpu_block_size = [_GPU_BLOCK, 1, 1]

        arguments = ["_row", *map(sizes.to_cpp, node.extents[1:]), *sorted(edges), RESULT]
        code = f"shoal::routine::{node.function}<shoal::routine::Fold::{node.fold}>({', '.join(arguments)});"
        types = {name: dace.pointer(sdfg.arrays[edge.data.data].dtype) for name, edge in edges.items()}
        tasklet = state.add_tasklet(node.label, types, {RESULT: dace.pointer(desc.dtype)}, code, dace.Language.CPP)
        tasklet.environments = {Routines.full_class_path()}

        def whole(edge: Any) -> Memlet:
            memlet = copy.deepcopy(edge.data)
            memlet.dynamic = True
            return memlet

        for name, edge in edges.items():
            path = {"src_conn": edge.src_conn, "dst_conn": name, "memlet": whole(edge), "propagate": False}
            state.add_memlet_path(edge.src, entry, tasklet, **path)
        if not edges:
            state.add_nedge(entry, tasklet, Memlet())
        path = {"src_conn": RESULT, "dst_conn": result.dst_conn, "memlet": whole(result), "propagate": False}
        state.add_memlet_path(tasklet, exit, result.dst, **path)

        first = entry
        if start is not None:
            first = Compute.copy_of(len(desc.shape), dtypes.from_dace(sdfg.arrays[start.data.data].dtype), node.label)
            first.add_in_connector("_x")
            started = state.add_access(result.data.data)
            state.add_edge(start.src, start.src_conn, first, "_x", copy.deepcopy(start.data))
            state.add_edge(first, RESULT, started, None, copy.deepcopy(result.data))
            state.add_nedge(started, entry, Memlet())
        for edge in state.all_edges(node):
            if edge.data.is_empty():
                state.add_nedge(*((edge.src, first) if edge.dst is node else (exit, edge.dst)), Memlet())
        state.remove_node(node)


@dace.library.node
class Routine(nodes.LibraryNode):
    """Calls ``function`` of ``support/shoal/routines.h`` for each of a number of independent rows.

    It takes the row, the ``extents`` after the first, the inputs in the order of their connectors' names, and the
    result. All are whole row-major arrays. Not being an :class:`Operator`, it is left alone by passes, and so are they.
    """

    implementations = {"pure": ExpandRoutinePure}
    default_implementation = "pure"

    function = properties.Property(
        dtype=str,
        default="sort",
        choices=["accumulate", "compact", "eliminate", "reinterpret", "scatter", "sort", "suppress"],
    )
    fold = properties.Property(dtype=str, default="none", choices=["none", "add", "mul", "max", "min", "log_add_exp"])
    extents = properties.ShapeProperty(default=(), desc="The number of rows, then the function's own sizes")

    edges = Operator.edges

    def __init__(self, function: str, extents: Sequence[Size], fold: str = "none", origin: str = "") -> None:
        super().__init__(f"{function}_{identifier(origin)}".rstrip("_"), outputs={RESULT: None})
        self.function, self.extents, self.fold = function, tuple(extents), fold

    def own_symbols(self) -> set[str]:
        return sizes.names(*self.extents)

    @property
    def free_symbols(self) -> set[str]:
        return super().free_symbols | self.own_symbols()
