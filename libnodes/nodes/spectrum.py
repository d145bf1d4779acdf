"""The Fourier transform of numbers that are held as their real and imaginary parts."""

import math

import dace.library
from dace import properties

from libnodes import expression
from libnodes.expression import Expr, call, cast, equal, index, select
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operand, Operands, output_axes, reduction_axes
from libnodes.gradients.backward import Backward
from libnodes.nodes.fft import FFT
from libnodes.nodes.staged import Staged, Stages, in_stages


def rotation(steps: Expr, length: Size, inverse: bool, given: Expr, wanted: Expr) -> Expr:
    """What the part ``given`` of a number adds to the part ``wanted``, when it is turned by ``steps / length``."""
    angle = cast(steps % length, "float64") * (2 * math.pi * (1 if inverse else -1)) / length
    return select(equal(given, wanted), call("cos", angle), select(given > 0, -call("sin", angle), call("sin", angle)))


@dace.library.node
class Spectrum(Staged):
    """The first frequencies of ``_x`` (rows, length, 1 or 2), as (rows, count, 2), with no scaling."""

    implementations = in_stages("Spectrum")
    folds = False

    inverse = properties.Property(dtype=bool, default=False)

    def __init__(self, inverse: bool = False, origin: str = "") -> None:
        super().__init__(origin)
        self.inverse = inverse

    def define(self, operands: Operands) -> Expr:
        x, (row, k, wanted), (i, given) = operands["_x"], output_axes(3), reduction_axes(2)
        factor = rotation(index(i * k), x.shape[1], self.inverse, index(given), index(wanted))
        total = expression.reduce("add", {i: x.shape[1], given: x.shape[2]}, cast(x[row, i, given], "float64") * factor)
        return cast(total, x[row, i, given].dtype)

    def stages(self, operands: Operands, s: Stages) -> None:
        x, count = operands["_x"], operands[RESULT].shape[1]
        (rows, length, parts), real = x.shape, x[0, 0, 0].dtype
        dtype, half = "complex128" if real == "float64" else "complex64", sizes.floor_div(length, 2) + 1
        is_half = parts == 1 and not self.inverse and sizes.same(count, half)

        def number(row: Size, i: Size) -> Expr:
            first = x[row, i, 0] if is_half else cast(x[row, i, 0], dtype)
            return first if parts == 1 else first + cast(x[row, i, 1], dtype) * 1j

        numbers = s.compute([rows, length], number)
        y = s.add(FFT(1, self.inverse, self.origin), {"_x": numbers}, [rows, half if is_half else length], dtype)
        s.finish(lambda row, k, part: cast(select(equal(index(part), 0), y[row, k], y[row, k] * -1j), real))

    def gradient(self, operands: Operands, dy: Operand, s: Backward) -> dict[str, Expr]:
        """The opposite transform, with zeros for the frequencies that were left out."""
        shape = [*operands["_x"].shape[:2], 2]
        whole = s.compute(shape, lambda row, k, part: select(index(k) < dy.shape[1], dy[row, k, part], 0), dy.dtype)
        back = s.add(Spectrum(not self.inverse, self.origin), {"_x": whole}, shape, dy.dtype)
        return {"_x": back[tuple(output_axes(3))]}
