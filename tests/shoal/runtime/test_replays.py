"""Calls of GPU ranks that come back, and so run as CUDA graphs."""

import os
import signal

import dace
import numpy as np
import pytest

import shoal
from tests.models import assert_close, parse, randoms
from tests.shoal.runtime.test_arrays import grids, relax
from tests.shoal.runtime.test_ranks import mpiexec, run_python

N, GPUS = dace.symbol("N"), ["cuda", "cuda"]
WEIGHTS = randoms(0, w=(8, 16), v=(16, 4))
MLP = parse("(float[n, 8] x) => (float[n, 4] y) { h = MatMul(x, w) r = Relu(h) y = MatMul(r, v) }", **WEIGHTS)


@dace.program
def sweep(old: dace.float64[N, N], new: dace.float64[N, N], weight: dace.float64):
    new[1:-1] = (old[:-2] + old[2:]) * weight
    return np.sum(new)


@dace.program
def until_small(u: dace.float64[N, N]):
    while np.max(u) > 1:
        u[1:] = (u[1:] + u[:-1]) / 4
        u[0] = u[0] / 2
    u += 3


def replays(executor):
    (count,) = {status.replays for status in getattr(executor, "_statuses", None) or [executor.rank.status]}
    return count


def placed(program, arrays):
    return {name: program.put(name, array) for name, array in arrays.items()}


def solve(program, kept, arrays, steps=2):
    """Gives whether the call was replayed."""
    before = replays(program._executor)
    program(**kept, steps=steps)
    relax.f(**arrays, steps=steps)
    assert_close(kept["u"], arrays["u"], 1e-13)
    return replays(program._executor) > before


def solve_until_replayed(program, kept, arrays):
    assert any(solve(program, kept, arrays) for _ in range(10))


def between_replays(program):
    kept = placed(program, arrays := grids(12))
    for _ in range(2):
        solve(program, kept, arrays)
    sent = program.bytes_sent
    solve_until_replayed(program, kept, arrays)
    assert program.bytes_sent == sent != [0, 0]

    assert not solve(program, kept, arrays, steps=3)
    assert solve(program, kept, arrays)

    assert not solve(program, placed(program, larger := grids(40)), larger)
    solve_until_replayed(program, kept, arrays)

    for shard in kept["f"].shards:  # the neighbours' halos of f are then stale
        shard.data[...] *= 7
    arrays["f"] *= 7
    assert not solve(program, kept, arrays)
    solve_until_replayed(program, kept, arrays)


@pytest.mark.gpu
def test_a_solver_is_replayed_whatever_comes_between_its_calls():
    with shoal.compile(relax, devices=GPUS) as program:
        between_replays(program)


def under_mpiexec():
    with shoal.compile(relax, devices=GPUS) as program:
        between_replays(program)
    print("passed")


@pytest.mark.gpu
def test_it_is_replayed_under_mpiexec():
    done = run_python(f"from {__name__} import under_mpiexec; under_mpiexec()", mpiexec(2))
    assert (done.returncode, done.stdout.count("passed")) == (0, 2), done.stderr[-3000:]


@pytest.mark.gpu
def test_arrays_may_swap_and_a_number_may_come_back():
    a, b, _ = grids(12).values()
    with shoal.compile(sweep, devices=GPUS) as program:
        u, v = program.put("old", a), program.put("new", b)
        for _ in range(12):
            assert_close(program(u, v, 0.4), [sweep.f(a, b, 0.4)], 1e-13)
            u, v, a, b = v, u, b, a
        assert replays(program._executor)


@pytest.mark.gpu
def test_a_loop_that_ends_on_data_is_not_replayed():
    with shoal.compile(until_small, devices=GPUS) as program:
        u = program.put("u", expected := np.full((6, 6), 100.0))
        for _ in range(6):
            program(u), until_small.f(expected)
        assert_close(u, expected, 1e-13)
        assert not replays(program._executor)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("parallel", "precision"), [("data", None), ("tensor", None), ("tensor", "fp16"), ("pipeline", None)]
)
def test_a_model_is_replayed_on_new_values(parallel, precision):
    import cupy

    with shoal.compile(MLP, devices=GPUS, parallel=parallel, precision=precision) as program:
        for seed in range(8):
            x = randoms(seed, x=(5, 8))["x"]
            found = program.run({"x": cupy.asarray(x)})["y"].get()
            assert_close(found, np.maximum(x @ WEIGHTS["w"], 0) @ WEIGHTS["v"], 3e-3 if precision else 1e-5)
        assert replays(program._latest().ranks)


@pytest.mark.gpu
def test_training_is_replayed():
    with shoal.Trainer(MLP, loss="mse", devices=GPUS) as ours, shoal.Trainer(MLP, loss="mse", devices="cpu") as other:
        for seed in range(12):
            x, labels = randoms(seed, x=(6, 8), labels=(6, 4)).values()
            ours.lr = other.lr = 0.01 / (1 + seed)
            assert ours.step({"x": x}, labels) == pytest.approx(other.step({"x": x}, labels), 1e-4)
        assert replays(ours._ranks)


@pytest.mark.gpu
def test_a_rank_that_dies_between_replays_is_named():
    with shoal.compile(relax, devices=GPUS) as program:
        solve_until_replayed(program, kept := placed(program, arrays := grids(12)), arrays)
        os.kill(program._executor.processes.pids[1], signal.SIGKILL)
        with pytest.raises(shoal.Error, match="Rank 1"):
            program(**kept, steps=2)
        solve_until_replayed(program, placed(program, arrays), arrays)
