"""A whole recurrent layer, apart from the matmul of its input."""

from typing import Any

import dace.library
from dace import properties

from libnodes import expression
from libnodes.codegen.vendor import VendorExpansion
from libnodes.environments import Fused, Tiled
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Axis, Operands, output_axes, reduction_axes
from libnodes.nodes.contraction import OnTensorCores
from libnodes.operator import Cuts

GATES = {"tanh": 1, "relu": 1, "gru": 3, "lstm": 4}


class _StepByStep(VendorExpansion):
    function = "recurrence"
    tensors = ("_x", "_w", "_bias", "_start", "_running", RESULT)

    @classmethod
    def arguments(cls, node: "Recurrence", operands: Operands) -> list[str]:
        return [f"{{shoal::Cell::{node.cell}, {str(node.reverse).lower()}}}"]


@dace.library.node
class Recurrence(OnTensorCores):
    """Runs ``cell`` over T steps, for a batch B, S directions, a width H and G gates in ONNX's order.

    ============  =================  =======================================================================
    ``_x``        (T, B, S * G * H)  each gate's share of the input, with its biases
    ``_w``        (S, G * H, H)      the weights of the state
    ``_bias``     (S, H)             optional, for a GRU: the bias that its reset gate scales
    ``_start``    (P, B, S, H)       the first hidden state, and for an LSTM the first memory after it
    ``_running``  (T, B)             optional: where it is 0, the state stays as it is and the output is 0
    ``_y``        (T + P, B, S, H)   the output of each step, and then the last states
    ============  =================  =======================================================================

    No formula for one element says this, so it has no generated expansions.
    """

    implementations = {"tiled": _StepByStep.using(Tiled, "Recurrence"), "fused": _StepByStep.using(Fused, "Recurrence")}
    folds = False

    cell = properties.Property(dtype=str, default="lstm", choices=list(GATES))
    reverse = properties.Property(dtype=bool, default=False, desc="Whether the first direction goes back in time")

    def __init__(self, cell: str, reverse: bool = False, origin: str = "") -> None:
        super().__init__(origin)
        self.cell, self.reverse = cell, reverse

    def define(self, operands: Operands) -> Expr:
        """Only what a sample reads and what it costs. Nothing can evaluate the primitive ``opaque``."""
        x, w, start = operands["_x"], operands["_w"], operands["_start"]
        (t, b, side, j), (gate, k), width = output_axes(4), reduction_axes(2), w.shape[2]
        term = w[side, gate * width + j, k] * start[0, b, side, k]
        t = sizes.minimum(t, x.shape[0] - 1)
        parts = [expression.reduce("add", {gate: GATES[self.cell], k: width}, term), x[t, b, side * w.shape[1] + j]]
        parts += [
            operands[name][at] for name, at in {"_bias": (side, j), "_running": (t, b)}.items() if name in operands
        ]
        return Expr("opaque", tuple(parts), term.dtype)

    def cut(self, operands: Operands, axis: Axis, start: Size, stop: Size) -> Cuts | None:
        return super().cut(operands, axis, start, stop) if axis.symbol == output_axes(2)[1] else None

    def choose_expansion(self, state: Any) -> str:
        return super().choose_expansion(state) if self.implementation else "fused" if self.on_gpu(state) else "tiled"
