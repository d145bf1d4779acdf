"""Operators whose ``pure`` expansion is a few other operators, since their own formula would repeat work."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dace.library
from dace import Memlet, properties

from libnodes import dataflow, expression
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operand, Operands, output_axes
from libnodes.nodes.compute import Compute
from libnodes.operator import Expansion, Operator


class Stages:
    """Adds operators to a state, between the edges of the node that they replace."""

    def __init__(self, state: dace.SDFGState, node: Operator) -> None:
        self._state, self._origin, self._edges = state, node.origin, node.edges(state)
        self._result = node.operands(state)[RESULT]
        self._storage = state.sdfg.arrays[self._edges[RESULT].data.data].storage
        self._node, self._temporaries = node, dict[str, dace.nodes.AccessNode]()

    def add(self, node: Operator, inputs: Mapping[str, Operand], shape: Sequence[Size], dtype: str) -> Operand:
        """A temporary that holds the result of ``node``."""
        access = dataflow.add_array(self._state, f"t_{self._node.label}", shape, dtype)
        access.desc(self._state.sdfg).storage = self._storage
        self._temporaries[access.data] = access
        self._read(node, {connector: operand.connector for connector, operand in inputs.items()})
        dataflow.connect(self._state, node, RESULT, access)
        return Operand(access.data, dtype, tuple(shape), sizes.dense_strides(shape))

    def compute(self, shape: Sequence[Size], element: Callable[..., Expr]) -> Operand:
        """A temporary whose element at each index is ``element(*index)``."""
        node, names = Compute.over_arrays(element(*output_axes(len(shape))), self._origin)
        return self.add(node, {c: Operand(name, "", (), ()) for c, name in names.items()}, shape, node.body.dtype)

    def finish_with(self, node: Operator, inputs: Mapping[str, str]) -> None:
        """Has ``node`` write the result. ``inputs`` gives the ``connector`` of the operand for each of its own."""
        self._read(node, inputs)
        edge = self._edges[RESULT]
        self._state.add_edge(node, RESULT, edge.dst, edge.dst_conn, copy.deepcopy(edge.data))
        for edge in self._state.out_edges(self._node):
            if edge.data.is_empty():
                self._state.add_edge(node, None, edge.dst, edge.dst_conn, Memlet())

    def finish(self, element: Callable[..., Expr]) -> None:
        """Gives the result ``element(*index)`` at each index."""
        body = expression.cast(element(*output_axes(len(self._result.shape))), dtypes.widened(self._result.dtype))
        self.finish_with(*Compute.over_arrays(body, self._origin))

    def _read(self, node: Operator, inputs: Mapping[str, str]) -> None:
        state = self._state
        node.schedule, node.instrument = self._node.schedule, self._node.instrument
        state.add_node(node)
        for connector, name in inputs.items():
            if name in self._temporaries:
                dataflow.connect(state, node, connector, self._temporaries[name])
            else:
                edge = self._edges[name]
                node.add_in_connector(connector)
                state.add_edge(edge.src, edge.src_conn, node, connector, copy.deepcopy(edge.data))
        for edge in state.in_edges(self._node):
            if edge.data.is_empty() and not self._temporaries.keys() & inputs.values():
                state.add_edge(edge.src, edge.src_conn, node, None, Memlet())


@properties.make_properties
class Staged(Operator):
    """A subclass gives :meth:`stages` besides :meth:`define`. They must agree."""

    def stages(self, operands: Operands, s: Stages) -> None:
        """Adds the operators that do this one's work. They must read each of its inputs."""
        raise NotImplementedError


def staged_expansion(name: str) -> type[Expansion]:
    """A ``pure`` expansion for one subclass of :class:`Staged`."""
    return dace.library.expansion(type(name, (_InStages,), {"environments": []}))


class _InStages(Expansion):
    def apply(self, state: dace.SDFGState, sdfg: dace.SDFG, *args: Any, **kwargs: Any) -> None:
        node = self.matched(state)
        node.stages(node.operands(state), Stages(state, node))
        state.remove_node(node)
