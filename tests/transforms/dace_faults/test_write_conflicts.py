"""Iterations that may add to one element do so atomically."""

import dace
import numpy as np
import pytest
from dace.codegen import codegen

import shoal
from transforms.dace_faults import code_generation

N = dace.symbol("N")


def adding_to(index):
    sdfg = dace.SDFG("adding")
    sdfg.add_array("y", [9 * N, 9 * N], dace.int64)
    written = {"v": dace.Memlet(f"y[{index}]", wcr="lambda a, b: a + b")}
    sdfg.add_state().add_mapped_tasklet("add", {"i": "0:N", "j": "0:N"}, {}, "v = 1", written, external_edges=True)
    return sdfg


def is_atomic(generator, index):
    return "reduce_atomic" in generator.generate_code(adding_to(index))[0].clean_code


@pytest.mark.parametrize("index", ["i + j, 0", "2 * i + j, 1", "i + j, i + j + 1", "8 * i + j, 0"])
def test_dace_still_misses_parameters_that_share_an_index(index):
    assert not is_atomic(codegen, index)
    assert is_atomic(code_generation, index)


@pytest.mark.parametrize("index", ["i, j", "2 * j + 1, i", "i + j, j"])
def test_iterations_that_are_apart_take_no_atomics(index):
    assert not is_atomic(code_generation, index)


@dace.program
def polynomial_product(a: dace.int64[N], b: dace.int64[N], y: dace.int64[2 * N - 1]):
    for i, j in dace.map[0:N, 0:N]:
        y[i + j] += a[i] * b[j]


def test_no_term_is_lost(device):
    a, b = np.random.default_rng(0).integers(1, 9, (2, 6000))
    with shoal.compile(polynomial_product, devices=device) as program:
        for _ in range(5):
            program(a, b, y := np.zeros(11999, np.int64))
            np.testing.assert_array_equal(y, np.convolve(a, b))
