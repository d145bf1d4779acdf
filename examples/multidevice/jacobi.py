"""A 2-D Jacobi iteration, in which only halo rows move. Usage: python jacobi.py [DEVICE ...]"""

import sys

import dace
import numpy as np

import shoal
from transforms import GPUMultiTransformMap

N, M, STEPS = dace.symbol("N"), dace.symbol("M"), dace.symbol("STEPS")


@dace.program
def jacobi(a: dace.float64[N, M], b: dace.float64[N, M]):
    for _ in range(STEPS):
        for i, j in dace.map[1 : N - 1, 1 : M - 1]:
            b[i, j] = 0.25 * (a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1])
        for i, j in dace.map[1 : N - 1, 1 : M - 1]:
            a[i, j] = 0.25 * (b[i - 1, j] + b[i + 1, j] + b[i, j - 1] + b[i, j + 1])


def with_numpy(a, b, steps):
    for _ in range(steps):
        b[1:-1, 1:-1] = 0.25 * (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:])
        a[1:-1, 1:-1] = 0.25 * (b[:-2, 1:-1] + b[2:, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:])
    return a


def main(devices):
    sdfg = jacobi.to_sdfg()
    sdfg.apply_transformations_repeated(GPUMultiTransformMap)

    a = np.random.default_rng(0).random((203, 150))
    expected = with_numpy(a.copy(), a.copy(), steps=50)
    with shoal.compile(sdfg, devices=devices) as program:
        program(a=a, b=a.copy(), STEPS=50)
        sent = sum(program.bytes_sent)
    np.testing.assert_allclose(a, expected)
    print("Jacobi matches NumPy on", *devices, f"({sent} bytes sent)")


if __name__ == "__main__":
    main(sys.argv[1:] or ["cpu", "cpu"])
