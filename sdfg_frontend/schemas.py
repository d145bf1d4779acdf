"""Checks a node against ONNX's own description of its operator."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from libnodes import dtypes
from libnodes.errors import InputError
from sdfg_frontend.tensor import Tensor

_TYPE_STRINGS = {
    name: f"tensor({ir.DataType.from_numpy(np.dtype(dtypes.to_numpy(name))).name.lower()})" for name in dtypes.ALL
}


@functools.cache
def schema_of(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def check(node: ir.Node, inputs: Sequence[Tensor | None], opset: int) -> None:
    """Raises InputError unless the node's attributes, and the number and types of its inputs, are allowed."""
    schema = schema_of(node.domain, node.op_type, opset)
    if schema is None:
        return
    allowed = schema.attributes
    for name, attribute in node.attributes.items():
        if name not in allowed or int(allowed[name].type) != attribute.type:  # type: ignore[call-overload]
            raise InputError(f"in opset {opset} it has no attribute {name!r} of type {attribute.type.name.lower()}")
    if missing := [name for name, attribute in allowed.items() if attribute.required and name not in node.attributes]:
        raise InputError(f"it lacks the attribute {missing[0]!r}")
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise InputError(f"in opset {opset} it cannot have {len(inputs)} inputs")

    bound: dict[str, str] = {}
    for position, tensor in enumerate(inputs):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if tensor is None:
            if formal.option != onnx.defs.OpSchema.FormalParameterOption.Optional:
                raise InputError(f"it lacks the input {formal.name!r}")
        elif _TYPE_STRINGS[tensor.dtype] not in formal.types:
            raise InputError(f"in opset {opset} its input {formal.name!r} cannot be of type {tensor.dtype}")
        elif formal.is_homogeneous and bound.setdefault(formal.type_str, tensor.dtype) != tensor.dtype:
            raise InputError(f"its inputs must have one type, but are {bound[formal.type_str]} and {tensor.dtype}")
