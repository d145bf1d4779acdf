"""The passes that turn the graph of a loss into a training step."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field

import dace
import numpy as np

from libnodes import expression
from libnodes.build import toolchain
from libnodes.errors import InputError
from libnodes.formulas import dtypes
from libnodes.nodes import attention_gradient
from libnodes.operator import set_constant
from transforms.base import Pass
from transforms.multidevice.schedule import RANK
from transforms.training import vectors
from transforms.training.differentiate import differentiate
from transforms.training.program import reads_of, steps_of
from transforms.training.update import GRADIENTS, WEIGHTS, Rule, add_update

STATISTICS = "statistics"


@dataclass
class TrainingStep:
    """Weights and statistics are known by the names of their initializers."""

    #: The array that holds the loss.
    loss: str
    #: The argument for each weight and statistic, and its first value.
    arguments: Mapping[str, str]
    values: Mapping[str, np.ndarray]
    trained: Sequence[str]
    #: The array with the next value of each statistic.
    updates: Mapping[str, str]
    #: The type of the state's vectors.
    dtype: str
    #: The optimizer, as for :func:`add_update`.
    moments: Sequence[str]
    rule: Rule
    settings: Sequence[str]
    ranks: int
    #: The array with the gradient of each weight that has one, in the order in which they become ready.
    gradients: dict[str, str] = field(default_factory=dict)
    #: For each vector of the state, where each initializer's part starts.
    offsets: dict[str, dict[str, int]] = field(default_factory=dict)

    def add_vector(self, sdfg: dace.SDFG, name: str, like: str, transient: bool = False) -> None:
        count = sum(self.values[part].size for part in self.offsets[like])
        sdfg.add_array(name, [count], dtypes.to_dace(self.dtype), transient=transient)


def _fused_type(precision: str | None, gpu_architecture: str | None) -> str | None:
    """The 16-bit type in which the device's fused backward kernels may compute, if it has any."""
    has_kernels = gpu_architecture in attention_gradient.ARCHITECTURES and toolchain.CUDNN.find()
    return "bfloat16" if precision == "bf16" and has_kernels else None


class AddBackwardPass(Pass):
    """Adds the gradients, and puts the state into vectors. Weights that have no gradient become constants."""

    requires, forbids, ensures = ("lowered",), ("sequenced",), ("differentiated",)

    def __init__(
        self,
        step: TrainingStep,
        constants: MutableMapping[str, np.ndarray],
        precision: str | None,
        gpu_architecture: str | None,
    ) -> None:
        self._step, self._constants, self._half = step, constants, _fused_type(precision, gpu_architecture)

    def transform(self, sdfg: dace.SDFG) -> int:
        step = self._step
        names = {step.arguments[name]: name for name in step.trained if name in step.arguments}
        uses = dict.fromkeys(name for found in steps_of(sdfg) for name in reads_of(*found))
        # Every rank holds the loss, but it counts once.
        seed = expression.equal(RANK, 0) if step.ranks > 1 else expression.TRUE
        found = differentiate(sdfg, step.loss, [name for name in uses if name in names], step.dtype, seed, self._half)
        if not found:
            raise InputError(
                "The loss depends on no weight that is trained. Weights are the model's initializers of floats; "
                "see `trainable` and `frozen`."
            )
        for array in (array for array in names if array not in found):
            self._constants[array] = step.values[names[array]].reshape(sdfg.arrays[array].shape)
            set_constant(sdfg.arrays[array])
        step.gradients = {names[array]: found[array] for array in reversed(found)}
        for vector, parts in ((WEIGHTS, step.gradients), (STATISTICS, step.updates)):
            if parts:
                offsets = step.offsets[vector] = vectors.offsets_of({name: step.values[name].size for name in parts})
                step.add_vector(sdfg, vector, vector)
                vectors.read_from(sdfg, vector, {step.arguments[name]: at for name, at in offsets.items()})
        return len(found)


class AddUpdate(Pass):
    """Gathers the gradients and the next statistics into vectors, and adds the optimizer."""

    requires, forbids = ("differentiated",), ("sequenced",)

    def __init__(self, step: TrainingStep) -> None:
        self._step = step

    def transform(self, sdfg: dace.SDFG) -> int:
        step = self._step
        if step.updates:
            step.add_vector(sdfg, vector := f"next_{STATISTICS}", STATISTICS)
            vectors.write_to(sdfg, vector, {step.updates[name]: at for name, at in step.offsets[STATISTICS].items()})
        step.add_vector(sdfg, GRADIENTS, WEIGHTS, transient=True)
        parts = {step.gradients[name]: at for name, at in step.offsets[WEIGHTS].items()}
        vectors.write_to(sdfg, GRADIENTS, parts, summed=step.ranks > 1)
        add_update(sdfg, step.loss, step.moments, step.rule, step.settings)
        return 1
