"""A sum over axis 0 of a 4-D array, split on its last axis. Usage: python sum_over_axis.py [DEVICE ...]"""

import sys

import dace
import numpy as np

import shoal
from transforms import GPUMultiTransformMap

N, H, W, C = (dace.symbol(name) for name in "NHWC")


@dace.program
def sum_over_axis(x: dace.float64[N, H, W, C], out: dace.float64[H, W, C]):
    for n, h, w, c in dace.map[0:N, 0:H, 0:W, 0:C]:
        out[h, w, c] += x[n, h, w, c]


def main(devices):
    sdfg = sum_over_axis.to_sdfg()
    sdfg.apply_transformations(GPUMultiTransformMap, options={"dim_idx": -1})

    x = np.random.default_rng(0).random((16, 12, 10, 7))
    out = np.zeros(x.shape[1:])
    with shoal.compile(sdfg, devices=devices) as program:
        program(x=x, out=out)
    np.testing.assert_allclose(out, x.sum(axis=0))
    print("the sum matches NumPy on", *devices)


if __name__ == "__main__":
    main(sys.argv[1:] or ["cpu", "cpu"])
