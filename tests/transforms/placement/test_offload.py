"""Programs with tasklets, nested SDFGs and control flow go to the GPU whole."""

import dace
import numpy as np
import pytest
from dace.sdfg import nodes
from dace.sdfg.scope import is_devicelevel_gpu

import shoal
import transforms
from libnodes.build import toolchain
from sdfg_frontend import Model
from sdfg_frontend.model import Port, Signature
from shoal._compiler.builder import Builder
from shoal._compiler.sources import ProgramSource
from shoal._devices import Device
from transforms.flow import read_by_control_flow
from transforms.placement.offload import StayOnHost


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


@dace.program
def with_scalars(x: dace.float64[6], ends: dace.int64[2], rate: dace.float64):
    step = rate * rate + 1
    first = x[0] * step
    for i in dace.map[ends[0] : ends[1]]:
        x[i] += step + first
    x[:] = np.where(x > 5, rate, x)
    while x[0] < 100:
        x[0] *= step


@pytest.mark.parametrize("simplify", [True, False])
def test_the_copies_that_it_adds_keep_the_values(device, simplify):
    """On the CPU, the offloaded graph is taken back, and keeps its kernels' maps and its copies."""

    def offloading(passes):
        return [one for step in passes for one in [transforms.Offload()] * isinstance(step, StayOnHost) + [step]]

    with shoal.compile(with_scalars.to_sdfg(simplify=simplify), devices=device, passes=offloading) as compiled:
        compiled(x := np.array([0.5, -9, 1, -5, 7, 2]), np.array([1, 4]), 2.0)
    assert x.tolist() == [312.5, -1.5, 2, 2.5, 2, 2]


def test_a_branch_may_read_the_array_that_is_returned():
    sdfg = dace.SDFG("branching")
    sdfg.add_array("__return", [1], dace.int32)
    state = sdfg.add_state()
    state.add_mapped_tasklet("set", {"i": "0:1"}, {}, "y = 1", {"y": dace.Memlet("__return[i]")}, external_edges=True)
    sdfg.add_state_after(state, condition="__return[0] > 0")
    transforms.Offload().apply_pass(sdfg, {})
    sdfg.validate()
    assert [sdfg.arrays[name].storage for name in read_by_control_flow(sdfg)] == [dace.StorageType.CPU_Heap]


@pytest.mark.slow
@pytest.mark.skipif(not toolchain.find_nvcc(), reason="needs nvcc")
def test_scalars_that_follow_from_arguments_stay_on_the_host_and_the_cuda_compiles():
    sdfg = Builder([Device(0, "90")]).build(ProgramSource(with_scalars)).sdfg
    assert [sdfg.arrays[name].storage == dace.StorageType.GPU_Global for name in ("step", "first")] == [False, True]
