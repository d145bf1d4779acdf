"""Each rank passes its row to the next, several times. Usage: python ring.py [DEVICE ...]"""

import sys

import dace
import numpy as np

import libnodes
import shoal
import transforms  # noqa: F401 (registers the schedule)

N, STEPS, P = dace.symbol("N"), dace.symbol("STEPS"), libnodes.RANKS


@dace.program
def ring(x: dace.float32[P, N]):
    for _ in range(STEPS):
        for g in dace.map[0:P] @ dace.ScheduleType.GPU_Multidevice:
            libnodes.send(x[g], (g + 1) % P)  # every rank sends first, and none waits
            x[g] = libnodes.recv(x[g], (g + P - 1) % P)


def main(devices):
    # Rows of 4 MB are too long for any transport to buffer by itself.
    x = np.random.default_rng(0).random((len(devices), 1 << 20), dtype=np.float32)
    expected = np.roll(x, 5, axis=0)
    with shoal.compile(ring, devices=devices) as program:
        program(x=x, STEPS=5)
    np.testing.assert_array_equal(x, expected)
    print("the ring matches NumPy on", *devices)


if __name__ == "__main__":
    main(sys.argv[1:] or ["cpu", "cpu"])
