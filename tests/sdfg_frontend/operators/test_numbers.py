"""Faults of other systems with numbers: integers, halves, and limits that belong to a vendor."""

import ml_dtypes
import numpy as np

from tests.models import parse
from tests.sdfg_frontend.cases import Case, Constant, check, floats, node, normal

BIG = 2**53 + 1
SPELLED_OUT_LAYER_NORM = """
    mean = ReduceMean <axes = [-1]> (h)  d = Sub(h, mean)  square = Pow(d, two)
    variance = ReduceMean <axes = [-1]> (square)  padded = Add(variance, epsilon)
    root = Sqrt(padded)  y = Div(d, root)"""


def test_integer_arithmetic(device):
    a, b = np.array([-7, 7, BIG]), np.array([2, -2, 1])
    cases = []
    for kind in (np.asarray, Constant):  # computed by the program, and folded at import
        cases += [
            node("Div", kind(a), kind(b)).gives([-3, -3, BIG]),
            node("Mod", kind(a), kind(np.array([2, -2, 2]))).gives([1, -1, 1]),
            node("Mod", kind(a), kind(np.array([2, -2, 2])), fmod=1).gives([-1, 1, 1]),
            node("Div", kind(np.array([-(2**63)])), kind(np.array([-1]))).gives([-(2**63)]),
            node("Mod", kind(np.array([-(2**63)])), kind(np.array([-1]))).gives([0]),
            node("Pow", kind(np.array([3, -2, BIG])), kind(np.array([39, 3, 1]))).gives([3**39, -8, BIG]),
            node("Add", kind(np.int8([127])), kind(np.int8([1]))).gives([-128]),
            node("Div", kind(np.uint64([2**64 - 1])), kind(np.uint64([2]))).gives([2**63 - 1]),
            node("Cast", kind(floats([-1.9, 1.9])), to=7).gives([-1, 1]),
            node("Cast", kind(np.array([256, 0])), to=9).gives([True, False]),
            node("ReduceSum", kind(a)).gives([BIG]),
            node("ReduceMean", kind(np.int32([2**31 - 1, 2**31 - 3]))).gives([2**31 - 2]),
        ]
    near = np.array([BIG - 1, BIG])
    cases += [
        node("Equal", near, near[::-1].copy()).gives([False, False]),
        node("Max", near, Constant(BIG - 1)).gives(near),
        node("Clip", near, Constant(BIG)).gives([BIG, BIG]),
        node("Abs", -near).gives(near),
        node("ArgMax", near).gives([1]),
        node("TopK", near, Constant([1]), outputs=2).gives([BIG], [1]),
        node("CumSum", np.array([BIG, 2]), Constant(0)).gives([BIG, BIG + 2]),
        node("MatMul", np.array([[BIG, 1]]), np.array([[1], [2]])).gives([[BIG + 2]]),
        node("Einsum", near, np.array([0, 1]), equation="i,i->").gives(BIG),
        node("Range", np.array(BIG), np.array(BIG + 3), np.array(2)).gives([BIG, BIG + 2]),
        node("ScatterND", near, np.array([[0]]), np.array([3]), reduction="add").gives([BIG + 2, BIG]),
        node("MatMulInteger", np.full((1, 999), 255, np.uint8), np.full((999, 1), 255, np.uint8)).gives(
            [[999 * 255**2]]
        ),
    ]
    check(cases, device)


def test_halves_do_not_overflow_inside(device):
    def half(*values):
        return floats([values], np.float16)

    x, signs, ones, zeros = half(300, -300, 300, -300), half(1, -1, 1, -1), np.ones(4, "e"), np.zeros(4, "e")
    large, heads = half(6e4, 6e4, 6e4, 6e4), half(300, 300, 300, 300).reshape(1, 1, 1, 4).repeat(2, 2)
    constants = {"two": np.float16(2), "epsilon": np.float16(1e-3)}
    spelled = parse(f"(float16[1,4] h) => (float16[1,4] y) {{ {SPELLED_OUT_LAYER_NORM} }}", 17, **constants)
    cases = [
        node("LayerNormalization", x, ones).gives(signs),
        Case(spelled, {"h": x}, [signs]),
        node("RMSNormalization", x, ones, opset=23).gives(signs),
        node("InstanceNormalization", x[None], ones[:1], zeros[:1]).gives(signs[None]),
        node("GroupNormalization", x[..., None], ones, zeros, num_groups=1).gives(signs[..., None]),
        node("BatchNormalization", x.T, *[ones[:1], zeros[:1]] * 2, training_mode=1).gives(signs.T),
        node("MeanVarianceNormalization", x, axes=[1]).gives(signs),
        node("LpNormalization", x).gives(signs / 2),
        node("ReduceL2", x).gives(half(600)),
        node("ReduceMean", large).gives(half(6e4)),
        node("ReduceSum", np.ones((1, 4096), "e")).gives(half(4096)),
        node("ReduceLogSumExp", half(100, -100)).gives(half(100)),
        node("Mean", large, large).gives(large),
        node("GlobalAveragePool", large[None]).gives(half(6e4)[None]),
        node("AveragePool", large[None], kernel_shape=[4]).gives(half(6e4)[None]),
        node("Softmax", large).gives(half(0.25, 0.25, 0.25, 0.25)),
        node("Softplus", half(300, -300)).gives(half(300, 0)),
        node("Gelu", half(300, -300), approximate="tanh").gives(half(300, 0)),
        node("MatMul", x, np.abs(x).T).gives(half(0)),
        node("Attention", heads, heads, heads, opset=23).gives(heads),
        node("CumSum", np.ones(4096, "e"), Constant(0)).gives(np.arange(1, 4097).astype("e")),
        node("ReduceSum", np.ones((1, 1024), ml_dtypes.bfloat16)).gives([[1024]]),
    ]
    check(cases, device)


def test_a_spelled_out_norm_does_not_overflow_in_lowered_precision(device):
    graph = f"(float[1,4] x) => (float[1,4] y) {{ h = MatMul(x, w) {SPELLED_OUT_LAYER_NORM} }}"
    model = parse(graph, 17, w=np.eye(4, dtype="f"), two=np.float32(2), epsilon=np.float32(1e-5))
    check([Case(model, {"x": floats([[300, -300, 300, -300]])}, [floats([[1, -1, 1, -1]])])], device, precision="fp16")


def test_no_limit_of_a_vendor_leaks(device):
    one, zero, tiny = floats([1]), floats([0]), floats([[[-1e-6, 1e-6]]])
    normalized = tiny / np.sqrt(np.float32(1e-12 + 1e-12))
    many = normal(70_000, 1, 2)  # more than a grid's second dimension, or a vendor's batch, may have
    cases = [
        node("BatchNormalization", floats([[1]]), one, zero, zero, zero, epsilon=1e-9).gives([[31622.775]]),
        node("BatchNormalization", floats([[[[1]]]]), *map(Constant, (one, zero, zero, zero)), epsilon=1e-9).gives(
            [[[[31622.775]]]]
        ),
        node("InstanceNormalization", tiny, one, zero, epsilon=1e-12).gives(normalized),
        node("LayerNormalization", tiny, floats([1, 1]), epsilon=1e-12).gives(normalized),
        node("LRN", floats([[[[1]], [[2]]]]), size=40, alpha=40.0, beta=1.0, bias=0.0).gives([[[[0.2]], [[0.4]]]]),
        node("Conv", np.ones((1, 1, 2, 2, 2, 2), "f"), np.ones((1, 1, 2, 2, 2, 2), "f")).gives(
            np.full([1] * 6, 16, "f")
        ),
        node("Conv", floats([[[2]]]), floats([[[3]]]), pads=[2, 2]).gives([[[0, 0, 6, 0, 0]]]),
        node("MatMul", normal(2, 1, 2, 1, 2, 1, 2, 1, 2, 3), normal(2, 1, 3, 2)),
        node("Transpose", normal(*[2] * 10)),
        node("Mean", normal(40), *(Constant(n, "f") for n in range(600))),
        node("MatMul", many, normal(70_000, 2, 1)),
        node("Softmax", many),
        node("MaxPool", many, kernel_shape=[2]),
        node("TopK", normal(5000), Constant([4000]), outputs=2),
        node("MatMul", normal(2, 0), normal(0, 3), is_open=True).gives(np.zeros((2, 3), "f")),
    ]
    check(cases, device)


def test_values_that_are_not_numbers(device):
    x = floats([np.nan, -np.inf, 1, np.inf])
    cases = [
        node("Relu", x).gives([np.nan, 0, 1, np.inf]),
        node("Max", x, floats([0])).gives([np.nan, 0, 1, np.inf]),
        node("Sigmoid", x).gives([np.nan, 0, 0.7310586, 1]),
        node("Softmax", x[1:3]).gives([0, 1]),
        node("TopK", x, Constant([4]), outputs=2).gives([np.nan, np.inf, 1, -np.inf], [0, 3, 2, 1]),
        node("GridSample", normal(1, 1, 2, 2), x.reshape(1, 1, 2, 2) * 1e30, mode="nearest").gives([[[[0, 0]]]]),
    ]
    check(cases, device)
