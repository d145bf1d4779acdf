import itertools
from functools import partial

import numpy as np
import pytest

from libnodes import Conv
from tests.libnodes import references
from tests.libnodes.cases import Cases, expansions


def draw(cases):
    cases.begin("float32", "float32", "float16", "bfloat16")
    space, kernel, attributes = cases.window(cases.pick(1, 2, 2, 2, 3))
    group = attributes["group"] = cases.pick(1, 1, 1, 2, 3, 8)
    channels, filters = (1, cases.pick(1, 1, 2)) if group == 8 else (cases.pick(1, 3, 8, 16), cases.pick(1, 5, 8, 16))
    add(cases, space, kernel, channels, filters, attributes)


def add(cases, space, kernel, channels, filters, attributes):
    group = attributes["group"]
    x = cases.random([cases.pick(1, 2, 3), group * channels, *space])
    w = cases.random(
        [group * filters, channels, *kernel], cases.pick(True, True, False), (channels * np.prod(kernel)) ** -0.5
    )
    bias = [cases.random([group * filters], cases.pick(True, False))] * cases.pick(0, 1, 1)
    y = cases.apply("Conv", partial(references.conv, **attributes), x, w, *bias, **attributes)
    first = len(cases.nodes)
    cases.expect(
        cases.epilogue(y), f"{x[1].shape} {w[1].shape} {attributes} {[n.op_type for n in cases.nodes[first:]]}"
    )


@expansions("cuDNN")
def test_drawn_convolutions_match_numpy(device, expansion, lays_out):
    cases = Cases(seed=lays_out)
    for _ in range(60):
        draw(cases)
    cases.check(Conv, device, expansion, lays_out)


def test_tiled_convolutions_match_numpy(vector_width):
    cases = Cases(seed=4)
    for n in range(60):
        space, kernel, attributes = cases.window(cases.pick(1, 2, 2, 3) if n % 4 else 2)
        attributes |= {"group": 1}
        if n % 4 == 0:  # large enough for Winograd's form
            space, kernel = cases.integers(11, 19, 2), [3, 3]
            attributes |= {"strides": [1, 1], "dilations": [1, 1]}
        elif n > 36:  # most of each window lies in the padding
            space, kernel = (
                [*cases.integers(2, 6, rank := cases.pick(0, 1, 1, 2)), cases.pick(25, 30)],
                [3] * (rank + 1),
            )
            gaps = [*cases.integers(1, 7, rank), cases.pick(16, 24, 33)]
            pads = [gap + cases.pick(0, 0, 2) for gap in gaps * 2]
            attributes = {"strides": cases.integers(1, 2, rank + 1), "dilations": gaps, "pads": pads, "group": 1}
        channels, filters = cases.pick(3, 32, 37, 48, 208, 600), cases.pick(1, 2, 3, 4, 16, 29, 48, 64, 64, 144)
        x = cases.random([cases.pick(1, 3), channels, *space])
        w = cases.random([filters, channels, *kernel], True, (channels * np.prod(kernel)) ** -0.5)
        y = cases.apply("Conv", partial(references.conv, **attributes), x, w, cases.random([filters]), **attributes)
        cases.expect(cases.epilogue(y), f"{x[1].shape} {w[1].shape} {attributes}")
    cases.check(Conv, "cpu", "tiled")


def test_tiled_depthwise_convolutions_match_numpy(vector_width):
    cases = Cases(seed=5)
    for taps, stride, dilation in itertools.product((1, 3, 4, 5, 7, 31), (1, 2, 3), (1, 2)):
        space, kernel, attributes = cases.window(cases.pick(1, 2, 2, 3))
        space[-1], kernel[-1] = taps * dilation + cases.pick(0, 9, 250), taps
        attributes["strides"][-1], attributes["dilations"][-1] = stride, dilation
        attributes["group"] = channels = cases.pick(2, 16, 29, 80)
        x, w = cases.random([cases.pick(1, 2), channels, *space]), cases.random([channels, 1, *kernel], True, 0.3)
        y = cases.apply("Conv", partial(references.conv, **attributes), x, w, cases.random([channels]), **attributes)
        cases.expect(cases.epilogue(y), f"{x[1].shape} {w[1].shape} {attributes}")
    cases.check(Conv, "cpu", "tiled")


@pytest.mark.gpu
def test_every_candidate_of_the_tuned_convolution_matches_numpy(capfd):
    cases = Cases(seed=2)
    for _ in range(24):
        cases.begin("float16", "bfloat16")
        space, kernel, attributes = cases.window(2)
        add(cases, space, kernel, cases.pick(8, 24, 64, 136), cases.pick(8, 40, 64, 200), attributes | {"group": 1})
    for size, stride in [(1, 1), (1, 1), (1, 2), (3, 1), (3, 2), (5, 1), (5, 2), (7, 1)] * 2:
        cases.begin("float16", "bfloat16")
        attributes = {"strides": [stride] * 2, "dilations": [1, 1], "pads": cases.integers(0, size // 2, 4)}
        channels, filters, group = (cases.pick(16, 520), 72, 1) if size == 1 else (1, 1, cases.pick(8, 72))
        add(cases, cases.integers(7, 19, 2), [size] * 2, channels, filters, attributes | {"group": group})
    cases.check(Conv, "cuda", "tuned")
    names = cases.check_every_candidate(Conv, "tuned", capfd)
    assert {name.split()[0] for name in names} >= {"cuDNN", "cuBLASLt", "tiles", "depthwise"}


@pytest.mark.gpu
def test_every_candidate_takes_groups_lines_and_any_channels(capfd):
    cases = Cases(seed=6)
    for channels, filters in itertools.product((9, 10, 20, 48), (3, 6, 36, 48)):
        cases.begin("float16", "bfloat16")
        space, kernel, attributes = cases.window(cases.pick(1, 2))
        add(cases, space, kernel, channels, filters, attributes | {"group": cases.pick(1, 3)})
    cases.check(Conv, "cuda", "tuned")
    assert "tiles 128x64/1" in cases.check_every_candidate(Conv, "tuned", capfd)


@pytest.mark.gpu
def test_every_depthwise_candidate_takes_any_window_and_channels(capfd):
    cases = Cases(seed=7)
    for channels, taps, stride in itertools.product((16, 12, 6, 5), (3, 4, 5, 7, 9), (1, 2)):
        cases.begin("float16", "bfloat16")
        rank, gap = 2 if taps % 3 == 0 else cases.pick(1, 2), cases.pick(1, 1, 2, 5)
        attributes = {"strides": [stride] * rank, "dilations": [gap] * rank, "group": channels}
        attributes["pads"] = cases.integers(taps // 2 * gap, taps * gap, 2 * rank)
        add(cases, cases.integers(3, 19, rank), [taps] * rank, 1, 1, attributes)
    cases.check(Conv, "cuda", "tuned")
    names = cases.check_every_candidate(Conv, "tuned", capfd)
    assert names >= {f"depthwise {form}" for form in ("8x4", "8x1", "4x7", "4x2", "2x7", "2x4", "1x7", "1x1")}


@pytest.mark.gpu
def test_every_candidate_reads_some_channels_of_a_wider_image(capfd):
    cases, plain = Cases(seed=8), {"strides": [1, 1], "dilations": [1, 1], "pads": [0] * 4}
    for first, count, taps, is_depthwise in itertools.product((0, 3, 4, 8), (16, 10), (1, 3), (False, True)):
        cases.begin("float16")
        wide = cases.apply(
            "Conv",
            partial(references.conv, **plain),
            cases.random([2, 8, 7, 9]),
            cases.random([32, 8, 1, 1], True, 0.3),
        )
        bounds = [cases.integer_list(n) for n in (first, first + count, 1)]
        x = cases.apply("Slice", lambda x, a, b, _: x[:, a[0] : b[0]], wide, *bounds)
        attributes = plain | {"pads": [taps // 2] * 4, "group": count if is_depthwise else 1}
        w = cases.random([count, 1 if is_depthwise else count, taps, taps], True, 0.3)
        y = cases.apply("Conv", partial(references.conv, **attributes), x, w, **attributes)
        cases.expect(cases.apply("Add", np.add, y, x), f"{count} from {first} by {w[1].shape}")
    assert {"cuDNN", "cuBLASLt"} < cases.check_every_candidate(Conv, "tuned", capfd)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "tf32"])
def test_convolutions_over_few_channels_in_lower_precision(device, precision):
    cases = Cases(seed=3)
    for _ in range(12):
        space, kernel, attributes = cases.window(cases.pick(1, 2, 2, 3))
        add(cases, space, kernel, cases.pick(1, 3, 4), 16, attributes | {"group": 1})
    expansion = "oneDNN" if device == "cpu" else "cuDNN" if precision == "tf32" else "tuned"
    cases.check(Conv, device, expansion, precision=precision)
