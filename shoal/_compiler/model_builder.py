"""Takes a model through import, passes and compiler, unless the cache has the outcome already."""

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from dace.transformation.pass_pipeline import Pass

from libnodes.build import cache
from libnodes.build.settings import dace_settings
from libnodes.errors import InputError
from sdfg_frontend import Model, import_onnx
from sdfg_frontend.importing import registry
from sdfg_frontend.importing.inputs import UNTIED
from sdfg_frontend.model import Port, Signature, ValuesNeededError
from sdfg_frontend.reading import loading
from shoal._compiler import identity, weights
from shoal._compiler.codegen import build
from shoal._compiler.pipeline import apply_passes, default_passes
from shoal._compiler.progress import Report
from shoal._runtime import compiled_model


@dataclass
class ModelBuilder:
    source: Path | bytes | Model
    gpu_architecture: str | None = None
    precision: str | None = None
    shapes: Mapping[str, Sequence[int | None]] | None = None
    passes: Callable[[list[Pass]], Sequence[Pass]] | None = None
    _fingerprint: str | None = None

    def folder(self, values: Mapping[str, np.ndarray], overridden: frozenset[str], report: Report) -> Path:
        """The cache folder of the model with these ``values`` and ``override`` of :func:`import_onnx`."""
        report("Reading the model")
        expansions, lowerings = identity.expansions(), registry.outside_lowerings()
        if self.passes is None and expansions is not None and not lowerings:
            key = self._key(
                self._source_digest(), expansions, self.precision, self.shapes, _digest(values), sorted(overridden)
            )
            prepare = lambda: self._transformed(values, overridden, report)  # noqa: E731
        else:  # the user's own code may have changed, so only its outcome can be the key
            model = self._transformed(values, overridden, report)
            code = build(model.sdfg, self.gpu_architecture, report)
            key, prepare = self._key(_model_digest(model), code.name), lambda: model

        def fill(folder: Path) -> None:
            model = prepare()
            code = build(model.sdfg, self.gpu_architecture, report)
            report("Storing the weights")
            compiled_model.store(folder, model, code)

        compilers = identity.compilers(self.gpu_architecture is not None)
        if compilers is None:  # a machine that only runs takes a build by any compiler
            for folder in filter(cache.is_whole, sorted((cache.root() / "models").glob(f"{key}-*"))):
                return folder
        return cache.entry("models", f"{key}-{compilers}", fill)

    def untied(self, dims: Collection[tuple[str, int]], inputs: Mapping[str, Port]) -> "ModelBuilder":
        """A builder for which ``dims``, each one of ``inputs`` and a place in its shape, get symbols of their own."""
        shapes: dict[str, Any] = dict(self.shapes or {})
        for name, dim in dims:
            shapes[name] = list(shapes.get(name) or [None] * len(inputs[name].shape))
            shapes[name][dim] = UNTIED
        return dataclasses.replace(self, shapes=shapes)

    def signature(self, overridden: frozenset[str]) -> Signature:
        """Imports the model, and builds nothing. If that needs values, the signature has only the inputs."""
        if isinstance(self.source, Model):
            return self.source.signature
        self._source_digest()
        try:
            return import_onnx(self.source, shapes=self.shapes, override=overridden).signature
        except ValuesNeededError as error:
            if error.signature is None:
                raise
            return error.signature

    def _key(self, *parts: Any) -> str:
        return cache.key(identity.environment(self.gpu_architecture), *parts)

    def _source_digest(self) -> str:
        if isinstance(self.source, Model):
            return _model_digest(self.source)
        found = loading.fingerprint(self.source)
        if self._fingerprint not in (None, found):
            raise InputError(f"These inputs need a new build, but {self.source!s} has changed. Compile it again.")
        self._fingerprint = found
        return found

    def _transformed(self, values: Mapping[str, np.ndarray], overridden: frozenset[str], report: Report) -> Model:
        with dace_settings(self.gpu_architecture):
            if isinstance(self.source, Model):
                signature = dataclasses.replace(self.source.signature, defaults=())  # those are constants by now
                model = Model(copy.deepcopy(self.source.sdfg), dict(self.source.weights), signature)
            else:
                report("Importing the model")
                model = import_onnx(self.source, shapes=self.shapes, values=values, override=overridden)
            weights.check(model.sdfg, model.weights)
            passes = default_passes(model.weights, self.gpu_architecture is not None, self.precision)
            apply_passes(passes if self.passes is None else self.passes(passes), model.sdfg, report)
        return model


def _digest(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(arrays.items()):
        array = np.asarray(value)
        digest.update(repr((name, array.dtype.str, array.dtype.name, array.shape)).encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _model_digest(model: Model) -> str:
    return cache.key(identity.graph(model.sdfg), _digest(model.weights), model.signature.to_json())
