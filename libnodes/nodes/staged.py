"""Operators whose generated expansions are a few other operators, since their own formula would repeat work."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dace
from dace import properties
from dace.sdfg import nodes
from dace.sdfg.scope import is_devicelevel_gpu

from libnodes import expression
from libnodes.codegen.maps import IN_KERNEL, InMaps
from libnodes.dataflow import Appender, Part, Replacement, operand
from libnodes.errors import InputError
from libnodes.expression import Expr
from libnodes.formulas import dtypes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operand, Operands, output_axes
from libnodes.gradients.backward import Backward
from libnodes.nodes.compute import Compute
from libnodes.nodes.routine import START, Routine
from libnodes.operator import Expansion, Operator

#: The connector of a :class:`Function` that has a gradient. It is not ``_x``, as DaCe's backward pass has an array of
#: this name, which the connectors of its tasklets must not shadow.
DATA = "_data"


class Stages(Backward):
    """Adds operators and their temporaries to ``out``, on behalf of the node ``origin``."""

    def __init__(self, out: Appender, origin: str, prefix: str) -> None:
        self.out, self.origin, self._prefix = out, origin, prefix

    def add(self, node: nodes.LibraryNode, inputs: Mapping[str, Operand], shape: Sequence[Size], dtype: str) -> Operand:
        result = self.out.array(self._prefix, shape, dtype)
        self.out.write(node, {connector: x.connector for connector, x in inputs.items()}, result.connector)
        return result

    def compute(self, shape: Sequence[Size], element: Callable[..., Expr], dtype: str | None = None) -> Operand:
        body = element(*output_axes(len(shape)))
        result = self.out.array(self._prefix, shape, dtype or body.dtype)
        self.assign(result.connector, body)
        return result

    def scatter_add(self, start: Operand, offsets: Operand, updates: Operand, counts: Sequence[Size]) -> Operand:
        inputs = {START: start, "_offsets": offsets, "_updates": updates}
        return self.add(Routine("scatter", counts, "add", "gradient"), inputs, start.shape, start.dtype)

    def assign(self, result: str, body: Expr, part: Part | None = None) -> None:
        """Gives each element of ``part`` of ``result`` the value of ``body``, whose loads name arrays."""
        self.out.write(*Compute.over_arrays(body, self.origin), result, part)

    def finish(self, element: Callable[..., Expr]) -> None:
        """Gives the result of the node that is being replaced ``element(*index)`` at each index."""
        y = operand(self.out.sdfg, self.out.end(RESULT).memlet.data)
        self.assign(RESULT, expression.cast(element(*output_axes(len(y.shape))), dtypes.widened(y.dtype)))


@properties.make_properties
class Staged(Operator):
    """A subclass gives :meth:`stages` besides :meth:`define`. They must agree."""

    def stages(self, operands: Operands, s: Stages) -> None:
        """Adds the operators that do this one's work. They must read each of its inputs."""
        raise NotImplementedError


@properties.make_properties
class Function(Staged):
    """An operator that DaCe programs call, and whose :meth:`gradient` :mod:`libnodes.autodiff` hands to DaCe."""

    def choose_expansion(self, state: dace.SDFGState) -> str:
        if is_devicelevel_gpu(state.sdfg, state, self):  # the kernel's threads would share the stages' temporaries
            raise InputError(
                f"{type(self).__name__} of {self.origin!r} is inside a map, which it cannot be on a GPU. "
                "Call it once, outside the map, on the whole batch."
            )
        return super().choose_expansion(state)


def in_stages(node_name: str) -> dict[str, type[Expansion]]:
    """The generated ``implementations`` of a subclass of :class:`Staged`."""
    return {"pure": _InStages.of(node_name, "Pure"), "maps": _InStagesOfMaps.of(node_name, "Maps")}


class _InStages(Expansion):
    def apply(self, state: dace.SDFGState, sdfg: dace.SDFG, *args: Any, **kwargs: Any) -> None:
        node = self.matched(state)
        node.stages(node.operands(state), Stages(Replacement(state, node), node.origin, f"t_{node.label}"))
        state.remove_node(node)


class _InStagesOfMaps(_InStages):
    @classmethod
    def obstacle(cls, node: Operator, state: dace.SDFGState) -> str | None:
        return IN_KERNEL if is_devicelevel_gpu(state.sdfg, state, node) else None

    @classmethod
    def drawback(cls) -> str:
        return InMaps.drawback()

    def apply(self, state: dace.SDFGState, sdfg: dace.SDFG, *args: Any, **kwargs: Any) -> None:
        others = set(state.nodes())
        super().apply(state, sdfg)
        for stage in [node for node in state.nodes() if node not in others and isinstance(node, Operator)]:
            stage.expand(state, "maps")
