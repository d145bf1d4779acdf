"""Grids of ranks, and messages that travel beside a stencil."""

import json

import dace
import numpy as np
import pytest

import shoal
from shoal._compiler.builder import transforming
from shoal._compiler.pipeline import default_passes
from shoal._compiler.sources import ProgramSource
from shoal._devices import Device
from tests.ranks import on, one_after_another
from tests.transforms.splitting.test_split import (
    STEPS,
    Grid,
    N,
    arguments_of,
    colours,
    ghosts,
    jacobi,
    product,
    variation,
)
from transforms import GPUMultiTransformMap


def corners(u: Grid, v: Grid):
    for _ in range(STEPS):
        v[1:-1, 1:-1] = (u[:-2, :-2] + u[2:, 2:] + u[:-2, 2:] + u[2:, :-2]) / 4
        u[1:-1, 1:-1] = v[1:-1, 1:-1]


def torus(u: Grid):
    for _ in range(STEPS):
        u[:] = (u + np.roll(np.roll(u, 1, axis=0), -1, axis=1)) / 2


def heat(u: dace.float64[N, N, N], v: dace.float64[N, N, N]):
    for _ in range(STEPS):
        sides = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1] + u[1:-1, :-2, 1:-1] + u[1:-1, 2:, 1:-1]
        v[1:-1, 1:-1, 1:-1] = (sides + u[1:-1, 1:-1, :-2] + u[1:-1, 1:-1, 2:]) / 6
        u[:] = v


@dace.program
def wrapped(a: dace.float64[N], b: dace.float64[N, N]):
    for i in dace.map[1 : N - 1]:
        a[i] = b[i, (i - 1) % N] - b[i - 1, 1]
    for i in dace.map[1:N]:
        b[i, i] -= a[0]


@pytest.mark.parametrize("devices", on("cpu cpu", "cuda cuda"))
def test_a_periodic_index_follows_the_row_in_each_piece_of_an_overlapped_stencil(devices):
    (sdfg := wrapped.to_sdfg()).apply_transformations_repeated(GPUMultiTransformMap)
    a, b = np.zeros(9), np.arange(81.0).reshape(9, 9) ** 2
    expected = [0, *(b[i, i - 1] - b[i - 1, 1] for i in range(1, 8)), 0]
    with shoal.compile(sdfg, devices=devices) as program:
        program(a=a, b=b)
    assert a.tolist() == expected


def with_grid(folder, grid):
    (path := folder / "recipe.json").write_text(json.dumps({"version": 1, "grid": grid}))
    return path


@pytest.mark.parametrize(
    "functions",
    [(corners, jacobi), pytest.param((torus, ghosts, colours, variation), marks=pytest.mark.slow)],
    ids=["plain", "periodic"],
)
@pytest.mark.parametrize("devices", on("cpu cpu cpu cpu", "cuda cuda cuda cuda"))
def test_blocks_equal_numpy_and_hold_and_send_only_their_own(functions, devices, tmp_path):
    graphs = [dace.program(function).to_sdfg(simplify=False) for function in functions]
    for graph, function in zip(graphs, functions, strict=True):
        graph.name = function.__name__
    whole = one_after_another("blocks", graphs)
    with shoal.compile(whole, devices=devices, recipe=with_grid(tmp_path, [2, 2])) as program:
        for size in (2, 3, 4, 7, 48):
            given = {f"{f.__name__}_{n}": x for f in functions for n, x in arguments_of(f, size).items()}
            program(**(kept := {name: program.put(name, x) for name, x in given.items()}))
            for function in functions:
                function(**(expected := arguments_of(function, size)))
                for name, x in expected.items():
                    np.testing.assert_allclose(kept[f"{function.__name__}_{name}"], x, 1e-12, err_msg=f"{function}")
        for u in (program.plan.arrays[f"{function.__name__}_u"] for function in functions):
            assert u.grid == (2, 2) and max(u.bytes_held) <= 27 * 27 * 8
            assert max(u.bytes_sent) <= STEPS * 4 * 25 * 8
        assert " 2x2 " in str(program.plan)


@pytest.mark.slow
def test_a_stencil_in_three_dimensions_runs_on_a_grid_in_all_three(tmp_path):
    with shoal.compile(dace.program(heat), devices=["cpu"] * 8, recipe=with_grid(tmp_path, [2, 2, 2])) as program:
        for size in (3, 10):
            u, v = np.random.default_rng(0).random((2, size, size, size))
            program(found := u.copy(), v.copy())
            heat(u, v)
            np.testing.assert_allclose(found, u, 1e-12)
        assert program.plan.arrays["u"].bytes_held == [6**3 * 8] * 8


def passes_on(function, ranks, last):
    with transforming():
        unit = ProgramSource(dace.program(function)).load(ranks)
        for step in default_passes(unit, [Device()] * ranks, False, None):
            step.apply_pass(unit.sdfg, {})
            if type(step).__name__ == last:
                return step, unit.sdfg


@pytest.mark.parametrize(
    ("function", "ranks", "grid"),
    [(corners, 4, None), (corners, 64, [32, 2]), (heat, 16, [4, 4, 1]), (product, 16, None)],
)
def test_blocks_are_chosen_where_their_halos_are_much_shorter(function, ranks, grid):
    assert passes_on(function, ranks, "SplitStatements")[0].outcome["grids"].get("u") == grid


@pytest.mark.parametrize(("grid", "message"), [([2, 2], "needs 4 devices, but there are 2"), ([2, "1"], "as in")])
def test_a_wrong_grid_is_named(grid, message, tmp_path):
    with pytest.raises(shoal.Error, match=message):
        shoal.compile(dace.program(corners), devices=["cpu"] * 2, recipe=with_grid(tmp_path, grid))


@pytest.mark.slow
def test_the_transformation_takes_a_grid_and_needs_no_sum_where_blocks_are_apart():
    @dace.program
    def added(u: Grid, v: Grid):
        for i, j in dace.map[1 : N - 1, 1 : N - 1]:
            v[i, j] += u[i - 1, j - 1] + u[i + 1, j + 1]
        for i, j in dace.map[1 : N - 1, 1 : N - 1]:
            u[i, j] = v[i + 1, j - 1]

    (sdfg := added.to_sdfg()).apply_transformations_repeated(GPUMultiTransformMap, {"grid": [2, 2]})
    with shoal.compile(sdfg, devices=["cpu"] * 4) as program:
        u, v = np.random.default_rng(0).random((2, 22, 22))
        program(found := u.copy(), v.copy())
        assert max(program.bytes_sent) <= 21 * 8 and max(program.plan.arrays["u"].bytes_held) == 12 * 12 * 8
    v[1:-1, 1:-1] += u[:-2, :-2] + u[2:, 2:]
    np.testing.assert_allclose(found[1:-1, 1:-1], v[2:, :-2], 1e-12)


def test_a_stencil_s_interior_lies_between_the_start_of_its_halos_and_the_wait():
    sdfg = passes_on(corners, 2, "OverlapTransfers")[1]
    states = dace.sdfg.analysis.cfg.blockorder_topological_sort(sdfg, ignore_nonstate_blocks=True)
    steps = [n for state in states for n in state.nodes() if isinstance(n, dace.nodes.LibraryNode)]
    assert [getattr(n, "action", "compute") for n in steps][:5] == ["start", "launch", "compute", "wait", "publish"]


def gated(u: Grid, v: Grid, w: Grid):
    u[1:-1] = u[1:-1] + w[2:] + w[:-2]
    v[1:-1] = v[1:-1] * w[2:]
    u[0, 0] = v[-2, N // 2] + u[-2, 1]


def test_each_array_that_was_started_is_written_by_a_wait():
    """A GPU's copy on the host, and the arena, go by what a node writes."""
    sdfg, started, most = passes_on(gated, 2, "OverlapTransfers")[1], set(), 0
    for state in dace.sdfg.analysis.cfg.blockorder_topological_sort(sdfg, ignore_nonstate_blocks=True):
        for node in (node for node in state.nodes() if getattr(node, "action", None) in ("start", "wait")):
            (started.add if node.action == "start" else started.discard)(node.array)
            most = max(most, len(started))
    assert most > 1 and not started
