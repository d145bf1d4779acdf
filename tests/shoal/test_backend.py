"""Shoal as an ONNX backend."""

import unittest
import warnings

import numpy as np
import onnx.backend.test
import pytest
from onnx import helper

import shoal
from shoal import backend
from tests.models import parse

MODEL = parse(
    "(float[n] a, float[n] b) => (float[n] difference, float[n] sum) { sum = Add(a, b) difference = Sub(a, b) }"
)
A, B = np.float32([3, 5]), np.float32([1, 2])


def test_inputs_and_outputs_go_by_position_or_by_name():
    prepared = backend.prepare(MODEL)
    for inputs in ([A, B], {"b": B, "a": A}):
        outputs = prepared.run(inputs)
        assert (outputs[0].tolist(), outputs["sum"].tolist()) == ([2, 3], [4, 7])
    with pytest.raises(shoal.Error, match=r"takes the 2 inputs \['a', 'b'\], but got 1"):
        prepared.run(A)


def test_a_single_node_runs():
    (found,) = backend.run_node(helper.make_node("Clip", ["x", "", "high"], ["y"]), [A, np.float32(4)])
    assert found.tolist() == [3, 4]


def test_it_says_what_it_supports():
    assert backend.supports_device("CPU")
    assert not any(map(backend.supports_device, ("TPU", "CUDA:99")))
    assert backend.is_compatible(MODEL)
    assert not backend.is_compatible(parse("(float[1] x) => (y) { y = Unheard(x) }"))


@pytest.mark.slow
def test_the_runner_of_onnx_can_drive_it():
    """The whole suite runs in tests/sdfg_frontend, many cases to a build."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        runner = onnx.backend.test.BackendTest(backend, __name__)
    suite = runner.include("test_(reshape_negative_dim|if|top_k|nonzero_example)_cpu").test_suite
    result = suite.run(unittest.TestResult())
    assert (result.errors, result.failures, result.testsRun - len(result.skipped)) == ([], [], 4)
