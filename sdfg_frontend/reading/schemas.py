"""ONNX's own description of each operator: what it allows, and the function as which it is defined."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from libnodes.errors import InputError
from libnodes.formulas import dtypes
from sdfg_frontend.importing.tensor import Tensor, Value

_TYPE_STRINGS = {
    name: f"tensor({ir.DataType.from_numpy(np.dtype(dtypes.to_numpy(name))).name.lower()})" for name in dtypes.ALL
}


@functools.cache
def schema_of(domain: str, op_type: str, opset: int) -> Any:
    """An ``OpSchema``, or None. Its type stub lacks what concerns functions."""
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def check(node: ir.Node, inputs: Sequence[Value], attributes: Mapping[str, ir.Attr], opset: int) -> None:
    """Raises InputError unless the node's attributes, and the number and types of its inputs, are allowed."""
    schema = schema_of(node.domain, node.op_type, opset)
    if schema is None:
        return
    allowed = schema.attributes
    for name, attribute in attributes.items():
        if name not in allowed or int(allowed[name].type) != attribute.type:
            raise InputError(f"in opset {opset} it has no attribute {name!r} of type {attribute.type.name.lower()}")
    if missing := [name for name, attribute in allowed.items() if attribute.required and name not in attributes]:
        raise InputError(f"it lacks the attribute {missing[0]!r}")
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise InputError(f"in opset {opset} it cannot have {len(inputs)} inputs")

    bound: dict[str, str] = {}
    for position, tensor in enumerate(inputs):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if tensor is None:
            may_be_empty = any(name.startswith("optional") for name in formal.types)
            if formal.option != onnx.defs.OpSchema.FormalParameterOption.Optional and not may_be_empty:
                raise InputError(f"it lacks the input {formal.name!r}")
        elif not isinstance(tensor, Tensor):
            if not any("seq(" in name for name in formal.types):
                raise InputError(f"its input {formal.name!r} cannot be a sequence")
        elif not {(own := _type_string(tensor)), f"optional({own})"} & formal.types:
            raise InputError(f"in opset {opset} its input {formal.name!r} cannot be of type {tensor.dtype}")
        elif formal.is_homogeneous and bound.setdefault(formal.type_str, tensor.dtype) != tensor.dtype:
            raise InputError(f"its inputs must have one type, but are {bound[formal.type_str]} and {tensor.dtype}")


def _type_string(tensor: Tensor) -> str:
    return f"tensor({ir.DataType(tensor.float8).name.lower()})" if tensor.float8 else _TYPE_STRINGS[tensor.dtype]


def function_of(
    node: ir.Node, inputs: Sequence[Value], attributes: Mapping[str, ir.Attr], opset: int
) -> ir.Function | None:
    """The function as which ONNX defines the node's operator, with the operator's defaults, if there is one."""
    schema = schema_of(node.domain, node.op_type, opset)
    if schema is None:
        return None
    defaults = [
        ir.serde.deserialize_attribute(a.default_value) for a in schema.attributes.values() if a.default_value.type
    ]
    proto = onnx.FunctionProto()
    if versions := [v for v in schema.context_dependent_function_opset_versions if v <= opset]:
        call = onnx.helper.make_node(
            node.op_type,
            ["" if value is None else f"x{n}" for n, value in enumerate(inputs)],
            [f"y{n}" if value.name else "" for n, value in enumerate(node.outputs)],
            domain=node.domain,
        )
        call.attribute.extend(map(ir.serde.serialize_attribute, attributes.values()))
        types = [_type_of(value).SerializeToString() for value in inputs]
        try:
            proto.ParseFromString(
                schema.get_context_dependent_function_with_opset_version(max(versions), call.SerializeToString(), types)
            )
        except (RuntimeError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise InputError(str(error)) from None
    elif versions := [v for v in schema.function_opset_versions if v <= opset]:
        proto.ParseFromString(schema.get_function_with_opset_version(max(versions)))
    if not proto.node:
        return None
    # A body made for this node may lack the outputs that the node leaves out. As inputs, they are left out too.
    made = {*proto.input, *(name for inner in proto.node for name in inner.output)}
    proto.input.extend(name for name in proto.output if name not in made)
    function = ir.serde.deserialize_function(proto)
    function.attributes.update({attribute.name: attribute for attribute in defaults})
    return function


def is_function(domain: str, op_type: str, opset: int) -> bool:
    schema = schema_of(domain, op_type, opset)
    return schema is not None and any(
        version <= opset
        for version in (*schema.function_opset_versions, *schema.context_dependent_function_opset_versions)
    )


def _type_of(value: Value) -> onnx.TypeProto:
    if not isinstance(value, Tensor):
        return onnx.TypeProto()
    shape = [extent if isinstance(extent, int) else None for extent in value.shape]
    return onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(dtypes.to_numpy(value.dtype)), shape)
