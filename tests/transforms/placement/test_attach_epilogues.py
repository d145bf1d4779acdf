"""A formula that a CPU's kernel applies to its sums gives what a node of its own would."""

import json

import dace
import numpy as np
import pytest

import shoal
import transforms
from libnodes import Conv, QuantizedGemm
from sdfg_frontend import import_onnx
from tests.models import assert_close, parse
from tests.sdfg_frontend.cases import oracle
from transforms.base import Pass
from transforms.placement.attach_epilogues import AttachEpilogues

RNG = np.random.default_rng(0)
STEP = np.float32(2**-5)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def attached(program):
    found = (node for node, _ in program.sdfg.all_nodes_recursive() if isinstance(node, Conv | QuantizedGemm))
    return [node.epilogue is not None for node in found]


def quantized_layers():
    """Each form of the kernels, with narrow and wide rows. The scales are powers of two, so all is exact."""
    lines, weights, x = ["x0 = QuantizeLinear(x, step, zero)"], {"step": STEP, "zero": np.uint8(99)}, "x0"
    for n, (shape, operator) in enumerate(
        [
            ((24, 8, 1, 1), "Conv"),
            ((24, 1, 3, 3), "Conv<group = 24, pads = [1, 1, 1, 1]>"),
            ((192, 24, 3, 3), "Conv<pads = [1, 1, 1, 1]>"),
            ((12, 192, 3, 3), "Conv<pads = [14, 1, 14, 1], dilations = [14, 1]>"),
            ((16, 12, 1, 1), "Conv"),
        ]
    ):
        weights |= {
            f"q{n}": RNG.integers(-128, 128, shape).astype(np.int8),
            f"b{n}": np.rint(normal(shape[0]) * 9) * STEP,
        }
        weights[f"s{n}"] = np.float32(2.0 ** RNG.integers(-11, -8, shape[0]))
        lines.append(f"v{n} = DequantizeLinear({x}, step, zero) w{n} = DequantizeLinear<axis = 0>(q{n}, s{n})")
        lines.append(f"c{n} = {operator}(v{n}, w{n}, b{n})")
        lines.append(f"r{n} = Add(c{n}, v{n})" if shape[1] == 1 else f"r{n} = Relu(c{n})")
        lines.append(f"{(x := f'x{n + 1}')} = QuantizeLinear(r{n}, step, zero)")
    weights |= {"m": RNG.integers(-128, 128, (16, 48)).astype(np.int8), "t": np.float32(2**-8)}
    lines.append(f"""last = Transpose<perm = [0, 2, 3, 1]>({x}) a = DequantizeLinear(last, step, zero)
        u = DequantizeLinear(m, t) p = MatMul(a, u) z = QuantizeLinear(p, step, zero) y = Concat<axis = 0>(z, z)""")
    return parse(f"(float[n, 8, h, w] x) => (y) {{ {' '.join(lines)} }}", **weights)


@pytest.mark.parametrize("threads", [1, 3])
def test_requantizations_are_epilogues_and_stay_exact(threads):
    with shoal.compile(model := quantized_layers(), devices="cpu", threads=threads) as program:
        assert attached(program) == [True] * 6
        for batch, height, width in ((1, 1, 1), (1, 3, 5), (0, 4, 4), (2, 16, 14), (1, 5, 130), (3, 20, 20)):
            feed = {"x": normal(batch, 8, height, width)}
            expected = oracle(model, feed)[0] if batch else np.empty((0, height, width, 48), np.uint8)
            np.testing.assert_array_equal(program.run(feed)["y"], expected, strict=True)


def gated(channels=32, after="Mul(s, g)"):
    """A float convolution, which takes Winograd's form for large images, and then a formula that is no activation."""
    text = f"""(float[n, {channels}, h, w] x) => (y) {{
        c = Conv<pads = [1, 1, 1, 1]>(x, first) s = Sin(c) e = {after} y = Conv(e, second) }}"""
    return parse(text, first=normal(20, channels, 3, 3) / 17, g=normal(20, 1, 1), second=normal(4, 20, 1, 1))


def assert_agrees(program, model, *shapes):
    for shape in shapes:
        feed = {"x": normal(*shape)}
        assert_close(program.run(feed)["y"], oracle(model, feed)[0], 1e-5)


def test_a_float_convolution_takes_any_elementwise_formula():
    with shoal.compile(model := gated(), devices="cpu") as program:
        assert attached(program) == [True, False]
        assert_agrees(program, model, (1, 32, 3, 3), (2, 32, 25, 31))
        stored = dace.SDFG.from_json(program.sdfg.to_json())
    assert [node.epilogue is not None for node, _ in stored.all_nodes_recursive() if isinstance(node, Conv)] == [
        True,
        False,
    ]


def test_a_convolution_without_products_still_runs_its_epilogue():
    text = "(float[n, 0, 3] x) => (y) { c = Conv(x, first, b) s = Sin(c) y = Conv(s, second) }"
    b, second = normal(5), normal(2, 5, 1)
    with shoal.compile(parse(text, first=normal(5, 0, 1), b=b, second=second), devices="cpu") as program:
        found = program.run({"x": normal(2, 0, 3)})["y"]
    assert_close(found, np.broadcast_to(second[..., 0] @ np.sin(b)[:, None], (2, 2, 3)), 1e-5)


@pytest.mark.parametrize("after", ["Concat<axis = 2>(s, s)", "Transpose<perm = [0, 1, 3, 2]>(s)", "Add(s, c)"])
def test_what_is_not_elementwise_is_right_too(after):
    with shoal.compile(model := gated(4, after), devices="cpu") as program:
        assert_agrees(program, model, (2, 4, 5, 5), (1, 4, 3, 6))


@pytest.mark.parametrize("expansion", ["oneDNN", "pure", "maps"])
def test_a_node_with_an_epilogue_can_still_take_another_expansion(expansion):
    class Choose(Pass):
        def transform(self, sdfg):
            for node, state in sdfg.all_nodes_recursive():
                if isinstance(node, Conv) and node.epilogue is not None:
                    assert node.obstacle(state, expansion) is None
                    node.implementation = expansion

    with shoal.compile(model := gated(4), devices="cpu", passes=lambda default: [*default, Choose()]) as program:
        assert expansion in [
            node.implementation for node, _ in program.sdfg.all_nodes_recursive() if isinstance(node, Conv)
        ]
        assert_agrees(program, model, (2, 4, 5, 6))


def test_the_other_passes_leave_a_node_with_an_epilogue_alone():
    """Its graph is compiled anew, with an activation after the epilogue that would otherwise go before it."""
    text = "(float[2, 4, 5, 6] x) => (y) { c = Conv(x, first) s = Sin(c) r = Relu(s) y = Conv(r, second) }"
    imported = import_onnx(model := parse(text, first=normal(8, 4, 1, 1), second=normal(3, 8, 1, 1)))
    for step in (transforms.ChannelsLast(), transforms.FoldConstants(imported.weights), transforms.SelectExpansions()):
        step.apply_pass(imported.sdfg, {})
    assert AttachEpilogues().apply_pass(imported.sdfg, {}) == 1
    for devices in (["cpu"], ["cpu"] * 2):
        with shoal.compile(imported, devices=devices) as program:
            assert_agrees(program, model, (2, 4, 5, 6))


@pytest.mark.parametrize("choices", [{"skip": ["AttachEpilogues"]}, {"expansions": {"Conv": "oneDNN"}}])
def test_a_recipe_comes_first(choices, tmp_path):
    (tmp_path / "recipe.json").write_text(json.dumps({"version": 1, **choices}))
    with shoal.compile(model := gated(4), devices="cpu", recipe=tmp_path / "recipe.json") as program:
        assert attached(program) == [False, False]
        assert_agrees(program, model, (2, 4, 5, 6))
