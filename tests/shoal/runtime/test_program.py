from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shoal
from sdfg_frontend.sample import residual_network
from shoal._tools import demo
from tests.models import assert_close, parse, randoms

WEIGHTS = randoms(0, w=(4, 3))
MODEL = parse("(float[n, 4] x, float[n, 3] b) => (float[n, 3] y) { p = MatMul(x, w) y = Add(p, b) }", **WEIGHTS)


@pytest.fixture(scope="module")
def program(device):
    with shoal.compile(MODEL, devices=device) as program:
        yield program


def inputs(n, seed=0):
    return randoms(seed, x=(n, 4), b=(n, 3))


def expected(given):
    return np.asarray(given["x"], float) @ WEIGHTS["w"] + given["b"]


def test_one_build_serves_many_sizes_and_never_overwrites_a_result(program):
    calls = [inputs(n, seed) for seed, n in enumerate([1, 5, 5, 5, 0, *range(2, 40), 5, 1])]
    results = [program.run(given)["y"] for given in calls]
    for given, result in zip(calls, results, strict=True):
        assert type(result) is np.ndarray
        assert_close(result, expected(given))


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.float64),
        lambda x: x.tolist(),
    ],
    ids=["fortran", "strided", "reversed", "read-only", "big-endian", "float64", "list"],
)
def test_arrays_as_people_hold_them(program, form):
    given = inputs(5)
    assert_close(program.run({name: form(x) for name, x in given.items()})["y"], expected(given))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"z": 1}, r"no input 'z'.*\['x', 'b'\]"),
        ({"b": None}, "'b' is missing"),
        ({"x": np.zeros((2, 5), np.float32)}, r"'x' must have the shape \[n_n, 4\], but has \[2, 5\]"),
        ({"x": np.zeros(4, np.float32)}, "Add or remove dimensions"),
        ({"b": np.zeros((3, 3), np.float32)}, "is 2 in 'x'"),
        ({"x": np.zeros((2, 4), np.int64)}, "'x' must be of type float32, but is int64"),
        ({"x": np.full((2, 4), 1e300)}, "do not fit"),
        ({"x": "text"}, "'x' must be of type float32"),
        ({"x": [[1], [1, 2]]}, "'x' cannot be read as an array"),
    ],
)
def test_a_bad_input_is_named_and_the_program_still_works(program, change, message):
    given = inputs(2)
    with pytest.raises(shoal.Error, match=message):
        program.run({name: x for name, x in (given | change).items() if x is not None})
    assert_close(program.run(given)["y"], expected(given))


def test_threads_share_a_program(program):
    def work(n):
        for seed in range(20):
            assert_close(program.run(inputs(n, seed))["y"], expected(inputs(n, seed)))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, (3, 3, 700)))  # it raises what a thread has raised


def test_a_closed_program_says_so_and_its_results_stay():
    given = inputs(2)
    with shoal.compile(MODEL, devices="cpu") as program:
        result = program.run(given)["y"]
    with pytest.raises(shoal.Error, match="closed"):
        program.run(given)
    assert_close(result, expected(given))


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-5), ("tf32", 2e-3), ("fp16", 3e-3), ("bf16", 2e-2)])
def test_the_sample_network_in_each_precision(device, precision, tolerance):
    model, weights = residual_network()
    with shoal.compile(model, devices=device, precision=precision) as program:
        for seed, batch in enumerate((1, 5, 5, 5, 1)):
            given = randoms(seed, images=(batch, 3, 32, 32))
            logits = program.run(given)["logits"]
            assert logits.dtype == np.float32
            assert_close(logits, demo.reference(weights, given["images"]), tolerance)
