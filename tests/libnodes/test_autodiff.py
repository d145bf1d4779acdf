"""The gradients of segments and matrices, against finite differences in float64."""

import contextlib
import subprocess
import sys

import dace
import numpy as np
import pytest

import libnodes
import shoal

ROWS, SEGMENTS, BATCH, N = map(dace.symbol, ("ROWS", "SEGMENTS", "BATCH", "N"))
#: Each goes to one function, but for ``shared``, parts of which go to several.
VARIABLES = ["summed", "averaged", "maximized", "measured", "inverted", "shared"]


@dace.program
def weighted(
    summed: dace.float64[ROWS, 2],
    averaged: dace.float64[ROWS, 2],
    maximized: dace.float64[ROWS, 2],
    measured: dace.float64[BATCH, N, N],
    inverted: dace.float64[BATCH, N, N],
    shared: dace.float64[3, 4],
    lengths: dace.int32[SEGMENTS],
    by_segment: dace.float64[SEGMENTS, 2],
    by_matrix: dace.float64[BATCH],
    by_element: dace.float64[BATCH, N, N],
    loss: dace.float64[1],
):
    pooled = (
        libnodes.segment_sum(summed, lengths)
        + libnodes.segment_mean(averaged, lengths)
        + libnodes.segment_max(maximized, lengths)
    )
    loss[:] = (
        np.sum(pooled * by_segment)
        + np.sum(libnodes.det(measured) * by_matrix)
        + np.sum(libnodes.inv(inverted) * by_element)
        + libnodes.det(libnodes.inv(shared[:, 1:]))
        + libnodes.det(shared[:2, ::2])
    )


@dace.program
def iterated(x: dace.float64[2, 3, 3], loss: dace.float64[1]):
    y = x * 2
    for _ in range(3):
        y[:] = libnodes.inv(y) + x
    loss[0] = np.sum(libnodes.det(y))


@contextlib.contextmanager
def differentiated(source, names, device):
    """A function from the arguments to the loss and its gradients."""
    from libnodes.autodiff import add_backward_pass  # here, since it loads PyTorch

    sdfg = source.to_sdfg()
    add_backward_pass(sdfg, outputs=["loss"], inputs=names)

    def run(arguments):
        loss, gradients = np.zeros(1), {f"gradient_{name}": np.zeros_like(arguments[name]) for name in names}
        program(**arguments, **gradients, loss=loss, gradient_loss=np.ones(1))
        return loss[0], dict(zip(names, gradients.values(), strict=True))

    with shoal.compile(sdfg, devices=device) as program:
        yield run


@pytest.fixture(scope="module")
def differentiate(device):
    with differentiated(weighted, VARIABLES, device) as run:
        yield run


def arguments_for(lengths, batch=2, n=3):
    shapes = dict.fromkeys(VARIABLES[:3], (sum(lengths), 2)) | {"shared": (3, 4), "by_segment": (len(lengths), 2)}
    shapes |= dict.fromkeys(("measured", "inverted", "by_element"), (batch, n, n)) | {"by_matrix": (batch,)}
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape) for name, shape in shapes.items()} | {"lengths": np.int32(lengths)}


def check_gradient(differentiate, arguments, name, step=1e-6):
    def moved(at, by):
        values = arguments[name].copy()
        values[at] += by
        return differentiate(arguments | {name: values})[0]

    expected = [(moved(at, step) - moved(at, -step)) / (2 * step) for at in np.ndindex(arguments[name].shape)]
    found = differentiate(arguments)[1][name]  # last, when memory that nothing clears is no longer zero
    np.testing.assert_allclose(found.ravel(), expected, rtol=1e-5, atol=1e-6)
    return found


@pytest.mark.parametrize(("lengths", "batch", "n"), [([0, 3, 0, 0, 1, 2, 0], 2, 4), ([4], 3, 1)])
@pytest.mark.parametrize("name", VARIABLES)
def test_each_gradient_matches_finite_differences(differentiate, name, lengths, batch, n):
    assert check_gradient(differentiate, arguments_for(lengths, batch, n), name).any()


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_no_rows_disturb_nothing(differentiate, lengths):
    check_gradient(differentiate, arguments_for(lengths), "shared")


def test_a_gradient_passes_through_a_loop_that_overwrites_its_matrices(device):
    with differentiated(iterated, ["x"], device) as run:
        check_gradient(run, {"x": np.random.default_rng(0).random((2, 3, 3))}, "x")


def test_a_singular_matrix_has_its_cofactors_as_a_gradient(differentiate):
    of_rank_two = [
        [[0, 1, 2], [0, 3, 4], [0, 5, 7]],
        [[1, 2, 3], [2, 4, 1], [4, 8, 5]],
        [[1, 2, 3], [2, 4, 6], [4, 0, 4]],
        [[0, 1, 0], [0, 0, 1], [0, 0, 0]],
        [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.7, 0.8, 0.9]],
    ]
    matrices = np.array([*of_rank_two, np.ones((3, 3)), np.zeros((3, 3))])
    found = check_gradient(differentiate, arguments_for([1], len(matrices)) | {"measured": matrices}, "measured")
    assert found.any(axis=(1, 2)).tolist() == [True] * 5 + [False] * 2


def test_equal_maxima_share_their_gradient_and_a_nan_takes_it(differentiate):
    given = {"maximized": np.array([[2, 1], [2, np.nan], [1, 5], [2, 0]]), "by_segment": np.array([[6.0, 7]])}
    found = differentiate(arguments_for([4]) | given)[1]["maximized"]
    np.testing.assert_array_equal(found, [[2, 0], [2, 7], [0, 0], [2, 0]])


@pytest.mark.parametrize("lengths", [[5, -2], [1, 1], [2**31 - 1] * 2, []], ids=str)
def test_wrong_lengths_are_an_error_here_too(differentiate, lengths):
    with pytest.raises(shoal.Error, match="must add up"):
        differentiate(arguments_for([3]) | {"lengths": np.int32(lengths), "by_segment": np.ones((len(lengths), 2))})


def test_the_library_alone_does_not_load_autodiff():
    subprocess.run(
        [sys.executable, "-c", "import sys, libnodes; assert 'dace.autodiff' not in sys.modules"], check=True
    )
