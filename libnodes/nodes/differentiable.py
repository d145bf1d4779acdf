"""The base of the operators that DaCe programs call as functions, and can differentiate."""

import dace
from dace import properties
from dace.sdfg.scope import is_devicelevel_gpu

from libnodes.errors import InputError
from libnodes.formulas.space import Operand, Operands
from libnodes.nodes.staged import Staged, Stages

#: The connector that has a gradient. It is not ``_x``, as the backward pass has an array of this name, which the
#: connectors of its tasklets must not shadow.
DATA = "_data"


@properties.make_properties
class Differentiable(Staged):
    """A subclass gives :meth:`gradient_stages` too, which :mod:`libnodes.autodiff` hands to DaCe."""

    def gradient_stages(self, operands: Operands, given: Operand, s: Stages) -> None:
        """Adds the stages that turn ``given``, the gradient of the result, into that of ``_data``."""
        raise NotImplementedError

    def choose_expansion(self, state: dace.SDFGState) -> str:
        if is_devicelevel_gpu(state.sdfg, state, self):  # the kernel's threads would share the stages' temporaries
            raise InputError(
                f"{type(self).__name__} of {self.origin!r} is inside a map, which it cannot be on a GPU. "
                "Call it once, outside the map, on the whole batch."
            )
        return super().choose_expansion(state)
