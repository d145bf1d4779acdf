"""Files that the first release wrote still open, and give the right values. Never write them again."""

import platform

import dace
import numpy as np
import pytest

import shoal
from libnodes.build import toolchain
from libnodes.collectives import mpi
from tests.libnodes import references
from tests.libnodes.nodes.test_one_pass import attention
from tests.models import assert_close, onnx_runtime, parse, randoms
from tests.releases import FIXTURES

#: The model of the saved program and of the plans.
MLP = parse(
    """(float[n, 4] x) => (float[?, 6] y) {
        odd = Slice(x, one, far, zero, two)  padded = Pad(odd, pads)
        h = MatMul(padded, up)  r = Relu(h)  p = MatMul(r, down)  y = Add(p, b)
    }""",
    **randoms(0, up=(4, 8), down=(8, 6), b=(6,)),
    **{"zero": [0], "one": [1], "two": [2], "far": [1000], "pads": [1, 0, 1, 0]},
)
#: The model of the plans ``plan-1-upsampling-*.json``.
UPSAMPLING = parse(
    """(float[n, 4, 6, 6] x) => (float[n, 4, 12, 12] y) {
        [first] c = Conv <pads = [1, 1, 1, 1]> (x, w)  [norm] h = InstanceNormalization(c, scale, shift)
        [up] u = ConvTranspose <strides = [2, 2], pads = [1, 1, 1, 1]> (h, spread)
        [last] y = Conv <pads = [1, 1, 1, 1]> (u, w)
    }""",
    **randoms(0, w=(4, 4, 3, 3), scale=(4,), shift=(4,), spread=(4, 4, 4, 4)),
)
#: The model of the plans ``plan-1-quantized-*.json``. Its sums are exact.
QUANTIZED = parse(
    """(float[n, 3, 6, 6] x) => (float[n, 32, 6, 6] y) {
        xq = QuantizeLinear(x, step) xd = DequantizeLinear(xq, step) u = DequantizeLinear(p, small)
        [first] a = Conv <pads = [1, 1, 1, 1]> (xd, u)
        aq = QuantizeLinear(a, step) ad = DequantizeLinear(aq, step) v = DequantizeLinear(q, small)
        [depthwise] b = Conv <pads = [1, 1, 1, 1], group = 16> (ad, v)
        bq = QuantizeLinear(b, step) bd = DequantizeLinear(bq, step) w = DequantizeLinear(r, small)
        [grouped] y = Conv <group = 4> (bd, w)
    }""",
    step=np.float32(2**-5),
    small=np.float32(2**-8),
    **{
        name: (20 * x).astype(np.int8)
        for name, x in randoms(0, p=(16, 3, 3, 3), q=(16, 1, 3, 3), r=(32, 4, 1, 1)).items()
    },
)
#: The model of ``operators-1.sdfgz``.
OPERATORS = parse(
    """(float[n, 2, length] x, float[4, 2, 3] w, float[4, 4] m, float[4] g) => (float[n, 1, ?, 4] y) {
        inner = Slice(x, one, minus_one, two)  padded = Pad(inner, pads)
        c = Conv(padded, w)  r = LeakyRelu <alpha = 0.25> (c)
        pooled = MaxPool <kernel_shape = [2], strides = [2]> (r)  t = Transpose <perm = [0, 2, 1]> (pooled)
        p = MatMul(t, m)  normal = LayerNormalization(p, g)  s = Softmax(normal)  running = CumSum(s, last)
        heads = Reshape(running, by_head)  y = Attention(heads, heads, heads)
    }""",
    opset=23,
    one=[1],
    minus_one=[-1],
    two=[2],
    pads=[0, 0, 2, 0, 0, 1],
    last=2,
    by_head=[0, 1, -1, 4],
)


def opened(name):
    return dace.SDFG.from_file(str(FIXTURES / f"{name}-1.sdfgz"))


def assert_runs_the_mlp(program):
    for n in (7, 2):
        given = randoms(n, x=(n, 4))
        assert_close(program.run(given)["y"], onnx_runtime(MLP, given)["y"])


@pytest.mark.skipif(platform.machine() != "x86_64" or not toolchain.ONEDNN.find(), reason="needs x86 and oneDNN")
@pytest.mark.skipif(not mpi.find() or mpi.find().is_open_mpi, reason="the kept file calls MPICH")
def test_the_saved_program_of_two_ranks_runs():
    with shoal.load(FIXTURES / "format-1-two-ranks.shoal") as program:
        assert_runs_the_mlp(program)
        assert program.plan.strategy == "tensor" and min(program.bytes_sent) > 0


@pytest.mark.parametrize("strategy", ["tensor", pytest.param("pipeline", marks=pytest.mark.slow)])
def test_the_plans_are_followed(strategy):
    plan = shoal.Plan.load(FIXTURES / f"plan-1-{strategy}.json")
    with shoal.compile(MLP, devices=["cpu"] * 2, parallel=plan) as program:
        assert_runs_the_mlp(program)
        assert (program.plan.strategy, program.plan.operators) == (strategy, plan.operators)


def test_the_graphs_hold_each_kind_of_node():
    found = set()
    for path in FIXTURES.glob("*-1.sdfgz"):
        (sdfg := dace.SDFG.from_file(str(path))).validate()
        found |= {type(n).__name__ for n, _ in sdfg.all_nodes_recursive() if isinstance(n, dace.nodes.LibraryNode)}
    assert found == {
        *("Attention", "Compute", "Conv", "Gemm", "LayerNorm", "Pool", "Reshape", "Routine", "Softmax"),
        *("AttentionGradient", "ConvInputGradient", "ConvWeightGradient", "Determinant", "Inverse", "SegmentReduce"),
        *("Barrier", "Collective", "FinishSums", "Recv", "Send", "StartSum", "Synchronize"),
    }


@pytest.mark.parametrize("name", ["operators", "expanded"])
def test_the_graph_of_a_model_runs(name):
    with shoal.compile(opened(name), devices="cpu") as program:
        for n, length in ((2, 9), (1, 6)):
            given = randoms(n, x=(n, 2, length), w=(4, 2, 3), m=(4, 4), g=(4,))
            expected = onnx_runtime(OPERATORS, given)["y"]
            y = np.full_like(expected, np.nan)
            program(**{f"t_{name}": value for name, value in given.items()}, t_y=y)
            assert_close(y, expected)


def test_the_graph_of_gradients_runs():
    given = randoms(0, x=(2, 2, 5), w=(3, 2, 2), dy=(2, 3, 4), q=(2, 1, 2, 4), k=(2, 1, 3, 4), v=(2, 1, 3, 4))
    given |= randoms(1, da=(2, 1, 2, 4), dx=(2, 2, 5), dw=(3, 2, 2), dqkv=(2, 1, 8, 4))
    with shoal.compile(opened("gradients"), devices="cpu") as program:
        program(**given)

    def loss(x, w, dy, q, k, v, da, **_):
        return np.sum(references.conv(x, w, strides=[1], dilations=[1]) * dy) + np.sum(attention(q, k, v) * da)

    found = dict(zip("xwqkv", [given["dx"], given["dw"], *np.split(given["dqkv"], [2, 5], axis=2)], strict=True))
    exact = {name: value.astype(np.float64) for name, value in given.items()}
    for name, gradient in found.items():
        steps = 1e-6 * np.eye(gradient.size).reshape(-1, *gradient.shape)
        slopes = [(loss(**exact | {name: exact[name] + step}) - loss(**exact)) / 1e-6 for step in steps]
        assert_close(gradient.ravel(), slopes, what=name)


def test_the_graph_of_segments_and_matrices_runs():
    m, results = randoms(0, np.float64, m=(3, 2, 2))["m"], randoms(1, np.float64, sums=3, dets=3, inverses=(3, 2, 2))
    with shoal.compile(opened("ragged"), devices="cpu") as program:
        program(x=np.array([1.0, 3.0, 5.0]), lengths=np.array([2, 0, 1]), m=m, **results)
    assert results["sums"].tolist() == [4, 0, 5]
    assert_close(results["dets"], np.linalg.det(m), 1e-12)
    assert_close(results["inverses"], np.linalg.inv(m), 1e-12)


def test_the_graph_of_collectives_runs():
    arrays = randoms(0, x=(2, 3), total=(2, 3), joined=(2, 6), left=(2, 3))
    with shoal.compile(opened("collectives"), devices=["cpu"] * 2) as program:
        program(**arrays)
    x = arrays["x"]
    for name, expected in {"total": [x.sum(0)] * 2, "joined": [x.ravel()] * 2, "left": x[::-1]}.items():
        np.testing.assert_array_equal(arrays[name], expected)


def test_the_graph_of_split_maps_runs():
    a, b, c = np.arange(7.0) ** 2, np.zeros(7), np.zeros(7)
    with shoal.compile(opened("split"), devices=["cpu"] * 2) as program:
        program(a=a, b=b, c=c)
    assert (b.tolist(), c.tolist()) == ([0, 4, 10, 20, 34, 52, 0], [0, 10, 24, 44, 72, 34, 0])


@pytest.mark.parametrize("strategy", ["data", pytest.param("pipeline", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "channels"), [("upsampling", 4), ("quantized", 3)])
def test_a_plan_is_carried_over_where_the_model_now_has_other_operators(name, channels, strategy):
    plan, given = shoal.Plan.load(FIXTURES / f"plan-1-{name}-{strategy}.json"), randoms(1, x=(5, channels, 6, 6))
    model = {"upsampling": UPSAMPLING, "quantized": QUANTIZED}[name]
    with pytest.warns(UserWarning, match="another version of Shoal"):
        program = shoal.compile(model, devices=["cpu"] * 2, parallel=plan)
    with program:
        assert_close(program.run(given)["y"], onnx_runtime(model, given)["y"])
        assert (program.plan.mesh, program.plan.whole) == (plan.mesh, [])
        assert {at.column for _, at in program.plan.operators} == {at.column for _, at in plan.operators}
