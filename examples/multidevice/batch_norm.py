"""Batch normalization, split by batch and by channel. Usage: python batch_norm.py [DEVICE ...]

Split by batch, the statistics are conflicting writes, which become an allreduce. Split by channel, nothing moves.
"""

import sys

import dace
import numpy as np

import shoal
from transforms import GPUMultiTransformMap

N, H, W, C = (dace.symbol(name) for name in "NHWC")
EPSILON = 1e-5


@dace.program
def batch_norm(x: dace.float32[N, H, W, C], y: dace.float32[N, H, W, C]):
    moments = np.zeros((2, C), dtype=np.float64)
    for n, h, c in dace.map[0:N, 0:H, 0:C]:
        total, squares = np.float64(0), np.float64(0)
        for w in range(W):
            value = np.float64(x[n, h, w, c])
            total += value
            squares += value * value
        moments[0, c] += total / (N * H * W)
        moments[1, c] += squares / (N * H * W)
    for n, h, w, c in dace.map[0:N, 0:H, 0:W, 0:C]:
        variance = moments[1, c] - moments[0, c] * moments[0, c]
        y[n, h, w, c] = (x[n, h, w, c] - moments[0, c]) / np.sqrt(variance + EPSILON)


def main(devices):
    x = np.random.default_rng(0).random((16, 128, 128, 64), dtype=np.float32)
    mean = x.mean(axis=(0, 1, 2), dtype=np.float64).astype(np.float32)
    expected = (x - mean) / np.sqrt(np.square(x - mean).mean(axis=(0, 1, 2), dtype=np.float64) + EPSILON).astype(
        np.float32
    )

    for split, dim in (("batch", 0), ("channel", -1)):
        sdfg = batch_norm.to_sdfg()
        for entry in GPUMultiTransformMap.explain(sdfg):
            if "n" in getattr(entry, "params", ()):
                GPUMultiTransformMap.apply_to(sdfg, map_entry=entry, options={"dim_idx": dim})
        y = np.empty_like(x)
        with shoal.compile(sdfg, devices=devices) as program:
            program(x=x, y=y)
            sent = sum(program.bytes_sent)
        assert np.abs(y - expected).max() < 1e-5
        print(f"batch norm split by {split} matches NumPy on", *devices, f"({sent} bytes sent)")


if __name__ == "__main__":
    main(sys.argv[1:] or ["cpu", "cpu"])
