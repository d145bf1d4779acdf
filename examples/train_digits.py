"""Trains a small CNN on scikit-learn's digits, on two ranks, and checks its export in ONNX Runtime.

python examples/train_digits.py [DEVICE...]
"""

import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import shoal

NETWORK = """
<ir_version: 10, opset_import: ["" : 21]>
digits (float[batch, 1, 8, 8] images) => (float[batch, 10] logits) {
    a = Conv<pads = [1, 1, 1, 1]>(images, first)
    b = BatchNormalization(a, scale, shift, mean, variance)
    c = Relu(b)
    d = Conv<pads = [1, 1, 1, 1]>(c, second)
    e = Relu(d)
    f = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(e)
    g = Flatten(f)
    logits = Gemm<transB = 1>(g, head, bias)
}
"""
EPOCHS, BATCH = 12, 64


def untrained(rng):
    shapes = {"first": (16, 1, 3, 3), "second": (32, 16, 3, 3), "head": (10, 512)}
    weights = {name: rng.standard_normal(shape) / math.sqrt(math.prod(shape[1:])) for name, shape in shapes.items()}
    weights |= {"scale": np.ones(16), "shift": np.zeros(16), "mean": np.zeros(16), "variance": np.ones(16)}
    weights["bias"] = np.zeros(10)
    model = onnx.parser.parse_model(NETWORK)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(v), name) for name, v in weights.items())
    return model


def main(devices):
    rng, digits = np.random.default_rng(0), load_digits()
    pixels = np.float32(digits.images[:, None] / 16)
    images, held_out, labels, answers = train_test_split(pixels, digits.target, random_state=0)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "digits.onnx"
        with shoal.Trainer(untrained(rng), loss="cross_entropy", optimizer=shoal.Adam(), devices=devices) as trainer:
            for epoch in range(EPOCHS):
                trainer.lr = 5e-3 * (1 - epoch / EPOCHS)
                batches = np.split(rng.permutation(len(images)), range(BATCH, len(images) - 8, BATCH))
                loss = np.mean([trainer.step({"images": images[rows]}, labels[rows]) for rows in batches])
                print(f"epoch {epoch + 1}: loss {loss:.4f}")
            trainer.export(path)

        with shoal.compile(path, devices=devices[0]) as program:
            predictions = program.run({"images": held_out})["logits"].argmax(1)
        onnxruntime.disable_telemetry_events()
        (logits,) = onnxruntime.InferenceSession(path).run(None, {"images": held_out})

    np.testing.assert_array_equal(logits.argmax(1), predictions)
    accuracy = np.mean(predictions == answers)
    print(f"{accuracy:.1%} of the held-out digits are right, and ONNX Runtime predicts the same")
    return accuracy


if __name__ == "__main__":
    main(sys.argv[1:] or ["cpu", "cpu"])
