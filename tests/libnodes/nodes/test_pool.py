from functools import partial

import numpy as np
import pytest

import shoal
from libnodes import Pool
from tests.libnodes import references
from tests.libnodes.cases import Cases, expansions
from tests.models import parse


def counts_past_padding(x, y, kernel_shape, strides, pads=(), count_include_pad=0, **_):
    """Whether padding is counted, and the last window reaches past it."""
    ends = (np.array(y.shape[2:]) - 1) * strides + kernel_shape
    return count_include_pad and any(pads) and any(ends > np.reshape(pads, (2, -1)).sum(0) + x.shape[2:])


def draw(cases, kinds=2):
    cases.begin("float32", "float32", "float16", "bfloat16")
    space, kernel, attributes = cases.window(cases.pick(1, 2, 2, 3), fits_padding=True)
    attributes["kernel_shape"] = kernel
    if "pads" in attributes:
        attributes["ceil_mode"] = cases.pick(0, 1)
    op_type, reference = cases.pick(
        *[("MaxPool", references.max_pool), ("AveragePool", references.average_pool)][:kinds]
    )
    if op_type == "AveragePool":
        attributes["count_include_pad"] = cases.pick(0, 1)
    # Mostly negative, so that padding taken for zero would win a maximum.
    x = cases.given(cases.rng.standard_normal([cases.pick(1, 2, 3), cases.pick(1, 3, 8, 32), *space]) - 1, False)
    y = cases.apply(op_type, partial(reference, **attributes), x, **attributes)
    is_plain = max(attributes["dilations"]) == 1 and not counts_past_padding(x[1], y[1], **attributes)
    cases.expect(y, f"{op_type} {x[1].shape} {attributes}", () if is_plain else ("oneDNN", "cuDNN"))


@expansions("cuDNN")
def test_drawn_pools_match_numpy(device, expansion, lays_out):
    cases = Cases(seed=lays_out)
    for _ in range(60):
        draw(cases)
    cases.check(Pool, device, expansion, lays_out)


def test_tiled_maxima_match_numpy():
    cases = Cases(seed=2)
    for _ in range(40):
        draw(cases, kinds=1)
    cases.check(Pool, "cpu", "tiled")


@pytest.mark.parametrize("lays_out", [True, False])
def test_tiled_maxima_of_bytes_match_numpy(lays_out):
    cases = Cases(seed=3)
    for _ in range(16):
        cases.begin("int8", "uint8")
        space, kernel, attributes = cases.window(cases.pick(1, 2, 2, 3), fits_padding=True)
        attributes["kernel_shape"] = kernel
        values = cases.rng.integers(0, 256, [cases.pick(1, 2), cases.pick(1, 3, 70), *space]).astype(cases.dtype)
        x = cases.given(values, False)
        cases.expect(cases.apply("MaxPool", partial(references.max_pool, **attributes), x, **attributes), attributes)
    cases.check(Pool, "cpu", "tiled", lays_out)


def test_a_maximum_keeps_infinities_and_nan(device):
    graph = "(float[1, 1, 6] x) => (float[1, 1, 3] y) { y = MaxPool <kernel_shape = [2], strides = [2]> (x) }"
    with shoal.compile(parse(graph), devices=device) as program:
        y = program.run({"x": [[[-np.inf, -np.inf, np.nan, 1, 1, np.nan]]]})["y"]
    np.testing.assert_array_equal(y, [[[-np.inf, np.nan, np.nan]]])


@pytest.mark.parametrize("width", ["7", "n"])
def test_a_window_far_larger_than_its_input_costs_no_more_than_that(device, width):
    """All of its taps would take hours."""
    pool = "<kernel_shape = [2000000, 2000000], strides = [2000000, 2000000], ceil_mode = 1"
    body = f"y = AveragePool {pool}, count_include_pad = 1, pads = [1, 0, 0, 2]> (x) z = MaxPool {pool}> (x)"
    model = parse(f"(float[2, 8, 5, {width}] x) => (float[2, 8, 1, 1] y, float[2, 8, 1, 1] z) {{ {body} }}")
    x = np.random.default_rng(0).standard_normal((2, 8, 5, 7), np.float32)
    with shoal.compile(model, devices=device) as program:
        y, z = program.run({"x": x}).values()
    np.testing.assert_allclose(y, x.sum((2, 3), keepdims=True) / (6 * 9), atol=1e-6)
    np.testing.assert_array_equal(z, x.max((2, 3), keepdims=True))
