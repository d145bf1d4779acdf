"""What the kept files of format 2 were compiled from."""

import dace
import numpy as np

from tests.models import parse

N = dace.symbol("N")
SCALED = parse("(float[n, 2] x) => (float[n, 2] y) { y = Mul(x, w) }", w=np.float32([2, -1]))


@dace.program
def smooth(a: dace.float64[N], weight: dace.float64 = 0.5):
    return weight * (a[1:] + a[:-1])
