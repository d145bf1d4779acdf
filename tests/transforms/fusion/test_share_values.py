"""What several nodes compute alike is computed once."""

import numpy as np
import pytest

import shoal
from libnodes import Compute
from tests.models import parse, randoms
from tests.transforms.test_passes import operators, run_and_compare

PORTS = "(float[n, 4] x, int64[m] at) => (float[m, 4] y)"


def test_twins_go_with_all_that_follows_from_them():
    twin = "g{0} = Gather(x, at) p{0} = MatMul(g{0}, {1}) s{0} = Sin(g{0}) q{0} = MatMul(s{0}, {1})".format
    body = f"{twin(0, 'v')} {twin(1, 'w')} c = Cos(g1) r = MatMul(c, w) y = Max(p0, q0, p1, q1, r)"
    model, x = parse(f"{PORTS} {{ {body} }}", **randoms(0, v=(4, 4), w=(4, 4))), randoms(1, x=(3, 4))
    assert len(operators(run_and_compare(model, x | {"at": np.array([2, 0])}), Compute)) == 4
    with shoal.compile(model, devices="cpu") as program, pytest.raises(shoal.Error, match="index"):
        program.run(x | {"at": np.array([3])})


def test_a_gather_reads_through_a_transpose():
    body = "t = Transpose(x) g = Gather<axis = 1>(t, at) y = Transpose(g)"
    sdfg = run_and_compare(parse(f"{PORTS} {{ {body} }}"), randoms(1, x=(3, 4)) | {"at": np.array([2, 0, -1])})
    ((node, state),) = operators(sdfg, Compute)
    assert not any(edge.src.desc(sdfg).transient for edge in state.in_edges(node))
