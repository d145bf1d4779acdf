"""DaCe's tools for whole graphs work on an imported model, and keep its library kernels and its collectives."""

import dace
import pytest
from dace.sdfg import nodes
from dace.transformation.auto.auto_optimize import auto_optimize

import shoal
from libnodes import Conv, Gemm
from libnodes.build import toolchain
from libnodes.collectives import Collective
from sdfg_frontend import import_onnx
from shoal._compiler.builder import Builder
from shoal._compiler.sources import ModelSource
from shoal._devices import Device
from tests.models import assert_close, onnx_runtime, parse, randoms
from tests.ranks import on
from transforms import GPUMultiTransformMap, Offload

GRAPH = """(float[n, 4, 6, 6] x) => (float[n, 5] y) {
    c = Conv <pads = [1, 1, 1, 1]> (x, w) r = Relu(c) f = Flatten(r) p = MatMul(f, v) y = Softmax(p)
}"""
MODEL = parse(GRAPH, **{name: value / 8 for name, value in randoms(0, w=(8, 4, 3, 3), v=(288, 5)).items()})
INPUTS = randoms(1, x=(3, 4, 6, 6))


def instrument(sdfg, on_gpu):
    for state in sdfg.states():
        state.instrument = dace.InstrumentationType.Timer


def optimize(sdfg, on_gpu):
    auto_optimize(sdfg, dace.DeviceType.GPU if on_gpu else dace.DeviceType.CPU, use_gpu_storage=True)


def expand(sdfg, on_gpu):
    if on_gpu:
        Offload().apply_pass(sdfg, {})
    sdfg.expand_library_nodes()


def simplify(sdfg, on_gpu):
    sdfg.simplify()


def split(sdfg):
    """The convolution by its batch, and the matmul by the terms of its sum, which needs an allreduce."""
    for kind, dim in ((Conv, 0), (Gemm, -1)):
        (node,) = (node for node, _ in sdfg.all_nodes_recursive() if isinstance(node, kind))
        GPUMultiTransformMap.apply_to(sdfg, {"dim_idx": dim}, expr_index=1, operator=node)


def prepared(tool, is_split, on_gpu):
    model = import_onnx(MODEL)
    if is_split:
        split(model.sdfg)
    tool(model.sdfg, on_gpu)
    return model


def assert_kept(sdfg, is_split):
    """Both operators call a library's kernel, whether or not they are expanded yet, and the sum has its allreduce."""
    found = [node for node, _ in sdfg.all_nodes_recursive()]
    waiting = [n for n in found if isinstance(n, Conv | Gemm) and n.implementation not in ("pure", "maps")]
    calls = [n for n in found if isinstance(n, nodes.Tasklet) and "shoal::Type::" in n.code.as_string]
    assert len(waiting) + len(calls) == 2
    assert sum(isinstance(node, Collective) for node in found) == is_split


each_tool = pytest.mark.parametrize("tool", [optimize, expand, simplify, instrument])


@each_tool
@pytest.mark.parametrize("devices", on("cpu", "~cpu cpu", "cuda", "cuda cuda"))
def test_on_a_whole_model_and_on_a_split_one(tool, devices):
    with shoal.compile(prepared(tool, len(devices) > 1, "cuda" in devices), devices=devices) as program:
        assert_close(program.run(INPUTS)["y"], onnx_runtime(MODEL, INPUTS)["y"], 1e-4)
        assert_kept(program.sdfg, len(devices) > 1)


@pytest.mark.slow
@pytest.mark.skipif(not (toolchain.find_nvcc() and toolchain.CUDNN.find()), reason="needs nvcc and cuDNN")
@pytest.mark.parametrize("tool", [optimize, expand])
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_outcome_compiles_for_gpus(tool, ranks):
    builder = Builder([Device(rank, "90") for rank in range(ranks)])
    assert_kept(builder.build(ModelSource(prepared(tool, ranks > 1, True))).sdfg, ranks > 1)


@pytest.mark.slow
@pytest.mark.parametrize("tool", [simplify, instrument])
def test_shoal_shards_the_outcome(tool):
    with shoal.compile(prepared(tool, False, False), devices=["cpu"] * 2, parallel="data") as program:
        assert_close(program.run(INPUTS)["y"], onnx_runtime(MODEL, INPUTS)["y"], 1e-4)
        assert {at.rows is not None for _, at in program.plan.operators} == {True}


@pytest.mark.parametrize("tool", [optimize, expand])
def test_expanded_calls_cannot_be_sharded_and_the_error_says_what_to_do(tool):
    with pytest.raises(shoal.Error, match="split it first"):
        shoal.compile(prepared(tool, False, False), devices=["cpu"] * 2, parallel="data")
