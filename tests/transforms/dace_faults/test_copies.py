"""A copy is made at its target, after all that leads there. So is the map that takes its place."""

import dace
import numpy as np
import pytest

import shoal
from transforms import GPUMultiTransformMap
from transforms.dace_faults import hazards, repairs


def overwriting(dtype):
    def overwrite_the_last_rows(a: dace.int32[6, 6], b: dtype[6, 6], c: dace.int32[6, 6]):
        for i in dace.map[1:6]:
            a[i, -2] *= c[i, 0]
        for i in dace.map[1:6]:
            a[i, 2] *= c[i, 2]
        a[2, :] = a[0, :]
        a[-2:, :] = b[:2, :]

    return overwrite_the_last_rows


@pytest.mark.parametrize(("dtype", "ranks"), [(dace.int64, 1), (dace.int32, 2)], ids=["converted", "split"])
def test_a_copy_that_becomes_a_map_stays_after_earlier_writes(dtype, ranks):
    sdfg = dace.program(function := overwriting(dtype)).to_sdfg()
    if ranks > 1:
        sdfg.apply_transformations_repeated(GPUMultiTransformMap, validate=False)
    repairs.repair(repaired := repairs.adopt(sdfg))
    assert list(hazards.unordered_writes(repaired)) == []
    a = np.arange(36, dtype=np.int32).reshape(6, 6).copy()
    b, c = (a + 100).astype(dtype.type), np.full((6, 6), 3, np.int32)
    function(expected := a.copy(), b, c)
    with shoal.compile(sdfg, devices=["cpu"] * ranks) as program:
        program(a, b, c)
    np.testing.assert_array_equal(a, expected)
