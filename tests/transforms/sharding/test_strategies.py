"""Every strategy gives the one-device answer, and really splits the work."""

import numpy as np
import onnx
import pytest

import shoal
from sdfg_frontend.sample import residual_network
from tests.models import assert_close, onnx_runtime, parse, randoms
from tests.ranks import on
from tests.sharded import allreduces, flops_by_rank, named, tokens, transformer, weight_bytes_by_rank


def check(program, model, batches):
    for inputs in batches:
        found = program.run(inputs)
        for name, expected in onnx_runtime(model, inputs).items():
            assert_close(found[name], expected, what=f"{name} of the shape {expected.shape}")


@pytest.mark.parametrize("devices", on("cpu cpu cpu cpu", "cuda cuda cuda cuda"))
@pytest.mark.parametrize("parallel", ["data", "tensor", "pipeline"])
def test_a_transformer_is_split(parallel, devices):
    model = transformer(layers=4)
    with shoal.compile(model, devices=devices, parallel=parallel) as program:
        check(program, model, [tokens(1), tokens(3, 9), tokens(13), tokens(16, 128)])
        flops, weights = flops_by_rank(program, 4, batch=16, tokens=128), weight_bytes_by_rank(program)
        sent, plan, collectives = sum(program.bytes_sent), program.plan, allreduces(program)
    (whole,) = shoal.plan(model, devices="cpu", shapes=dict.fromkeys(["ids", "mask"], (16, 128))).ranks
    assert flops.max() <= 0.35 * whole.flops <= 0.35 * flops.sum()
    assert parallel == "data" or weights.max() <= 0.4 * whole.weight_bytes
    assert collectives == (2 * 4 if parallel == "tensor" else 0)
    assert (sent == 0) == (parallel == "data")
    np.testing.assert_allclose([load.weight_bytes for load in plan.ranks], weights, rtol=0.1)


@pytest.mark.parametrize(
    ("parallel", "devices"),
    [
        ("spatial", ["cpu"] * 3),
        *(pytest.param(name, ["cpu"] * 2, marks=pytest.mark.slow) for name in ("tensor", "pipeline", "auto")),
        *(pytest.param(name, ["cuda"] * 2, marks=pytest.mark.gpu) for name in ("spatial", "tensor", "auto")),
    ],
    ids=str,
)
def test_a_residual_network_is_split(parallel, devices):
    model, _ = residual_network()
    with shoal.compile(model, devices=devices, parallel=parallel) as program:
        check(program, model, [randoms(batch, images=(batch, 3, 32, 32)) for batch in (1, 5)])


@pytest.mark.slow
def test_rows_are_split_at_any_stride_dilation_and_padding():
    model = parse(
        """(float[n, 2, h, 6] x) => (float[n, 3, p, q] y) {
            a = Conv <pads = [3, 1, 0, 1], dilations = [2, 1]> (x, w)
            b = MaxPool <kernel_shape = [3, 2], strides = [2, 1], pads = [1, 0, 1, 0], ceil_mode = 1> (a)
            c = Conv <strides = [3, 1], auto_pad = "SAME_LOWER"> (b, v)
            y = AveragePool <kernel_shape = [2, 2], pads = [1, 0, 0, 0], count_include_pad = 1> (c)
        }""",
        **randoms(0, w=(3, 2, 3, 3), v=(3, 3, 2, 2)),
    )
    with shoal.compile(model, devices=["cpu"] * 4, parallel="spatial") as program:
        check(program, model, [randoms(h, x=(2, 2, h, 6)) for h in (3, 4, 10, 23, 600)])
        assert 0 < max(program.bytes_sent) < 0.1 * (2 * 2 * 600 * 6 * 4)
        assert not program.plan.whole


@pytest.mark.slow
def test_micro_batches_pass_through_a_merged_batch():
    model = parse(
        """(float[batch, tokens, 6] x) => (float[batch, tokens, 6] y, float[batch, tokens, 6] early) {
            early = MatMul(x, w)  rows = Reshape(early, flat)  a = Gemm(rows, w)  b = Gemm(a, w)  c = Gemm(b, w)
            shape = Shape(x)  d = Reshape(c, shape)  y = Add(d, early)
        }""",
        flat=[-1, 6],
        **randoms(0, w=(6, 6)),
    )
    with shoal.compile(model, devices=["cpu"] * 3, parallel="pipeline") as program:
        check(program, model, [randoms(n, x=(n, 5, 6)) for n in (1, 7, 13)])
        assert program.plan.micro_batches == 6
        assert flops_by_rank(program, 3, batch=12, tokens=5).all()


def test_stages_share_an_operator_that_is_too_long_for_one():
    model = parse(
        """(float[n, 64] x) => (float[n, 1001] y) {
            a = MatMul(x, w)  b = MatMul(a, v)  logits = MatMul(b, head)  y = Softmax(logits)
        }""",
        **{name: w / 16 for name, w in randoms(0, w=(64, 512), v=(512, 256), head=(256, 1001)).items()},
    )
    (whole,) = shoal.plan(model, devices="cpu", shapes={"x": (16, 64)}).ranks
    with shoal.compile(named(model), devices=["cpu"] * 4, parallel="pipeline") as program:
        check(program, model, [randoms(n, x=(n, 64)) for n in (1, 13)])
        flops, weights, plan = flops_by_rank(program, 4, n=16), weight_bytes_by_rank(program), program.plan
    assert flops.max() <= 0.35 * whole.flops <= 0.35 * flops.sum()
    assert weights.max() <= 0.35 * whole.weight_bytes
    np.testing.assert_allclose([load.flops for load in plan.ranks], flops, rtol=0.01)
    assert "Shared by stages 2 to 3: logits" in str(plan)


MIXING = """(float[n, 4] x) => (float[1, 4] mean, float[n, 4] centered, float[n, 4] soft, float[n, n] gram,
                               float[4, 4] moment, float[1, 4] most, float[n, 4] sums) {
    y = MatMul(x, w)
    mean = ReduceMean(y, zero)  centered = Sub(y, mean)  soft = Softmax <axis = 0> (y)  most = ReduceMax(y, zero)
    t = Transpose(y)  gram = MatMul(y, t)  moment = MatMul(t, y)  sums = CumSum(y, first)
}"""


@pytest.mark.parametrize("devices", on("cpu cpu cpu"))
def test_operators_that_mix_the_batch_give_the_one_device_answer(devices):
    model = named(parse(MIXING, zero=[0], first=0, **randoms(0, w=(4, 4))))
    with shoal.compile(model, devices=devices, parallel="data") as program:
        check(program, model, [randoms(n, x=(n, 4)) for n in (1, 2, 7)])
        assert "most" in program.plan.whole
        assert "Run whole on every rank" in str(program.plan)


@pytest.mark.parametrize("devices", on("~cpu cpu", "~cpu cpu cpu", "~cpu cpu cpu cpu"))
def test_a_bidirectional_lstm_is_split_by_batch(devices):
    model = parse(
        """(float[time, n, 6] x) => (float[time, 2, n, 16] y, float[2, n, 16] h, float[2, n, 16] c) {
            y, h, c = LSTM <hidden_size = 16, direction = "bidirectional"> (x, w, r, b)
        }""",
        **{name: w / 4 for name, w in randoms(0, w=(2, 64, 6), r=(2, 64, 16), b=(2, 128)).items()},
    )
    with shoal.compile(model, devices=devices, parallel="data") as program:
        check(program, model, [randoms(n, x=(time, n, 6)) for time, n in ((4, 1), (1, 7), (9, 5))])
        loads = [load.flops for load in program.plan.ranks]
        assert max(loads) < 1.1 * shoal.plan(model, devices="cpu").ranks[0].flops


BRANCHES = """(float[n, 8] x) => (float[n, 8] y, float[n, 12] side) {
    a = MatMul(x, w0)  side = Relu(a)  b = MatMul(side, w1)  c = Tanh(b)  d = MatMul(c, w2)  y = Add(d, x)
}"""


def branches():
    return named(parse(BRANCHES, **randoms(0, w0=(8, 12), w1=(12, 6), w2=(6, 8))))


@pytest.mark.parametrize("devices", on("cpu cpu", "cuda cuda", "cuda cpu"))
def test_annotations_place_nodes_and_split_tensors(devices):
    model, wishes = branches(), {"w0": {"axis": 1}, "c": {"rank": 1}, "d": {"rank": 0}}
    with shoal.compile(model, devices=devices, parallel="annotated", annotations=wishes) as program:
        check(program, model, [randoms(n, x=(n, 8)) for n in (1, 6)])
        placed = dict(program.plan.operators)
    assert (placed["a"].columns.count, placed["b"].column, placed["d"].column) == (12, 1, 0)


@pytest.mark.parametrize(
    "options", [{"parallel": "annotated", "annotations": {"y": {"rank": 1}}}, {"parallel": "data"}]
)
def test_a_build_for_one_call_does_without_what_it_has_folded_away(options):
    model = parse("(float[k, n] a, float[k, m] b) => (c, y) { c = Max(a, b) s = Shape(c) y = ConstantOfShape(s) }")
    with shoal.compile(model, devices=["cpu"] * 2, **options) as program, pytest.warns(match="does not apply"):
        found = program.run({"a": np.ones((1, 1), np.float32), "b": np.ones((1, 0), np.float32)})
    assert found["c"].shape == found["y"].shape == (1, 0)


def annotated(devices):
    model = branches()
    model.ir_version = 11
    model.configuration.add(name="pair", num_devices=2)
    nodes = {node.name: node.device_configurations.add(configuration_id="pair") for node in model.graph.node}
    for name, axis in (("w0", 1), ("w1", 0)):
        spec = nodes["a" if axis else "b"].sharding_spec.add(tensor_name=name, device=devices)
        spec.sharded_dim.add(axis=axis).simple_sharding.add(num_shards=2)
    nodes["d"].pipeline_stage = 1
    return onnx.load_from_string(model.SerializeToString())


@pytest.mark.slow
def test_the_annotations_of_onnx_are_obeyed():
    with shoal.compile(annotated([0, 1]), devices=["cpu"] * 2, parallel="annotated") as program:
        check(program, branches(), [randoms(0, x=(3, 8))])
        assert allreduces(program) == 1
        assert dict(program.plan.operators)["d"].column == 1


@pytest.mark.parametrize(
    ("model", "ranks", "options", "message"),
    [
        (annotated([1, 0]), 2, {}, "over all 2 devices in order"),
        (annotated([0, 1]), 3, {}, "annotated for 2 devices"),
        (branches(), 2, {}, "needs annotations"),
        (branches(), 2, {"annotations": {"z": {"rank": 0}}}, "no node or tensor 'z'"),
        (branches(), 2, {"annotations": {"a": {"rank": 2}}}, "ranks are 0 to 1"),
        (branches(), 2, {"annotations": {"w0": {"axis": 2}}}, "has 2 dimensions"),
        (branches(), 2, {"annotations": {"a": 1}}, "must be"),
        (branches(), 2, {"parallel": "spatial"}, "needs an input of images"),
        (branches(), 2, {"parallel": "model"}, "must be one of"),
        (branches(), 2, {"parallel": "data", "annotations": {}}, "needs parallel='annotated'"),
        (branches(), 2, {"memory_limit": "1 GB"}, "number of bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_obeyed_is_named(model, ranks, options, message):
    with pytest.raises(shoal.Error, match=message):
        shoal.plan(model, devices=["cpu"] * ranks, **{"parallel": "annotated"} | options)


@pytest.mark.slow
def test_a_bad_index_on_one_rank_leaves_the_ranks_usable():
    model, inputs = transformer(layers=1), tokens(4)
    with shoal.compile(model, devices=["cpu"] * 2, parallel="data") as program:
        with pytest.raises(shoal.Error, match="Check the inputs"):
            program.run(inputs | {"ids": inputs["ids"] + [[0], [0], [0], [50]]})
        check(program, model, [inputs])
