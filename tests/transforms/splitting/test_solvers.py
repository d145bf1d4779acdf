"""The solvers of the benchmark equal NumPy on three ranks, and send no more than their algorithms need."""

import copy

import dace
import numpy as np
import pytest

import shoal
from benchmarks import solvers

N = 36
ROW = 8 * N
#: The middle rank sends to two others: halo rows, its third of a vector, or a partial result.
HALOS, THIRDS, TOTAL = 2 * ROW, 2 * ROW // 3, 2 * 8
#: The most bytes that a rank needs to send. The first factor counts the steps.
NEEDS = {
    "diffusion_1d": 200 * 2 * 8,
    "jacobi_2d": 20 * HALOS,
    "heat_3d": 10 * HALOS * N,
    "wave_2d": 30 * HALOS,
    "periodic_advection": 30 * ROW,
    "red_black": 40 * 2 * 8 * (2 * N + 2),
    "poisson_to_tolerance": 60 * (HALOS + TOTAL),
    "driven_cavity": 20 * 24 * HALOS,
    "multigrid": 5 * 2 * 8 * (4 * (4 * N + 1) + 5 * (2 * N + 1) + 11 * (N + 1)),
    "spectral_allen_cahn": 10 * 16 * (N // 2 + 2) * N * 2 // 9,
    "dense_cg": 100 * (THIRDS + 2 * TOTAL),
    "sparse_cg": 31 * (THIRDS + 2 * TOTAL),
    "power_iteration": 20 * (2 * THIRDS + TOTAL),
    "logistic_regression": 20 * 50 * TOTAL,
    "n_body": 3 * 3 * THIRDS,
    "k_means": 3 * 16 * 9 * TOTAL,
    "correlations": (200 + 2) * 200 * TOTAL,
    "row_entropy": 0,
    "damped_response": 0,
    "lu_by_updates": N * HALOS,
    "orthonormalize_rows": N * 4 * HALOS,
    "tridiagonal_systems": 0,
    "product_chain": 0,
    "density_matrix": 3 * 2 * N * THIRDS,
}


def test_only_the_sequential_solvers_have_no_bound():
    assert solvers.KERNELS.keys() - NEEDS.keys() == {"factor_and_solve", "forward_substitution"}


@pytest.mark.slow
@pytest.mark.parametrize("name", NEEDS)
def test_it_is_split_and_sends_what_it_needs(name):
    kernel = solvers.KERNELS[name]
    expected = copy.deepcopy(given := kernel.arguments(N))
    expected["returned"] = kernel.interpreted(np)(**expected)
    with shoal.compile(dace.program(kernel.function), devices=["cpu"] * 3) as program:
        given["returned"] = program(**given)
        for key, value in expected.items():
            if value is not None:
                np.testing.assert_allclose(given[key], value, 0, 1e-9 * np.abs(value).max(), err_msg=key)
        assert program.plan.whole_share < 0.1
        assert max(program.bytes_sent) <= NEEDS[name]
