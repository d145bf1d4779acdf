"""Forms of operators that ONNX's node tests leave out, against ONNX Runtime or NumPy."""

import itertools

import numpy as np
import pytest

import shoal
from tests.models import parse
from tests.sdfg_frontend.batches import Batch
from tests.sdfg_frontend.cases import Constant, check, floats, node, normal

pytestmark = pytest.mark.slow


def test_recurrent_layers(device):
    cases = []
    for op, gates, more in (
        (
            "RNN",
            1,
            {"activations": ["LeakyRelu", "HardSigmoid"], "activation_alpha": [0.3, 0.1], "activation_beta": [0.4]},
        ),
        ("GRU", 3, {"clip": 0.7}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {"input_forget": 1}),
        ("LSTM", 4, {"clip": 0.7}),
    ):
        weights = [Constant(normal(2, gates * 3, 4)), Constant(normal(2, gates * 3, 3)), Constant(normal(2, gates * 6))]
        states = [normal(2, 3, 3)] + [normal(2, 3, 3, seed=1), Constant(normal(2, 9))] * (op == "LSTM")
        attributes = {"hidden_size": 3, "direction": "bidirectional", "outputs": 2 + (op == "LSTM"), "is_open": True}
        cases.append(node(op, normal(5, 3, 4), *weights, np.int32([5, 2, 0]), *states, **attributes, **more))
    check(cases, device)


def test_resizing_open_sizes(device):
    image, cases = normal(2, 2, 7, 10), []
    coordinates = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
    for mode, transformation in itertools.product(("nearest", "linear", "cubic"), coordinates):
        options = {"mode": mode, "coordinate_transformation_mode": transformation, "is_open": True}
        cases.append(node("Resize", image, None, Constant([1, 1, 2, 0.7], "f"), **options))
        cases.append(node("Resize", image, None, None, Constant([2, 2, 3, 23]), **options))
    check(cases, device)


def test_sampling(device):
    image, volume = normal(2, 2, 5, 4), normal(1, 2, 3, 4, 3)
    cases = []
    for mode, padding, corners in itertools.product(
        ("nearest", "linear", "cubic"), ("zeros", "border", "reflection"), (0, 1)
    ):
        options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        cases.append(node("GridSample", image, 2 * normal(2, 3, 6, 2), **options))
    cases.append(node("GridSample", volume, normal(1, 2, 2, 2, 3), padding_mode="reflection"))
    regions = floats([[0, 0, 7, 9], [-3, 2, 3, 20], [4, 4, 4, 4]])
    for mode, ratio in itertools.product(("avg", "max"), (0, 2)):
        options = {"mode": mode, "sampling_ratio": ratio, "spatial_scale": 0.5, "output_height": 2, "output_width": 3}
        cases.append(node("RoiAlign", image, regions, np.array([1, 0, 1]), **options))
    cases.append(node("MaxRoiPool", image, np.c_[floats([1, 0, 1]), regions], pooled_shape=[2, 3], spatial_scale=0.5))
    check(cases, device)


def test_einsum(device):
    cases = []
    for equation, *shapes in (
        ("bhqd,bhkd->bhqk", (2, 3, 4, 5), (2, 3, 6, 5)),
        ("ij,jk,kl->li", (2, 3), (3, 4), (4, 5)),
        ("...ij,...jk", (2, 1, 3, 4), (5, 4, 2)),
        ("iij,k->ki", (3, 3, 2), (4,)),
        ("Ba,aA", (2, 3), (3, 4)),
        ("i,i,i->", (3,), (3,), (1,)),
        ("a...b->b...", (2, 3, 4)),
    ):
        operands = [normal(*shape, seed=n) for n, shape in enumerate(shapes)]
        for is_open in (False, True):
            cases.append(
                node("Einsum", *operands, equation=equation, is_open=is_open).gives(np.einsum(equation, *operands))
            )
    check(cases, device)


def test_long_fourier_transforms(device):
    cases = []
    for length, is_open in ((4096, False), (1031, False), (2 * 1031, False), (50, True)):
        x = normal(2, length, 2)
        for inverse, function in enumerate((np.fft.fft, np.fft.ifft)):
            y = function(x[..., 0] + 1j * x[..., 1].astype(float))
            cases.append(
                node("DFT", x, inverse=inverse, is_open=is_open).gives(np.stack([y.real, y.imag], -1).astype("f"))
            )
        for onesided, function in enumerate((np.fft.fft, np.fft.rfft)):
            y = function(x[..., 0].astype(float))
            case = node("DFT", x[..., :1], onesided=onesided, is_open=is_open)
            cases.append(case.gives(np.stack([y.real, y.imag], -1).astype("f")))
    check(cases, device)


def test_rows_that_a_block_of_threads_shares(device):
    rng, cases = np.random.default_rng(1), []
    corners = rng.uniform(0, 60, (2, 3000, 2)).astype("f")
    boxes, scores = np.concatenate([corners, corners + 5], -1), normal(2, 3, 3000).round(2)
    for shape, count in [((3, 255), 7), ((3, 256), 256), ((2, 9001), 1), ((2, 9001), 3000), ((1, 40000), 300)]:
        codes = rng.integers(0, 2000, shape)
        for x, largest in ((codes, 0), (np.sort(codes).astype("f"), 1)):
            cases.append(node("TopK", x, Constant([count]), largest=largest, outputs=2, is_open=bool(largest)))
        cases.append(node("CumSum", codes, Constant(1), is_open=True))
        cases.append(node("CumSum", codes.T.astype("d"), Constant(0), reverse=1))
        cases.append(node("NonZero", codes > 10 * count % 2000, is_open=True))
    for shape, width, reduction in [((3, 255), 9, "add"), ((2, 513), 700, "none"), ((1, 9001), 40, "max")]:
        places, updates = rng.integers(-width, width, shape), normal(*shape)
        for is_open in (False, True):
            given = normal(shape[0], width), places, updates
            cases.append(node("ScatterElements", *given, axis=1, reduction=reduction, is_open=is_open))
    for most, lowest in [(5, -1), (2000, 0), (2000, 9), (0, 0)]:
        limits = np.array([most]), floats([0.3]), floats([lowest])
        cases.append(node("NonMaxSuppression", boxes, scores, *limits))
    check(cases, device)


def test_many_elements(device):
    rng = np.random.default_rng(0)
    codes, corners = rng.integers(0, 9, (40, 300)), rng.uniform(0, 30, (2, 500, 2)).astype("f")
    boxes, matrices = np.concatenate([corners, corners + 5], -1), normal(3, 12, 12)
    check(
        [
            node("TopK", codes, Constant([100]), outputs=2),
            node("Unique", codes[:, :2], axis=0, sorted=0, outputs=4),
            node("NonZero", codes, is_open=True),
            node("ScatterElements", normal(40, 9), codes, normal(40, 300), axis=1, reduction="add"),
            node("NonMaxSuppression", boxes, normal(2, 3, 500), np.array([50]), floats([0.3]), floats([-1])),
            node("Det", matrices).gives(np.linalg.det(matrices)),
            node("Det", floats([[0, 1], [0, 2]])).gives(0),
        ],
        device,
    )


def test_random_operators_follow_their_distributions(device):
    count = 100_000
    zeros = np.zeros(count, "f")
    cases = [
        node("RandomUniform", shape=[count], low=1.0, high=3.0),
        node("RandomNormalLike", zeros, mean=1.0, scale=2.0),
        node("RandomNormal", shape=[count], seed=1.0),
        node("RandomUniformLike", zeros),
        node("Bernoulli", zeros + 0.25),
        node("Multinomial", np.log(floats([[0.1, 0.6, 0.3]])), sample_size=count),
        node("Dropout", zeros + 1, np.float32(0.2), np.array(True)),
    ]
    batch = Batch([case.model for case in cases], device)
    first, second = ([outputs["y0"].ravel() for outputs in batch.run([case.feed for case in cases])] for _ in range(2))
    moments = [(2, 1 / 3), (1, 4), (0, 1), (0.5, 1 / 12), (0.25, 3 / 16), (1.2, 0.36), (1, 0.25)]
    for values, (mean, variance) in zip(first, moments, strict=True):
        assert values.mean() == pytest.approx(mean, abs=8 * np.sqrt(variance / count))
        assert values.var() == pytest.approx(variance, rel=0.05)
    assert abs(np.corrcoef(first[0], first[3])[0, 1]) < 0.03
    assert [np.array_equal(a, b) for a, b in zip(first, second, strict=True)] == [n == 2 for n in range(len(cases))]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_extremes_keep_a_nan_from_any_place_and_in_any_layout(dtype, device):
    kind = {np.float32: "float", np.float64: "double"}[dtype]
    text = f"""({kind}[9, 5, 40] x) => (down, turned, chained) {{
        down = ReduceMin<keepdims = 0>(x, first)
        t = Transpose<perm = [2, 1, 0]>(x)
        turned = ReduceMax<keepdims = 0>(t, last)
        a, b, c = Split<axis = 0, num_outputs = 3>(x)
        chained = Max(a, b, c)
    }}"""
    x = np.random.default_rng(0).standard_normal((9, 5, 40)).astype(dtype)
    x[range(9), 2, range(0, 36, 4)] = np.nan
    with shoal.compile(parse(text, first=[0], last=[2]), devices=device) as program:
        found = program.run({"x": x})
    for name, expected in {"down": x.min(0), "turned": x.max(0).T, "chained": x.reshape(3, 3, 5, 40).max(0)}.items():
        np.testing.assert_array_equal(found[name], expected, name)
