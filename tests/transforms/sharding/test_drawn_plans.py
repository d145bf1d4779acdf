"""Drawn graphs under drawn plans, however foolish, give the one-device answer."""

import random
import re

import numpy as np
import pytest

import shoal
from tests.fuzz.graph_builds import drawn_plan
from tests.models import assert_close, parse, randoms

#: Each keeps the shape (n, 4, 6, 6).
LAYERS = [
    "y = Conv <pads = [1, 1, 1, 1]> (a, kernel, bias)",
    "y = Conv <pads = [4, 0, 0, 2], dilations = [2, 1]> (a, kernel)",
    "y = Conv <pads = [1, 1, 1, 1], group = 4> (a, depthwise)",
    "y = MaxPool <kernel_shape = [2, 3], pads = [1, 1, 0, 1]> (a)",
    "y = AveragePool <kernel_shape = [3, 1], pads = [1, 0, 1, 0]> (a)",
    "y = MatMul(a, matrix)",
    "t = MatMul(a, b)  y = Tanh(t)",
    "y = Add(a, b)",
    "y = Softmax <axis = AXIS> (a)",
    "t = ReduceMean(a, axisAXIS)  y = Sub(b, t)",
    "t = ReduceMax(a, axisAXIS)  y = Max(b, t)",
    "y = Transpose <perm = [0, 1, 3, 2]> (a)",
    "t = Reshape(a, flat)  u = MatMul(t, matrix)  y = Reshape(u, images)",
    "y = LayerNormalization(a, scale)",
]
MESHES = [(2, 2), (1, 3), (3, 1), (2, 3)]


def draw_model(draw, count=12):
    lines = []
    for n in range(count):
        names = {"y": f"x{n + 1}", "a": f"x{n}", "b": f"x{draw.randint(0, n)}", "t": f"t{n}", "u": f"u{n}"}
        layer = draw.choice(LAYERS).replace("AXIS", str(draw.randrange(4)))
        lines.append(re.sub(r"\b[yabtu]\b", lambda found, names=names: names[found[0]], layer))
    weights = randoms(0, kernel=(4, 4, 3, 3), bias=(4,), depthwise=(4, 1, 3, 3), matrix=(6, 6), scale=(6,))
    weights = {name: value / 3 for name, value in weights.items()}
    weights |= {f"axis{n}": [n] for n in range(4)} | {"flat": [-1, 6], "images": [-1, 4, 6, 6]}
    outputs = ", ".join(f"float[n, 4, 6, 6] x{n}" for n in (count, draw.randrange(1, count)))
    return parse(f"(float[n, 4, 6, 6] x0) => ({outputs}) {{ {' '.join(lines)} }}", **weights)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_drawn_plans_give_the_one_device_answer(seed):
    draw, (rows, columns) = random.Random(seed), MESHES[seed % len(MESHES)]
    model = draw_model(draw)
    plan = drawn_plan(model, ["cpu"] * (rows * columns), (rows, columns), lambda name: draw)
    with (
        shoal.compile(model, devices="cpu") as one,
        shoal.compile(model, devices=["cpu"] * (rows * columns), parallel=plan) as many,
    ):
        for batch in (5, 1, 2):
            inputs = {"x0": np.random.default_rng(batch).standard_normal((batch, 4, 6, 6), np.float32)}
            found = many.run(inputs)
            for name, expected in one.run(inputs).items():
                assert_close(found[name], expected, what=f"{name} at batch {batch}")
