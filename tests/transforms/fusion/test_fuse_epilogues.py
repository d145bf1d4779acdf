"""Residuals and activations reach a contraction through views, and a gate stays with its product."""

import numpy as np
import pytest

from libnodes import Compute, Conv, Gemm
from tests.models import parse, randoms
from tests.transforms.test_passes import operators, run_and_compare

WEIGHTS = randoms(0, w=(8, 8), v=(8, 8), f=(8, 8, 1, 1)) | {"tokens": np.array([0, 8, -1])}
PORTS = "(float[n, 8, 8, 8] x) => (float y)"


def compiled(body):
    model = parse(f"{PORTS} {{ {body} }}", **{k: v for k, v in WEIGHTS.items() if f", {k})" in body})
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return run_and_compare(model, randoms(1, x=(2, 8, 8, 8)))


@pytest.mark.parametrize(("order", "is_fused"), [([0, 3, 1, 2], True), ([0, 2, 1, 3], False)])
def test_a_residual_passes_a_transpose_that_gives_a_usual_layout(order, is_fused):
    sdfg = compiled(f"c = Conv(x, f) p = MatMul(x, w) t = Transpose<perm = {order}>(p) s = Add(t, x) y = Mul(s, c)")
    ((node, _),) = operators(sdfg, Gemm)
    assert ("_residual" in node.in_connectors) == is_fused


def test_a_residual_and_an_activation_pass_from_an_image_to_its_tokens():
    flat = "{1} = Reshape({0}, tokens) {2} = Transpose<perm = [0, 2, 1]>({1})".format
    sdfg = compiled(f"c = Conv(x, f) {flat('c', 'r', 't')} {flat('x', 'q', 'u')} s = Add(u, t) y = Relu(s)")
    ((node, _),) = operators(sdfg, Conv)
    assert node.activation == "relu" and "_residual" in node.in_connectors


def test_a_gated_layer_is_one_matmul_and_one_formula():
    sdfg = compiled("g = MatMul(x, w) s = Sigmoid(g) a = Mul(g, s) u = MatMul(x, v) y = Mul(a, u)")
    assert [node.activation for node, _ in operators(sdfg, Gemm)] == ["none"]
    assert len(operators(sdfg, Compute)) == 1
