"""The passes over a DaCe program's statements keep its results, and leave few steps and temporaries."""

import copy
import functools
import inspect
from unittest import mock

import dace
import numpy as np
import pytest
from dace.sdfg.state import LoopRegion
from dace.transformation.dataflow import MapInterchange, MapTiling

import shoal
import transforms
from libnodes import Compute, Gemm
from shoal._compiler.builder import transforming
from shoal._compiler.recipe import Recipe
from shoal._compiler.sources import ProgramSource
from tests.ranks import one_after_another
from tests.transforms.lifting import samples
from tests.transforms.lifting.samples import Matrix, N, Square

PASSES = (transforms.LiftStatements, transforms.FuseStatements, transforms.ParallelizeLoops, transforms.FuseStatements)


@functools.cache
def parsed(function):
    with transforming():
        (sdfg := ProgramSource(dace.program(function)).sdfg).name = function.__name__
    return sdfg


def optimized(sdfg, *more):
    sdfg = copy.deepcopy(sdfg)
    for kind in (*PASSES, *more):
        kind().apply_pass(sdfg, {})
    sdfg.validate()
    return sdfg


def found(sdfg, kind):
    return [node for node, _ in sdfg.all_nodes_recursive() if isinstance(node, kind)]


def temporaries(sdfg):
    return [desc for desc in sdfg.arrays.values() if desc.transient and type(desc) is dace.data.Array]


def test_results_equal_numpy(device):
    """The sizes lie on both sides of the lengths at which reductions are split and loops take several blocks."""
    with shoal.compile(one_after_another("samples", map(parsed, samples.ALL)), devices=device) as program:
        for sizes in ({"N": 2, "M": 1}, {"N": 5, "M": 19}, {"N": 150, "M": 131}, {"N": 3, "M": 9001}):
            rng, given, expected = np.random.default_rng(0), {}, {}
            for function in samples.ALL:
                own = {}
                for name, parameter in inspect.signature(function).parameters.items():
                    shape, dtype = [sizes[str(n)] for n in parameter.annotation.shape], parameter.annotation.dtype.type
                    own[name] = np.real_if_close(rng.random(shape) + (dtype is np.complex128) * 1j * rng.random(shape))
                given |= {f"{function.__name__}_{name}": value.copy() for name, value in own.items()}
                with mock.patch.multiple(samples, **sizes):
                    function(**own)
                expected |= {f"{function.__name__}_{name}": value for name, value in own.items()}
            program(**given)
            for name, value in expected.items():
                np.testing.assert_allclose(given[name], value, 1e-10, 1e-12, err_msg=f"{name} at {sizes}")


def test_rows_and_terms_that_are_left_over_are_computed_once(device):
    """A GPU's thread takes four rows of a stencil, and four terms of each sum, at a time."""

    @dace.program
    def smooth_and_weigh(a: Matrix, b: Matrix):
        b[1:-1, 1:-1] += a[:-2, 1:-1] + a[2:, 1:-1] - a[1:-1, :-2] * a[1:-1, 2:]
        return a @ a[0], a[:, 0] @ a, np.min(a, axis=1)

    with shoal.compile(smooth_and_weigh, devices=device) as program:
        for shape in [(3, 3), (4, 17), (5, 33), (6, 130), (7, 515), (9, 6), (131, 5), (1030, 3), (3, 70001)]:
            a, b = (np.random.default_rng(seed).integers(1, 9, shape).astype(float) for seed in (0, 1))
            expected = smooth_and_weigh.f(a, changed := b.copy())
            for value, wanted in zip((*program(a, b), b), (*expected, changed), strict=True):
                np.testing.assert_array_equal(value, wanted)


@pytest.mark.parametrize(
    ("function", "kernels", "arrays", "loops"),
    [
        (samples.stencil, 1, 0, 0),
        (samples.stencil_in_place, 2, 1, 0),
        (samples.periodic, 1, 0, 0),
        (samples.independent_rows, 3, 1, 0),
        (samples.triangle, 1, 0, 0),
        (samples.branches_in_a_map, 1, 0, 0),
        (samples.triangular_solve, 1, 0, 1),
        (samples.recurrence, 1, 0, 1),
    ],
)
def test_what_is_left(function, kernels, arrays, loops):
    sdfg = optimized(parsed(function))
    assert not found(sdfg, dace.nodes.MapEntry)
    assert (len(found(sdfg, Compute)), len(temporaries(sdfg)), len(found(sdfg, LoopRegion))) == (kernels, arrays, loops)


@pytest.mark.parametrize(
    ("function", "count"), [(samples.matmuls, 4), (samples.matmul_in_loops, 1), (samples.complex_numbers, 1)]
)
def test_matmuls_call_blas_however_they_are_spelled(function, count):
    nodes = optimized(parsed(function), transforms.CallLibraries, transforms.SelectExpansions)
    assert [node.implementation for node in found(nodes, Gemm)] == ["OpenBLAS"] * count


def test_a_long_reduction_has_several_results_to_share_out():
    sdfg = optimized(parsed(samples.until_it_settles), transforms.SplitReductions)
    lengths = [desc.total_size.subs(dict.fromkeys(desc.free_symbols, 40960)) for desc in temporaries(sdfg)]
    assert 10 in lengths


def test_a_temporary_of_a_loop_has_one_size():
    sdfg = optimized(parsed(samples.shrinking_temporaries), transforms.BoundTemporaries)
    assert [set(map(str, desc.free_symbols)) for desc in temporaries(sdfg)] == [{"N"}]


@pytest.mark.parametrize(
    ("function", "barriers"),
    [(samples.recurrence, 0), (samples.triangular_solve, 1), (samples.serial_inside_vectors, 2)],
)
def test_a_loop_becomes_one_kernel_with_a_barrier_only_where_threads_meet(function, barriers):
    sdfg = optimized(parsed(function), transforms.PersistentLoops)
    kernel = found(sdfg, dace.nodes.NestedSDFG)[0].sdfg
    assert len(found(kernel, LoopRegion)) == len(found(parsed(function), LoopRegion))
    assert [node.label for node in found(kernel, dace.nodes.Tasklet)] == ["barrier"] * barriers


def doubled(a: Matrix, b: Matrix):
    b[:] = a * 2


def nested_maps(a: Square, b: Square):
    for i in dace.map[0:N]:
        for j in dace.map[0:N]:
            with dace.tasklet:
                x << a[i, j]  # noqa: F821
                y >> b[i, j]  # noqa: F821
                y = x  # noqa: F821, F841


def set_on_the_map(name, value):
    return lambda sdfg: setattr(found(sdfg, dace.nodes.MapEntry)[0].map, name, value)


@pytest.mark.parametrize(
    ("function", "choose"),
    [
        (doubled, set_on_the_map("schedule", dace.ScheduleType.Sequential)),
        (doubled, set_on_the_map("collapse", 2)),
        (doubled, set_on_the_map("instrument", dace.InstrumentationType.Timer)),
        (doubled, lambda sdfg: sdfg.apply_transformations(MapTiling)),
        (doubled, Recipe(maps={"_Mult__map": {"order": ["__i1", "__i0"]}}).applied_to([], None)[0].transform),
        (nested_maps, lambda sdfg: sdfg.apply_transformations(MapInterchange)),
    ],
)
def test_a_map_that_someone_has_tuned_stays(function, choose):
    sdfg = copy.deepcopy(parsed(function))
    assert not found(optimized(sdfg), dace.nodes.MapEntry)
    choose(sdfg)
    before = [entry.map.params for entry in found(sdfg, dace.nodes.MapEntry)]
    assert [entry.map.params for entry in found(optimized(sdfg), dace.nodes.MapEntry)] == before


def test_an_expansion_and_a_storage_that_someone_has_chosen_stay():
    sdfg = copy.deepcopy(parsed(samples.matmuls))
    found(sdfg, dace.libraries.blas.MatMul)[0].implementation = "specialize"
    assert len(found(optimized(sdfg), dace.libraries.blas.MatMul)) == 1
    sdfg = copy.deepcopy(parsed(samples.stencil))
    temporaries(sdfg)[0].storage = dace.StorageType.CPU_Heap
    assert len(temporaries(optimized(sdfg))) == 1


def test_a_recipe_may_skip_these_passes(tmp_path):
    Recipe(skip=["LiftStatements"]).write(path := tmp_path / "recipe.json")
    with shoal.compile(parsed(doubled), devices="cpu", recipe=path) as program:
        assert not found(program.sdfg, Compute)


def test_factorizations_equal_numpy_and_fail_where_it_does(device):
    def factorize(a: Square, b: Matrix, z: dace.complex64[N, N], v: dace.complex64[N]):
        return np.linalg.cholesky(a), np.linalg.solve(a.T, b), np.linalg.inv(z), np.linalg.solve(z, v)

    rng = np.random.default_rng(0)
    with shoal.compile(dace.program(factorize), devices=device) as program:
        for n in (1, 7):
            a, b = rng.random((n, n)) + n * np.eye(n), rng.random((n, 3))
            z, v = (a + 1j * a.T).astype(np.complex64), (b[:, 0] * 1j).astype(np.complex64)
            for result, expected in zip(program(a, b, z, v), factorize(a, b, z, v), strict=True):
                np.testing.assert_allclose(result, expected, 1e-10 if result.dtype == np.float64 else 1e-4, 1e-7)
        with pytest.raises(shoal.Error, match="not positive definite"):
            program(-a, b, z, v)
        with pytest.raises(shoal.Error, match="singular"):
            program(a, b, 0 * z, v)


def test_exp_and_log_of_float64_are_within_two_units_in_the_last_place():
    def both(x: dace.float64[N]):
        return np.exp(x), np.log(x)

    rng = np.random.default_rng(0)
    specials = [0.0, -0.0, 1.0, np.inf, -np.inf, np.nan, 5e-324, 709.78, 709.79, -745.1, -745.2]
    x = np.concatenate(
        [rng.uniform(-750, 750, 10**5), np.exp(rng.uniform(-744, 709, 10**5)), rng.uniform(0.5, 2, 10**5)]
    )
    with shoal.compile(dace.program(both), devices="cpu") as program, np.errstate(all="ignore"):
        x = np.append(x, specials)
        for result, exact in zip(program(x), both(x.astype(np.longdouble)), strict=True):
            finite = np.isfinite(rounded := exact.astype(np.float64))
            np.testing.assert_array_equal(result[~finite], rounded[~finite])
            assert np.all(abs(result - exact)[finite] <= 2 * np.spacing(abs(rounded[finite])))


def test_dace_still_cannot_solve_for_a_vector():
    def solve(a: Square, x: dace.float64[N]):
        return np.linalg.solve(a, x)

    with pytest.raises(dace.sdfg.InvalidSDFGError):
        dace.program(solve).to_sdfg(simplify=False).validate()


def test_an_update_that_broadcasts_is_computed_in_the_wider_type(device):
    def divide(a: dace.uint8[N, 3], row: dace.uint64[3], b: dace.float64[N, 3]):
        a //= row
        b /= row

    given, expected = ([np.full((2, 3), 200, np.uint8), np.uint64([7, 256, 257]), np.ones((2, 3))] for _ in range(2))
    with shoal.compile(dace.program(divide), devices=device) as program:
        program(*given)
        assert not found(program.sdfg, dace.nodes.MapEntry)
    divide(*expected)
    for result, value in zip(given, expected, strict=True):
        np.testing.assert_array_equal(result, value)


def test_a_roll_of_a_slice_that_is_always_empty_does_nothing():
    @dace.program
    def rolled(a: dace.float64[6], b: dace.float64[6]):
        a[3:3] = np.roll(b[2:2], 1, axis=0)
        b[:] = np.roll(a, 1, axis=0)

    with shoal.compile(rolled, devices="cpu") as program:
        program(a := np.arange(6.0), b := np.zeros(6))
    assert (a.tolist(), b.tolist()) == ([0, 1, 2, 3, 4, 5], [5, 0, 1, 2, 3, 4])
