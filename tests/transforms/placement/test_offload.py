"""Programs with tasklets, nested SDFGs and control flow go to the GPU whole."""

import dace
import numpy as np
import pytest
from dace.sdfg import nodes
from dace.sdfg.scope import is_devicelevel_gpu

import shoal
import transforms
from sdfg_frontend import Model
from sdfg_frontend.model import Port, Signature


@dace.program
def halve(values: dace.float32[4]):
    for i in dace.map[0:4]:
        values[i] = values[i] / 2


@dace.program
def shrink(x: dace.float32[4], y: dace.float32[4]):
    y[:] = x
    y[3] = x[0] + 1
    while y[0] > 1:
        halve(y)


def program():
    return shrink.to_sdfg(simplify=False)


def test_nothing_is_left_to_run_on_the_host():
    sdfg = program()
    transforms.Offload().apply_pass(sdfg, {})
    sdfg.validate()
    tasklets = [(node, state) for node, state in sdfg.all_nodes_recursive() if isinstance(node, nodes.Tasklet)]
    assert tasklets
    assert all(is_devicelevel_gpu(state.sdfg, state, node) for node, state in tasklets)


@pytest.mark.gpu
def test_it_gives_the_same_results():
    signature = Signature({"x": Port("x", "float32", (4,))}, {"y": Port("y", "float32", (4,))})
    compiled = shoal.compile(Model(program(), {}, signature), devices="cuda")
    assert compiled.run({"x": np.float32([7, 8, 16, 0])})["y"].tolist() == [0.875, 1, 2, 1]
