"""Each rank runs the code outside multi-device maps, and all go on with one result of a sum that has no fixed order."""

import dace
import numpy as np
import pytest

import shoal
from tests.ranks import on
from transforms import GPUMultiTransformMap

N = dace.symbol("N")


@dace.program
def levinson(r: dace.float64[N], y: dace.float64[N]):
    """If the ranks differ in the last bit of the dot product, this recursion overflows."""
    backwards = np.empty_like(r)
    alpha, beta = -r[0], 1.0
    y[0] = alpha
    for k in range(1, N):
        beta *= 1 - alpha * alpha
        for i in dace.map[0:k]:
            backwards[i] = y[k - 1 - i]
        alpha = -(r[k] + np.dot(r[:k], backwards[:k])) / beta
        y[:k] = y[:k] + alpha * backwards[:k]
        y[k] = alpha


@pytest.mark.parametrize("devices", on("~cpu cpu", "cuda cuda"))
def test_a_recursion_on_dot_products(devices):
    sdfg = levinson.to_sdfg()
    sdfg.apply_transformations_repeated(GPUMultiTransformMap)
    r, found, expected = np.arange(301.0, 1, -1), np.zeros(300), np.zeros(300)
    type(levinson.f)(levinson.f.__code__, globals() | {"N": 300})(r, expected)
    with shoal.compile(sdfg, devices=devices) as program:
        program(r, found)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-8)


def test_all_ranks_take_the_same_total():
    """Each process's number stands in for its own rounding."""
    sdfg = dace.SDFG("agreeing")
    sdfg.add_array("seen", [4], dace.float64)
    sdfg.add_transient("total", [1], dace.float64)
    sdfg.append_global_code("#include <unistd.h>\n")
    total, added = dace.Memlet("total[0]"), dace.Memlet("total[0]", wcr="lambda a, b: a + b")
    state = None
    for name, inputs, code, output in [
        ("clear", {}, "y = 0;", total),
        ("add", {}, "y = getpid();", added),
        ("show", {"x": dace.Memlet("total[0]")}, "y = x;", dace.Memlet("seen[i]")),
    ]:
        state = sdfg.add_state_after(state) if state else sdfg.add_state()
        span = {"i": "0:1" if name == "clear" else "0:4"}
        _, entry, _ = state.add_mapped_tasklet(
            name, span, inputs, code, {"y": output}, language=dace.Language.CPP, external_edges=True
        )
    GPUMultiTransformMap.apply_to(sdfg, map_entry=entry)
    with shoal.compile(sdfg, devices=["cpu", "cpu"]) as program:
        program(seen=(seen := np.zeros(4)))
    assert len(set(seen)) == 1
    assert seen[0] > 0


def steps_to_one(a: dace.int64[N], steps: dace.int64[1]):
    a[:] = a + 1
    while a[0] != 1:
        a[0] = a[0] // 2 + (a[0] % 2) * (5 * a[0] + 3) // 2
        steps[0] += 1
    a[:] = a + steps[0]


@pytest.mark.parametrize("devices", on("cpu cpu", "cuda cuda"))
def test_a_loop_that_every_rank_runs_sends_nothing_for_each_step(devices):
    sdfg, sent = dace.program(steps_to_one).to_sdfg(), set()
    assert sdfg.apply_transformations_repeated(GPUMultiTransformMap)
    with shoal.compile(sdfg, devices=devices) as program:
        for start, count in ((2, 1), (27, 111)):
            program(a := np.full(4, start - 1), steps := np.zeros(1, np.int64))
            assert [*steps, *a] == [count, 1 + count, *[start + count] * 3]
            sent.add(tuple(program.bytes_sent))
    assert len(sent) == 1


def test_ranks_that_leave_such_a_loop_at_different_times_go_on_with_one_result():
    @dace.program
    def count_up(seen: dace.int64[4]):
        reached, count = np.ndarray((2,), np.int64), np.ndarray((2,), np.int64)
        reached[0] = 0
        count[0] = 0
        while reached[0] < 100_000:
            with dace.tasklet(dace.Language.CPP):
                old << reached[0]  # noqa: F821
                more >> reached[0]  # noqa: F821
                """more = old + getpid() % 100 + 1;"""
            count[0] += 1
        seen[:] = count[0]

    sdfg = count_up.to_sdfg()
    sdfg.append_global_code("#include <unistd.h>\n")
    assert sdfg.apply_transformations_repeated(GPUMultiTransformMap)
    with shoal.compile(sdfg, devices=["cpu", "cpu"]) as program:
        program(seen := np.zeros(4, np.int64))
    assert len(set(seen)) == 1
    assert seen[0] >= 1000
