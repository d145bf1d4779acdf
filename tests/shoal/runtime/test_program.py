import ctypes
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import dace
import numpy as np
import pytest

import shoal
from sdfg_frontend.sample import residual_network
from shoal._runtime import openmp
from shoal._runtime.native import Instance
from shoal._tools import demo
from tests.models import assert_close, parse, randoms
from tests.ranks import on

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


def test_calls_on_one_cpu_overlap_share_the_weights_and_outlast_closing(monkeypatch):
    inside, go_on, run, weights = threading.Barrier(3), threading.Event(), Instance.run, set()

    def held_up(instance):
        weights.update(instance._slots[instance.library.slots[name]] for name in names)
        if threading.current_thread() is not threading.main_thread():
            inside.wait(60), go_on.wait(60)
        run(instance)

    monkeypatch.setattr(Instance, "run", held_up)
    with ThreadPoolExecutor(2) as pool:
        with shoal.compile(MODEL, devices="cpu") as program:
            names = program._latest().build.parts[0].weights
            calls = {n: pool.submit(program.run, inputs(n)) for n in (700, 9)}
            inside.wait(60)
            assert_close(program.run(inputs(9, 1))["y"], expected(inputs(9, 1)))
        assert not any(call.done() for call in calls.values())
        go_on.set()
    for n, call in calls.items():
        assert_close(call.result()["y"], expected(inputs(n)))
    assert len(weights) == len(names) == 1


def test_outputs_are_listed_and_can_be_chosen():
    graph = (
        "(float[n, 2] x) => (float[n, 2] y, float[2, n] z, float[n, 2] w) { y = Neg(x)  z = Transpose(x)  w = Abs(x) }"
    )
    with shoal.compile(parse(graph), devices="cpu") as program:
        assert [(name, str(port.shape)) for name, port in program.outputs.items()][:2] == [
            ("y", "(n_n, 2)"),
            ("z", "(2, n_n)"),
        ]
        found = program.run({"x": [[1.0, -2.0]]}, outputs=["w", "y"])
        assert [(name, x.tolist()) for name, x in found.items()] == [("w", [[1, 2]]), ("y", [[-1, 2]])]
        with pytest.raises(shoal.Error, match=r"no output 'v'.*\['y', 'z', 'w'\]"):
            program.run({}, outputs=["v"])


@pytest.mark.parametrize("devices", on("cpu", "~cpu cpu"))
def test_threads_sets_the_team_of_each_rank_and_not_the_callers(devices):
    sdfg = dace.SDFG("team")
    sdfg.add_array("count", [1], dace.int32)
    sdfg.append_global_code("#include <omp.h>")
    state = sdfg.add_state()
    tasklet = state.add_tasklet("ask", {}, {"out"}, "out = omp_get_max_threads();", dace.Language.CPP)
    state.add_edge(tasklet, "out", state.add_write("count"), None, dace.Memlet("count[0]"))
    before, count = ctypes.CDLL("libgomp.so.1").omp_get_max_threads(), np.zeros(1, np.int32)
    with warnings.catch_warnings(action="ignore"), shoal.compile(sdfg, devices=devices, threads=37) as program:
        program(count=count)
    assert (count[0], ctypes.CDLL("libgomp.so.1").omp_get_max_threads()) == (37, before)
    with pytest.raises(shoal.Error, match="`threads` must be a whole number"):
        shoal.compile(sdfg, devices=devices, threads=0)


def test_a_loaded_program_and_a_trainer_take_threads(monkeypatch, tmp_path):
    counts, team_of = [], openmp.team_of
    monkeypatch.setattr(openmp, "team_of", lambda count, dll: counts.append(count) or team_of(count, dll))
    with shoal.compile(MODEL, devices="cpu") as program:
        program.save(tmp_path / "m.shoal")
    with shoal.load(tmp_path / "m.shoal", threads=3) as program:
        assert_close(program.run(inputs(2))["y"], expected(inputs(2)))
    with shoal.Trainer(MODEL, loss="y", devices="cpu", threads=5) as trainer:
        trainer.step(inputs(2))
    assert list(dict.fromkeys(counts)) == [3, 5]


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
