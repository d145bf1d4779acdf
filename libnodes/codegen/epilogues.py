"""Writes an elementwise formula as the function that a CPU's kernel calls on a few rows of its sums."""

from dataclasses import dataclass

from libnodes import expression
from libnodes.codegen.lanes import stride_along
from libnodes.codegen.merging import merge_loops
from libnodes.codegen.narrow_rows import joined_rows
from libnodes.codegen.vectors import VectorEmitter
from libnodes.codegen.whole_floats import in_floats
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Shape, Size
from libnodes.formulas.space import RESULT, Operand, Operands, places

#: The formula loads the sums under this name.
SUMS = "_sums"


@dataclass(frozen=True)
class Sums:
    """They are gapless, with their dimensions in ``order``. The last counts channels, and the others rows."""

    load: Expr
    operand: Operand
    order: list[int]

    @classmethod
    def of(cls, formula: Expr, shape: Shape, channel_dim: int) -> "Sums | None":
        """None unless each element of a result of ``shape`` has one sum to itself, in any order of the dimensions."""
        loads = [load for load in expression.loads(formula) if load.value == SUMS]
        extents = {expression.index(place): extent for place, extent in zip(places(shape), shape, strict=True)}
        extents[zero := expression.index(0)] = 1
        moving = [place for load in loads for place in load.args if place is not zero]
        if len(loads) != 1 or len(set(moving)) < len(moving) or {*moving, zero} != extents.keys():
            return None
        own = tuple(extents[place] for place in loads[0].args)
        order = sorted(range(len(own)), key=lambda dim: dim == channel_dim % len(own))
        return cls(loads[0], Operand(SUMS, loads[0].dtype, own, sizes.dense_strides(own, order)), order)

    def loops(self) -> dict[Size, Size]:
        return {
            self.load.args[dim].value: self.operand.shape[dim] for dim in self.order if self.operand.shape[dim] != 1
        }


def suits(formula: Expr, sums: Sums, operands: Operands) -> bool:
    """Whether ``formula`` has several rows of several channels, and walks through each operand a row at a time."""
    operands, loops = {**operands, SUMS: sums.operand}, sums.loops()
    if any(part.op in ("reduce", "check") for part in expression.walk(formula)):
        return False
    if any(x.by_value for x in operands.values()) or len(loops) < 2 or sums.operand.shape[sums.order[-1]] == 1:
        return False
    channel, target = loops.popitem()[0], _target(operands)
    merge_loops(formula, target, loops, operands)
    steps = {stride_along(load, channel, operands) for load in expression.loads(formula)}
    return len(loops) == 1 and stride_along(target, channel, operands) == 1 and steps <= {0, 1, None}


def callback(formula: Expr, sums: Sums, operands: Operands) -> str:
    """The C++ for a ``shoal::tiled::Epilogue``."""
    operands, loops = {**operands, SUMS: sums.operand}, sums.loops()
    channel, width = loops.popitem()
    gone = merge_loops(formula, _target(operands), loops, operands)
    formula, target = (expression.rewrite(part, gone) for part in (in_floats(formula), _target(operands)))
    across = (next(iter(loops)), "_top", "_bottom")
    if not (lines := joined_rows(target, formula, (channel, width), across, operands, {})):
        emitter = VectorEmitter(operands, {}, {channel: width})
        emitter.rows(target, formula, (channel, "0", sizes.to_cpp(width)), across)
        lines = emitter.lines
    head = "shoal::tiled::Epilogue([=](const void* _origin, int64_t _top, int64_t _bottom) SHOAL_EPILOGUE {"
    start = f"const auto* {SUMS} = static_cast<const {dtypes.to_cpp(sums.operand.dtype)}*>(_origin);"
    return "\n".join([head, start, *lines, "})"])


def _target(operands: Operands) -> Expr:
    return operands[RESULT][places(operands[RESULT].shape)]
