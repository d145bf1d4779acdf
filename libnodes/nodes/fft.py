"""Fourier transforms."""

import math

import dace.library
from dace import properties

from libnodes import expression
from libnodes.codegen.generated import generated
from libnodes.codegen.vendor import MAX_RANK, VendorExpansion
from libnodes.environments import CuFFT, Stockham
from libnodes.expression import Expr, call, cast, equal, index, select
from libnodes.formulas import dtypes
from libnodes.formulas.space import RESULT, Operands, output_axes, reduction_axes
from libnodes.operator import Operator


class _VendorFFT(VendorExpansion):
    function = "fft"
    tensors = ("_x", RESULT)
    types = ("float32", "float64", *dtypes.COMPLEX)

    @classmethod
    def has_types(cls, operands: Operands) -> bool:
        found = {operand.dtype for operand in operands.values()}
        return found <= {"float32", "complex64"} or found <= {"float64", "complex128"}

    @classmethod
    def arguments(cls, node: "FFT", operands: Operands) -> list[str]:
        return [str(node.axis), str(node.inverse).lower()]

    @classmethod
    def limit(cls, node: "FFT", operands: Operands) -> str | None:
        return f"it takes fewer than {MAX_RANK} dimensions" if len(operands[RESULT].shape) == MAX_RANK else None


@dace.library.node
class FFT(Operator):
    """The discrete Fourier transform of ``_x`` along ``axis``, with no scaling.

    One side may be real: the input of a forward transform, or the result of an inverse one. The other side then has
    only the first ``n // 2 + 1`` frequencies.
    """

    implementations = {
        "cuFFT": _VendorFFT.using(CuFFT, "FFT"),
        "stockham": _VendorFFT.using(Stockham, "FFT"),
        **generated("FFT"),
    }
    folds = False

    axis = properties.Property(dtype=int, default=0, desc="Counted from the front")
    inverse = properties.Property(dtype=bool, default=False)

    def __init__(self, axis: int, inverse: bool = False, origin: str = "") -> None:
        super().__init__(origin)
        self.axis, self.inverse = axis, inverse

    def define(self, operands: Operands) -> Expr:
        x, y = operands["_x"], operands[RESULT]
        at, (r,), is_real = output_axes(len(y.shape)), reduction_axes(1), y.dtype not in dtypes.COMPLEX
        n = (y if is_real else x).shape[self.axis]
        turns = cast(index(r * at[self.axis]) % n, "float64") / n
        root = call("exp", cast(turns, "complex128") * (2j * math.pi * (1 if self.inverse else -1)))
        term = cast(x[(*at[: self.axis], r, *at[self.axis + 1 :])], "complex128") * root
        if is_real:  # all but the first and the middle frequency stand for their mirror images too
            term = select(equal(index(2 * r) % n, 0), cast(term, "float64"), cast(term, "float64") * 2)
        return cast(expression.reduce("add", {r: x.shape[self.axis]}, term), y.dtype)
