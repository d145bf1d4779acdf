"""Folding and lower precision leave infinities and NaN where they are, and make none of their own."""

import numpy as np
import pytest

import shoal
from libnodes import Attention, Compute
from tests.models import parse
from tests.transforms.test_passes import operators, transformed

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INF, LOWEST = np.inf, np.finfo(np.float32).min
OPERATORS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
#: The size of the input, that of the weights, and the operators that follow their product, each with its constant.
ANY_PRECISION = [
    (1, 1, [("Div", [0, 1])]),
    (1, 1, [("Div", 0)]),
    (1, 1, [("Mul", [INF, -INF])]),
    (1, 1, [("Mul", [np.nan, 2])]),
    (1, 1, [("Mul", [2, 3]), ("Div", [1, 0])]),
    (1, 1, [("Add", [1, -2]), ("Div", [0, 0])]),
    (1, 1, [("Add", [-INF, INF])]),
    (1, 1, [("Sub", [INF, 0]), ("Mul", [0, 1])]),
    (1, 1, [("Add", [LOWEST, 0])]),
    (1, 1, [("Add", [[-1e9, 0], [0, -INF]])]),
    (1, 1, [("Mul", [0, 1]), ("Reciprocal", None)]),
]
FLOAT32 = [
    (2.0**-100, 2.0**100, [("Mul", [2.0**100, 1])]),
    (2.0**100, 2.0**-100, [("Mul", [2.0**-100, 1])]),
    (2.0**-100, 1, [("Div", [2.0**-140, 1])]),
]
FLOAT16 = [
    (2.0**-10, 2.0**10, [("Mul", [2.0**10, 1])]),
    (2.0**10, 2.0**-10, [("Mul", [2.0**-20, 1])]),
    (2.0**10, 2.0**-10, [("Mul", [2.0**-20, 2.0**-20]), ("Add", [2.0**-20, 2.0**-20])]),
    (1, 1, [("Add", [1e6, 0])]),
]


@pytest.mark.parametrize("precision", [None, "fp16", pytest.param("bf16", marks=pytest.mark.slow)])
def test_what_follows_a_product_gives_the_same_folded_or_not(device, precision):
    x, w = np.float32([[1, 0], [-1, 1]]), np.float32([[1, 1], [-2, 2]])
    given, weights, lines, expected, heads = {}, {}, [], {}, []
    for n, (x_size, w_size, steps) in enumerate(ANY_PRECISION + (FLOAT16 if precision == "fp16" else FLOAT32)):
        for op_type in ("MatMul", "Conv"):
            # The convolution is the same product, with a pixel for each row.
            name, tail = f"{op_type}{n}", (1, 1) * (op_type == "Conv")
            given[f"x{name}"] = (x * np.float32(x_size)).reshape(2, 2, *tail)
            weights[f"w{name}"] = ((w.T if tail else w) * np.float32(w_size)).reshape(2, 2, *tail)
            heads.append(f"float[{', '.join(map(str, (2, 2, *tail)))}] x{name}")
            lines.append(f"{name} = {op_type}(x{name}, w{name})")
            value = x @ w * np.float32(x_size * w_size)
            for step, constant in steps:
                if constant is not None:
                    weights[f"c{name}"] = np.float32(constant).reshape(np.shape(constant) + tail)
                lines.append(f"{name}_ = {step}({name}{'' if constant is None else f', c{name}'})")
                name, value = (
                    f"{name}_",
                    1 / value if constant is None else OPERATORS[step](value, np.float32(constant)),
                )
            expected[name] = value
    outputs = ", ".join(f"float[] {name}" for name in expected)
    model = parse(f"({', '.join(heads)}) => ({outputs}) {{ {' '.join(lines)} }}", **weights)
    with shoal.compile(model, devices=device, precision=precision) as program:
        results = program.run(given)
    for name, value in expected.items():
        np.testing.assert_array_equal(results[name].reshape(2, 2), value, name)


def test_a_batch_norm_is_folded_with_dead_channels_but_not_without_variance():
    graph = """(float[1, 2, 1, 1] x) => (float[1, 3, 1, 1] y) {
        c = Conv(x, w)  y = BatchNormalization <epsilon = 0.0> (c, scale, bias, mean, variance)
    }"""
    weights = {"w": np.ones((3, 2, 1, 1)), "scale": [1, 1e-12, 0], "bias": [0, -0.5, 0], "mean": [0, 0, 0]}
    for variance, is_folded in (([1, 1, 1], True), ([0, 1, 1], False)):
        model = parse(graph, **{name: np.float32(x) for name, x in (weights | {"variance": variance}).items()})
        left = [node.body for node, _ in operators(transformed(model, precision="fp16").sdfg, Compute)]
        assert any("mul" in repr(body) for body in left) != is_folded


def test_weights_that_bfloat16_cannot_hold_are_refused():
    model = parse("(float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, w) }", w=np.full((2, 2), LOWEST))
    with pytest.raises(shoal.Error, match=r"bfloat16 cannot hold\. Run the model in float32"):
        transformed(model, precision="bf16")


def test_an_average_before_a_product_takes_terms_that_float16_cannot_hold():
    graph = """(float[1, 1, 2] x) => (float[1, 1, 1] y) {
        a = Abs(x)  p = AveragePool <kernel_shape = [2]> (a)  y = Conv(p, w)
    }"""
    with shoal.compile(parse(graph, w=np.ones((1, 1, 1), np.float32)), devices="cpu", precision="fp16") as program:
        assert program.run({"x": [[[2.0**16, 0]]]})["y"].item() == 2**15


@pytest.mark.parametrize(("scale", "count"), [(0.5, 1), (2.0**100, 0), (2.0**-100, 0)])
def test_scales_whose_product_float32_cannot_hold_stay_out_of_attention(scale, count):
    graph = """(float[1, 2, 2] q, float[1, 2, 2] k) => (float[1, 2, 2] y) {
        a = Mul(q, s)  b = Mul(k, s)  scores = MatMul(a, b)  weights = Softmax(scores)  y = MatMul(weights, k)
    }"""
    assert len(operators(transformed(parse(graph, s=np.float32(scale))).sdfg, Attention)) == count
