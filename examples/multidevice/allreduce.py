"""Every rank gets the sum and the mean of all ranks' rows. Usage: python allreduce.py [DEVICE ...]"""

import sys

import dace
import numpy as np

import libnodes
import shoal
import transforms  # noqa: F401 (registers the schedule)

N, P = dace.symbol("N"), libnodes.RANKS


@dace.program
def allreduce(x: dace.float32[P, N], total: dace.float32[P, N], mean: dace.float32[P, N]):
    for g in dace.map[0:P] @ dace.ScheduleType.GPU_Multidevice:
        total[g] = libnodes.allreduce(x[g], op="sum")
        mean[g] = libnodes.allreduce(x[g], op="mean")


def main(devices):
    x = np.random.default_rng(0).random((len(devices), 1000), dtype=np.float32)
    total, mean = np.empty_like(x), np.empty_like(x)
    with shoal.compile(allreduce, devices=devices) as program:
        program(x=x, total=total, mean=mean)
    for rank in range(len(devices)):
        np.testing.assert_allclose(total[rank], x.sum(axis=0), rtol=1e-6)
        np.testing.assert_allclose(mean[rank], x.mean(axis=0), rtol=1e-6)
    print("allreduce matches NumPy on", *devices)


if __name__ == "__main__":
    main(sys.argv[1:] or ["cpu", "cpu"])
