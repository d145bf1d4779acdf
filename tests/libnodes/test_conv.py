from functools import partial

import numpy as np

from libnodes import Conv
from tests.libnodes import references
from tests.libnodes.cases import Cases, expansions


def draw(cases):
    cases.begin("float32", "float32", "float16", "bfloat16")
    space, kernel, attributes = cases.window(cases.pick(1, 2, 2, 2, 3))
    group = attributes["group"] = cases.pick(1, 1, 1, 2, 3, 8)
    channels, filters = (1, cases.pick(1, 1, 2)) if group == 8 else (cases.pick(1, 3, 8, 16), cases.pick(1, 5, 8, 16))
    x = cases.random([cases.pick(1, 2, 3), group * channels, *space])
    w = cases.random(
        [group * filters, channels, *kernel], cases.pick(True, True, False), (channels * np.prod(kernel)) ** -0.5
    )
    bias = [cases.random([group * filters], cases.pick(True, False))] * cases.pick(0, 1, 1)
    y = cases.apply("Conv", partial(references.conv, **attributes), x, w, *bias, **attributes)
    first = len(cases.nodes)
    cases.expect(
        cases.epilogue(y), f"{x[1].shape} {w[1].shape} {attributes} {[n.op_type for n in cases.nodes[first:]]}"
    )


@expansions("cuDNN")
def test_drawn_convolutions_match_numpy(device, expansion, lays_out):
    cases = Cases(seed=lays_out)
    for _ in range(60):
        draw(cases)
    cases.check(Conv, device, expansion, lays_out)
