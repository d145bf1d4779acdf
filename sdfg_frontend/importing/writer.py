"""Writes arrays, nodes and states into the SDFG, in program order."""

import contextlib
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import dace
import numpy as np
from dace.sdfg import nodes
from dace.sdfg.state import ConditionalBlock, ControlFlowRegion, ReturnBlock

from libnodes import Operator, dataflow
from libnodes.errors import InputError
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.operator import identifier, set_constant
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.reading import limits

#: For some connectors, the (start, stop) of the leading dimensions of the array that they see.
Parts = Mapping[str, Sequence[tuple[Size, Size]]]


class Writer(dataflow.Appender):
    """Knows the state that is being written. An array enters the SDFG only once a node touches it."""

    def __init__(self, sdfg: dace.SDFG) -> None:
        super().__init__(sdfg.add_state("graph", is_start_block=True))
        self.weights: dict[str, np.ndarray] = {}
        self.tensors: dict[str, Tensor] = {}
        #: What has been computed already, as far as it is sure to have run by this point of the program.
        self.computed: ChainMap[Hashable, Any] = ChainMap()
        #: The symbols that the program assigns while it runs.
        self.running: set[str] = set()
        self._guards: dict[dace.SDFGState, ConditionalBlock] = {}

    @property
    def region(self) -> ControlFlowRegion:
        return self.state.parent_graph

    def new_symbol(self, kind: str, running: bool) -> Size:
        """A size. One that is not ``running`` is an argument of the program."""
        name = self.label(kind)
        if running:
            self.running.add(name)
        self.sdfg.add_symbol(name, dace.int64)
        return sizes.symbol(name)

    def new_tensor(self, name: str, shape: Sequence[Size], dtype: str) -> Tensor:
        """A tensor that nothing writes yet. The prefix keeps its array's name clear of C++'s and SymPy's."""
        shape = tuple(map(sizes.plain, shape))
        if any(sizes.is_static(extent) and extent < 0 for extent in shape):
            raise InputError(f"the shape {list(shape)} has a negative size")
        limits.check_shape(shape)
        array = stem = f"t_{identifier(name)}"
        while array in self.tensors:
            array = self.label(stem)
        tensor = self.tensors[array] = Tensor(array, shape, dtype)
        return tensor

    def declare(self, tensor: Tensor) -> dace.data.Array:
        if tensor.array not in self.sdfg.arrays:
            shape = self.array(tensor.array, tensor.shape, tensor.dtype, transient=tensor.value is None).shape
            if tensor.value is not None:
                self.weights[tensor.array] = tensor.value.reshape(shape)
                set_constant(self.sdfg.arrays[tensor.array])
        return self.sdfg.arrays[tensor.array]

    def put(
        self, node: nodes.LibraryNode, inputs: Mapping[str, Tensor], result: Tensor, parts: Parts | None = None
    ) -> None:
        """Adds ``node``. With ``parts``, even if empty, ``result`` is taken to be written in other places too."""
        for tensor in (*inputs.values(), result):
            self.declare(tensor)
        names = {connector: tensor.array for connector, tensor in inputs.items()}
        self.write(node, names, result.array)
        if parts is None and isinstance(node, Operator):
            dataflow.infer_constant(self.sdfg, node, names.values(), result.array)
        else:
            set_constant(self.declare(result), False)
        for connector, bounds in (parts or {}).items():
            dataflow.restrict(node.edges(self.state)[connector].data, dict(enumerate(bounds)))

    @contextlib.contextmanager
    def at(self, state: dace.SDFGState) -> Iterator[None]:
        """What is computed in ``state`` is forgotten afterwards."""
        outer, self.computed = self.computed, self.computed.new_child()
        try:
            with super().at(state):
                yield
        finally:
            self.computed = outer

    def new_branch(self, block: ConditionalBlock, condition: str | None) -> dace.SDFGState:
        region = ControlFlowRegion(self.label("branch"), self.sdfg)
        block.add_branch(condition and dace.properties.CodeBlock(condition), region)
        return self.start(region)

    @contextlib.contextmanager
    def leaving_if(self, condition: str) -> Iterator[None]:
        """Writes what the program does in place of the current state and all later ones, where ``condition`` holds."""
        if self.state not in self._guards:
            region, guard = self.region, ConditionalBlock(self.label("guard"), self.sdfg)
            is_start = region.in_degree(self.state) == 0
            region.add_node(guard, is_start_block=is_start)
            for edge in region.in_edges(self.state):
                region.add_edge(edge.src, guard, edge.data)
                region.remove_edge(edge)
            region.add_edge(guard, self.state, dace.InterstateEdge())
            self._guards[self.state] = guard
        with self.at(self.new_branch(self._guards[self.state], condition)):
            yield
            leave = ReturnBlock(self.label("leave"), self.sdfg)
            self.region.add_node(leave)
            self.region.add_edge(self.state, leave, dace.InterstateEdge())
