"""What is wrong with the data is a clear error, after which the program still works."""

import numpy as np
import pytest

import shoal
from sdfg_frontend import import_onnx
from tests.models import parse
from tests.sdfg_frontend.batches import Batch
from tests.sdfg_frontend.cases import Case, Constant, assert_same, floats, node, normal, oracle

X, FAR = normal(3, 4), 2**62
OUT_OF_RANGE = "an index is out of range"


def with_data(body, **weights):
    """A model whose sizes come from the sum of ``x1``, which is too large to specialize on."""
    start = "total = ReduceSum(x1)  size = Reshape(total, one)"
    model = parse(f"(float[3,4] x0, int64[1,n] x1) => (y) {{ {start} {body} }}", one=[1], **weights)
    return Case(model, {"x0": X, "x1": np.array([[1, 1]])})


def faults():
    """Cases that run, each with the operand to spoil, the spoilt values, and what the error must say."""
    image, cache, one = normal(1, 1, 4, 4), normal(1, 4, 2), np.array([1])
    lstm = [normal(2, 1, 3), Constant(normal(1, 4, 3)), Constant(normal(1, 4, 1)), None, np.int32([2])]
    rotary = [image[:, :, :1], X[:, :2], X[:, 2:], one[None]]
    reshaping = with_data("s = Concat <axis = 0> (size, rest)  y = Reshape(x0, s)", rest=[6])
    return [
        (node("Gather", X, one), 1, ([3], [-4], [FAR], [-(2**63)]), "dimension 0, which has the size 3"),
        (node("GatherElements", X, one[None], axis=1), 1, ([[4]], [[-5]]), OUT_OF_RANGE),
        (node("GatherND", X, np.array([1, 1])), 1, ([0, 4], [-4, 0], [FAR, FAR]), OUT_OF_RANGE),
        (node("ScatterElements", X, one[None], floats([[1]])), 1, ([[3]], [[-FAR]]), OUT_OF_RANGE),
        (node("ScatterND", X, one[None], normal(1, 4)), 1, ([[3]], [[FAR]]), OUT_OF_RANGE),
        (node("MaxUnpool", floats([[[1]]]), one[None, None], kernel_shape=[2]), 1, ([[[2]]], [[[-1]]]), OUT_OF_RANGE),
        (node("Compress", X, np.array([True] + [False] * 3), axis=0), 1, ([True] * 4,), OUT_OF_RANGE),
        (node("NegativeLogLikelihoodLoss", X, np.array([0, 1, 2])), 1, ([0, 1, 4],), OUT_OF_RANGE),
        (node("TensorScatter", cache, cache[:, :2], one, opset=24), 2, ([3], [-1]), "a write index is out of range"),
        (node("ReverseSequence", X[:, :1], one), 1, ([4], [-1]), "a length is out of range"),
        (node("RoiAlign", image, floats([[0, 0, 2, 2]]), one - 1), 2, ([1], [-1]), "a batch index is out of range"),
        (node("RotaryEmbedding", *rotary, opset=23), 3, ([[3]],), "a position is out"),
        (node("LSTM", *lstm, hidden_size=1), 4, ([3], [-1]), "length is out of range"),
        (node("Div", one, one), 1, ([0],), "an integer is divided by zero"),
        (node("Mod", np.uint8([1]), np.uint8([1])), 1, ([0],), "an integer is divided by zero"),
        (node("Reshape", X, Constant([2, -1]), is_open=True), 0, (normal(3, 3),), "does not fit into"),
        (node("Add", X, X, is_open=True), 0, (normal(2, 4),), "do not broadcast"),
        (node("MatMul", X, X.T, is_open=True), 0, (normal(3, 5),), "cannot be multiplied"),
        (node("Gather", X, Constant(2), is_open=True), 0, (normal(2, 4),), OUT_OF_RANGE),
        (reshaping, 1, ([[5]], [[FAR]]), "does not fit"),
        (with_data("s = Concat <axis = 0> (size, size)  y = ConstantOfShape(s)"), 1, ([[2**32]],), "too large"),
        (with_data("y = ConstantOfShape(size)"), 1, ([[-1]],), "a size is negative"),
        (with_data("y, places = TopK(x0, size)"), 1, ([[5]],), "it cannot take"),
    ]


def test_bad_data_are_an_error_that_names_the_node(device):
    rows = faults()
    batch, feeds = Batch([case.model for case, *_ in rows], device), [case.feed for case, *_ in rows]
    for number, (case, position, spoilt, message) in enumerate(rows):
        name = f"x{position}"
        for value in spoilt:
            feed = case.feed | {name: np.array(value, case.feed[name].dtype)}
            with pytest.raises(shoal.Error, match=f"Node ['\"]{number} .*{message}"):
                batch.run([*feeds[:number], feed, *feeds[number + 1 :]])
    for (case, *_), outputs in zip(rows, batch.run(feeds), strict=True):
        assert_same(next(iter(outputs.values())), oracle(case.model, case.feed)[0], what=case.model.graph.name)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (node("Reshape", X, Constant([5, -1])), r"\(Reshape\): the shape \[3, 4\] does not fit into \[5, 2\]"),
        (node("Reshape", X, Constant([-1, -1])), "cannot be worked out"),
        (node("Slice", X, *map(Constant, ([0], [1], [0], [0]))), "a step is zero"),
        (node("Softmax", X, axis=2), "the axis 2 does not exist in 2 dimensions"),
        (node("Split", X, Constant([1, 1]), outputs=2), "cannot be split into"),
        (node("Add", X, X.astype("d")), "must have one type"),
        (node("Einsum", X, equation="i;j"), "is not a term of an equation"),
        (node("Resize", X, None, Constant([1, 2], "f"), mode="best"), "there is no mode 'best'"),
        (node("Cast", X, to=8), "has the type string"),
        (node("Relu", X, opset=999), "Upgrade onnx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_node_is_refused_at_import(case, message):
    with pytest.raises(shoal.Error, match=message):
        import_onnx(case.model)
