"""Chains of quantizations give the values of ONNX's reference, as tables and in floats."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import shoal
from libnodes import Compute
from tests.models import parse
from tests.ranks import on


def requantized(name, source, step, zero):
    return f"q{name} = QuantizeLinear({source}, {step}, {zero}) {name} = DequantizeLinear(q{name}, {step}, {zero})"


def tables(program):
    return sum(isinstance(node, Compute) and not node.in_connectors for node, _ in program.sdfg.all_nodes_recursive())


@pytest.mark.parametrize("devices", on("cpu", "~cpu cpu"))
def test_an_activation_between_quantizations_is_looked_up(devices):
    lines = [
        requantized("a", "x", "s", "signed"),
        "gate = Sigmoid(a)",
        requantized("b", "gate", "fine", "zero"),
        "product = Mul(a, b)",
        requantized("c", "product", "t", "unsigned"),
        "padded = Pad(c, pads, filler)",
        requantized("swish", "padded", "s", "unsigned"),
        "real = DequantizeLinear(bytes, s, unsigned) bent = Tanh(real) curve = QuantizeLinear(bent, fine, signed)",
        "turned = Transpose(x)",
        requantized("d", "turned", "s", "unsigned"),
        "other = Sigmoid(d) across = QuantizeLinear(other, fine, zero)",
        "plain = DequantizeLinear(bytes, t, unsigned)",
    ]
    weights = {"s": 0.031, "t": 0.017, "fine": 0.0041, "filler": 0.5}
    weights = {name: np.float32(value) for name, value in weights.items()} | {"pads": np.array([0, 2, 0, 1])}
    weights |= {"signed": np.int8(-9), "unsigned": np.uint8(100), "zero": np.uint8(0)}
    ports = "(float[n, 300] x, uint8[n, 256] bytes) => (swish, curve, across, plain)"
    model = parse(f"{ports} {{ {' '.join(lines)} }}", **weights)
    feed = {"x": np.linspace(-5, 5, 21000, dtype=np.float32).reshape(70, 300)}
    feed["bytes"] = np.tile(np.arange(256, dtype=np.uint8), (70, 1))
    with shoal.compile(model, devices=devices) as program:
        assert len(devices) > 1 or tables(program) == 3
        for found, expected in zip(program.run(feed).values(), ReferenceEvaluator(model).run(None, feed), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


def test_a_value_that_is_quantized_and_back_keeps_its_bits():
    lines = [requantized(f"y{n}", f"x{n}", "s", zero) for n, zero in enumerate(("zero", "signed", "given", "wide"))]
    lines.append(
        "q = QuantizeLinear(x0, s, zero) low = Cast<to = 3>(q) less = Sub(low, signed) y4 = Cast<to = 1>(less)"
    )
    inputs = ", ".join(f"float[n] x{n}" for n in range(4))
    weights = {"s": np.float32(0.5), "zero": np.uint8(0), "signed": np.int8(-128), "wide": np.uint16(40000)}
    model = parse(f"({inputs}, uint8 given) => (y0, y1, y2, y3, y4) {{ {' '.join(lines)} }}", **weights)
    x = np.concatenate([np.arange(-140, 140, 0.25), [-0.0, -0.1, -3e4, 3e4]]).astype(np.float32)
    feed = {f"x{n}": x for n in range(4)} | {"given": np.array(200, np.uint8)}
    with shoal.compile(model, devices="cpu") as program:
        for found, expected in zip(program.run(feed).values(), ReferenceEvaluator(model).run(None, feed), strict=True):
            np.testing.assert_array_equal(found.view(np.int32), expected.view(np.int32))
