"""Works out the elements of small tensors at import, as numbers or as expressions of the open sizes.

Shape arithmetic needs no code of its own: it is the lowerings' formulas, with known elements put in for the loads.
"""

import functools

import numpy as np

from libnodes import expression, sizes
from libnodes.errors import InputError
from libnodes.expression import Expr
from libnodes.sizes import Size
from libnodes.space import output_axes
from sdfg_frontend.model import ValuesNeededError
from sdfg_frontend.tensor import Tensor

#: More elements than any shape, list of axes or list of pads has.
_MOST_ELEMENTS = 4096


def integers(tensor: Tensor) -> list[Size]:
    """The elements of an integer tensor in row-major order, which may be symbolic.

    Raises ValuesNeededError if they depend on the values of inputs.
    """
    found = elements(tensor)
    if not all(element.is_constant or element.op == "index" for element in found):
        raise InputError(
            "one of its operands must be known before the run, but is computed in it. Fix the input shapes"
        )
    return [element.value for element in found]


def static_integers(tensor: Tensor) -> list[int]:
    found = integers(tensor)
    if not sizes.is_static(*found):
        raise InputError(f"it needs numbers where it has {found}. Fix those sizes with `shapes`")
    return found


def elements(tensor: Tensor) -> list[Expr]:
    if not sizes.is_static(*tensor.shape) or tensor.size > _MOST_ELEMENTS:
        raise InputError(f"an operand of shape {list(tensor.shape)} is too large to be known before the run")

    @functools.cache
    def element(source: Tensor, at: tuple[int, ...]) -> Expr:
        if source.value is not None:
            return expression.literal(source.value[at[: source.rank]], source.dtype)
        if source.input_name is not None:
            raise ValuesNeededError(frozenset([source.input_name]))
        if source.definition is None:
            return expression.load(source.array, at, source.dtype)
        formula, operands = source.definition

        def resolve(load: Expr) -> Expr:
            if not all(position.is_constant for position in load.args):
                return load
            return element(operands[load.value], tuple(position.value for position in load.args))

        positions = dict(zip(map(str, output_axes(len(at))), at, strict=True))
        return expression.rewrite(formula, positions, resolve)

    return [element(tensor, at or (0,)) for at in np.ndindex(tensor.shape)]
