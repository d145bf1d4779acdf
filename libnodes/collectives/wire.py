"""Builds the expansion of a collective: copies to and from gapless buffers of a type that the transport knows."""

from collections.abc import Sequence
from typing import Any

import dace
from dace import Memlet, subsets
from dace.sdfg import nodes

from libnodes.errors import InputError
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Shape, Size
from libnodes.operator import extents_of

GPU, HOST = dace.StorageType.GPU_Global, dace.StorageType.CPU_Heap


class Wiring:
    """An SDFG that is built as a chain of states."""

    def __init__(self, node: nodes.LibraryNode, state: dace.SDFGState, environment: Any) -> None:
        self.node, self.outer, self.environment = node, state, environment
        self.sdfg = dace.SDFG(node.label)
        self.storage = GPU if environment.transport.backend == "NCCL" else HOST
        self._last = self.sdfg.add_state(is_start_block=True)
        known = state.symbols_defined_at(node)
        for name in sorted(node.free_symbols):
            self.sdfg.add_symbol(name, known.get(name, dace.int64))

    def state(self) -> dace.SDFGState:
        self._last = self.sdfg.add_state_after(self._last)
        return self._last

    def operand(self, connector: str, shape: Shape) -> dace.typeclass:
        """Declares the array on ``connector``, seen in ``shape``, and gives its type."""
        (edge,) = self.outer.edges_by_connector(self.node, connector)
        desc, subset = self.outer.sdfg.arrays[edge.data.data], edge.data.subset
        steps = [s * r[2] for s, r, size in zip(desc.strides, subset, subset.size(), strict=True) if size != 1]
        if len(steps) != sum(extent != 1 for extent in shape):
            raise InputError(f"{self.node.label} expects the shape {tuple(shape)} on {connector}, not {edge.data}.")
        strides = [1 if extent == 1 else steps.pop(0) for extent in shape]
        self.sdfg.add_array(connector, shape, desc.dtype, desc.storage, strides=strides)
        return desc.dtype

    def flatten(self) -> bool:
        """Declares both operands as vectors, if the transport can use them where they lie, and says whether it did."""
        edges = self.outer.all_edges(self.node)
        memlets = [edge.data for edge in edges if not edge.data.is_empty()]
        first, second = (self.outer.sdfg.arrays[memlet.data] for memlet in memlets)
        dense = sizes.dense_strides(first.shape, sizes.memory_order(first.strides))
        is_flat = (
            self.environment.transport.backend is not None
            and first is not second
            and all(
                type(desc) is dace.data.Array
                and (desc.storage == GPU) == (self.storage == GPU)
                and sizes.same_shape(desc.shape, first.shape)
                and sizes.same_shape(extents_of(memlet.subset), desc.shape)
                and sizes.has_strides(desc.shape, desc.strides, dense)
                for memlet, desc in zip(memlets, (first, second), strict=True)
            )
        )
        for name in ("_in", "_out") if is_flat else ():
            self.sdfg.arrays[name] = dace.data.Array(
                first.dtype, [sizes.product(first.shape)], storage=self.sdfg.arrays[name].storage
            )
        return is_flat

    def buffer(self, shape: Sequence[Size], dtype: dace.typeclass, storage: dace.StorageType | None = None) -> str:
        return self.sdfg.add_transient("_wire", shape, dtype, storage or self.storage, find_new_name=True)[0]

    def whole(self, name: str) -> Memlet:
        return Memlet.from_array(name, self.sdfg.arrays[name])

    def call(self, code: str, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> None:
        """Runs C++ on the host, where each named array is known as its name followed by an underscore."""

        def connectors(names: Sequence[str]) -> dict[str, dace.typeclass]:
            descs = {f"{name}_": self.sdfg.arrays[name] for name in names}
            return {c: d.dtype if isinstance(d, dace.data.Scalar) else dace.pointer(d.dtype) for c, d in descs.items()}

        state = self.state()
        tasklet = state.add_tasklet(
            self.node.label, connectors(inputs), connectors(outputs), code, dace.Language.CPP, side_effects=True
        )
        tasklet.environments = {self.environment.full_class_path()}
        for name in inputs:
            state.add_edge(state.add_read(name), None, tasklet, f"{name}_", self.whole(name))
        for name in outputs:
            state.add_edge(tasklet, f"{name}_", state.add_write(name), None, self.whole(name))

    def copy(self, source: str, target: str) -> None:
        state = self.state()
        state.add_nedge(state.add_read(source), state.add_write(target), self.whole(source))

    def pack(self, part: Shape, dtype: dace.typeclass, axis: int | None = None, parts: Size = 1) -> str:
        """A buffer that holds ``_in`` as ``parts`` pieces of shape ``part``, cut along ``axis``."""
        packed = self.buffer([parts * sizes.product(part)], dtype, self._storage_of("_in"))
        self._move("_in", packed, part, axis, parts)
        return self._moved_to(packed, self.storage)

    def unpack(
        self, packed: str, part: Shape, axis: int | None = None, parts: Size = 1, value: str = "_a", flag: str = ""
    ) -> None:
        """The inverse of :meth:`pack`, into ``_out``. ``value`` is C++ in the element ``_a`` and the ``_flag``."""
        self._move(self._moved_to(packed, self._storage_of("_out")), "_out", part, axis, parts, value, flag)

    def _storage_of(self, name: str) -> dace.StorageType:
        return GPU if self.sdfg.arrays[name].storage == GPU else HOST

    def _moved_to(self, name: str, storage: dace.StorageType) -> str:
        desc = self.sdfg.arrays[name]
        if desc.storage == storage:
            return name
        moved = self.buffer(desc.shape, desc.dtype, storage)
        self.copy(name, moved)
        return moved

    def _move(
        self, source: str, target: str, part: Shape, axis: int | None, parts: Size, value: str = "_a", flag: str = ""
    ) -> None:
        on_gpu, shape = self._storage_of(target) == GPU, [parts, *part]
        strides = sizes.dense_strides(shape)
        if on_gpu:  # one flat loop, since CUDA limits the other grid dimensions
            flat = sizes.symbol("_k")
            loops = {flat: sizes.product(shape)}
            piece, *at = (sizes.floor_div(flat, step) % n for step, n in zip(strides, shape, strict=True))
        else:
            loops = {sizes.symbol(f"_k{dim}"): extent for dim, extent in enumerate(shape)}
            flat = sum(index * step for index, step in zip(loops, strides, strict=True))
            piece, *at = loops
        if axis is not None:
            at[axis] += piece * part[axis]

        def element(name: str) -> Memlet:
            return Memlet(data=name, subset=subsets.Range.from_indices(at if name in ("_in", "_out") else [flat]))

        dtype = self.sdfg.arrays[target].dtype
        if dtype != self.sdfg.arrays[source].dtype:
            value = f"shoal::op::cast<{dtypes.to_cpp(dtypes.from_dace(dtype))}>({value})"
        state = self.state()
        tasklet, entry, exit_node = state.add_mapped_tasklet(
            "move",
            {str(index): subsets.Range([(0, extent - 1, 1)]) for index, extent in loops.items()},
            {"_a": element(source)} | ({"_flag": Memlet(flag)} if flag else {}),
            f"_b = {value};",
            {"_b": element(target)},
            schedule=dace.ScheduleType.GPU_Device if on_gpu else dace.ScheduleType.Sequential,
            language=dace.Language.CPP,
            external_edges=True,
            propagate=False,
        )
        for edge in (*state.in_edges(entry), *state.out_edges(exit_node)):
            edge.data = self.whole(edge.data.data)
        tasklet.environments = {self.environment.full_class_path()}
        if on_gpu:
            entry.map.gpu_block_size = [256, 1, 1]
