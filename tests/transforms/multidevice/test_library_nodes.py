"""GPUMultiTransformMap splits DaCe's own library nodes, and copies."""

import dace
import numpy as np
import pytest

import shoal
from libnodes import Gemm
from tests.ranks import on
from transforms import GPUMultiTransformMap
from transforms.multidevice.schedule import multidevice_maps

N = dace.symbol("N")
Square, Vector = dace.float64[N, N], dace.float64[N]


def algebra(a: Square, b: Square, c: Square, x: Vector, counts: dace.int8[N, N]):
    c[:] = b
    return (
        a @ b,
        a @ x,
        np.dot(x, x),
        np.max(a),
        np.sum(counts, axis=0),
        a.T,
        np.roll(b, 1, axis=1),
        np.where(counts, a, b),
    )


@pytest.mark.parametrize("devices", on("~cpu cpu cpu", "cuda cuda"))
def test_no_library_node_or_copy_is_left_whole(devices):
    sdfg = dace.program(algebra).to_sdfg()
    assert sdfg.apply_transformations_repeated(GPUMultiTransformMap) >= 9 and len(multidevice_maps(sdfg)) >= 9
    with shoal.compile(sdfg, devices=devices) as program:
        assert any(isinstance(node, Gemm) for node, _ in program.sdfg.all_nodes_recursive())
        for n in (1, 2, 7, 30):
            a, b, c = np.random.default_rng(n).random((3, n, n))
            given = a, b, c, a[0].copy(), np.full((n, n), 100, np.int8)
            a[-1, 0] = np.nan if n == 7 else 2
            results = program(*given)
            np.testing.assert_array_equal(c, b)
            for result, expected in zip(results, algebra(*given), strict=True):
                np.testing.assert_allclose(result.reshape(expected.shape), expected, 1e-12)
        assert program.plan.whole_share < 0.05
        assert max(program.plan.arrays["c"].bytes_held) == 8 * n * n // len(devices)


def test_a_slice_that_leaves_its_array_is_still_refused():
    @dace.program
    def last_columns(a: Square):
        return a @ a[:, -2:]

    (sdfg := last_columns.to_sdfg()).apply_transformations_repeated(GPUMultiTransformMap)
    with shoal.compile(sdfg, devices="cpu") as program, pytest.raises(shoal.Error, match="takes -1:1 of a dimension"):
        program(np.ones((1, 1)))


@pytest.mark.slow
def test_a_rank_may_have_no_share_of_a_strided_slice():
    def strided(b: dace.float64[2, 8], c: dace.float64[2, 8, 8]):
        b[:, ::3] = np.sum(c[:, ::3, ::2], axis=2)

    (sdfg := dace.program(strided).to_sdfg()).apply_transformations_repeated(GPUMultiTransformMap, {"dim_idx": 1})
    with shoal.compile(sdfg, devices=["cpu"] * 4) as program:
        program(b := np.zeros((2, 8)), np.ones((2, 8, 8)))
    assert b.tolist() == [[4, 0, 0, 4, 0, 0, 4, 0]] * 2
