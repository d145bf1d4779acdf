"""Single operators beside ONNX Runtime on the CPU with as many threads."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
from cpu import session_for
from timing import race

import shoal

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def detections(lowest):
    """What a one-stage detector gives for 80 classes. Boxes crowd around 50 objects, and most scores are small."""
    boxes = RANDOM.uniform(40, [600, 600, 200, 200], (50, 4))[RANDOM.integers(0, 50, 8400)] + 12 * normal(1, 8400, 4)
    scores = 1 / (1 + np.exp(5 - 2 * normal(1, 80, 8400)))
    constants = {"most": np.array([100]), "overlap": np.float32([0.45]), "lowest": np.float32([lowest])}
    return (
        "NonMaxSuppression",
        {"boxes": boxes.astype(np.float32), "scores": scores},
        constants,
        {"center_point_box": 1},
    )


def scatter():
    given = {"x": normal(1 << 20), "at": RANDOM.integers(0, 1 << 20, 1 << 20), "updates": normal(1 << 20)}
    return "ScatterElements", given, {}, {"reduction": "add"}


#: The operator, its inputs, its constant inputs, and its attributes.
CASES = {
    "nms_0.25": lambda: detections(0.25),
    "nms_0.001": lambda: detections(0.001),
    "top_300_of_672000": lambda: ("TopK", {"x": normal(1, 672000)}, {"k": np.array([300])}, {}),
    "top_50_of_32x50000": lambda: ("TopK", {"x": normal(32, 50000)}, {"k": np.array([50])}, {}),
    "sort_100000": lambda: ("TopK", {"x": normal(1, 100000)}, {"k": np.array([100000])}, {}),
    "cumsum_1000000": lambda: ("CumSum", {"x": normal(1000000)}, {"axis": np.array(0)}, {}),
    "cumsum_1000x1000": lambda: ("CumSum", {"x": normal(1000, 1000)}, {"axis": np.array(0)}, {}),
    "nonzero_1000000": lambda: ("NonZero", {"x": normal(1000000) > 0}, {}, {}),
    "scatter_1048576": scatter,
    "dft_64x4096": lambda: ("DFT", {"x": normal(64, 4096, 2)}, {}, {}),
    "dft_8x4099": lambda: ("DFT", {"x": normal(8, 4099, 2)}, {}, {}),
    "sin_1000000": lambda: ("Sin", {"x": normal(1000000)}, {}, {}),
    "mish_1000000": lambda: ("Mish", {"x": normal(1000000)}, {}, {}),
    "softmax_512x4096": lambda: ("Softmax", {"x": normal(512, 4096)}, {}, {}),
    "log_softmax_128x32000": lambda: ("LogSoftmax", {"x": normal(128, 32000)}, {}, {}),
    "transpose_2000x2000": lambda: ("Transpose", {"x": normal(2000, 2000)}, {}, {}),
    "transpose_2048x2048": lambda: ("Transpose", {"x": normal(2048, 2048)}, {}, {}),
}


def saved(path, operator, given, constants, attributes):
    """All sizes are open, but those of 4 or less."""
    helper, results = onnx.helper, ["y", "places"][: 1 + (operator == "TopK")]
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [n if n <= 4 else f"n{n}" for n in x.shape]
        )
        for name, x in given.items()
    ]
    node = helper.make_node(operator, [*given, *constants], results, **attributes)
    weights = [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(
        [node], operator, inputs, list(map(helper.make_empty_tensor_value_info, results)), weights
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path


def measure(name, folder, options):
    operator, given, *rest = CASES[name]()
    path = saved(Path(folder) / f"{name}.onnx", operator, given, *rest)
    peer, placed = session_for(path, int(os.environ.get("OMP_NUM_THREADS", 0))), given
    if options.device == "cuda":
        import cupy

        placed = {name: cupy.asarray(x) for name, x in given.items()}
    with shoal.compile(path, devices=options.device) as program:
        found, expected = program.run(given)["y"], peer.run(None, given)[0]
        np.testing.assert_allclose(found, expected, atol=2e-3 * np.abs(expected).max() * (expected.dtype.kind == "f"))
        calls = {"onnxruntime": lambda: peer.run(None, given), "shoal": lambda: program.run(placed)}
        timings = race(calls, options.seconds, turns=4)
    ratio = timings["onnxruntime"].median / timings["shoal"].median
    print(f"{name}: {ratio:.2f}x,", ", ".join(f"{who} {timing} ms" for who, timing in timings.items()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="Shoal's")
    parser.add_argument("--seconds", type=float, default=1, help="for each contender in each case")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.cases:
            measure(name, folder, options)


if __name__ == "__main__":
    main()
