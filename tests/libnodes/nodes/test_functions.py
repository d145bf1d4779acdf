"""Segments and matrices in DaCe programs, against NumPy. Each program holds many cases, since builds are slow."""

import dace
import numpy as np
import pytest

import libnodes
import shoal
from libnodes import Operator
from libnodes.build import toolchain
from libnodes.formulas import evaluate
from shoal._compiler.builder import Builder
from shoal._compiler.sources import ProgramSource
from shoal._devices import Device

ROWS, SEGMENTS, COLUMNS, BATCH, N = map(dace.symbol, ("ROWS", "SEGMENTS", "COLUMNS", "BATCH", "N"))


@dace.program
def over_segments(x: dace.float64[ROWS, COLUMNS], cube: dace.float32[ROWS, 2, COLUMNS], lengths: dace.int64[SEGMENTS]):
    return (
        libnodes.segment_sum(x, lengths),
        libnodes.segment_mean(x, lengths),
        libnodes.segment_max(x, lengths=lengths),
        libnodes.segment_sum(cube, lengths),
        libnodes.segment_mean(cube[:, 1, :], lengths),
        libnodes.segment_max(cube[:, 1, 0], lengths),
    )


@dace.program
def over_matrices(a: dace.float64[BATCH, N, N], b: dace.float64[BATCH, N, N]):
    return libnodes.det(a), libnodes.inv(b)


@dace.program
def over_parts(
    x: dace.float64[2, 6, 3],
    lengths: dace.uint8[3, 2],
    a: dace.float32[2, 3, 4, 8],
    b: dace.float64[3, 2, 2],
    out: dace.float64[2, 3, 3],
):
    out[1] = libnodes.segment_sum(x[1], lengths[:, 1])
    out[0, 1, 2] = libnodes.det(b[2])
    for i in range(2):
        b[i] = libnodes.inv(b[i])
    return libnodes.det(a[:, :, :, 1:5]), libnodes.inv(a[:, 1, :, ::2])


@pytest.fixture(scope="module")
def segments(device):
    with shoal.compile(over_segments, devices=device) as program:
        yield program


@pytest.fixture(scope="module")
def matrices(device):
    with shoal.compile(over_matrices, devices=device) as program:
        yield program


def normal(*shape, dtype=np.float64):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def folded(fold, x, lengths):
    result = np.zeros((len(lengths), *x.shape[1:]))
    for i, (stop, length) in enumerate(zip(np.cumsum(lengths), lengths, strict=True)):
        if length:
            result[i] = fold(x[stop - length : stop].astype(np.float64), axis=0)
    return result.astype(x.dtype)


def check_segments(program, x, cube, lengths):
    found = program(x, cube, np.array(lengths, np.int64))
    inputs = (x, x, x, cube, cube[:, 1], cube[:, 1, 0])
    for result, fold, values in zip(found, (np.sum, np.mean, np.max) * 2, inputs, strict=True):
        tolerance = 1e-11 if values is x else 2e-7
        np.testing.assert_allclose(result, folded(fold, values, lengths), rtol=tolerance, strict=True)


@pytest.mark.parametrize("lengths", [[3, 1, 2], [0, 0, 4, 0, 1, 0], [0, 0], [], [700], [1, 0, 2] * 100], ids=len)
@pytest.mark.parametrize("columns", [1, 5, 300])
def test_segments_match_numpy(segments, lengths, columns):
    rows = sum(lengths)
    check_segments(segments, normal(rows, columns) - 2, normal(rows, 2, columns, dtype=np.float32), lengths)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_nan_and_infinities_stay_in_their_segments(segments):
    x = np.array([np.nan, 1, 1, np.nan, -np.inf, -np.inf, np.inf, -np.inf, 2, 3])[:, None]
    check_segments(segments, x, np.stack([x, x], axis=1).astype(np.float32), [2] * 5)


@pytest.mark.parametrize("lengths", [[2, 1], [2, 3], [5, -1], [-1, 4], [], [1 << 40], [1 << 62] * 4 + [4]], ids=str)
def test_wrong_lengths_are_an_error(segments, lengths):
    x, cube = normal(4, 3), normal(4, 2, 3, dtype=np.float32)
    with pytest.raises(shoal.Error, match=r"lengths of the segments .* must not be negative, and must add up"):
        segments(x, cube, np.array(lengths, np.int64))
    check_segments(segments, x, cube, [1, 3])


@pytest.mark.parametrize(("batch", "n"), [(1, 1), (3, 2), (200, 5), (2, 40), (0, 3), (2, 0)])
def test_matrices_match_numpy(matrices, batch, n):
    a = normal(batch, n, n)
    determinants, inverses = matrices(a, a)
    np.testing.assert_allclose(determinants, np.linalg.det(a), rtol=1e-9, strict=True)
    np.testing.assert_allclose(inverses, np.linalg.inv(a), rtol=1e-8, strict=True)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_pivots_are_chosen_and_nan_stays_in_its_matrix(matrices):
    a = np.array([[[0, 1], [1, 0]], [[1e-20, 1], [1, 1]], [[1, 2], [np.nan, 4]], [[1, np.nan], [3, 4]]])
    determinants, inverses = matrices(a, a)
    np.testing.assert_allclose(determinants, [-1, -1, np.nan, np.nan])
    np.testing.assert_allclose(inverses, np.linalg.inv(a))


def test_bad_scales_and_conditions_are_not_singular(matrices):
    scales = np.array([1e30, 1, 1e-30, 1])
    a = np.stack([np.diag([1e200, 1e200, 1e-200, 1e-200]), scales[:, None] * normal(4, 4), normal(4, 4) * scales])
    determinants, inverses = matrices(a, a)
    np.testing.assert_allclose(determinants, np.linalg.det(a))
    np.testing.assert_allclose(inverses, np.linalg.inv(a))
    hilbert = 1 / (np.arange(10) + np.arange(1, 11)[:, None])[None]
    np.testing.assert_allclose(matrices(hilbert, hilbert)[1], np.linalg.inv(hilbert), rtol=1e-2)


@pytest.mark.parametrize(
    "singular",
    [
        np.zeros((3, 3)),
        [[1, 2, 3], [2, 4, 6], [1, 0, 1]],
        [[0, 1, 2], [0, 3, 4], [0, 5, 7]],
        np.arange(1, 10).reshape(3, 3) / 10,  # rounding leaves its last pivot above zero
    ],
)
def test_a_singular_matrix_has_a_determinant_but_no_inverse(matrices, singular):
    regular = normal(3, 3, 3)
    mixed = np.stack([regular[0], singular, regular[2]])
    with pytest.raises(shoal.Error, match="A matrix in 'b' is singular"):
        matrices(regular, mixed)
    np.testing.assert_allclose(matrices(mixed, regular)[0], np.linalg.det(mixed), atol=1e-16)


def test_slices_narrow_types_and_results_in_place(device):
    x, a, b, out = normal(2, 6, 3), normal(2, 3, 4, 8, dtype=np.float32), normal(3, 2, 2), np.zeros((2, 3, 3))
    lengths, expected = np.array([[9, 2], [9, 0], [9, 4]], np.uint8), np.zeros_like(out)
    expected[1], expected[0, 1, 2] = folded(np.sum, x[1], [2, 0, 4]), np.linalg.det(b[2])
    inverted = [*np.linalg.inv(b[:2]), b[2].copy()]
    with shoal.compile(over_parts, devices=device) as program:
        determinants, inverses = program(x, lengths, a, b, out)
    np.testing.assert_allclose(out, expected)
    np.testing.assert_allclose(b, inverted)
    np.testing.assert_allclose(determinants, np.linalg.det(a[..., 1:5]), rtol=1e-6, strict=True)
    np.testing.assert_allclose(inverses, np.linalg.inv(a[:, 1, :, ::2]), rtol=1e-6, strict=True)


def test_the_formulas_mean_the_same_after_saving():
    @dace.program
    def each(x: dace.float64[5, 3, 3], lengths: dace.int32[3]):
        return (
            libnodes.segment_sum(x, lengths),
            libnodes.segment_mean(x, lengths),
            libnodes.segment_max(x, lengths),
            libnodes.det(x),
            libnodes.inv(x),
        )

    x, lengths = normal(5, 3, 3), np.array([2, 0, 3], np.int32)
    expected = [*(folded(fold, x, lengths) for fold in (np.sum, np.mean, np.max)), np.linalg.det(x), np.linalg.inv(x)]
    (state,) = dace.SDFG.from_json(each.to_sdfg().to_json()).states()
    nodes = {node.edges(state)["_y"].data.data: node for node in state if isinstance(node, Operator)}
    for (_, node), values in zip(sorted(nodes.items()), expected, strict=True):
        found = evaluate.evaluate(node.formula(state), values.shape, {"_data": x, "_lengths": lengths})
        np.testing.assert_allclose(found, values)


def test_wrong_calls_are_named():
    @dace.program
    def not_square(x: dace.float64[BATCH, N]):
        return libnodes.inv(x)

    @dace.program
    def of_integers(x: dace.int32[N, N]):
        return libnodes.det(x)

    @dace.program
    def real_lengths(x: dace.float64[N]):
        return libnodes.segment_sum(x, x)

    @dace.program
    def one_length(x: dace.float64[N]):
        return libnodes.segment_max(x, 3)

    @dace.program
    def no_lengths(x: dace.float64[N]):
        return libnodes.segment_mean(x)

    for program, message in [
        (not_square, r"inv\(x\): x must have a shape \[..., n, n\], not \[BATCH, N\]"),
        (of_integers, "float32 or float64, not int32"),
        (real_lengths, "lengths must be a vector of integers"),
        (one_length, "lengths must be an array"),
        (no_lengths, "missing a required argument: 'lengths'"),
    ]:
        with pytest.raises(shoal.Error, match=message):
            shoal.compile(program, devices="cpu")
    with pytest.raises(shoal.Error, match=r"only be called in a @dace\.program"):
        libnodes.det(np.eye(2))


def build_for_gpu(program):
    return Builder([Device(0, "90")]).build(ProgramSource(program)).folder


@pytest.mark.skipif(not toolchain.find_nvcc(), reason="needs nvcc")
@pytest.mark.slow
def test_the_cuda_compiles_and_has_no_atomics():
    (source,) = build_for_gpu(over_parts).rglob("*.cu")
    assert "routine::substitute" in source.read_text() and "atomic" not in source.read_text()


@pytest.mark.skipif(not toolchain.find_nvcc(), reason="needs nvcc")
def test_a_call_inside_a_gpu_kernel_is_refused():
    @dace.program
    def one_by_one(a: dace.float64[BATCH, 3, 3], out: dace.float64[BATCH, 3, 3]):
        for i in dace.map[0:BATCH]:
            out[i] = libnodes.inv(a[i])

    with pytest.raises(shoal.Error, match="outside the map"):
        build_for_gpu(one_by_one)
