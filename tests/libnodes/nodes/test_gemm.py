import ctypes
import itertools
import os
import platform
from unittest import mock

import dace
import numpy as np
import pytest

import shoal
from libnodes import Gemm
from libnodes.build import toolchain
from sdfg_frontend import import_onnx
from tests.libnodes.cases import Cases, expansions


def draw_gemm(cases, m, n, k):
    attributes = {name: cases.pick(0, 1) for name in ("transA", "transB")}
    attributes |= {name: cases.pick(1.0, 1.0, 0.5, -2.0) for name in ("alpha", "beta")}
    a = cases.random((k, m) if attributes["transA"] else (m, k))
    b = cases.random((n, k) if attributes["transB"] else (k, n), cases.pick(True, False), k**-0.5)
    c = [cases.random(cases.pick((), (n,), (1, n), (m, 1), (m, n)), cases.pick(True, False))] * cases.pick(0, 1, 1)

    def reference(a, b, c=0):
        product = (a.T if attributes["transA"] else a) @ (b.T if attributes["transB"] else b)
        return attributes["alpha"] * product + attributes["beta"] * c

    return cases.apply("Gemm", reference, a, b, *c, **attributes), f"Gemm {m}x{n}x{k} {attributes}"


def draw_matmul(cases, m, n, k):
    batch = cases.integers(1, 3, cases.pick(0, 1, 2, 3))

    def operand(matrix, constant, scale):
        own = [cases.pick(extent, extent, 1) for extent in batch[cases.rng.integers(len(batch) + 1) :]]
        shape = cases.pick(*[[*own, *matrix]] * 5, [k])
        if cases.pick(False, True):
            return cases.random(shape, constant, scale)
        order = cases.rng.permutation(len(shape)).tolist()  # so that the product meets all kinds of strides
        stored = cases.random([shape[dim] for dim in np.argsort(order)], constant, scale)
        return cases.apply("Transpose", lambda x: x.transpose(order), stored, perm=order)

    a, b = operand([m, k], False, 1), operand([k, n], cases.pick(True, False), k**-0.5)
    y = cases.apply("MatMul", np.matmul, a, b)
    if cases.pick(False, True):
        y = cases.apply("Add", np.add, y, cases.random(y[1].shape[-1:], True))
    return y, f"MatMul {a[1].shape} {b[1].shape}"


@expansions("cuBLASLt")
def test_drawn_products_match_numpy(device, expansion, lays_out):
    cases = Cases(seed=lays_out)
    for _ in range(60):
        cases.begin("float32", "float32", "float32", "float16", "float16", "bfloat16", "float64")
        sizes = [cases.pick(1, 3, 8, 17, 64) for _ in range(3)]
        y, what = cases.pick(draw_gemm, draw_matmul)(cases, *sizes)
        first = len(cases.nodes)
        y, declines = cases.epilogue(y), ["oneDNN"] * (cases.dtype == np.float64)
        cases.expect(y, f"{what} {[node.op_type for node in cases.nodes[first:]]}", declines)
    cases.check(Gemm, device, expansion, lays_out)


@pytest.mark.parametrize("lays_out", [True, False])
def test_tiled_products_match_numpy(lays_out):
    cases = Cases(seed=5 + lays_out)
    for _ in range(40):
        m, n, k = cases.pick(1, 5, 64, 251), cases.pick(1, 16, 48, 53, 208), cases.pick(1, 7, 768, 2100)
        cases.begin("float32", "float32", "float16", "bfloat16")
        batch = cases.integers(1, 3, cases.pick(0, 1, 2))
        x = cases.random([*batch, m, k])
        if cases.pick(False, True):  # no dimension of it is then where a matrix has it
            x = cases.apply("Transpose", np.transpose, cases.random([k, m, *batch[::-1]]))
        w = cases.random([*[1] * cases.pick(0, 0, 1, 3), k, n], True, k**-0.5)
        y = cases.apply("MatMul", np.matmul, x, w)
        if cases.pick(False, True):
            y = cases.apply("Add", np.add, y, cases.random([n], cases.pick(True, False)))
        cases.expect(cases.epilogue(y), f"{x[1].shape} {w[1].shape}")
    cases.check(Gemm, "cpu", "tiled", lays_out)


@pytest.mark.parametrize(
    "dtype",
    [dace.float64, dace.complex128, *(pytest.param(t, marks=pytest.mark.slow) for t in (dace.float32, dace.complex64))],
)
def test_threads_share_a_matmul_by_rows_columns_terms_or_matrices(dtype):
    (B, M, K, N), own = map(dace.symbol, "BMKN"), dtype.as_numpy_dtype()
    tolerance = 1e-12 if np.finfo(own).bits == 64 else 1e-4

    @dace.program
    def products(a: dtype[M, K], b: dtype[K, N], c: dtype[N, K], x: dtype[B, M, K], y: dtype[B, K, N]):
        return a @ b, a @ c.T, a @ a.T, b.T @ b, a[0] @ b, a @ b[:, 0], x @ y

    def values(*shape):
        real, imaginary = np.random.default_rng(sum(shape)).standard_normal((2, *shape))
        return (real + 1j * imaginary if own.kind == "c" else real).astype(own)

    for threads in (3, 4):
        with shoal.compile(products, devices="cpu", threads=threads) as program:
            for batch, m, k, n in [
                (2, 97, 61, 130),
                (1, 5, 70001, 3),
                (17, 30, 31, 29),
                (3, 2, 9, 2100),
                (1, 700, 401, 2),
            ]:
                given = values(m, k), values(k, n), values(n, k), values(batch, m, k), values(batch, k, n)
                for found, expected in zip(program(*given), products.f(*given), strict=True):
                    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.slow
def test_openblas_takes_its_own_threads_only_for_a_large_factorization():
    N = dace.symbol("N")

    @dace.program
    def factor(a: dace.float32[N, N]):
        return np.linalg.cholesky(a)

    blas = ctypes.CDLL(str(toolchain.OPENBLAS.find().library))
    with shoal.compile(factor, devices="cpu", threads=2) as program:
        for n, threads in [(1800, 1), (1830, 2), (50, 1)]:  # it has n^3 / 6 multiply-adds
            assert (program(4 * np.eye(n, dtype=np.float32)) == 2 * np.eye(n)).all()
            assert blas.scipy_openblas_get_num_threads() == threads


def test_fp16_weights_are_widened_in_registers_whatever_their_values():
    cases = Cases(seed=0)
    cases.begin("float16")
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)[None]
    with np.errstate(invalid="ignore"):
        cases.expect(cases.apply("MatMul", np.matmul, cases.given([[1]], False), cases.given(every, True)), "")
    with shoal.compile(cases.model(), devices="cpu") as program:
        cases.check_expansions(program.sdfg, Gemm, "widening")
        np.testing.assert_array_equal(*program.run(cases.inputs).values(), every)


@pytest.mark.skipif(platform.machine() != "x86_64" or not toolchain.ONEDNN.find(), reason="needs x86 and oneDNN")
@pytest.mark.parametrize(("target", "chosen"), [("x86-64-v3", "tiled"), ("x86-64-v4", "oneDNN")])
def test_the_processor_decides_between_the_expansions(target, chosen):
    cases = Cases(seed=0)
    cases.expect(cases.apply("MatMul", np.matmul, cases.random([4, 8]), cases.random([8, 16], True)), "")
    sdfg = import_onnx(cases.model()).sdfg
    ((node, state),) = [(node, state) for node, state in sdfg.all_nodes_recursive() if isinstance(node, Gemm)]
    with dace.config.set_temporary("compiler", "cpu", "args", value=f"-march={target}"):
        assert node.choose_expansion(state) == chosen
        assert node.obstacle(state, "tiled") is None


@pytest.mark.parametrize(
    ("device", "expansion"),
    [("cpu", "OpenBLAS"), *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ("cuBLAS", "cuBLASLt"))],
)
def test_a_batch_of_single_rows_with_gaps_is_no_matrix(device, expansion):
    cases = Cases(seed=4)
    cases.begin("float64")
    for order in itertools.permutations(range(3)):
        stored = cases.random([(5, 3, 7)[order.index(dim)] for dim in range(3)])
        x = cases.apply("Transpose", lambda x, order=order: x.transpose(order), stored, perm=order)
        row = cases.apply("Slice", lambda x, *_: x[:, 1:2], x, *map(cases.integer_list, (1, 2, 1)))
        cases.expect(cases.apply("MatMul", np.matmul, row, cases.random([7, 9], True)), order)
    cases.check(Gemm, device, expansion)


@pytest.mark.gpu
def test_products_of_few_rows_match_numpy(capfd):
    cases = Cases(seed=3)
    for m, (k, n) in itertools.product((1, 3, 8), [(8, 1), (600, 37), (2048, 256), (4200, 40)]):
        cases.begin("float16", "bfloat16")
        y = cases.apply("MatMul", np.matmul, cases.random([m, k]), cases.random([k, n], True, k**-0.5))
        cases.expect(cases.epilogue(cases.apply("Add", np.add, y, cases.random([n], True))), f"{m} x {k} x {n}")
    with mock.patch.dict(os.environ, SHOAL_CANDIDATE="0", SHOAL_VERBOSE="1"):
        cases.check(Gemm, "cuda", "tuned")
    assert capfd.readouterr().err.count("few rows") == 12


@pytest.mark.gpu
def test_every_candidate_of_the_tuned_product_matches_numpy(capfd):
    cases = Cases(seed=2)
    for _ in range(30):
        cases.begin("float16", "bfloat16")
        sizes = cases.pick(1, 50, 128, 197), cases.pick(8, 72, 256), cases.pick(8, 64, 600, 1096)
        y, what = cases.pick(draw_gemm, draw_matmul)(cases, *sizes)
        cases.expect(cases.epilogue(y), what)
    cases.check(Gemm, "cuda", "tuned")
    assert {name.split()[0] for name in cases.check_every_candidate(Gemm, "tuned", capfd)} >= {"cuBLASLt", "tiles"}
    assert len(cases.check_every_candidate(Gemm, "cuBLASLt", capfd)) > 1
