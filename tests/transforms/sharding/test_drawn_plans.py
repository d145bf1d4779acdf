"""Drawn graphs under drawn plans, however foolish, give the one-device answer."""

import dataclasses
import random
import re

import numpy as np
import pytest

import shoal
import transforms
from libnodes import sizes
from tests.models import assert_close, parse, randoms
from transforms.base import Pass
from transforms.sharding.network import Network, block_size
from transforms.sharding.plan import Placement, Split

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


def draw_plan(draw, model, mesh):
    networks = []

    class Look(Pass):
        def transform(self, sdfg):
            networks.append(Network(sdfg))

    def with_look(passes):
        at = next(n for n, step in enumerate(passes) if isinstance(step, transforms.LowerMultidevice))
        return [*passes[:at], Look(), *passes[at:]]

    plan = shoal.plan(model, devices=["cpu"] * (mesh[0] * mesh[1]), passes=with_look)
    (network,) = networks

    def split(step, side, but=None):
        counts = (sizes.symbol("n_n"), 2, 3)
        choices = [
            Split(str(axis.symbol), count)
            for axis in step.axes
            for count in (axis.extent, axis.extent, *(n for n in counts if block_size(axis.extent, n) is not None))
            if network.cuts(step, axis, count) is not None and (side or not axis.reduces or mesh[1] == 1)
        ]
        return draw.choice([None, *(c for c in choices if not but or c.axis != but.axis)]) if mesh[side] > 1 else None

    def place(step):
        rows = split(step, 0)
        if mesh[1] > 1 and draw.random() < 0.25:
            return Placement(rows, None, draw.randrange(mesh[1]))
        columns = split(step, 1, rows)
        if columns and not step.axis(columns.axis).reduces and draw.random() < 0.4:
            return Placement(rows, columns, draw.randrange(mesh[1] - 1), width=2)
        return Placement(rows, columns)

    operators = tuple((name, place(step)) for (name, _), step in zip(plan.operators, network.steps, strict=True))
    return dataclasses.replace(plan, mesh=mesh, micro_batches=1, operators=operators)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_drawn_plans_give_the_one_device_answer(seed):
    draw, (rows, columns) = random.Random(seed), MESHES[seed % len(MESHES)]
    model = draw_model(draw)
    plan = draw_plan(draw, model, (rows, columns))
    with (
        shoal.compile(model, devices="cpu") as one,
        shoal.compile(model, devices=["cpu"] * (rows * columns), parallel=plan) as many,
    ):
        for batch in (5, 1, 2):
            inputs = {"x0": np.random.default_rng(batch).standard_normal((batch, 4, 6, 6), np.float32)}
            found = many.run(inputs)
            for name, expected in one.run(inputs).items():
                assert_close(found[name], expected, what=f"{name} at batch {batch}")
