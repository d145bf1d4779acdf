"""Sums of products of constants are worked out while compiling, also where their terms would fill the memory."""

import numpy as np
import pytest

from libnodes import Compute, Gemm, expression
from libnodes.formulas.evaluate import evaluate, most_held
from libnodes.formulas.space import output_axes, reduction_axes
from tests.models import parse, randoms
from tests.transforms.test_passes import operators, run_and_compare, transformed

ARRAYS = randoms(0, a=(3, 4), b=(4, 5), c=(5,))
(i, j), (r, s) = output_axes(2), reduction_axes(2)


def load(name, *at):
    return expression.load(name, at, "float32")


def test_a_large_matmul_of_weights_becomes_one_weight():
    weights = randoms(0, a=(600, 512), b=(512, 600))
    sdfg = run_and_compare(
        parse("(float[n, 600] x) => (y) { w = MatMul(a, b) y = MatMul(x, w) }", **weights), randoms(1, x=(2, 600))
    )
    assert len(operators(sdfg, Gemm)) == 1


def test_another_large_reduction_is_left_to_the_program():
    weights = randoms(0, a=(600, 1, 512), b=(600, 512)) | {"last": [2]}
    body = "d = Sub(a, b) w = ReduceMax<keepdims = 0>(d, last) y = MatMul(x, w)"
    sdfg = transformed(parse(f"(float[n, 600] x) => (y) {{ {body} }}", **weights)).sdfg
    assert [node.body.op for node, _ in operators(sdfg, Compute)].count("reduce") == 1


@pytest.mark.parametrize(
    ("extents", "term", "expected", "held"),
    [
        ({r: 4}, load("a", i, r) * load("b", r, j), ARRAYS["a"] @ ARRAYS["b"], 20),
        ({r: 4, s: 7}, load("a", i, r) * load("b", r, j), 7 * ARRAYS["a"] @ ARRAYS["b"], 20),
        ({r: 4}, load("a", i, r) * load("c", j), np.outer(ARRAYS["a"].sum(1), ARRAYS["c"]), 15),
        ({r: 4}, load("a", i, r) * 2, 2 * ARRAYS["a"].sum(1, keepdims=True), 12),
        ({r: 4}, load("a", i, r) + load("b", r, j), ARRAYS["a"].sum(1, keepdims=True) + ARRAYS["b"].sum(0), 60),
    ],
)
def test_a_sum_of_products_holds_only_its_factors(extents, term, expected, held):
    formula = expression.reduce("add", extents, term)
    np.testing.assert_allclose(evaluate(formula, (3, 5), ARRAYS), np.broadcast_to(expected, (3, 5)), atol=1e-5)
    assert most_held(formula, (3, 5)) == held
