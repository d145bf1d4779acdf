"""A forked child either runs what it inherits or is told why not, and its parent goes on unharmed."""

import ctypes
import multiprocessing
import threading

import numpy as np
import pytest

import shoal
from tests.models import assert_close
from tests.ranks import on
from tests.shoal.runtime.test_program import MODEL, expected, inputs
from tests.shoal.runtime.test_ranks import talk, works

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

GIVEN = inputs(50_000)


def in_child(function):
    """What ``function`` gives in a forked child, or the message of its ``shoal.Error``."""

    def child():
        try:
            theirs.send(function())
        except shoal.Error as error:
            theirs.send(str(error))

    ours, theirs = multiprocessing.Pipe()
    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    theirs.close()
    try:
        assert ours.poll(120), "the child hangs"
        return ours.recv()
    finally:
        process.kill()
        process.join()


def run_and_close(program):
    with program:
        return program.run(GIVEN)["y"]


@pytest.fixture
def two_threads():
    openmp = ctypes.CDLL("libgomp.so.1")
    before = openmp.omp_get_max_threads()
    openmp.omp_set_num_threads(2)
    yield
    openmp.omp_set_num_threads(before)


@pytest.mark.parametrize("devices", on("cpu", "cpu cpu"))
def test_a_child_runs_a_model_on_cpus(devices, two_threads):
    with shoal.compile(MODEL, devices=devices, parallel="data" if len(devices) > 1 else "auto") as program:
        for _ in range(2):
            assert_close(program.run(GIVEN)["y"], expected(GIVEN))
            assert_close(in_child(lambda: run_and_close(program)), expected(GIVEN))


def test_a_child_compiles_and_runs_a_program_of_its_own(two_threads):
    def compile_and_run():
        return run_and_close(shoal.compile(MODEL, devices="cpu"))

    np.testing.assert_array_equal(compile_and_run(), in_child(compile_and_run))


@pytest.mark.slow
def test_a_child_leaves_its_parent_the_ranks_of_a_dace_program():
    with shoal.compile(talk, devices=["cpu"] * 2) as program:
        pids = program._executor.processes.pids
        assert in_child(lambda: (works(program, 2), program.close())) == (True, None)
        assert works(program, 2) and program._executor.processes.pids == pids


@pytest.mark.gpu
@pytest.mark.parametrize("devices", on("cuda", "cuda cuda"))
def test_a_child_is_refused_a_gpu(devices):
    with shoal.compile(MODEL, devices=devices) as program:
        program.run(GIVEN)
        assert "CUDA does not work after a fork" in in_child(lambda: run_and_close(program))
        assert "'spawn'" in in_child(lambda: run_and_close(shoal.compile(MODEL, devices="cuda")))
        assert_close(program.run(GIVEN)["y"], expected(GIVEN))


def test_a_child_is_refused_a_program_in_the_middle_of_a_call():
    inside, forked = threading.Event(), threading.Event()

    class Slow:
        def __array__(self, *_, **__):
            inside.set()
            forked.wait()
            return GIVEN["x"]

    with shoal.compile(MODEL, devices="cpu") as program:
        (thread := threading.Thread(target=program.run, args=(GIVEN | {"x": Slow()},))).start()
        inside.wait()
        try:
            assert "another thread was in the middle of a call" in in_child(lambda: run_and_close(program))
        finally:
            forked.set()
            thread.join()


def test_a_child_is_refused_the_rest_of_a_stream():
    with shoal.compile(MODEL, devices="cpu") as program:
        next(results := program.map([GIVEN] * 9))
        assert "Call `map` again" in in_child(lambda: list(results))
        assert len(list(results)) == 8


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_a_child_never_changes_the_weights_of_its_parent(count):
    with shoal.Trainer(MODEL, loss="y", devices=["cpu"] * count) as trainer:
        trainer.step(GIVEN)
        before = trainer.weights()["w"]
        outcome = in_child(lambda: (trainer.step(GIVEN), trainer.step(GIVEN), trainer.close())[0])
        np.testing.assert_array_equal(trainer.weights()["w"], before)
        loss = trainer.step(GIVEN)
    assert outcome == loss if count == 1 else "memory that the parent shares with its ranks" in outcome
