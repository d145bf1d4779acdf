from functools import partial

import numpy as np
import pytest

import shoal
from libnodes import Softmax
from sdfg_frontend import import_onnx
from tests.libnodes.cases import Cases
from tests.models import parse
from transforms import Offload


def log_softmax(x, axis=-1):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


KINDS = {"LogSoftmax": log_softmax, "Softmax": lambda x, axis=-1: np.exp(log_softmax(x, axis))}


def test_rows_of_any_length_match_numpy(vector_width):
    cases = Cases(seed=0)
    for shape in [(3, 1), (2, 3, 5), (900, 19), (5, 32), (7, 47), (2, 1025), (2, 300_001)]:
        for op_type, function in KINDS.items():
            cases.expect(cases.apply(op_type, function, cases.random(shape, scale=cases.pick(1, 30))), f"{shape}")
    x, w = cases.random([2, 1, 4, 5]), cases.random([21, 1, 1, 1], True)
    image = cases.apply("Conv", lambda x, w: x * w[:, 0], x, w)  # whose channels are innermost
    shares = cases.apply("Softmax", partial(KINDS["Softmax"], axis=1), image, axis=1)
    cases.expect(cases.apply("Neg", np.negative, shares), "channels")
    cases.check(Softmax, "cpu", "rows")


def test_a_softmax_that_was_expanded_first_can_still_be_offloaded():
    sdfg = import_onnx(parse("(float[n, 40] x) => (y) { y = Softmax(x) }")).sdfg
    sdfg.expand_library_nodes()
    assert Offload().apply_pass(sdfg, {}) == 3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rows_keep_infinities_nan_and_tiny_shares():
    cases, x = Cases(seed=0), np.zeros((7, 37))
    x[0, 36], x[1, 0], x[2, 20], x[3], x[4, 1:], x[5, 1:], x[6] = np.nan, np.nan, np.inf, -np.inf, -np.inf, -60, -3e38
    for op_type, function in KINDS.items():
        cases.expect(cases.apply(op_type, function, cases.given(x, False)), op_type)
    with shoal.compile(cases.model(), devices="cpu") as program:
        cases.check_expansions(program.sdfg, Softmax, "rows")
        logarithms, shares = program.run(cases.inputs).values()
    expected = log_softmax(x)
    expected[5, 0] = -36 * np.exp(-60)
    np.testing.assert_allclose(logarithms, expected, rtol=1e-6)
    np.testing.assert_allclose(shares, np.exp(expected), rtol=1e-6)


def test_a_share_may_be_subnormal():
    x = np.float32([[0, -90, -100, -103, -104.5, -1e4]])
    with shoal.compile(parse("(float[1, 6] x) => (y) { y = Softmax(x) }"), devices="cpu") as program:
        np.testing.assert_allclose(program.run({"x": x})["y"], np.exp(x.astype(float)), rtol=1e-6, atol=1e-45)
