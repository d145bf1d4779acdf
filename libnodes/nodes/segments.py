"""Sums, means and maxima over segments of rows, whose lengths are data."""

import dace.library
from dace import properties

from libnodes import expression
from libnodes.expression import Expr, call, cast, equal, index, select
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operand, Operands, output_axes, reduction_axes
from libnodes.gradients.backward import Backward
from libnodes.nodes.compute import Compute
from libnodes.nodes.routine import Routine
from libnodes.nodes.staged import DATA, Function, Stages, in_stages

#: A CPU thread folds this many neighbouring columns, so that it vectorizes. On a GPU, neighbouring threads do.
_CPU_COLUMNS = 256


@dace.library.node
class SegmentReduce(Function):
    """Folds each run of ``_lengths[i]`` rows of ``_data`` into row *i* of the result. An empty one gives zeros."""

    implementations = in_stages("SegmentReduce")

    op = properties.Property(dtype=str, default="sum", choices=["sum", "mean", "max"])

    def __init__(self, op: str, origin: str = "") -> None:
        super().__init__(origin)
        self.op = op

    @property
    def _fold(self) -> str:
        return "max" if self.op == "max" else "add"

    def _checked(self, condition: Expr, value: Expr) -> Expr:
        message = f"The lengths of the segments of {self.origin!r} must not be negative, and must add up to its rows"
        return expression.check(condition, value, message)

    def _length(self, lengths: Operand, segment: Size, rows: Size) -> Expr:
        length = cast(lengths[segment,], "int64")
        return self._checked(expression.within(length, 0, rows + 1), length)  # bounded, so that no sum wraps around

    def _element(self, folded: Expr, length: Expr) -> Expr:
        return select(equal(length, 0), 0, folded / cast(length, folded.dtype) if self.op == "mean" else folded)

    def define(self, operands: Operands) -> Expr:
        x, lengths = operands[DATA], operands["_lengths"]
        (segment, *rest), (row, other) = output_axes(len(x.shape)), reduction_axes(2)
        others, each = {other: lengths.shape[0]}, self._length(lengths, other, x.shape[0])
        start = expression.reduce("add", others, select(index(other) < segment, each, 0))
        length, value = self._length(lengths, segment, x.shape[0]), x[row, *rest]
        term = select((start <= row) & (start + length > row), value, expression.identity(self._fold, value.dtype))
        element = self._element(expression.reduce(self._fold, {row: x.shape[0]}, term), length)
        return self._checked(equal(expression.reduce("add", others, each), x.shape[0]), element)

    def _offsets(self, s: Backward, lengths: Operand, rows: Size) -> Operand:
        """Where each segment starts, and then ``rows``. After a fault all are zero, so that no row is read."""
        (count,) = lengths.shape
        shifted = s.compute([count + 1], lambda i: select(index(i) > 0, self._length(lengths, i - 1, rows), 0))
        sums = s.add(Routine("accumulate", [1, count + 1, 1], "add"), {"_x": shifted}, [count + 1], "int64")
        return s.compute([count + 1], lambda i: self._checked(equal(sums[count,], rows), sums[i,]))

    def stages(self, operands: Operands, s: Stages) -> None:
        x, shape = operands[DATA], operands[RESULT].shape
        offsets = self._offsets(s, operands["_lengths"], x.shape[0])
        if not sizes.has_strides(x.shape, x.strides, sizes.dense_strides(x.shape)):
            x = s.add(Compute.copy_of(len(shape), x.dtype), {"_x": x}, x.shape, x.dtype)
        columns, width = sizes.product(shape[1:]), 1 if self.schedule == dace.ScheduleType.GPU_Device else _CPU_COLUMNS
        routine = Routine("segment", [shape[0] * sizes.ceil_div(columns, width), columns, width], self._fold)
        dtype = dtypes.widened(x.dtype) if self.op == "max" else "float64"
        folded = s.add(routine, {"_offsets": offsets, "_x": x}, shape, dtype)
        s.finish(lambda i, *rest: self._element(folded[i, *rest], offsets[i + 1,] - offsets[i,]))

    def gradient(self, operands: Operands, dy: Operand, s: Backward) -> dict[str, Expr]:
        x, lengths = operands[DATA], operands["_lengths"]
        rows, count = x.shape[0], lengths.shape[0]
        offsets = self._offsets(s, lengths, rows)
        owners = s.add(Routine("locate", [rows, count]), {"_offsets": offsets}, [rows], "int64")

        def of_segment(values: Operand, row: Size, *rest: Size) -> Expr:
            return select(owners[row,] < count, values[owners[row,], *rest], 0)  # after a fault, rows have no owner

        def folded(op: str, values: Operand) -> Operand:
            return s.add(SegmentReduce(op, self.origin), {DATA: values, "_lengths": lengths}, dy.shape, dy.dtype)

        at = tuple(output_axes(len(x.shape)))
        if self.op == "max":
            largest = folded("max", x)
            is_hit = equal(x[at], of_segment(largest, *at)) | call("is_nan", x[at])
            hits = s.compute(x.shape, lambda *_: cast(is_hit, x[at].dtype))
            return {DATA: select(hits[at] > 0, of_segment(dy, *at) / of_segment(folded("sum", hits), *at), 0)}
        if self.op == "mean":
            return {DATA: cast(of_segment(dy, *at), "float64") / cast(of_segment(lengths, at[0]), "float64")}
        return {DATA: of_segment(dy, *at)}
