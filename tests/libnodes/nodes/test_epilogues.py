"""A fused bias and activation give what the separate operators would, for any parameter and any special value."""

import itertools
from functools import partial

import numpy as np
import pytest

from libnodes import Conv, Gemm
from tests.libnodes import references
from tests.libnodes.cases import Cases

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

#: The types that each expansion is tried with.
TYPES = {"tiled": ["float32"], "oneDNN": ["float32"], "tuned": ["float16"]}
TYPES |= dict.fromkeys(["cuDNN", "cuBLASLt"], ("float32", "float16"))


def product(cases, kind, form, bias=(), constant=True):
    """The sum of products, with its channels in dimension 1. The values of ``bias`` go to them in turn."""
    filters = {"narrow depthwise": 4, "depthwise": 8}.get(form, 16)
    # A product takes in a bias of special values only if it cannot know them.
    biases = [cases.given(np.resize(bias, filters), constant and kind is Conv)] if bias else []
    if kind is Gemm:
        x, w = cases.random([5, 8]), cases.random([8, filters], True, 0.5)
        return cases.apply("Gemm", lambda x, w, bias=0: x @ w + bias, x, w, *biases)
    group = filters if "depthwise" in form else 1
    attributes = {"strides": [1, 1], "dilations": [1, 1], "pads": [1] * 4, "group": group}
    w = cases.random([filters, 8 if group == 1 else 1, 3, 3], True, 0.3)
    x = cases.random([2, group * w[1].shape[1], 6, 6])
    return cases.apply("Conv", partial(references.conv, **attributes), x, w, *biases, **attributes)


def activated(cases, y, activation):
    op_type, attributes, limits, function = activation
    return cases.apply(op_type, lambda x, *_: function(x), y, *(cases.given(n, True) for n in limits), **attributes)


def activations(kind, expansion, forms):
    cases = Cases(seed=0)
    for dtype in TYPES[expansion]:
        cases.begin(dtype)
        for form in forms:
            for activation in references.ALL_ACTIVATIONS:
                y = activated(cases, product(cases, kind, form), activation)
                cases.expect(y, f"{form} {activation[:3]}")
    return cases


def special_values(kind, expansion, forms):
    cases = Cases(seed=1)
    for dtype in TYPES[expansion]:
        cases.begin(dtype)
        for form in forms:
            for constant in (True, False):
                y = product(cases, kind, form, [-np.inf, np.inf, np.nan, 1], constant)
                cases.expect(y, f"{form} bias {constant=}")
            y = product(cases, kind, form)
            mask = cases.given(np.resize([-np.inf, 0, np.inf], y[1].shape), True)
            cases.expect(cases.apply("Add", np.add, y, mask), f"{form} mask")
            for activation in references.ALL_ACTIVATIONS[: len(references.ACTIVATIONS) + 1]:
                nan = [] if activation[0] in ("Relu", "Clip") else [np.nan]  # which a vendor's may drop
                for bias in ([-np.inf, np.inf, *nan, 1], [-1e4, 1e4, -100, 100]):
                    y = activated(cases, product(cases, kind, form, bias), activation)
                    cases.expect(y, f"{form} {bias} {activation[:3]}")
    return cases


@pytest.mark.parametrize("draw", [activations, special_values])
@pytest.mark.parametrize(
    ("kind", "expansion", "forms"),
    [
        pytest.param(Conv, "oneDNN", ["narrow depthwise", "dense"], marks=pytest.mark.slow),
        pytest.param(Conv, "tiled", ["dense"], marks=pytest.mark.slow),
        (Gemm, "oneDNN", ["dense"]),
        (Gemm, "tiled", ["dense"]),
    ],
)
def test_epilogues_on_the_cpu(draw, kind, expansion, forms):
    draw(kind, expansion, forms).check(kind, "cpu", expansion)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("draw", "kind", "expansion", "forms"),
    [
        # cuDNN compiles an engine for most of these cases, in a second or so.
        pytest.param(activations, Conv, "cuDNN", ["narrow depthwise"], id="cuDNN-activations", marks=pytest.mark.slow),
        pytest.param(special_values, Conv, "cuDNN", ["dense"], id="cuDNN-special_values", marks=pytest.mark.slow),
        *(
            pytest.param(draw, kind, expansion, forms, id=f"{expansion}-{draw.__name__}")
            for kind, expansion, forms in ((Conv, "tuned", ["depthwise", "dense"]), (Gemm, "cuBLASLt", ["dense"]))
            for draw in (activations, special_values)
        ),
    ],
)
def test_epilogues_of_every_candidate_on_the_gpu(draw, kind, expansion, forms, capfd):
    assert len(draw(kind, expansion, forms).check_every_candidate(kind, expansion, capfd)) > 1


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "expansion"), [(Conv, "cuDNN"), (Conv, "tuned"), (Gemm, "tuned"), (Gemm, "cuBLASLt")])
def test_every_candidate_waits_for_a_residual_that_the_kernel_before_it_writes_late(kind, expansion, capfd):
    """That kernel has long sums for few threads, so it leaves the next one the time and the room to start."""
    cases, attributes = Cases(seed=0), {"strides": [1, 1], "dilations": [1, 1], "pads": [0] * 4}

    def image(value):
        return cases.apply("Transpose", lambda x: x.transpose(0, 3, 1, 2), value, perm=[0, 3, 1, 2])

    for dtype, taps, has_bias in itertools.product(("float16", "bfloat16"), (1, 3), (False, True)):
        cases.begin(dtype)
        biases, pixels = [cases.random([72], True)] * has_bias, [2, 4, 4] if kind is Conv else [32 * taps]
        terms = cases.random([*pixels, 1, 4096], scale=0.3), cases.random([72, 4096], True)
        products = cases.apply("Mul", np.multiply, *terms)
        late = cases.apply("ReduceMax", lambda x, _: x.max(-1), products, cases.integer_list(-1), keepdims=0)
        if kind is Conv:
            x, w = image(cases.random([2, 3 + taps, 3 + taps, 136])), cases.random([72, 136, taps, taps], True, 0.03)
            y, late = cases.apply("Conv", partial(references.conv, **attributes), x, w, *biases), image(late)
        else:
            x, w = cases.random([*pixels, 136]), cases.random([136, 72], True, 0.1)
            y = cases.apply("Gemm", lambda x, w, bias=0: x @ w + bias, x, w, *biases)
        cases.expect(cases.apply("Add", np.add, y, late), f"{taps=} {has_bias=}")
    cases.check_every_candidate(kind, expansion, capfd)


@pytest.mark.gpu
def test_no_engine_of_cudnn_makes_a_number_of_an_infinity_in_the_data(capfd):
    cases, attributes = Cases(seed=0), {"strides": [1, 1], "dilations": [1, 1]}
    cases.begin("float16")
    x = cases.rng.standard_normal((1, 8, 4, 4))
    x[0, 0, 0, :3] = -np.inf, np.inf, np.nan
    for biases in ([], [cases.random([8], True)]):
        operands = cases.given(x, False), cases.given(np.ones((8, 8, 1, 1)), True), *biases
        cases.expect(cases.apply("Conv", partial(references.conv, **attributes), *operands), f"{len(biases)} biases")
    assert len(cases.check_every_candidate(Conv, "cuDNN", capfd)) > 1
