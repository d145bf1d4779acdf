"""A model with its loss and its optimizer, as a source for the compiler."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dace

from libnodes import expression
from libnodes.build import cache
from libnodes.errors import InputError, NodeRefusedError
from libnodes.formulas import sizes
from sdfg_frontend.training.losses import Loss, import_loss
from sdfg_frontend.training.trainable import Trainable
from shoal._compiler.sources import Unit, digest_of_import
from shoal._training.optimizers import SGD, Adam
from transforms.training.program import remove_unused
from transforms.training.split_batch import split_batch
from transforms.training.step import TrainingStep


@dataclass
class StepSource:
    model: Trainable
    #: Stands for the model's file.
    fingerprint: str
    loss: str
    optimizer: SGD | Adam
    shapes: Mapping[str, Sequence[int | None]]

    @property
    def key(self) -> str:
        """The optimizer's numbers are arguments of the step, so they are no part of it."""
        kind = type(self.optimizer).__name__, self.optimizer._moments
        return cache.key(self.fingerprint, self.model.weights, self.model.statistics, self.loss, kind, self.shapes)

    def digest(self) -> str | None:
        return digest_of_import(self.key)

    def load(self, ranks: int) -> Unit:
        model, optimizer = self.model, self.optimizer
        changed = [model.values[name].dtype.name for name in (*model.weights, *model.statistics)]
        dtype = "float64" if "float64" in changed else "float32"
        loss = import_loss(model, self.loss, dtype, self.shapes, open_batch=ranks > 1)
        remove_unused(loss.model.sdfg)
        rule = optimizer._moments, optimizer._update, list(optimizer._settings(1.0, 1))
        step = TrainingStep(loss.array, loss.arguments, model.values, model.weights, loss.updates, dtype, *rule)
        interface: dict[str, Any] = {
            "kind": "training step",
            "key": self.key,
            "signature": loss.model.signature.to_json(),
            "labels": loss.labels and loss.labels.to_json(),
            "batch": None,
            "dtype": dtype,
            "offsets": step.offsets,
        }
        if ranks > 1:
            step.split = lambda sdfg: interface.update(batch=_split(sdfg, loss))
        return Unit(loss.model.sdfg, loss.model.weights, interface, training=step)


def _split(sdfg: dace.SDFG, loss: Loss) -> str:
    """Splits the first open size that the model treats as a batch, and gives its symbol."""
    signature = loss.model.signature
    given = [extent.name for port in signature.inputs.values() for extent in port.shape if not sizes.is_static(extent)]
    derived = set().union(*map(expression.symbols, signature.derived.values()))
    firsts = [name for extent in loss.shape for name in given if name in sizes.names(extent)]
    refusals: list[InputError] = []
    for batch in dict.fromkeys(firsts or given):
        if batch not in derived:
            try:
                split_batch(copy.deepcopy(sdfg), batch)
            except NodeRefusedError as error:
                refusals.append(error)
            else:
                split_batch(sdfg, batch)
                return batch
    remedy = "Export it with one named, open dimension for the batch, or train on one device."
    raise refusals[0] if refusals else InputError(f"The model has no batch that ranks can share. {remedy}")
