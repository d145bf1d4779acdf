"""Imports a model for training: its weights stay arguments, and its only results are the loss and new statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from libnodes import expression
from libnodes.build.settings import dace_settings
from libnodes.errors import InputError
from libnodes.expression import Expr, cast, equal, select
from libnodes.formulas import dtypes, sizes
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.importer import Importer
from sdfg_frontend.importing.inputs import NO_NAME
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.model import Model, Port, ValuesNeededError
from sdfg_frontend.operators.arithmetic import converted
from sdfg_frontend.operators.normalization import softmax
from sdfg_frontend.training.trainable import Trainable, for_inference

#: The label that counts for nothing, as in PyTorch.
_IGNORED = -100


@dataclass
class Loss:
    """``model`` has no outputs. Its SDFG writes ``array``, and for each statistic the vector that ``updates`` names."""

    model: Model
    array: str
    labels: Port | None
    #: The SDFG's argument for each weight and statistic.
    arguments: dict[str, str]
    updates: dict[str, str]
    #: The shape of the output that the loss is taken of.
    shape: sizes.Shape


def _mean(g: Builder, x: Tensor) -> Tensor:
    return g.compute([], lambda: g.reduce("add", x.shape, lambda *at: x[at]) / x.size)


def _labels(g: Builder, shape: Sequence[sizes.Size], dtype: str) -> Tensor:
    labels = g.new_tensor("labels", shape, dtype)
    g.declare(labels).transient = False
    return labels


def _cross_entropy(g: Builder, logits: Tensor) -> tuple[Tensor, Tensor]:
    g.require(
        logits.rank > 1, f"cross entropy needs logits for a batch, but the output has the shape {list(logits.shape)}"
    )
    dim = 1 if logits.rank > 3 else logits.rank - 1
    labels = _labels(g, [*logits.shape[:dim], *logits.shape[dim + 1 :]], "int64")
    chances, classes = softmax(g, logits, dim, logarithm=True), logits.shape[dim]

    def surprise(*at: Expr) -> Expr:
        label, message = labels[at], f"a label is neither {_IGNORED} nor from 0 to below {classes}"
        value = g.check(expression.within(label, 0, classes), -chances[(*at[:dim], label, *at[dim:])], message)
        return select(equal(label, _IGNORED), 0, value)

    def counts(*at: Expr) -> Expr:
        return cast(~equal(labels[at], _IGNORED), logits.dtype)

    return g.compute(
        [], lambda: g.reduce("add", labels.shape, surprise) / g.reduce("add", labels.shape, counts)
    ), labels


def _mean_squared_error(g: Builder, y: Tensor) -> tuple[Tensor, Tensor]:
    labels = _labels(g, y.shape, y.dtype)
    return _mean(g, g.elementwise(lambda a, b: (a - b) * (a - b), y, labels)), labels


_LOSSES = {"cross_entropy": _cross_entropy, "mse": _mean_squared_error, "mean_squared_error": _mean_squared_error}


def import_loss(
    source: Trainable, loss: str, dtype: str, shapes: Mapping[str, Sequence[int | None]], open_batch: bool
) -> Loss:
    """``dtype`` is that of the new statistics. ``open_batch`` readies the inputs to be shared among ranks."""
    model = source.load()
    outputs = {str(value.name): value for value in model.graph.outputs}
    if not isinstance(loss, str) or (loss not in _LOSSES and loss not in outputs):
        raise InputError(
            f"There is no loss {loss!r}. Use 'cross_entropy', 'mse', or one of the outputs {list(outputs)}."
        )
    if open_batch:
        _name_batch([value for value in model.graph.inputs if value.const_value is None])
    for node in model.graph.all_nodes():
        if node.op_type == "Dropout":  # or every step would drop the same elements
            node.attributes.pop("seed", None)
        elif node.op_type == "BatchNormalization" and all(v and v.is_initializer() for v in node.inputs[3:]):
            for_inference(node)  # whether its statistics are frozen decides, not how it was exported

    with dace_settings():
        importer = Importer(model)
        g, arguments = importer.builder, {}
        g.is_training = True
        for name in (*source.weights, *source.statistics):
            tensor = g.new_tensor(name, source.values[name].shape, source.values[name].dtype.name)
            g.declare(tensor).transient = False
            importer.scope.values[model.graph.initializers[name]] = arguments[name] = tensor
        g.statistics = {arguments[name]: arguments[name] for name in source.statistics}
        try:
            inputs = importer.lower(shapes, {}, ())
        except ValuesNeededError as error:
            names = ", ".join(map(repr, sorted(error.names)))
            raise InputError(
                f"The model's structure depends on {names}. Make it a constant, or give `shapes`."
            ) from None
        g.name, g.where = "loss", "The loss"
        y = importer.scope.value(outputs.get(loss) or model.graph.outputs[0])
        if not isinstance(y, Tensor) or y.dtype not in dtypes.FLOATS:
            raise InputError("The output that the loss is taken of must be a tensor of floats. Put that one first.")
        y = converted(g, y, dtypes.widened(y.dtype))
        value, labels = (_mean(g, y), None) if loss in outputs else _LOSSES[loss](g, y)

        def result(x: Tensor, wanted: str) -> str:
            vector = g.new_tensor(g.name, [x.size], wanted)
            g.declare(vector).transient = False
            return g.copy(converted(g, g.reshape(x, [x.size]), wanted), vector).array

        array = result(value, value.dtype)
        updates = {name: result(g.statistics[arguments[name]], dtype) for name in source.statistics}
        imported = importer.finish(inputs, {})
    if imported.signature.reports or imported.signature.capacities:
        raise InputError(
            "Some of this model's sizes depend on its data, which training cannot follow. Fix those sizes."
        )
    used = {name: tensor.array for name, tensor in arguments.items() if tensor.array in g.sdfg.arrays}
    port = None if labels is None else Port(labels.array, labels.dtype, labels.shape)
    return Loss(imported, array, port, used, updates, y.shape)


def _name_batch(inputs: list[ir.Value]) -> None:
    """First dimensions that have no name are one batch. So are fixed ones, if no dimension is open."""
    shapes = [(value, list(value.shape)) for value in inputs if value.shape]
    has_open = any(not isinstance(dim, int) for _, dims in shapes for dim in dims)
    fixed = shapes[0][1][0] if shapes and not has_open else None
    for value, (first, *others) in shapes:
        if first == fixed if isinstance(first, int) else first.value in NO_NAME:
            value.shape = ir.Shape(["batch", *others])
