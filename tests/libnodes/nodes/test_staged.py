"""The stages of an operator agree with its formula, which is what folds constants and splits work."""

import numpy as np
import pytest

import shoal
from libnodes import Operator
from libnodes.formulas.evaluate import evaluate
from libnodes.nodes.staged import Staged
from sdfg_frontend import import_onnx
from tests.sdfg_frontend.batches import merged
from tests.sdfg_frontend.cases import assert_same, node, normal

X, KEYS = normal(2, 4, 3, 5), normal(2, 2, 6, 5)
CASES = [
    node("Softmax", X, axis=1),
    node("LogSoftmax", X),
    node("LayerNormalization", X, normal(3, 5), normal(3, 5, seed=1), axis=2),
    node("RMSNormalization", X, X, axis=0, opset=23),
    node("Attention", X, KEYS, normal(2, 2, 6, 7), is_causal=1, opset=23),
    node(
        "Attention", X, KEYS[:, :1], KEYS[:, 1:], np.where(normal(2, 1, 3, 6) > 1, 0.5, -np.inf).astype("f"), opset=23
    ),
]


def operators(model):
    return [(found, state) for found, state in model.sdfg.all_nodes_recursive() if isinstance(found, Operator)]


def test_the_pure_expansion_follows_the_formula(device):
    together = import_onnx(merged([case.model for case in CASES]))
    for found, _ in operators(together):
        found.implementation = "pure"
    feed = {f"{n}/{name}": value for n, case in enumerate(CASES) for name, value in case.feed.items()}
    outputs = shoal.compile(together, devices=device).run(feed)
    for n, case in enumerate(CASES):
        alone = import_onnx(case.model)
        values = {port.array: case.feed[name] for name, port in alone.inputs.items()}
        for found, state in sorted(operators(alone), key=lambda pair: isinstance(pair[0], Staged)):
            arrays = {connector: edge.data.data for connector, edge in found.edges(state).items()}
            result = arrays.pop("_y")
            inputs = {connector: values[array] for connector, array in arrays.items()}
            values[result] = evaluate(found.formula(state), found.operands(state)["_y"].shape, inputs)
        assert_same(outputs[f"{n}/y0"], values[result], what=case.model.graph.name)


@pytest.mark.parametrize(("number", "axes"), [(0, {"_i0", "_i2", "_i3"}), (2, {"_i0", "_i1"}), (4, {"_i0", "_i3"})])
def test_it_splits_only_where_the_parts_are_independent(number, axes):
    ((found, state),) = operators(import_onnx(CASES[number].model))
    assert {str(axis.symbol) for axis in found.space(state).axes if found.restrict(state, axis, 0, 1)} == axes
