"""Each edit of the generated CUDA takes effect, and DaCe's own code still needs it."""

import copy
import re
import warnings
from unittest import mock

import dace
import numpy as np
import pytest
from dace.codegen import codegen
from dace.sdfg import InvalidSDFGError

import shoal
from libnodes.build import toolchain
from libnodes.build.settings import dace_settings
from sdfg_frontend import import_onnx
from shoal._compiler.builder import Builder
from shoal._compiler.sources import ProgramSource
from shoal._devices import Device
from tests.libnodes.codegen import rewrites
from tests.models import parse
from tests.sdfg_frontend.cases import node, normal
from tests.transforms.lifting.test_programs import optimized
from transforms import GPUMultiTransformMap, Offload, PersistentLoops, Sequence
from transforms.dace_faults import code_generation

N, M = dace.symbol("N"), dace.symbol("M")


def side_by_side():
    inner, sdfg = dace.SDFG("inner"), dace.SDFG("outer")
    state, on_gpu = sdfg.add_state(), ([8], dace.float32, dace.StorageType.GPU_Global)
    inner.add_array("y", *on_gpu)
    fill = ("fill", {"i": "0:8"}, {}, "v = factor", {"v": dace.Memlet("y[i]")}, dace.ScheduleType.GPU_Device)
    inner.add_symbol("factor", dace.float64)
    inner.add_state_after(inner.add_state(), assignments={"factor": "1"}).add_mapped_tasklet(
        *fill, external_edges=True
    )[1].map.gpu_block_size = [32, 1, 1]
    for name in "ab":
        sdfg.add_array(name, *on_gpu)
        node = state.add_nested_sdfg(copy.deepcopy(inner), {}, {"y": None})
        state.add_edge(node, "y", state.add_write(name), None, dace.Memlet(f"{name}[0:8]"))
    return sdfg


@pytest.fixture(scope="module")
def codes():
    """DaCe's own, and Shoal's."""
    with dace_settings("90"):
        made = [module.generate_code(side_by_side()) for module in (codegen, code_generation)]
    return ["".join(part.code for part in objects if part.linkable) for objects in made]


def test_nested_graphs_side_by_side_use_the_only_stream(codes):
    assert all("dace::cuda::Context(1, " in code for code in codes)
    assert [set(re.findall(r"->streams\[(\d+)\]", code)) for code in codes] == [{"0", "1"}, {"0"}]


def test_the_program_runs_on_the_current_gpu(codes):
    assert ["cudaGetDevice(&__dace_device)" in code for code in codes] == [False, True]


def test_a_kernel_takes_a_symbol_in_its_declared_type(codes):
    assert [set(re.findall(r"__global__ .* (\w+) factor\)", code)) for code in codes] == [{"int64_t"}, {"double"}]


@dace.program
def add_rows(a: dace.float64[N, M], at: dace.int64[N], c: dace.float64[N, M]):
    for i in dace.map[0 : N - 1]:
        c[at[i], :] += a[i] + a[i + 1]


def test_no_allocation_has_a_negative_size():
    Offload().apply_pass(sdfg := add_rows.to_sdfg(), {})
    with dace_settings("90"):
        made = [module.generate_code(copy.deepcopy(sdfg))[0].code for module in (codegen, code_generation)]
    assert [re.findall(r"cudaMalloc\([^,]*, (Max)?.*N - 1", code) for code in made] == [[""], ["Max"]]


def test_a_kernel_with_a_temporary_may_have_no_iteration(device):
    with shoal.compile(add_rows, devices=device) as program:
        for rows in (3, 0):
            program(np.ones((rows, 2)), np.arange(rows), c := np.zeros((rows, 2)))
            assert c.tolist() == [[2, 2], [2, 2], [0, 0]][:rows]


def test_plain_kernels_go_without_the_headers_of_cub(codes):
    assert [code.count("<dace/dace.h>") for code in codes] == [2, 1]  # the host's file keeps it


def test_a_kernel_may_copy_partial_tiles_into_local_storage():
    sdfg = import_onnx(node("Conv", normal(1, 2, 7), normal(4, 2, 3), pads=[2, 1]).model).sdfg
    rewrites.expand(sdfg)
    assert rewrites.copy_in(sdfg)
    Offload().apply_pass(sdfg, {})
    with dace_settings("90"):
        with pytest.raises(InvalidSDFGError, match="AddThreadBlockMap"):
            codegen.generate_code(copy.deepcopy(sdfg))
        assert any("__global__" in part.code for part in code_generation.generate_code(sdfg))


@dace.program
def scaled_product(a: dace.complex128[3, 2], x: dace.complex128[2], y: dace.complex128[3], z: dace.complex64[2]):
    y[:] = a @ x
    for i in dace.map[0:2]:
        with dace.tasklet:
            old << z[i]  # noqa: F821
            new >> z[i]  # noqa: F821
            new = 2 * old * 3  # noqa: F821, F841


def test_a_kernel_multiplies_complex_numbers_by_integers(device):
    a, x, y, z = np.arange(6).reshape(3, 2) * 1j, np.array([1j, 2]), np.zeros(3, complex), np.complex64([1 + 2j, -1j])
    with shoal.compile(scaled_product, devices=device) as program:
        program(a, x, y, z)
    assert y.tolist() == (a @ x).tolist() and z.tolist() == [6 + 12j, -6j]


@dace.program
def three_rows(a: dace.float64[3, N], scales: dace.float32[3], offsets: dace.int8[3]):
    a[:] = a * scales[:, None] + offsets[:, None]


def test_a_thread_may_take_a_number_of_rows_that_is_no_power_of_two(device):
    with shoal.compile(three_rows, devices=device) as program:
        program(a := np.ones((3, 2)), np.float32([1, 2, 3]), np.int8([10, 20, 30]))
    assert a.tolist() == [[11, 11], [22, 22], [33, 33]]


@dace.program
def numbered(a: dace.int32[N, M, 2]):
    for i, j, k in dace.map[0:N, 0:M, 0:2]:
        with dace.tasklet(dace.Language.CPP):
            number >> a[i, j, k]  # noqa: F821
            """number = (i * M + j) * 2 + k;"""


def test_the_outer_dimensions_of_a_map_may_be_longer_than_those_of_a_grid(device):
    with shoal.compile(numbered, devices=device) as program:
        for shape in [(70_000, 2, 2), (2, 600_000, 2)]:
            program(a := np.zeros(shape, np.int32))
            assert np.array_equal(a.ravel(), np.arange(a.size))


def test_dace_launches_such_a_grid_whole():
    Offload().apply_pass(sdfg := numbered.to_sdfg(), {})
    with dace_settings("90"):
        made = [module.generate_code(copy.deepcopy(sdfg))[1].code for module in (codegen, code_generation)]
    assert [("blockIdx.z" in code, "cudaLaunchKernel" in code) for code in made] == [(True, True), (True, False)]


@pytest.mark.slow
@pytest.mark.skipif(not toolchain.find_nvcc(), reason="needs nvcc")
@pytest.mark.parametrize("program", [scaled_product, three_rows, numbered], ids=["complex", "rows", "grid"])
def test_those_kernels_compile_without_a_gpu(program):
    assert list(Builder([Device(0, "90")]).build(ProgramSource(program)).folder.rglob("*.cu"))


def warnings_of(generate, sdfg):
    with dace_settings("90"), warnings.catch_warnings(record=True, action="always") as caught:
        generate(copy.deepcopy(sdfg))
    return " ".join(str(warning.message) for warning in caught)


def test_a_loop_in_one_kernel_is_generated_without_false_warnings():
    @dace.program
    def diffusion(u: dace.float64[100]):
        for _ in range(5):
            u[1:-1] = u[:-2] + u[2:]

    sdfg = optimized(ProgramSource(diffusion).sdfg, PersistentLoops, Offload)
    plain = warnings_of(codegen.generate_code, sdfg)
    assert "unused symbol" in plain and "uninitialized transient" in plain
    assert not warnings_of(code_generation.generate_code, sdfg)


def test_the_work_for_a_kernel_does_not_grow_with_the_number_of_arrays():
    def looks_at_arrays(generate, kernels):
        steps = " ".join(f"x{n + 1} = Relu(x{n})" for n in range(kernels))
        Offload().apply_pass(sdfg := import_onnx(parse(f"(float[n] x0) => (x{kernels}) {{ {steps} }}")).sdfg, {})
        Sequence().apply_pass(sdfg, {})
        spy = mock.patch.object(
            dace.data.Array, "used_symbols", autospec=True, side_effect=dace.data.Array.used_symbols
        )
        with dace_settings("90"), spy as calls:
            generate(sdfg)
        return calls.call_count

    growth = [
        looks_at_arrays(m.generate_code, 64) / looks_at_arrays(m.generate_code, 16) for m in (codegen, code_generation)
    ]
    assert growth[0] > 8 and growth[1] < 5


def test_large_local_storage_keeps_the_strides_that_its_copy_reads_it_with():
    sdfg = import_onnx(node("Relu", normal(4, 2, 3)).model).sdfg
    rewrites.expand(sdfg)
    assert rewrites.copy_out(sdfg)
    with dace_settings("90"):
        Offload().apply_pass(sdfg, {})
        plain, edited = (
            "".join(code.code for code in generate(copy.deepcopy(sdfg)))
            for generate in (codegen.generate_code, code_generation.generate_code)
        )
    assert all("_cpy_in[(((9 * __i0) + (3 * __i1)) + __i2)]" in code for code in (plain, edited))
    assert [re.search(r"trans_\w+\[\(+(\d+) \* _i0", code)[1] for code in (plain, edited)] == ["72", "9"]


@dace.program
def doubled(x: dace.float64[N, M], y: dace.float64[N, M]):
    y[:] = 2 * x


@pytest.mark.slow
@pytest.mark.skipif(not (toolchain.find_nvcc() and toolchain.NCCL.find()), reason="needs nvcc and NCCL")
def test_a_shard_whose_strides_depend_on_the_rank_compiles_without_a_gpu():
    sdfg = doubled.to_sdfg()
    assert sdfg.apply_transformations(GPUMultiTransformMap, {"dim_idx": -1})
    assert list(Builder([Device(0, "90")] * 2).build(ProgramSource(sdfg)).folder.rglob("*.cu"))
