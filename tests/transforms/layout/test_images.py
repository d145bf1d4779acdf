"""What lies between two convolutions keeps their layout, and gives ONNX Runtime's results."""

import numpy as np
import pytest

from libnodes import Compute, LayerNorm, Reshape
from libnodes.formulas import sizes
from tests.models import parse, randoms
from tests.sdfg_frontend.cases import Case, check
from tests.transforms.test_passes import operators, transformed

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
