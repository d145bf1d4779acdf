"""A matrix product, split on each of its three dimensions. Usage: python matmul.py [DEVICE ...]"""

import sys

import dace
import numpy as np

import shoal
from transforms import GPUMultiTransformMap

M, N, K = (dace.symbol(name) for name in "MNK")


@dace.program
def matmul(a: dace.float64[M, K], b: dace.float64[K, N], c: dace.float64[M, N]):
    for i, j, k in dace.map[0:M, 0:N, 0:K]:
        c[i, j] += a[i, k] * b[k, j]


def main(devices):
    random = np.random.default_rng(0)
    a, b, start = random.random((61, 47)), random.random((47, 53)), random.random((61, 53))
    for dim, name in enumerate("MNK"):
        sdfg = matmul.to_sdfg()
        sdfg.apply_transformations(GPUMultiTransformMap, options={"dim_idx": dim})
        c = start.copy()
        with shoal.compile(sdfg, devices=devices) as program:
            program(a=a, b=b, c=c)
        np.testing.assert_allclose(c, start + a @ b)
        print(f"the product split on {name} matches NumPy on", *devices)


if __name__ == "__main__":
    main(sys.argv[1:] or ["cpu", "cpu"])
