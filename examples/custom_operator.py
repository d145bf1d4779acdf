"""Teaches Shoal an operator of your own: Snake, x + sin(alpha * x)**2 / alpha, with an alpha for each channel."""

import numpy as np
import onnx.parser

import shoal
from libnodes.expression import call
from sdfg_frontend import lowering


@lowering("Snake", domain="example")
def snake(g, x, alpha, *, epsilon=1e-9):
    g.require_shape(alpha, [x.shape[1]], "alpha")

    def element(n, channel, t):
        wave = call("sin", alpha[channel] * x[n, channel, t])
        return x[n, channel, t] + wave * wave / (alpha[channel] + epsilon)

    return g.compute(x.shape, element, x.dtype)


model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 21, "example" : 1]>
    vocoder (float[batch, 2, time] x) => (float[batch, 2, time] y) <float[2] alpha = {0.5, 2.0}> {
        y = example.Snake(x, alpha)
    }""")

x = np.linspace(-3, 3, 20, dtype=np.float32).reshape(1, 2, 10)
with shoal.compile(model) as program:
    y = program.run({"x": x})["y"]

alpha = np.array([[0.5], [2.0]])
np.testing.assert_allclose(y, x + np.sin(alpha * x) ** 2 / alpha, atol=1e-6)
print("Snake matches NumPy.")
