"""What a multi-device map means where ranks meet."""

import dace
import numpy as np
import pytest

import shoal
from tests.ranks import on
from transforms import GPUMultiTransformMap

N, M = dace.symbol("N"), dace.symbol("M")


@dace.program
def meetings(x: dace.int64[N], total: dace.int64[1], at: dace.int64[M], y: dace.int64[M]):
    for i in dace.map[0:N]:
        total[0] += x[i]
    for i in dace.map[0:M]:
        y[at[i]] = i + 1


@pytest.fixture(scope="module", params=on("cpu cpu cpu cpu"))
def program(request):
    sdfg = meetings.to_sdfg()
    sdfg.apply_transformations_repeated(GPUMultiTransformMap)
    with shoal.compile(sdfg, devices=request.param) as compiled:
        yield compiled


def call(program, at):
    total = np.array([100])
    program(x=np.arange(1, 9), total=total, at=at, y=np.zeros_like(at))
    return total


def test_the_start_value_of_a_reduction_counts_once(program):
    assert call(program, np.arange(4))[0] == 136


def test_two_ranks_that_write_one_element_are_found_in_the_run(program):
    with pytest.raises(shoal.Error, match="write the same element of y"):
        call(program, np.array([0, 1, 2, 0]))


def test_a_gather_and_the_matching_scatter_move_nothing():
    @dace.program
    def twice(x: dace.float64[N], y: dace.float64[N]):
        doubled = 2 * x
        y[:] = doubled + 1

    sdfg = twice.to_sdfg()
    assert sdfg.apply_transformations_repeated(GPUMultiTransformMap) == 2
    x, y = np.arange(1000.0), np.empty(1000)
    with shoal.compile(sdfg, devices=["cpu"] * 3) as compiled:
        compiled(x, y)
        assert compiled.bytes_sent == [0, 0, 0]
    np.testing.assert_array_equal(y, 2 * x + 1)


@pytest.mark.parametrize("devices", on("cpu cpu", "cuda cuda"))
def test_a_copy_between_parts_of_a_split_array(devices):
    def boundaries(a: dace.float64[4, 4], p: dace.float64[N, M]):
        a[1:-1, 1:-1] = a[1:-1, 1:-1] + 100
        a[:, -1] = a[:, -2]
        p[1:-1, 1:-1] = p[1:-1, 1:-1] + 100
        p[:, -1] = p[:, -2]
        p[0, :] = p[1, :]

    sdfg = dace.program(boundaries).to_sdfg()
    sdfg.apply_transformations_repeated(GPUMultiTransformMap)
    found, expected = ([np.arange(16.0).reshape(4, 4), np.arange(35.0).reshape(7, 5)] for _ in range(2))
    with shoal.compile(sdfg, devices=devices) as compiled:
        compiled(*found)
    boundaries(*expected)
    assert found[0][:, -1].tolist() == [2, 106, 110, 14]
    np.testing.assert_equal(found, expected)


def test_a_map_with_no_iteration_is_no_conflict():
    def nothing(c: dace.int64[1, 8], d: dace.int64[1, 8]):
        for i in dace.map[0:0]:
            d[i, :] = c[0, :] % 3

    sdfg = dace.program(nothing).to_sdfg()
    assert sdfg.apply_transformations_repeated(GPUMultiTransformMap)
    with shoal.compile(sdfg, devices=["cpu"] * 2) as compiled:
        compiled(np.ones((1, 8), np.int64), d := np.full((1, 8), 7))
    assert (d == 7).all()
