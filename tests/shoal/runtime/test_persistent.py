"""A persistent transient keeps its values from call to call, while its own sizes stay."""

from unittest import mock

import dace
import numpy as np
import pytest

import shoal
from shoal._runtime import runner
from tests.ranks import on
from transforms import GPUMultiTransformMap

N, M, K = dace.symbol("N"), dace.symbol("M"), dace.symbol("K")
PERSISTENT = dace.AllocationLifetime.Persistent


@dace.program
def remember(x: dace.float64[N], y: dace.float64[N], other: dace.float64[M], calls: dace.int64[6], fill: dace.int64):
    kept = dace.define_local([N], dace.float64, lifetime=PERSISTENT)
    counts = dace.define_local([6], dace.int64, lifetime=PERSISTENT)
    if fill > 0:
        kept[:] = x + 0
    if fill > 1:
        counts[:] = 0
    for i in dace.map[0:K]:
        counts[i] = counts[i] + 1
    other += 1
    y[:] = np.flip(kept)
    calls[:] = counts


@pytest.mark.parametrize("devices", on("cpu", "cpu cpu", "cuda", "cuda cuda"))
def test_values_outlast_calls_with_other_sizes(devices):
    sdfg, counted = remember.to_sdfg(), np.zeros(6, np.int64)
    sdfg.apply_transformations_repeated(GPUMultiTransformMap)
    with shoal.compile(sdfg, devices=devices) as program:

        def call(n, m, fill=0):
            y, calls = np.zeros(n), np.zeros(6, np.int64)
            program(np.arange(1.0, n + 1) * fill, y, np.zeros(m), calls, fill, K=m % 7)
            counted[: m % 7] += 1
            np.testing.assert_array_equal(calls, counted)
            return y[::-1].tolist()

        assert call(6, 1, fill=2) == [2, 4, 6, 8, 10, 12]
        for m in (2, 1, 1, 1, 2, *range(3, 25)):  # more sets of sizes than a program keeps
            assert call(6, m) == [2, 4, 6, 8, 10, 12]
        assert call(3, 2, fill=1) == [1, 2, 3]
        assert call(6, 30) == [2, 4, 6, 8, 10, 12]
        assert call(3, 31) == [1, 2, 3]


@pytest.mark.parametrize("keeps_its_size", [False, True])
def test_sizes_that_pass_share_a_state_unless_it_was_made_for_one_of_them(keeps_its_size):
    sdfg = dace.SDFG("sized")
    sdfg.add_array("y", [dace.symbol("N", dace.int64)], dace.int64)
    kept = {"state_fields": ["int64_t size;"], "code_init": "__state->size = N;"} if keeps_its_size else {}
    state, code = sdfg.add_state(), f"out = {'__state->size' if keeps_its_size else 'N'};"
    tasklet = state.add_tasklet("size", {}, {"out": None}, code, dace.Language.CPP, **kept)
    state.add_edge(tasklet, "out", state.add_write("y"), None, dace.Memlet("y[N - 1]"))
    with (
        shoal.compile(sdfg, devices="cpu") as program,
        mock.patch.object(runner, "Instance", wraps=runner.Instance) as made,
    ):
        for size in (3, 4, 5, 3, 6, 3):
            program(y=(y := np.zeros(size, np.int64)))
            assert y[-1] == size
    assert made.call_count == (4 if keeps_its_size else 3)
