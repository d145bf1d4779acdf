"""``shoal.Trainer``."""

import contextlib
import math
import numbers
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import dace
import numpy as np
from dace.transformation.pass_pipeline import Pass

from libnodes.build.files import replacing
from libnodes.errors import Error, InputError, NodeRefusedError
from sdfg_frontend.reading import loading
from sdfg_frontend.training.trainable import Trainable
from shoal._compiler import saved
from shoal._compiler.build import Build
from shoal._compiler.builder import Builder
from shoal._compiler.progress import reporting
from shoal._compiler.recipe import Recipe
from shoal._devices import Device, parse_devices, with_threads
from shoal._runtime.fork import CallLock, Closing
from shoal._runtime.ranks import launch
from shoal._runtime.sharded.array import Array
from shoal._runtime.sharded.sources import Source
from shoal._training.batches import Batches
from shoal._training.checkpoint import Checkpoint
from shoal._training.optimizers import SGD, Adam, checked
from shoal._training.source import StepSource
from shoal._training.state import Contents, State
from transforms.training.step import STATISTICS
from transforms.training.update import SETTINGS, WEIGHTS


class Trainer(Closing):
    """Trains an ONNX model. Forward pass, backward pass, gradient allreduce and optimizer are one compiled program.

    It is a context manager that calls :meth:`close`. Threads may share one; their calls take turns.

    :param model: The path of an ONNX file, its bytes, or an ``onnx.ModelProto``. It is not changed.
    :param loss: ``"cross_entropy"`` or ``"mse"`` of the first output, or the name of an output, whose mean is the loss.
    :param optimizer: A :class:`SGD` or an :class:`Adam`. The default is ``Adam()``.
    :param devices: As for :func:`shoal.compile`, but all CPUs or all GPUs. Each gets a share of every batch.
    :param precision: ``"tf32"`` or ``"bf16"`` for products and what lies between them. The weights stay in float32.
    :param clip_norm: Scales the gradient down so that its norm, over all weights, is at most this.
    :param frozen: Names or shell patterns of initializers that keep their values.
    :param trainable: Names or shell patterns of the initializers to train, in place of those that look like weights.
    :param shapes: As for :func:`shoal.compile`, as are ``threads``, ``timeout``, ``progress``, ``passes`` and
        ``recipe``.
    :param compiled: A file from :meth:`save_compiled`, so that no compiler is needed. It holds native code, which runs.
    :param seed: What dropout and other random operators draw from.
    :raises shoal.Error: If the model or an argument cannot be used, as when an operator has no gradient.
    """

    _CLOSED = "The trainer is closed. Save or export it first, and make a new one to go on."

    def __init__(
        self,
        model: Any,
        *,
        loss: str = "cross_entropy",
        optimizer: SGD | Adam | None = None,
        devices: Any = None,
        precision: str | None = None,
        clip_norm: float | None = None,
        frozen: Collection[str] = (),
        trainable: Collection[str] | None = None,
        shapes: Mapping[str, Sequence[int | None]] | None = None,
        seed: int = 0,
        timeout: float = 300.0,
        progress: bool | None = None,
        passes: Callable[[list[Pass]], Sequence[Pass]] | None = None,
        recipe: str | os.PathLike | None = None,
        compiled: str | os.PathLike | None = None,
        threads: int | None = None,
    ) -> None:
        self._optimizer = optimizer = Adam() if optimizer is None else optimizer
        ranks = with_threads(parse_devices(devices), threads)
        _check_arguments(model, optimizer, ranks, precision, shapes, seed)
        for name, value in (("clip_norm", clip_norm), ("timeout", timeout)):
            if value is not None and not checked(name, value):
                raise InputError(f"`{name}` must be above 0.")
        self._clip_norm, self._seed, self._lr = clip_norm or math.inf, int(seed), float(optimizer.lr)
        self._lock = CallLock(ranks, shares_memory=len(ranks) > 1)
        with reporting(progress) as report:
            report("Reading the model")
            file = loading.frozen(model)
            self._source, self._devices = Trainable(file, trainable, frozen or ()), ranks
            source = StepSource(self._source, loading.fingerprint(file), loss, optimizer, dict(shapes or {}))
            builder = Builder(ranks, precision, passes=passes, recipe=Recipe.read(recipe))
            try:
                self._build = (
                    builder.build(source, report) if compiled is None else _unpacked(compiled, source, builder)
                )
            except NodeRefusedError as error:
                raise InputError(f"{self._source.describe(error.origin)} {error.message}") from None
        self._ranks = launch(self._build, ranks, timeout or math.inf)
        try:
            self._state = State(self._ranks, self._build.interface, optimizer._moments, self._source.values)
            self._batches = Batches(self._ranks, self._build, ranks)
        except BaseException:
            self._ranks.close()
            raise

    @property
    def lr(self) -> float:
        """The learning rate of the next step. Set it at any time; nothing is built again."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = checked("lr", value)

    @property
    def steps(self) -> int:
        """The number of steps so far, with those before a checkpoint that was loaded."""
        with self._lock:
            return self._state.position[0]

    @property
    def sdfg(self) -> dace.SDFG:
        """The step of one rank, after all passes. Changing it does not change the trainer."""
        return self._build.sdfg

    def put(self, name: str, values: Any, /, shape: Sequence[int] | None = None) -> Array:
        """Makes an :class:`Array` of the input ``name``, or of ``"labels"``, in which each rank has its own samples.

        The other arguments are as for :meth:`Program.put`.
        """
        with self._lock:
            return self._batches.put(name, Source.of(name, values, shape))

    def step(self, inputs: Mapping[str, Any], labels: Any = None) -> float:
        """Learns from one batch, and gives the mean loss that it had before. Arrays are as for ``Program.run``.

        :raises shoal.Error: If the batch cannot be used, the loss or the gradient is not finite, or a rank fails.
            The trainer is then as it was before the call.
        """
        with self._lock:
            state, batches = self._state, self._batches
            symbols, arrays = batches.checked(inputs, labels)
            number = self.steps + 1
            extras = {
                SETTINGS: np.array([*self._optimizer._settings(self._lr, number).values(), self._clip_norm], float)
            }
            if batches.signature.seed:
                extras[batches.signature.seed] = np.random.SeedSequence([self._seed, number]).generate_state(
                    1, np.uint64
                )
            loss, norm = batches.run(symbols, arrays, extras, state)
            if not math.isfinite(loss) or not math.isfinite(norm):
                problem = f"loss is {loss}" if not math.isfinite(loss) else f"gradient's norm is {norm}"
                raise InputError(
                    f"The {problem} in step {number}, so the weights were left as they were. Look for an empty batch "
                    "or for NaN in it, or go back to a checkpoint with a lower learning rate."
                )
            state.advance(number)
            return loss

    def weights(self) -> dict[str, np.ndarray]:
        """A copy of each weight and each running statistic, frozen or not, by the name of its initializer."""
        with self._lock:
            state = self._state
            found = state.read(WEIGHTS) | (state.read(STATISTICS) if STATISTICS in state.shapes else {})
        return {
            name: found[name] if name in found else self._source.values[name].copy() for name in self._source.parameters
        }

    def export(self, path: str | os.PathLike) -> None:
        """Writes the trained model for inference. Weights of over 2 GB go into a second file, ``<path>.data``.

        :raises shoal.Error: If it cannot be written. An earlier file then stays as it was.
        """
        path, values = Path(path), self.weights()

        def write() -> None:
            with replacing(path) as partial, contextlib.ExitStack() as stack:
                data = None
                if self._source.is_large():
                    beside = path.with_name(f"{path.name}.data")
                    data = (stack.enter_context(stack.enter_context(replacing(beside)).open("wb")), beside.name)
                partial.write_bytes(self._source.export(values, data))

        self._on_first_rank(write)

    def save(self, path: str | os.PathLike) -> None:
        """Writes a checkpoint, for :meth:`load`. Raises as :meth:`export` does."""
        with self._lock:
            state = self._state
            contents = {vector: state.read(vector) for vector in state.shapes}
            self._on_first_rank(lambda: Checkpoint(self.steps, self._seed, self._lr, contents).write(Path(path)))

    def save_compiled(self, path: str | os.PathLike) -> None:
        """Writes the step's code, for the argument ``compiled``. Raises as :meth:`export` does."""
        self._on_first_rank(lambda: saved.write(Path(path), self._build, self._devices))

    def load(self, path: str | os.PathLike) -> None:
        """Goes on from a checkpoint, which any number of any devices may have written.

        :raises shoal.Error: If it is damaged, or is of another model or kind of optimizer. Nothing is then changed.
        """
        with self._lock:
            state = self._state
            contents: Contents = {}  # the other ranks get the first one's

            def read() -> tuple[int, int, float]:
                nonlocal contents
                found = Checkpoint.read(Path(path), state.shapes)
                contents = found.contents
                return found.steps, found.seed, found.lr

            steps, seed, lr = self._on_first_rank(read)
            state.write(contents, steps)
            self._seed, self._lr = seed, lr

    def _on_first_rank(self, action: Callable[[], Any]) -> Any:
        """Under an mpiexec, one process does ``action``, and all get its result or its error."""
        outcome = None
        with self._lock:
            if self._ranks.ranks[0] == 0:
                try:
                    outcome = action()
                except Error as error:
                    outcome = error
            if isinstance(outcome := self._ranks.agreed(outcome), Error):
                raise outcome
        return outcome

    def _release(self) -> None:
        del self._state, self._batches  # they hold the ranks' memory
        self._ranks.close()


def _unpacked(path: str | os.PathLike, source: StepSource, builder: Builder) -> Build:
    if builder != Builder(builder.devices):
        raise InputError(f"'{path}' is compiled already. Leave out `precision`, `passes` and `recipe`.")
    build = saved.Saved.open(Path(path)).unpack(builder.devices)
    if build.interface.get("key") != source.key:
        raise InputError(
            f"'{path}' is no training step for this model, loss, kind of optimizer, shapes and choice of weights. "
            "Write one with Trainer.save_compiled."
        )
    return build


def _check_arguments(
    model: Any, optimizer: Any, ranks: Sequence[Device], precision: Any, shapes: Any, seed: Any
) -> None:
    if not loading.is_source(model):
        raise InputError(f"Cannot train a {type(model).__name__}. Give an ONNX model or its path.")
    if not isinstance(optimizer, SGD | Adam):
        raise InputError(f"`optimizer` must be a shoal.SGD(...) or a shoal.Adam(...), not {optimizer!r}.")
    if len({device.architecture() for device in ranks}) > 1:
        raise InputError(
            "Devices of different kinds round differently, so their weights would drift apart. Use one kind."
        )
    if precision not in (None, "tf32", "bf16"):
        raise InputError(
            f"Training has no precision {precision!r}. Use 'bf16', whose range holds small gradients, 'tf32' or None."
        )
    if shapes is not None and not isinstance(shapes, Mapping):
        raise InputError("`shapes` must be a dict by input name.")
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or seed < 0:
        raise InputError(f"`seed` must be an integer from 0, not {seed!r}.")
