"""Recurrent layers as one node, against ONNX Runtime."""

import numpy as np
import pytest

import shoal
from libnodes.nodes.recurrence import Recurrence
from tests.models import assert_close, onnx_runtime, parse, randoms

#: The operator and its attributes, the gates, the directions, the width, and the inputs after the weights.
LAYERS = [
    ('LSTM <direction = "bidirectional"', 4, 2, 40, "b{0}, lengths, h{0}, c{0}"),
    ('LSTM <direction = "reverse"', 4, 1, 5, ""),
    ('LSTM <direction = "forward"', 4, 1, 296, "b{0}"),
    ('GRU <linear_before_reset = 1, direction = "bidirectional"', 3, 2, 16, "b{0}, , h{0}"),
    ("GRU <linear_before_reset = 1", 3, 1, 13, "b{0}, lengths"),
    ('RNN <direction = "bidirectional"', 1, 2, 8, "b{0}, lengths, h{0}"),
    ('RNN <activations = ["Relu"]', 1, 1, 24, "b{0}"),
]


def layers():
    nodes, inputs, outputs, weights = [], {}, [], {}
    for n, (head, gates, sides, width, rest) in enumerate(LAYERS):
        results = [f"{name}{n}" for name in ("y", "last", "memory")[: 2 + (gates == 4)]]
        operands = ", ".join(filter(None, [f"x, w{n}, r{n}", rest.format(n)]))
        nodes.append(f"{', '.join(results)} = {head}, hidden_size = {width}> ({operands})")
        outputs += results
        inputs |= {name: (sides, "n", width) for name in (f"h{n}", f"c{n}") if name in operands.split(", ")}
        shapes = {f"w{n}": (sides, gates * width, 6), f"r{n}": (sides, gates * width, width)}
        shapes |= {f"b{n}": (sides, 2 * gates * width)} if rest else {}
        weights |= {name: value / np.float32(width**0.5 + 1) for name, value in randoms(n, **shapes).items()}
    inputs |= {"x": ("t", "n", 6), "r1": weights.pop("r1").shape}  # one layer's weights change from call to call
    declared = ", ".join(f"float[{', '.join(map(str, shape))}] {name}" for name, shape in inputs.items())
    graph = f"(int32[n] lengths, {declared}) => ({', '.join(f'float[] {y}' for y in outputs)}) {{ {' '.join(nodes)} }}"
    return parse(graph, **weights), inputs


@pytest.mark.parametrize(
    ("precision", "tolerance"), [(None, 1e-5), pytest.param("fp16", 5e-3, marks=pytest.mark.gpu), ("bf16", 4e-2)]
)
def test_each_kind_of_cell_matches(device, precision, tolerance):
    model, inputs = layers()
    with shoal.compile(model, devices=device, precision=precision) as program:
        assert sum(isinstance(node, Recurrence) for node, _ in program.sdfg.all_nodes_recursive()) == len(LAYERS)
        for seed, (t, n) in enumerate([(1, 1), (7, 3), (7, 3), (7, 3), (4, 37)]):
            shapes = {name: [{"t": t, "n": n}.get(size, size) for size in shape] for name, shape in inputs.items()}
            given = randoms(seed, **shapes) | {"lengths": (t - np.arange(n, dtype=np.int32)) % (t + 1)}
            given["r1"] /= 3
            results = program.run(given)
            for name, expected in onnx_runtime(model, given).items():
                assert_close(results[name], expected, tolerance, f"{name} of {n} samples")


def test_no_steps_leave_the_first_states_and_no_samples_give_nothing(device):
    graph = """(float[t, n, 2] x, float[1, n, 3] h, float[1, n, 3] c) => (float[] y, float[] last, float[] memory) {
        y, last, memory = LSTM <hidden_size = 3> (x, w, r, , , h, c)
    }"""
    with shoal.compile(parse(graph, **randoms(0, w=(1, 12, 2), r=(1, 12, 3))), devices=device) as program:
        for t, n in ((0, 2), (2, 0)):
            given = randoms(1, x=(t, n, 2), h=(1, n, 3), c=(1, n, 3))
            results = program.run(given)
            assert results["y"].shape == (t, 1, n, 3)
            np.testing.assert_array_equal([results["last"], results["memory"]], [given["h"], given["c"]])
