"""A convolution is linear in each operand, so NumPy's forward pass gives the gradient along any direction."""

from functools import partial

import numpy as np
import onnx
import pytest
from onnx import helper

import shoal
from libnodes.nodes.conv_gradients import ConvGradient
from tests.libnodes import references
from tests.libnodes.cases import TOLERANCES, Cases


@pytest.mark.parametrize("precision", [None, pytest.param("bf16", marks=pytest.mark.slow)])
def test_the_vendors_gradients_of_drawn_convolutions_match_numpy(device, precision):
    cases, drawn = Cases(seed=precision is None), []
    for _ in range(16):
        space, kernel, attributes = cases.window(cases.pick(1, 2, 2, 2, 3))
        group = attributes["group"] = cases.pick(1, 1, 1, 2, 8)
        channels, filters = (1, cases.pick(1, 2)) if group == 8 else (cases.pick(1, 3, 16), cases.pick(1, 5, 16))
        x = cases.random([cases.pick(1, 3), group * channels, *space], True)
        w = cases.random([group * filters, channels, *kernel], True)
        conv = partial(references.conv, **attributes)
        y = cases.apply("Conv", conv, x, w, **attributes)
        dy = cases.random(y[1].shape)
        total = cases.apply("ReduceSum", np.sum, cases.apply("Mul", np.multiply, y, dy), keepdims=0)
        drawn.append((conv, x, w, dy[1], total[0]))
    cases.nodes.append(helper.make_node("Sum", [case[-1] for case in drawn], ["loss"]))
    model = cases.model()
    model.graph.output.append(helper.make_tensor_value_info("loss", onnx.TensorProto.FLOAT, []))

    with shoal.Trainer(model, loss="loss", optimizer=shoal.SGD(1), devices=device, precision=precision) as trainer:
        trainer.step(cases.inputs)
        found = trainer.weights()
        used = [node.implementation for node, _ in trainer.sdfg.all_nodes_recursive() if isinstance(node, ConvGradient)]
    assert used == ["oneDNN" if device == "cpu" else "cuDNN"] * 32
    for conv, x, w, dy, _ in drawn:
        for (name, value), along in ((x, partial(conv, w=w[1])), (w, partial(conv, x[1]))):
            gradient = value - found[name]
            for _ in range(4):
                way = cases.rng.standard_normal(value.shape)
                error = np.sum(gradient * way) - np.sum(along(way) * dy)
                assert abs(error) <= TOLERANCES[precision or "float32"] * np.linalg.norm(gradient), conv.keywords
