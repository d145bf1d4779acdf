"""Floats of 8 bits, against the conversions of ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import shoal
from sdfg_frontend import import_onnx
from tests.models import parse

KINDS = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz]


def test_every_value_and_tie_rounds_as_it_should(device):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore", over="ignore"):
        exact = halves.astype(np.float32)
        x = np.concatenate([exact, np.nextafter(exact, np.inf), np.nextafter(exact, -np.inf), exact * 1e30])
        lines, weights, expected = [], {"two": np.float32(2)}, {}
        for n, kind in enumerate(KINDS):
            code, largest = helper.np_dtype_to_tensor_dtype(np.dtype(kind)), float(ml_dtypes.finfo(kind).max)
            weights |= {f"zero{n}": np.zeros((), kind), f"w{n}": np.arange(256, dtype=np.uint8).view(kind)}
            lines += [
                f"q{n} = QuantizeLinear(x, two, zero{n})  saturated{n} = DequantizeLinear(q{n}, two, zero{n})",
                f"c{n} = Cast<to = {code}, saturate = 0>(x)  plain{n} = Cast<to = 1>(c{n})",
                f"stored{n} = DequantizeLinear(w{n}, two)",
            ]
            expected[f"saturated{n}"] = (x / 2).clip(-largest, largest).astype(kind).astype(np.float32) * 2
            expected[f"plain{n}"] = x.astype(kind).astype(np.float32)
            expected[f"stored{n}"] = weights[f"w{n}"].astype(np.float32) * 2
    model = parse(f"(float[n] x) => ({', '.join(expected)}) {{ {' '.join(lines)} }}", 24, **weights)
    with shoal.compile(model.SerializeToString(), devices=device) as program:
        for name, found in program.run({"x": x}).items():
            np.testing.assert_array_equal(found, expected[name], name, strict=True)


@pytest.mark.parametrize("last", ["y = Cast<to = 17>(x)", "c = Cast<to = 17>(x)  y = Identity(c)", "y = Identity(w)"])
def test_no_other_operator_and_no_caller_sees_them(last):
    with pytest.raises(shoal.Error, match=r"has the type float8_?e4m3fn"):
        import_onnx(parse(f"(float[2] x) => (y) {{ {last} }}", w=np.zeros(2, KINDS[0])))


def test_a_zero_point_may_be_a_constant_node():
    model = parse("(float[3] x) => (y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }", s=np.float32(1))
    model.graph.node.insert(0, helper.make_node("Constant", [], ["z"], value=helper.make_tensor("z", 17, [], [0])))
    with shoal.compile(model, devices="cpu") as program:
        assert program.run({"x": np.float32([17, 19, 1000])})["y"].tolist() == [16, 20, 448]
