"""A loop reduces to each rank in turn. Usage: python reduce_to_each_root.py [DEVICE ...]"""

import sys

import dace
import numpy as np

import libnodes
import shoal
import transforms  # noqa: F401 (registers the schedule)

N, P = dace.symbol("N"), libnodes.RANKS


@dace.program
def reduce_to_each_root(x: dace.float64[P, N], out: dace.float64[P, N]):
    for root in range(P):
        for g in dace.map[0:P] @ dace.ScheduleType.GPU_Multidevice:
            total = libnodes.reduce(x[g] * (root + 1), op="sum", root=root)
            if g == root:
                out[root] = total


def main(devices):
    x = np.random.default_rng(0).random((len(devices), 1000))
    out = np.empty_like(x)
    with shoal.compile(reduce_to_each_root, devices=devices) as program:
        program(x=x, out=out)
    np.testing.assert_allclose(out, np.outer(np.arange(len(devices)) + 1, x.sum(axis=0)))
    print("reduce matches NumPy on", *devices)


if __name__ == "__main__":
    main(sys.argv[1:] or ["cpu", "cpu"])
