"""What a model's file says of itself, whether or not Shoal can import it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx

from sdfg_frontend.reading import loading

_RANDOM = ("RandomUniform", "RandomNormal", "Bernoulli", "Multinomial")
_ROUNDING = ("QuantizeLinear", "DynamicQuantize", "QLinear", "QGemm", "QAttention")


@dataclass(frozen=True)
class Survey:
    """Types and shapes are text. Operators outside ONNX's own domain have theirs in front."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    operators: dict[str, int]
    #: The first node that draws random numbers.
    random_node: str | None
    #: Whether values are rounded to a few bits while it runs, or a runtime is allowed to do so.
    quantizes_activations: bool


def survey(source: loading.Source) -> Survey:
    model = loading.parse(source)
    nodes = list(_nested(node for body in (model.graph.node, *(f.node for f in model.functions)) for node in body))
    weights = {tensor.name for tensor in model.graph.initializer}
    random = (node for node in nodes if node.op_type.startswith(_RANDOM))
    return Survey(
        {value.name: _type(value.type) for value in model.graph.input if value.name not in weights},
        {value.name: _type(value.type) for value in model.graph.output},
        dict(Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes).most_common()),
        next((f"{node.name or ''.join(node.output)} ({node.op_type})" for node in random), None),
        any(_rounds(node) and not weights.issuperset(node.input[:1]) for node in nodes),
    )


def _nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        yield from _nested(n for attribute in node.attribute for g in (attribute.g, *attribute.graphs) for n in g.node)


def _rounds(node: onnx.NodeProto) -> bool:
    return node.op_type.startswith(_ROUNDING) or any(a.name == "accuracy_level" and a.i == 4 for a in node.attribute)


def _type(kind: onnx.TypeProto) -> str:
    if (case := kind.WhichOneof("value")) != "tensor_type":
        return str(case or "unknown").removesuffix("_type")
    names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
    name = names.get(kind.tensor_type.elem_type, "unknown")
    dims = (
        dim.dim_param or (str(dim.dim_value) if dim.HasField("dim_value") else "?")
        for dim in kind.tensor_type.shape.dim
    )
    return f"{ {'float': 'float32', 'double': 'float64'}.get(name, name) }[{', '.join(dims)}]"
