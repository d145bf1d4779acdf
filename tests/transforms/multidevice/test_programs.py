"""Programs of many kinds give the same results tiled as Python gives for their source."""

import functools

import dace
import numpy as np
import pytest

import libnodes
import shoal
from tests.ranks import on, one_after_another
from transforms import GPUMultiTransformMap
from transforms.multidevice.schedule import multidevice_maps

N, M, P = dace.symbol("N"), dace.symbol("M"), libnodes.RANKS
Matrix, Vector, Indices, One = dace.float64[N, M], dace.float64[N], dace.int64[N], dace.float64[1]
MULTIDEVICE = dace.ScheduleType.GPU_Multidevice


def slices(x: Matrix, y: Matrix):
    for _ in range(3):
        y[1:-1, :] = x[:-2, :] + x[2:, :]
        x[1:-1, :] = 0.5 * y[1:-1, :]


def transposed(x: Matrix, y: dace.float64[M, N]):
    doubled = np.ndarray((N, M), np.float64)
    for i, j in dace.map[0:N, 0:M]:
        doubled[i, j] = 2 * x[i, j]
    for j, i in dace.map[0:M, 0:N]:
        y[j, i] = doubled[N - 1 - i, j]


def strided(x: Vector, y: Vector):
    for i in dace.map[1:N:3]:
        y[i] = x[i - 1] + x[i // 2]


def interpolated(u: dace.float64[2 * M + 1], e: dace.float64[M + 1]):
    for i in dace.map[0 : M + 1]:
        u[2 * i] = e[i]


def triangular(x: Matrix, y: Vector):
    for i in dace.map[0:N]:
        total = 0.0
        for k in range(i + 1):
            total += x[k, 0]
        y[i] = total


def conditional(x: Vector, y: Vector):
    for i in dace.map[0:N]:
        if x[i] > 0.5:
            y[i] = -x[i]


def gathered(x: Vector, at: Indices, y: Vector):
    for i in dace.map[0:N]:
        x[i] = x[i] + 1
    for i in dace.map[0:N]:
        y[i] = x[at[i]]


def scattered(x: Vector, at: Indices, y: Vector):
    for i in dace.map[0:N]:
        y[at[i]] = x[i]


def into_a_chosen_column(x: Matrix, at: Indices, y: dace.float64[N, N]):
    for k in range(N):
        for i in dace.map[0:N]:
            total = x[i, 0]
            for j in range(1, M):
                total += x[i, j] * k
            y[i, at[k]] += total


def histogram(x: Vector, at: Indices, y: Vector):
    for i in dace.map[0:N]:
        y[at[i] // 2] += x[i]


def normalized(x: Vector, y: Vector):
    total = np.zeros(1)
    for i in dace.map[0:N]:
        total[0] += x[i]
    for i in dace.map[0:N]:
        y[i] = x[i] / total[0]


def subtracted_and_multiplied(x: Vector, y: One, z: One):
    for i in dace.map[0:N]:
        y[0] -= x[i]
        z[0] *= x[i] + 0.5


def until_small(x: Vector, steps: One):
    norm = np.ones(1)
    while norm[0] > 0.01:
        norm[0] = 0
        for i in dace.map[0:N]:
            x[i] = x[i] / 2
        for i in dace.map[0:N]:
            norm[0] += x[i]
        steps[0] += 1


def serial_between(x: Vector, y: Vector):
    for i in dace.map[0:N]:
        y[i] = 3 * x[i]
    for k in range(1, N):
        y[k] += y[k - 1]
    for i in dace.map[0:N]:
        x[i] = y[i] - 1


def shrinking(x: Matrix):
    for k in range(N):
        for i, j in dace.map[k + 1 : N, 0:M]:
            x[i, j] = x[i, j] - 0.1 * x[k, j]


def library_call(x: Matrix, y: dace.float64[M]):
    squares = x * x
    y[:] = np.sum(squares, axis=0)


def by_hand(x: Matrix, y: Matrix):
    for g in dace.map[0:P] @ MULTIDEVICE:
        for i, j in dace.map[g:N:P, 0:M]:
            y[i, j] = x[i, j] + i


PROGRAMS = [
    *(slices, transposed, strided, triangular, conditional, gathered, scattered, histogram, normalized),
    *(subtracted_and_multiplied, until_small, serial_between, shrinking, library_call, by_hand, interpolated),
    into_a_chosen_column,
]


@functools.cache
def original(function):
    sdfg = dace.program(function).to_sdfg()
    sdfg.name = function.__name__
    return sdfg


def tiled(functions, **options):
    sdfg = one_after_another("programs", map(original, functions))
    sdfg.apply_transformations_repeated(GPUMultiTransformMap, options)
    return sdfg


def arguments(function, n, m):
    random, found = np.random.default_rng(n), {}
    for name, desc in function.__annotations__.items():
        shape = [dace.symbolic.evaluate(extent, {N: n, M: m}) for extent in desc.shape]
        found[name] = random.permutation(n) if desc.dtype == dace.int64 else random.random(shape)
    return found


def in_python(function, n, m):
    values = arguments(function, n, m)
    type(function)(function.__code__, globals() | {"N": n, "M": m, "P": 1})(**values)
    return values


def check(program, functions, n, m):
    given = {function: arguments(function, n, m) for function in functions}
    program(**{f"{f.__name__}_{name}": array for f in functions for name, array in given[f].items()})
    for function in functions:
        for name, expected in in_python(function, n, m).items():
            what = f"{name} of {function.__name__} with N = {n}"
            np.testing.assert_allclose(given[function][name], expected, rtol=1e-12, atol=1e-13, err_msg=what)


@pytest.mark.parametrize("function", PROGRAMS)
def test_each_has_a_map_that_can_be_split(function):
    assert multidevice_maps(tiled([function]))


@pytest.mark.parametrize(
    "devices", on("~cpu", "~cpu cpu cpu", "~cpu cpu cpu cpu", "cuda", "cuda cuda cuda", "cuda cpu")
)
def test_tiled_programs_equal_their_source(devices):
    with shoal.compile(tiled(PROGRAMS), devices=devices) as program:
        for n, m in ((23, 5), (2, 3), (12, 1), (23, 5)):
            check(program, PROGRAMS, n, m)


@pytest.mark.parametrize("devices", on("~cpu cpu cpu", "cuda cuda"))
@pytest.mark.parametrize(
    "options", [{"use_p2p": True}, {"dim_idx": -1, "skip_scalar": False, "number_of_gpus": 2}], ids=str
)
def test_options_do_not_change_results(devices, options):
    with shoal.compile(tiled(PROGRAMS, **options), devices=devices) as program:
        for n, m in ((23, 5), (2, 3)):
            check(program, PROGRAMS, n, m)


def test_no_read_of_a_shared_array_moves_past_a_barrier():
    @dace.program
    def add_the_next(x: Vector):
        following = x[1:]
        x[:-1] += following

    sdfg = add_the_next.to_sdfg()
    sdfg.apply_transformations_repeated(GPUMultiTransformMap, {"use_p2p": True})
    with shoal.compile(sdfg, devices=["cpu"] * 2) as program:
        states = dace.sdfg.utils.dfs_topological_sort(program.sdfg)
        kinds = [type(node).__name__ for state in states for node in state.nodes()]
        assert [kind for kind in kinds if kind in ("Barrier", "Compute")] == ["Barrier", "Compute"] * 2
        program(x := np.arange(100_001.0))
    np.testing.assert_array_equal(x[:-1], 2 * np.arange(100_000) + 1)


@pytest.mark.parametrize("devices", on("~cpu cpu", "cuda cuda"))
def test_several_results_are_returned_where_only_some_could_be_shared(devices):
    @dace.program
    def both(x: Vector):
        return np.sum(x), x + 1

    sdfg = both.to_sdfg()
    sdfg.apply_transformations_repeated(GPUMultiTransformMap, {"use_p2p": True})
    with shoal.compile(sdfg, devices=devices) as program:
        assert [result.tolist() for result in program(np.arange(3.0))] == [[3], [1, 2, 3]]
