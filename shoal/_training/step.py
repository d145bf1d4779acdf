"""Takes a model to the compiled training step of each rank, unless the cache has the outcome already."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dace

import transforms
from libnodes import expression
from libnodes.build import cache, toolchain
from libnodes.build.settings import dace_settings
from libnodes.errors import InputError, NodeRefusedError
from libnodes.formulas import dtypes, sizes
from libnodes.nodes import attention_gradient
from libnodes.operator import set_constant
from sdfg_frontend.importing import registry
from sdfg_frontend.model import Port, Signature
from sdfg_frontend.training.losses import Loss, import_loss
from sdfg_frontend.training.trainable import Trainable
from shoal._compiler import identity, spread_builder
from shoal._compiler.pipeline import apply_passes, placing_passes
from shoal._compiler.progress import Report
from shoal._runtime.devices import Device
from shoal._runtime.ranks.job import Job, build_job
from shoal._training.optimizers import SGD, Adam
from transforms.multidevice.lowering import Lowered
from transforms.multidevice.schedule import RANK
from transforms.training import vectors
from transforms.training.differentiate import differentiate
from transforms.training.passes import NarrowActivations, SplitColumnSums
from transforms.training.program import reads_of, remove_unused, steps_of
from transforms.training.split_batch import split_batch
from transforms.training.update import GRADIENTS, WEIGHTS, add_update

STATISTICS = "statistics"
_MANIFEST = "step.json"


@dataclass(frozen=True)
class Step:
    """How to call a built step."""

    folder: Path
    job: Job
    signature: Signature
    labels: Port | None
    #: The symbol that counts a rank's samples. None on one device.
    batch: str | None
    #: The type of the state's vectors, and for each of them where each initializer's part starts.
    dtype: str
    offsets: dict[str, dict[str, int]]

    @classmethod
    def read(cls, folder: Path) -> "Step":
        ranks, own = (json.loads((folder / name).read_text()) for name in (spread_builder.MANIFEST, _MANIFEST))
        own["labels"] = own["labels"] and Port.from_json(own["labels"])
        return cls(folder, Job.from_json(ranks["job"], folder), Signature.from_json(ranks["signature"]), **own)


@dataclass
class StepBuilder:
    source: Trainable
    loss: str
    optimizer: SGD | Adam
    devices: Sequence[Device]
    precision: str | None
    shapes: Mapping[str, Sequence[int | None]]

    def build(self, digest: str, report: Report) -> Step:
        """``digest`` stands for the model. The optimizer's numbers are arguments, so they are no part of the key."""
        source, expansions = self.source, identity.expansions()
        machine = [spread_builder.identity_of(device, self.devices) for device in self.devices]
        parts = [digest, source.weights, source.statistics, self.loss, self.precision, self.shapes, machine, expansions]
        parts += [type(self.optimizer).__name__, self.optimizer._moments]
        if expansions is None or registry.outside_lowerings():  # the user's own code may have changed
            built = self._built(report)
            key, prepare = cache.key(parts, built[1].to_json()), lambda: built
        else:
            key, prepare = cache.key(parts), lambda: self._built(report)

        def fill(folder: Path) -> None:
            model, job, own = prepare()
            spread_builder.store(folder, model, job, None)
            (folder / _MANIFEST).write_text(json.dumps(own))

        return Step.read(cache.entry("models", f"step-{key}", fill))

    def _built(self, report: Report) -> tuple[Any, Job, dict[str, Any]]:
        source, is_spread = self.source, len(self.devices) > 1
        changed = [source.values[name].dtype.name for name in (*source.weights, *source.statistics)]
        dtype = "float64" if "float64" in changed else "float32"
        report("Importing the model")
        loss = import_loss(source, self.loss, dtype, self.shapes, open_batch=is_spread)
        model = loss.model
        with dace_settings():
            remove_unused(model.sdfg)
            recognizers = (
                transforms.RecognizeActivations(),
                transforms.RecognizeNorms(),
                transforms.RecognizeAttention(),
            )
            apply_passes(recognizers, model.sdfg, report)
            try:
                batch = _split(loss) if is_spread else None
                report("Adding the backward pass")
                gradients = self._gradients(loss, dtype, is_spread)
            except NodeRefusedError as error:
                raise InputError(f"{source.describe(error.origin)} {error.message}") from None
            offsets = self._complete(loss, gradients, dtype, report)

        def place(sdfg: dace.SDFG, on_gpu: bool) -> None:
            apply_passes(placing_passes(on_gpu), sdfg, report)

        job, model.sdfg = build_job(model.sdfg, Lowered(), self.devices, place, report)
        return (
            model,
            job,
            {"labels": loss.labels and loss.labels.to_json(), "batch": batch, "dtype": dtype, "offsets": offsets},
        )

    def _gradients(self, loss: Loss, dtype: str, is_spread: bool) -> dict[str, str]:
        """The gradient of each weight that has one, in the order in which they become ready."""
        sdfg = loss.model.sdfg
        names = {loss.arguments[name]: name for name in self.source.weights if name in loss.arguments}
        uses = dict.fromkeys(name for step in steps_of(sdfg) for name in reads_of(*step))
        # Every rank holds the loss, but it counts once.
        seed = expression.equal(RANK, 0) if is_spread else expression.TRUE
        found = differentiate(sdfg, loss.array, [name for name in uses if name in names], dtype, seed, self._half())
        if not found:
            raise InputError(
                "The loss depends on no weight that is trained. Weights are the model's initializers of floats; "
                "see `trainable` and `frozen`."
            )
        for array, name in names.items():
            if array not in found:
                loss.model.weights[array] = self.source.values[name].reshape(sdfg.arrays[array].shape)
                set_constant(sdfg.arrays[array])
        return {names[array]: found[array] for array in reversed(found)}

    def _half(self) -> str | None:
        has_kernels = self.devices[0].architecture() in attention_gradient.ARCHITECTURES and toolchain.CUDNN.find()
        return "bfloat16" if self.precision == "bf16" and has_kernels else None

    def _complete(self, loss: Loss, gradients: dict[str, str], dtype: str, report: Report) -> dict[str, dict[str, int]]:
        """Puts the state into vectors, optimizes both passes and adds the update. Gives the vectors' offsets."""
        sdfg, offsets = loss.model.sdfg, dict[str, dict[str, int]]()

        def add_vector(name: str, like: str, transient: bool = False) -> None:
            count = sum(self.source.values[part].size for part in offsets[like])
            sdfg.add_array(name, [count], dtypes.to_dace(dtype), transient=transient)

        for vector, names in ((WEIGHTS, gradients), (STATISTICS, loss.updates)):
            if names:
                offsets[vector] = vectors.offsets_of({name: self.source.values[name].size for name in names})
                add_vector(vector, vector)
                vectors.read_from(sdfg, vector, {loss.arguments[name]: at for name, at in offsets[vector].items()})
        passes = [
            transforms.FoldScales(loss.model.weights, self.precision),
            transforms.FuseEpilogues(loss.model.weights, self.precision),
            *[transforms.PackPatches()] * (self.precision == "bf16" and self.devices[0].is_gpu),
            *([transforms.LowerPrecision(self.precision)] if self.precision else []),
            transforms.ChannelsLast(),
            transforms.LayOutMatrices(),
            transforms.FoldConstants(loss.model.weights),
            transforms.FuseElementwise(),
            *[NarrowActivations()] * (self.precision == "bf16"),
            SplitColumnSums(),
        ]
        apply_passes(passes, sdfg, report)
        if loss.updates:
            add_vector(f"next_{STATISTICS}", STATISTICS)
            vectors.write_to(sdfg, f"next_{STATISTICS}", {loss.updates[n]: at for n, at in offsets[STATISTICS].items()})
        add_vector(GRADIENTS, WEIGHTS, transient=True)
        parts = {gradients[name]: at for name, at in offsets[WEIGHTS].items()}
        vectors.write_to(sdfg, GRADIENTS, parts, summed=len(self.devices) > 1)
        optimizer = self.optimizer
        add_update(sdfg, loss.array, optimizer._moments, optimizer._update, list(optimizer._settings(1.0, 1)))
        return offsets


def _split(loss: Loss) -> str:
    """Splits the first open size that the model treats as a batch, and gives its symbol."""
    signature = loss.model.signature
    given = [extent.name for port in signature.inputs.values() for extent in port.shape if not sizes.is_static(extent)]
    derived = set().union(*map(expression.symbols, signature.derived.values()))
    firsts = [name for extent in loss.shape for name in given if name in sizes.names(extent)]
    refusals: list[InputError] = []
    for batch in dict.fromkeys(firsts or given):
        if batch not in derived:
            try:
                split_batch(sdfg := copy.deepcopy(loss.model.sdfg), batch)
                loss.model.sdfg = sdfg
                return batch
            except NodeRefusedError as error:
                refusals.append(error)
    remedy = "Export it with one named, open dimension for the batch, or train on one device."
    raise refusals[0] if refusals else InputError(f"The model has no batch that ranks can share. {remedy}")
