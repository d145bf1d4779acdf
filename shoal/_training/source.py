"""A model with its loss and its optimizer, as a source for the compiler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dace

from libnodes import expression
from libnodes.build import cache
from libnodes.formulas import sizes
from sdfg_frontend.training.losses import Loss, import_loss
from sdfg_frontend.training.trainable import Trainable
from shoal._compiler.sources import Unit, digest_of_import
from shoal._training.optimizers import SGD, Adam
from transforms.sharding import Plan
from transforms.training.batch import choose_batch, plan_batch, shares
from transforms.training.program import remove_unused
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
        rule = optimizer._moments, optimizer._update, list(optimizer._settings(1.0, 1)), ranks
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
        unit = Unit(loss.model.sdfg, loss.model.weights, interface, training=step)

        def planned(sdfg: dace.SDFG) -> Plan:
            batch = interface["batch"] = choose_batch(sdfg, _open_sizes(loss), ranks)
            unit.derived = shares(batch)
            return plan_batch(sdfg, batch, ranks)

        unit.planner = planned
        return unit


def _open_sizes(loss: Loss) -> list[str]:
    """The symbols that could be the batch, the likeliest first."""
    signature = loss.model.signature
    given = [extent.name for port in signature.inputs.values() for extent in port.shape if not sizes.is_static(extent)]
    derived = set().union(*map(expression.symbols, signature.derived.values()))
    firsts = [name for extent in loss.shape for name in given if name in sizes.names(extent)]
    return [name for name in dict.fromkeys(firsts or given) if name not in derived]
