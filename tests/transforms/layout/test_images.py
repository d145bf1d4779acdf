"""What lies between two convolutions keeps their layout, and gives ONNX Runtime's results."""

import numpy as np
import pytest

import shoal
from libnodes import Compute, LayerNorm, Reshape
from libnodes.formulas import sizes
from tests.models import parse, randoms
from tests.sdfg_frontend.cases import Case, check
from tests.transforms.test_passes import operators, run_and_compare, transformed
from transforms.fusion.stack_sums import StackSums
from transforms.layout.split_column_sums import SplitColumnSums

EXPORTED = """rows = Reshape(c, grouped) normal = InstanceNormalization(rows, per_group, per_group)
    shape = Shape(c) back = Reshape(normal, shape) h = Mul(back, per_pixel)"""
BETWEEN = {
    "groups": "h = GroupNormalization<num_groups = 4>(c, per_channel, per_channel)",
    "one group": "h = GroupNormalization<num_groups = 1>(c, per_channel, per_channel)",
    "instances": "h = InstanceNormalization(c, per_channel, per_channel)",
    "groups, as PyTorch exports them": EXPORTED,
    "a transposed convolution": "h = ConvTranspose<strides = [2, 2]>(c, wide)",
    "joined and resized": """again = Relu(c) both = Concat<axis = 3>(c, again)
        h = Resize<mode = "linear">(both, , scales)""",
}


def network(between, shape="n, 3, height, width"):
    weights = randoms(0, w=(16, 3, 1, 1), v=(4, 16, 1, 1), wide=(16, 16, 3, 3))
    weights |= randoms(1, per_channel=(16,), per_group=(4,), per_pixel=(16, 1, 1))
    weights |= {"grouped": np.array([0, 4, -1]), "scales": np.float32([1, 1, 2, 1.5]), "b": np.ones(16, np.float32)}
    used = {name: value for name, value in weights.items() if name in between or name in "wvb"}
    model = parse(f"(float[{shape}] x) => (float y) {{ c = Conv(x, w, b) {between} y = Conv(h, v) }}", **used)
    model.graph.name = f"{between} for {shape}"
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_no_image_between_convolutions_is_transposed(between):
    sdfg = transformed(network(between)).sdfg
    images = [
        (name, desc)
        for name, desc in sdfg.arrays.items()
        if desc.transient and {"n_height", "n_width"} <= sizes.names(*desc.shape)
    ]
    assert len(images) > 2 and [name for name, desc in images if desc.strides[1] != 1] == []
    assert not operators(sdfg, LayerNorm | Reshape)


def test_the_results_between_convolutions_are_right(device):
    shapes = {"n, 3, height, width": (2, 3, 37, 21), "1, 3, 700, 1": (1, 3, 700, 1), "3, 3, 1, 1": (3, 3, 1, 1)}
    cases = [
        Case(network(between, declared), randoms(2, x=shape), tolerance=3e-5)
        for between in BETWEEN.values()
        for declared, shape in shapes.items()
        if "Instance" not in between or shape[2] > 1
    ]
    # A large mean does not cancel the variance.
    body = "c = Conv(x, w) y = InstanceNormalization(c, ones, zeros)"
    weights = {"w": np.ones((2, 1, 1), np.float32), "ones": np.ones(2, np.float32), "zeros": np.zeros(2, np.float32)}
    signs = np.resize(np.float32([1, -1]), (1, 1, 2000))
    offset = Case(parse(f"(float[1, 1, 2000] x) => (float[1, 2, 2000] y) {{ {body} }}", **weights), {"x": signs + 1e4})
    check([*cases, offset.gives(np.repeat(signs, 2, axis=1))], device)


@pytest.mark.parametrize(
    ("shape", "axes", "steps"), [("2, 900, 8", [1], 2), ("2, 40, 30, 8", [1, 2], 2), ("2, 9, 8", [1], 1)]
)
def test_a_long_sum_down_columns_has_two_steps(shape, axes, steps):
    model = parse(f"(float[{shape}] x) => (float y) {{ y = ReduceSum(x, axes) }}", axes=np.array(axes))
    assert len(operators(transformed(model).sdfg, Compute)) == steps


def with_sums_as_on_a_gpu(passes):
    at = next(n for n, step in enumerate(passes) if isinstance(step, SplitColumnSums))
    return [*passes[:at], SplitColumnSums(shifts_squares=True), StackSums(), *passes[at + 1 :]]


@pytest.mark.parametrize("space", [(40, 30), (1000,), (3, 17, 11)])
def test_a_norm_of_halves_reads_its_image_once_for_both_statistics(device, space):
    """A large mean, a border of outliers and a channel that is constant all keep their variance."""
    x = np.random.default_rng(0).standard_normal((2, 8, *space)).astype(np.float16)
    x[:, 1] += 500
    x[:, 2, ..., 0], x[:, 3] = 300, 77.7
    weights = {"w": np.eye(8, dtype=np.float16).reshape(8, 8, *[1] * len(space))}
    weights |= {"ones": np.ones(8, np.float16), "zeros": np.zeros(8, np.float16)}
    port, body = f"float16[n, {str(x.shape[1:])[1:-1]}]", "c = Conv(x, w) y = InstanceNormalization(c, ones, zeros)"
    model = parse(f"({port} x) => ({port} y) {{ {body} }}", **weights)
    with shoal.compile(model, devices=device, passes=with_sums_as_on_a_gpu if device == "cpu" else None) as program:
        found, sdfg = program.run({"x": x})["y"], program.sdfg
    wide, axes = x.astype(float), tuple(range(2, x.ndim))
    expected = (wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + 1e-5)
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=3e-3)
    stacks = [node for node, _ in operators(sdfg, Compute) if [x.op for x in node.body.args[1:]] == ["reduce"] * 2]
    assert len(stacks) == 1


def test_sums_are_not_stacked_if_one_needs_the_other():
    body = "a = ReduceSum(x, axes) d = Sub(x, a) b = ReduceMax(d, axes) c = ReduceMin(x, axes) y = Sum(x, a, b, c)"
    model = parse(f"(float[n, 9] x) => (float[n, 9] y) {{ {body} }}", axes=np.array([1]))
    sdfg = run_and_compare(model, randoms(0, x=(5, 9)), passes=with_sums_as_on_a_gpu)
    assert len(operators(sdfg, Compute)) == 3


@pytest.mark.parametrize(("on_gpu", "copies"), [(True, 0), (False, 1)])
def test_a_gpus_convolution_reads_some_channels_where_they_lie(on_gpu, copies):
    body = "c = Conv(x, w) s = Slice(c, first, stop, axis) y = Conv(s, v)"
    weights = randoms(0, w=(32, 8, 1, 1), v=(8, 16, 3, 3)) | {"first": [8], "stop": [24], "axis": [1]}
    model = parse(f"(float[n, 8, 9, 9] x) => (float[n, 8, 7, 7] y) {{ {body} }}", **weights)
    assert len(operators(transformed(model, on_gpu, "fp16").sdfg, Compute)) == 2 + copies
