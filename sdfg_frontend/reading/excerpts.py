"""Cuts a run of nodes out of a model, as a model of its own."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from libnodes.formulas import dtypes
from sdfg_frontend.reading import loading


def whole(source: loading.Source) -> onnx.ModelProto:
    """A copy of the model, with its external data in it."""
    loading.load(source)  # checks the graph, and where its data lies
    model = onnx.ModelProto()
    model.CopyFrom(loading.parse(source))
    if not isinstance(source, bytes | onnx.ModelProto):
        # ONNX's own loader refuses links, and so all of Hugging Face's cache.
        for tensor in filter(onnx.external_data_helper.uses_external_data, _tensors([model.graph], model.functions)):
            value = loading.to_numpy(ir.serde.deserialize_tensor(tensor, Path(source).absolute().parent))
            tensor.CopyFrom(onnx.numpy_helper.from_array(value, tensor.name))
    return model


def _tensors(
    graphs: Sequence[onnx.GraphProto], functions: Sequence[onnx.FunctionProto] = ()
) -> Iterator[onnx.TensorProto]:
    yield from (tensor for graph in graphs for tensor in graph.initializer)
    bodies: list[onnx.GraphProto | onnx.FunctionProto] = [*graphs, *functions]
    for attribute in (attribute for body in bodies for node in body.node for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors, *_tensors([attribute.g, *attribute.graphs]))


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """Includes what the node's subgraphs take from around them."""
    yield from filter(None, node.input)
    for graph in (graph for attribute in node.attribute for graph in (attribute.g, *attribute.graphs)):
        yield from (name for inner in graph.node for name in _reads(inner))
        yield from (output.name for output in graph.output)


def excerpt(
    model: onnx.ModelProto, first: int, stop: int, values: Mapping[str, object]
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The nodes from ``first`` to before ``stop``, and their inputs. ``values`` holds each tensor of one run.

    The outputs are the tensors that the rest of the model needs from those nodes.
    """
    graph = model.graph
    nodes = graph.node[first:stop]
    tensors = {n: v for n, v in values.items() if isinstance(v, np.ndarray) and v.dtype.name in dtypes.ALL}
    read = dict.fromkeys(name for node in nodes for name in _reads(node))
    later = {*(name for node in graph.node[stop:] for name in _reads(node)), *(output.name for output in graph.output)}
    made = [name for node in nodes for name in node.output]
    weights = [tensor for tensor in graph.initializer if tensor.name in read]
    constants = [n for n in graph.node[:first] if n.op_type == "Constant" and n.output[0] in read]
    own = {*made, *(tensor.name for tensor in weights), *(node.output[0] for node in constants)}
    inputs = {name: tensors[name] for name in read if name in tensors and name not in own}

    def declared(name: str) -> onnx.ValueInfoProto:
        kind = onnx.helper.np_dtype_to_tensor_dtype(tensors[name].dtype)
        # An input of the whole model keeps its open sizes, as they may be what goes wrong.
        return next(
            (v for v in graph.input if v.name == name),
            onnx.helper.make_tensor_value_info(name, kind, tensors[name].shape),
        )

    outputs = [declared(name) for name in made if name in later and name in tensors]
    part = onnx.helper.make_graph([*constants, *nodes], "excerpt", list(map(declared, inputs)), outputs, weights)
    options = {
        "opset_imports": model.opset_import,
        "functions": model.functions,
        "ir_version": max(model.ir_version, 4),
    }
    return onnx.helper.make_model(part, **options), inputs
