"""A vector is multiplied by the matrix that an index chooses, where that lies."""

import re

import numpy as np
import pytest

import shoal
from libnodes import Gemm
from tests.models import assert_close, onnx_runtime, parse, randoms
from tests.transforms.test_passes import operators, transformed

WEIGHTS = randoms(0, w=(5, 9, 70), wide=(5, 70, 9)) | {"first": [1], "last": [2]}
GATHER = "m = Gather(w, ids)"
FLIP = "t = Transpose<perm = [0, 2, 1]>(m)"
#: Each body, and whether its matmul goes.
BODIES = [
    (f"{GATHER} v = Unsqueeze(x, last) y = MatMul(m, v)", True),
    ("m = Gather(wide, ids) v = Unsqueeze(x, first) y = MatMul(v, m)", True),
    (f"{GATHER} {FLIP} v = Unsqueeze(x, first) y = MatMul(v, t)", True),
    ("i = Unsqueeze(ids, first) m = GatherND(w, i) v = Unsqueeze(x, last) y = MatMul(m, v)", True),
    (f"{GATHER} h = Cast<to = 10>(m) r = Cast<to = 1>(h) v = Unsqueeze(x, last) y = MatMul(r, v)", False),
    ("m = Gather<axis = 1>(w, ids) s = ReduceSum(x, first) v = Transpose(s) y = MatMul(v, m)", False),
    (f"{GATHER} {FLIP} y = MatMul(m, t)", False),
]


def model(body):
    used = {name: value for name, value in WEIGHTS.items() if name in re.findall(r"\w+", body)}
    return parse(f"(float[n, 70] x, int64[n] ids) => (y) {{ {body} }}", **used)


@pytest.mark.parametrize(("body", "goes"), BODIES)
def test_only_whole_and_unrounded_matrices_are_read_in_place(body, goes):
    assert len(operators(transformed(model(body)).sdfg, Gemm)) == (not goes)


@pytest.mark.parametrize("body", [body for body, goes in BODIES if goes])
def test_the_results_stay_and_a_wrong_index_is_named(body, device):
    given = randoms(1, x=(6, 70)) | {"ids": np.array([4, 0, -1, 2, 2, -5])}
    with shoal.compile(model(body), devices=device) as program:
        with pytest.raises(shoal.Error, match="index is out of range"):
            program.run(given | {"ids": given["ids"] + 1})
        assert_close(program.run(given)["y"], onnx_runtime(model(body), given)["y"])
