"""The operator that gives the same elements, in row-major order, another shape."""

from collections.abc import Iterator

import dace.library
import sympy

from libnodes.codegen.generated import generated
from libnodes.expression import Expr, index
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Shape, Size
from libnodes.formulas.space import RESULT, Axis, Operand, Operands, output_axes
from libnodes.gradients.backward import Backward
from libnodes.operator import Cuts, Operator


@dace.library.node
class Reshape(Operator):
    """Reshapes ``_x`` to the shape of its result."""

    implementations = generated("Reshape")
    keeps_range = True

    def define(self, operands: Operands) -> Expr:
        x, shape = operands["_x"], operands[RESULT].shape
        axes = output_axes(len(shape))
        at = [index(0)] * len(x.shape)
        for old, new in _groups(x.shape, shape):
            steps = sizes.dense_strides([shape[dim] for dim in new])
            rest = index(sum(axes[dim] * step for dim, step in zip(new, steps, strict=True)))
            for dim in reversed(old):
                at[dim], rest = (rest, rest) if dim == old[0] else (rest % x.shape[dim], rest // x.shape[dim])
        return x[tuple(at)]

    def gradient(self, operands: Operands, dy: Operand, s: Backward) -> dict[str, Expr]:
        return {"_x": s.whole(s.add(Reshape(self.origin), {"_x": dy}, operands["_x"].shape, dy.dtype))}

    def cut(self, operands: Operands, axis: Axis, start: Size, stop: Size) -> Cuts | None:
        """The first of some merged or divided dimensions can be cut, where the cut falls between rows of ``_x`` too."""
        x, shape = operands["_x"], operands[RESULT].shape
        for old, new in _groups(x.shape, shape):
            if old and new and output_axes(len(shape))[new[0]] == axis.symbol:
                row, old_row = (sizes.product(s[dim] for dim in dims[1:]) for s, dims in ((shape, new), (x.shape, old)))
                low, high = (sympy.factor_terms(end * row) / old_row for end in (start, stop))
                if old_row != 0 and all(sympy.sympify(end).is_integer for end in (low, high)):
                    return {RESULT: {new[0]: (start, stop)}, "_x": {old[0]: (sizes.plain(low), sizes.plain(high))}}
        return None

    def resize(self, name: str, size: Size) -> bool:
        return True

    def view_strides(self, x: Operand, shape: Shape) -> Shape | None:
        """The strides with which ``x`` can be read in ``shape`` without a copy, if there are any."""
        strides: list[Size] = [1] * len(shape)
        for old, new in _groups(x.shape, shape):
            step = x.strides[old[-1]] if old else 1
            dense = sizes.dense_strides([x.shape[dim] for dim in old])
            if not all(sizes.same(x.strides[dim], step * stride) for dim, stride in zip(old, dense, strict=True)):
                return None
            for dim, stride in zip(new, sizes.dense_strides([shape[dim] for dim in new]), strict=True):
                strides[dim] = step * stride
        return tuple(strides)


def _groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions that provably hold the same elements on both sides. Ones are left out."""
    left, right = ([dim for dim, extent in enumerate(shape) if extent != 1] for shape in (old, new))
    while left or right:
        matches = (
            (m, n)
            for m in range(1, len(left) + 1)
            for n in range(1, len(right) + 1)
            if sizes.same(sizes.product(old[d] for d in left[:m]), sizes.product(new[d] for d in right[:n]))
        )
        m, n = next(matches, (len(left), len(right)))
        yield left[:m], right[:n]
        left, right = left[m:], right[n:]
