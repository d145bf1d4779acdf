"""A model's initializers as training sees them: which are weights, which are statistics, and the way back to ONNX."""

import fnmatch
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from libnodes.errors import InputError
from libnodes.formulas import dtypes
from sdfg_frontend.importing.walker import check_operators
from sdfg_frontend.reading import limits, loading

#: Where PyTorch's newer exporter says what an initializer was.
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_NO_GRADIENT = onnx.defs.OpSchema.DifferentiationCategory.NonDifferentiable
#: An initializer with larger numbers is a mask.
_LARGEST_WEIGHT = 1e30
#: Protobuf holds 2 GiB, some of which the graph needs.
_LARGEST_INLINE = 2_000_000_000


class Trainable:
    """A loaded model. ``weights`` and ``statistics`` name the initializers that a step changes."""

    def __init__(self, source: loading.Source, trainable: Collection[str] | None, frozen: Collection[str]) -> None:
        self._source = source
        self.model = self.load()
        values, self._is_marked = self.model.graph.initializers, _is_marked(self.model)
        self.values = {name: loading.to_numpy(v.const_value) for name, v in values.items() if v.const_value is not None}
        floats = [name for name, value in self.values.items() if value.dtype.name in dtypes.FLOATS and value.size]
        excluded = _matching(frozen, floats, "frozen")
        pairs = [[value.name for value in node.inputs[3:5] if value] for node in self._nodes("BatchNormalization")]
        live = [pair for pair in pairs if not excluded.intersection(pair) and set(pair) <= set(floats)]
        self.statistics = list(dict.fromkeys(str(name) for pair in live for name in pair))
        for name in self.statistics:
            _check_own(values[name])
        learned, stored = set(filter(self._looks_learned, floats)), {name for pair in pairs for name in pair}
        chosen = learned if trainable is None else _matching(trainable, floats, "trainable")
        self.weights = [name for name in floats if name in chosen and name not in excluded and name not in stored]
        #: All weights and statistics, also those that stay as they are.
        self.parameters = list(filter((learned | chosen | stored | excluded).__contains__, floats))
        if self._is_marked and (merged := next(filter(self._looks_merged, self.weights), None)):
            warnings.warn(
                f"Several nodes read the weight {merged!r}, and will go on sharing it. {_MERGED}", stacklevel=3
            )

    def load(self) -> ir.Model:
        """The model anew, for a caller that changes it."""
        model = loading.load(self._source)
        limits.check_graph(model)
        check_operators(model)
        if any(node.op_type == "BatchNormalization" for function in model.functions.values() for node in function):
            InlinePass()(model)
        if model.producer_name == "pytorch" and not _is_marked(model):
            _untie(model.graph)
        return model

    def _nodes(self, op_type: str) -> Iterator[ir.Node]:
        graphs: list[ir.Graph | ir.Function] = [self.model.graph, *self.model.functions.values()]
        return (node for graph in graphs for node in graph.all_nodes() if (node.domain, node.op_type) == ("", op_type))

    def _looks_learned(self, name: str) -> bool:
        value, array = self.model.graph.initializers[name], self.values[name]
        if _KIND in value.metadata_props:
            return value.metadata_props[_KIND] == "PARAMETER"
        is_number = array.size == 1 if self._is_marked else array.ndim == 0
        opset = self.model.opset_imports.get("", 0)
        is_setting = all(_is_setting(node, position, opset) for node, position in value.uses())
        return not (is_number or is_setting or max(float(array.max()), -float(array.min())) > _LARGEST_WEIGHT)

    def _looks_merged(self, name: str) -> bool:
        return (
            len(self.model.graph.initializers[name].uses()) > 1 and self.values[name].min() == self.values[name].max()
        )

    def describe(self, origin: str) -> str:
        """The node that was called ``origin`` at import, with its operator."""
        kinds = {node.name or str(node.outputs[0].name): node.op_type for node in self.model.graph.all_nodes()}
        name = max((name for name in kinds if f"{origin}/".startswith(f"{name}/")), key=len, default=None)
        return f"Node {origin!r}" + ("" if name is None else f" ({kinds[name]})")

    def is_large(self) -> bool:
        return sum(value.nbytes for value in self.values.values()) > _LARGEST_INLINE

    def export(self, values: Mapping[str, np.ndarray], data: tuple[BinaryIO, str] | None = None) -> bytes:
        """The model for inference, with these initializers. ``data`` is an open file for them all, and its name."""
        model = self.model
        for name in filter(self.values.__contains__, model.graph.initializers):
            array = values.get(name, self.values[name])
            tensor: ir.TensorProtocol = ir.Tensor(np.asarray(array, self.values[name].dtype), name=name)
            if data is not None and array.ndim and array.dtype.name in dtypes.FLOATS:
                file, location = data
                file.write(bytes(-file.tell() % 4096))  # so that runtimes can map it
                offset, shape = file.tell(), ir.Shape(array.shape)
                tensor = ir.ExternalTensor(
                    location, offset, file.write(tensor.tobytes()), tensor.dtype, shape=shape, name=name
                )
            model.graph.initializers[name].const_value = tensor
        graphs: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
        for node in (node for graph in graphs for node in graph.all_nodes() if node.domain == ""):
            for_inference(node)
        for name, value in list(model.graph.initializers.items()):
            if not (value.uses() or value.is_graph_input() or value.is_graph_output()):
                del model.graph.initializers[name]
        return ir.to_proto(model).SerializeToString()


_MERGED = (
    "PyTorch's exporter merges initializers that are equal, as those of new layers are, "
    "unless it is given optimize=False."
)


def _is_marked(model: ir.Model) -> bool:
    return any(_KIND in value.metadata_props for value in model.graph.initializers.values())


def _matching(patterns: Collection[str], names: list[str], argument: str) -> set[str]:
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, str(pattern))]
        if not matches:
            raise InputError(
                f"`{argument}` has {pattern!r}, which matches no initializer of floats. Those are {names}."
            )
        found.update(matches)
    return found


def _is_setting(node: ir.Node, position: int, opset: int) -> bool:
    """Whether ONNX says that the input has no gradient, as a bound of Clip or the scales of Resize have none."""
    if node.domain or not onnx.defs.has(node.op_type, opset, ""):
        return False
    formal = onnx.defs.get_schema(node.op_type, opset).inputs[position : position + 1]
    return any(one.differentiation_category == _NO_GRADIENT for one in formal) or (
        node.op_type in ("Upsample", "Resize") and position > 0
    )


def _check_own(statistic: ir.Value) -> None:
    roles = {(node.op_type, position, *node.inputs[1:3]) for node, position in statistic.uses()}
    if len(roles) > 1:
        raise InputError(
            f"The running statistic {statistic.name!r} of a BatchNormalization is also used as something else. "
            f"Give each its own initializers. {_MERGED}"
        )


def _untie(graph: ir.Graph) -> None:
    """PyTorch's older exporter writes all but one of equal initializers as an Identity of that one."""
    for node in list(graph):
        source, (target, *_) = node.inputs[0] if node.op_type == "Identity" else None, node.outputs
        if source is not None and source.is_initializer() and source.const_value and not target.is_graph_output():
            tensor = ir.Tensor(loading.to_numpy(source.const_value), name=target.name)
            own = ir.Value(name=target.name, shape=source.shape, type=source.type, const_value=tensor)
            ir.convenience.replace_all_uses_with(target, own)
            graph.remove(node, safe=True)
            graph.register_initializer(own)


def for_inference(node: ir.Node) -> None:
    if node.op_type == "BatchNormalization" and not any(v.uses() or v.is_graph_output() for v in node.outputs[1:]):
        node.attributes.pop("training_mode", None)
        node.resize_outputs(1)
    if node.op_type == "Dropout" and len(node.inputs) == 3 and not (node.inputs[2] and node.inputs[2].is_graph_input()):
        node.resize_inputs(2)
