"""Shoal as an ONNX backend: this module has the functions of ``onnx.backend.base.Backend``."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx.backend import base

import shoal
from libnodes.errors import Error, InputError
from sdfg_frontend import import_onnx
from sdfg_frontend.model import ValuesNeededError
from shoal import _devices
from shoal._runtime.arrays import shared
from shoal._runtime.program import Program

__all__ = ["Backend", "PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(base.BackendRep):
    """What :func:`prepare` gives. ``program`` is the :class:`shoal.Program` behind it."""

    def __init__(self, program: Program, outputs: Sequence[str]) -> None:
        self.program, self._outputs = program, list(outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes the inputs by name, in order, or a single one as it is. Gives the outputs in order and by name."""
        if not isinstance(inputs, Mapping):
            names, given = list(self.program.inputs), inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(names):
                raise InputError(f"The model takes the {len(names)} inputs {names}, but got {len(given)}.")
            inputs = dict(zip(names, given, strict=True))
        results = self.program.run(inputs)
        return base.namedtupledict("Outputs", self._outputs)(*(results[name] for name in self._outputs))


class Backend(base.Backend):
    """Devices are ``"CPU"``, ``"CUDA"`` or ``"CUDA:1"``. Keyword arguments are those of :func:`shoal.compile`."""

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the model imports, as far as that can be told without the values of its inputs."""
        try:
            import_onnx(model, shapes=kwargs.get("shapes"))
        except Error as error:
            return isinstance(error, ValuesNeededError) and cls.supports_device(device)
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        # ONNX's test runner passes its tolerances on.
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        program = shoal.compile(model, devices=device.lower(), **options)
        return PreparedModel(program, [output.name for output in model.graph.output])

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """``inputs`` are in the node's order, without those left out. ``opset_version`` defaults to the newest."""
        names = list(filter(None, node.input))
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise InputError(f"The node takes the {len(names)} inputs {names}, but got {len(inputs)}.")
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        arrays = {name: shared(name, value) for name, value in given.items()}
        helper = onnx.helper
        graph = helper.make_graph(
            [node],
            "node",
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
                for n, a in arrays.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            (found,) = _devices.parse_devices(device.lower())
            found.architecture()
        except Error:
            return False
        return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
