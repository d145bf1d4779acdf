"""The object through which a compiled model is run."""

import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import dace
import numpy as np

from libnodes.errors import InputError
from sdfg_frontend.model import Port, Signature, ValuesNeededError
from shoal import _saved, _shapes
from shoal._arrays import as_array, gpu_of
from shoal._compiled_model import CompiledModel
from shoal._devices import Device
from shoal._stream import GpuTransfers, Transfers, stream
from transforms.sharding import Plan

#: Builds the model with some inputs fixed to values, and with some initializers turned back into inputs.
Builder = Callable[[Mapping[str, np.ndarray], frozenset[str]], CompiledModel]

_KEPT_BUILDS = 8


class Program:
    """A compiled model, as :func:`shoal.compile` gives it. Threads may share one; their calls take turns.

    It is a context manager that calls :meth:`close`.
    """

    def __init__(self, build: Builder, devices: Sequence[Device]) -> None:
        self._devices = list(devices)
        self._build: Builder | None = build
        self._lock = threading.RLock()
        self._builds: OrderedDict[tuple, CompiledModel] = OrderedDict()
        #: For each set of overridden initializers, the inputs, and the inputs and sizes that the code depends on.
        self._forms: dict[frozenset[str], tuple[Signature, frozenset[str]]] = {}
        self._shortcut: Callable[[Mapping[str, Any]], dict[str, Any] | None] | None = None
        self._signature = self._form(frozenset())[0]

    @property
    def inputs(self) -> dict[str, Port]:
        """The ``dtype`` and ``shape`` of each input that a call must give. Open sizes are SymPy symbols."""
        return dict(self._signature.inputs)

    @property
    def sdfg(self) -> dace.SDFG:
        """The graph after all passes, with its library nodes. Changing it does not change the program."""
        with self._lock:
            return self._latest().sdfg

    @property
    def plan(self) -> Plan | None:
        """What each rank holds, computes and sends. None on one device, and for a graph that the user has split."""
        with self._lock:
            return getattr(self._latest(), "plan", None)

    @property
    def bytes_sent(self) -> list[int]:
        """The bytes that each rank gave to messages and collectives in the last call."""
        with self._lock:
            return getattr(self._latest(), "bytes_sent", [0])

    def _latest(self) -> CompiledModel:
        self._builder()
        if not self._builds:
            raise InputError("This model's graph depends on the values of its inputs. Run the program first.")
        return next(reversed(self._builds.values()))

    def map(self, batches: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        """Gives what :meth:`run` gives for each of ``batches``, in order. Batches may differ in size.

        One thread reads a few batches ahead and another runs them, while the caller uses earlier results. On
        one GPU, the copies of NumPy arrays overlap the kernels too.
        """
        return stream(self.run, batches, self._transfers)

    @functools.cached_property
    def _transfers(self) -> Transfers:
        """Kept, since CuPy reuses memory only on the stream that allocated it."""
        gpu = self._devices[0].gpu if len(self._devices) == 1 else None
        return Transfers() if gpu is None else GpuTransfers(gpu, self.inputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Runs the model, and gives its outputs by their ONNX names once they are ready.

        :param inputs: An array for each input, by its ONNX name: NumPy, or anything with DLPack or
            ``__cuda_array_interface__``. One that is row-major and on the program's device is not copied.
        :return: New NumPy arrays, or CuPy arrays if an input was on a GPU.
        :raises shoal.Error: If a name, a shape or a type is wrong, or an index in the data is out of range.
        """
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InputError(
                f"The inputs must be a dict with the keys {list(self.inputs)}, not a {type(inputs).__name__}."
            )
        with self._lock:
            if self._shortcut and (results := self._shortcut(inputs)) is not None:
                return results
            self._shortcut = None
            self._builder()
            overridden = frozenset() if inputs.keys() == self._signature.inputs.keys() else self._check_names(inputs)
            signature, _ = self._form(overridden)
            arrays = {name: as_array(name, inputs[name], port.dtype) for name, port in signature.inputs.items()}
            while True:
                try:
                    chosen = _chosen(self._forms[overridden][1], signature, arrays)
                    build = self._variant(overridden, chosen)
                    results = build.run(arrays)
                    if not chosen and isinstance(build, CompiledModel):
                        self._shortcut = build.shortcut(inputs, arrays, results)
                    return results
                except ValuesNeededError as error:
                    self._forms[overridden] = (signature, self._forms[overridden][1] | error.names)

    def save(self, path: str | os.PathLike) -> None:
        """Writes the code, the weights and the plan into one file, for :func:`shoal.load`.

        :raises shoal.Error: If the file cannot be written, or the code depends on the values of inputs.
        """
        with self._lock:
            if names := self._forms[frozenset()][1]:
                raise ValuesNeededError(names)
            _saved.write(Path(path), self._variant(frozenset(), {}).folder, self._devices)

    def _check_names(self, inputs: Mapping[str, Any]) -> frozenset[str]:
        """Gives the names of the initializers that ``inputs`` overrides."""
        required, optional = self._signature.inputs, self._signature.defaults
        if unknown := [name for name in inputs if name not in required and name not in optional]:
            raise InputError(f"The model has no input {unknown[0]!r}. Its inputs are {list(required)}.")
        if missing := [name for name in required if name not in inputs]:
            raise InputError(f"The input {missing[0]!r} is missing. Give all of {list(required)}.")
        return frozenset(inputs) - required.keys()

    def _form(self, overridden: frozenset[str]) -> tuple[Signature, frozenset[str]]:
        if overridden not in self._forms:
            try:
                self._forms[overridden] = (self._variant(overridden, {}).signature, frozenset())
            except ValuesNeededError as error:
                if error.signature is None:
                    raise
                self._forms[overridden] = (error.signature, error.names)
        return self._forms[overridden]

    def _variant(self, overridden: frozenset[str], fixed: Mapping[str, Any]) -> CompiledModel:
        values = {name: np.array(a if gpu_of(a) is None else a.get()) for name, a in sorted(fixed.items())}
        key = (overridden, *((name, value.shape, value.tobytes()) for name, value in values.items()))
        if key not in self._builds:
            self._builds[key] = self._builder()(values, overridden)
            if len(self._builds) > _KEPT_BUILDS:
                self._builds.popitem(last=False)[1].close()
        self._builds.move_to_end(key)
        return self._builds[key]

    def _builder(self) -> Builder:
        if self._build is None:
            raise InputError("The program is closed. Compile it again; the cache makes that quick.")
        return self._build

    def close(self) -> None:
        """Frees the program's memory. Results that it has given stay valid."""
        with self._lock:
            self._build = self._shortcut = None
            while self._builds:
                self._builds.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _chosen(names: frozenset[str], signature: Signature, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the inputs and open sizes called ``names``."""
    if not names:
        return {}
    found = _shapes.open_sizes(signature, {name: array.shape for name, array in arrays.items()})
    return {name: arrays[name] if name in arrays else np.array(found[name]) for name in names}
