"""Walks an ONNX graph and calls each node's lowering."""

import inspect
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import dace
import numpy as np
import onnx
import onnx_ir as ir

from libnodes import Compute
from libnodes.errors import InputError
from libnodes.operator import is_constant
from libnodes.settings import dace_settings
from sdfg_frontend import loading, operators, registry, schemas  # noqa: F401  (importing registers the lowerings)
from sdfg_frontend.builder import Builder
from sdfg_frontend.inputs import declared_types
from sdfg_frontend.model import Model, Port, Signature, ValuesNeededError
from sdfg_frontend.tensor import Tensor


def import_onnx(
    source: loading.Source,
    *,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    values: Mapping[str, Any] | None = None,
    override: Collection[str] = (),
) -> Model:
    """Lowers an ONNX model to an SDFG of library nodes, in one state.

    :param source: A path, the bytes of a model, or an ``onnx.ModelProto``.
    :param shapes: Fixes the open dimensions of inputs. Those that stay open become symbols.
    :param values: Turns inputs into constants.
    :param override: Inputs that have an initializer, but are to stay inputs. The others become constants.
    :raises shoal.Error: If the model is damaged or invalid, or uses operators or types that Shoal lacks.
    """
    model = loading.load(source)
    _check_operators(model)
    with dace_settings():
        return _Importer(model).run(shapes or {}, values or {}, override)


def _check_operators(model: ir.Model) -> None:
    opsets, newest = model.opset_imports, onnx.defs.onnx_opset_version()
    if opsets.get("", 0) > newest:
        raise InputError(
            f"The model uses opset {opsets['']}, and this onnx package knows up to {newest}. Upgrade onnx."
        )
    missing = Counter(
        f"{node.domain}{'.' * bool(node.domain)}{node.op_type} (opset {opsets.get(node.domain, 'not declared')})"
        for node in model.graph.all_nodes()
        if registry.find(node.domain, node.op_type, opsets.get(node.domain, 0)) is None
    )
    if missing:
        listed = "".join(f"\n  {name}: {count} node{'s' * (count > 1)}" for name, count in sorted(missing.items()))
        raise InputError(
            f"Shoal does not support these operators of the model:{listed}\n"
            "Export the model without them. docs/operators.md lists the supported ones."
        )


class _Importer:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.builder = Builder(dace.SDFG("model"))
        self.tensors: dict[ir.Value, Tensor] = {}

    def run(self, shapes: Mapping[str, Any], values: Mapping[str, Any], override: Collection[str]) -> Model:
        graph, builder = self.model.graph, self.builder
        if unknown := sorted({*values, *override} - {value.name for value in graph.inputs}):
            raise InputError(f"{unknown[0]!r} is not an input. The inputs are {[v.name for v in graph.inputs]}.")
        given = {*values, *override}
        fed = [value for value in graph.inputs if value.const_value is None or value.name in given]
        defaults = tuple(str(value.name) for value in graph.inputs if value.const_value is not None)
        inputs = self._add_inputs(fed, shapes, values)
        try:
            for node in graph:
                self._lower(node)
        except ValuesNeededError as error:
            raise ValuesNeededError(error.names, Signature(inputs, {}, (), defaults)) from None
        outputs = {str(value.name): self._add_output(value) for value in dict.fromkeys(graph.outputs)}

        used = {node.data for node in builder.state.data_nodes()} | {
            p.array for p in (*inputs.values(), *outputs.values())
        }
        for name in set(builder.sdfg.arrays) - used:
            builder.sdfg.remove_data(name, validate=False)
        arrays = {str(value.name): tensor.array for value, tensor in self.tensors.items() if tensor.array in used}
        signature = Signature(inputs, outputs, tuple(builder.requirements.values()), defaults)
        return Model(builder.sdfg, builder.weights, signature, arrays)

    def _add_inputs(self, fed: list[ir.Value], shapes: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Port]:
        ports = {}
        types = declared_types(fed, {**shapes, **{name: np.shape(value) for name, value in values.items()}})
        for value, (name, (shape, dtype)) in zip(fed, types.items(), strict=False):
            if name in values:
                self.tensors[value] = self.builder.constant(values[name], dtype, name)
            else:
                tensor = self.tensors[value] = self.builder.new_tensor(name, shape, dtype, transient=False)
                tensor.input_name = name
                ports[name] = Port(tensor.array, dtype, shape)
        return ports

    def _tensor(self, value: ir.Value) -> Tensor:
        if value not in self.tensors:
            if value.const_value is None:
                raise InputError(f"nothing in the model gives the tensor {value.name!r}")
            self.tensors[value] = self.builder.constant(loading.to_numpy(value.const_value), name=str(value.name))
        return self.tensors[value]

    def _lower(self, node: ir.Node) -> None:
        builder = self.builder
        builder.name = node.name or next((value.name for value in node.outputs if value.name), "")
        builder.where = f"Node {builder.name!r} ({node.op_type})"
        builder.opset = self.model.opset_imports[node.domain]
        builder.wanted = [bool(value.uses() or value.is_graph_output()) for value in node.outputs]
        function = registry.find(node.domain, node.op_type, builder.opset)
        assert function is not None
        try:
            inputs = [self._tensor(value) if value is not None and value.name else None for value in node.inputs]
            schemas.check(node, inputs, builder.opset)
            attributes = {name: _attribute(attribute) for name, attribute in node.attributes.items()}
            try:
                inspect.signature(function).bind(builder, *inputs, **attributes)
            except TypeError as error:
                raise InputError(f"Shoal does not support this form of it: {error}") from None
            results = function(builder, *inputs, **attributes)
            results = results if isinstance(results, tuple | list) else (results,)
            for position, value in enumerate(node.outputs):
                if position < len(results) and results[position] is not None:
                    self.tensors[value] = results[position]
                elif builder.wanted[position]:
                    raise InputError(f"Shoal does not support its output {value.name!r}")
        except ValuesNeededError:
            raise
        except InputError as error:
            raise InputError(f"{builder.where}: {str(error).rstrip('.')}.") from None
        except (ValueError, IndexError, ArithmeticError) as error:
            raise InputError(
                f"{builder.where} has operands or attributes that do not fit together: {error}."
            ) from error

    def _add_output(self, value: ir.Value) -> Port:
        builder = self.builder
        builder.name = str(value.name)
        try:
            tensor = self._tensor(value)
        except InputError as error:
            raise InputError(f"The model is damaged: {error}. Export it again.") from None
        desc = builder.sdfg.arrays[tensor.array]
        if desc.transient and not is_constant(desc):
            desc.transient = False
        else:  # an input, a constant or another output: the caller gets a copy
            source, tensor = tensor, builder.new_tensor(builder.name, tensor.shape, tensor.dtype, transient=False)
            if tensor.size != 0:
                builder.write(Compute.copy_of(max(tensor.rank, 1), tensor.dtype, builder.name), {"_x": source}, tensor)
        return Port(tensor.array, tensor.dtype, tensor.shape)


def _attribute(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        return loading.to_numpy(attribute.value)
    return attribute.value
