"""The checking mode shows reads of unwritten memory, and accesses outside an array."""

import dace
import numpy as np
import pytest

import shoal
from libnodes import Compute, expression
from libnodes.formulas.space import RESULT, output_axes
from sdfg_frontend import import_onnx
from tests.models import parse
from tests.ranks import on
from transforms import GPUMultiTransformMap

N, M = dace.symbol("N"), dace.symbol("M")


def faulty(fault):
    """``y = t + softmax(t)`` for ``t = -x``, after ``fault`` has changed the node that computes ``t``."""
    model = import_onnx(parse("(float[n] x) => (y) { t = Neg(x)  m = Softmax(t)  y = Add(t, m) }"))
    state = model.sdfg.start_block
    fault(next(node for node in state.nodes() if isinstance(node, Compute)), state)
    return model


def leave_out_the_last(node, state):
    (first, last, step), memlet = node.edges(state)[RESULT].data.subset[0], node.edges(state)[RESULT].data
    memlet.subset = dace.subsets.Range([(first, last - 1, step)])


def read_one_too_far(node, state):
    node.body = expression.rewrite(node.body, {"_i0": output_axes(1)[0] + 1})


def write_one_too_far(node, state):
    (first, last, step), memlet = node.edges(state)[RESULT].data.subset[0], node.edges(state)[RESULT].data
    memlet.subset = dace.subsets.Range([(first + M, last + M, step)])
    state.sdfg.add_symbol("M", dace.int64)
    state.sdfg.specialize({"M": 1})


def placing(passes):
    return [step for step in passes if type(step).__name__ in ("Offload", "SelectExpansions", "PlanMemory")]


@pytest.mark.parametrize(
    "fault",
    [leave_out_the_last, pytest.param(leave_out_the_last, marks=pytest.mark.checking("poison")), read_one_too_far],
)
def test_a_stray_read_gives_nan_in_every_call(fault, device):
    with shoal.compile(faulty(fault), devices=device, passes=placing) as program:
        for length in (9, 5, 5, 5):  # the first leaves numbers where the others stray, and the last is a CUDA graph
            assert np.isnan(program.run({"x": np.ones(length, np.float32)})["y"]).all()


def test_a_write_outside_a_temporary_names_it(device):
    program = shoal.compile(faulty(write_one_too_far), devices=device, passes=placing)
    with program, pytest.raises(shoal.Error, match="wrote outside the array 't_t'"):
        program.run({"x": np.ones(5, np.float32)})


@dace.program
def strays(a: dace.float64[N], unwritten: dace.float64[N], at: dace.int64[1]):
    half = np.empty(N, np.float64)
    for i in dace.map[0 : N // 2]:
        half[i] = 1
    for i in dace.map[0:N]:
        unwritten[i] = half[i]
    for i in dace.map[0:1]:
        a[at[i]] = 2


@pytest.mark.parametrize("devices", on("cpu", "cpu cpu", "cuda cuda"))
def test_temporaries_and_windows_of_programs_are_poisoned(devices):
    sdfg = strays.to_sdfg()
    if len(devices) > 1:
        sdfg.apply_transformations_repeated(GPUMultiTransformMap)
    with shoal.compile(sdfg, devices=devices) as program:
        for length in (8, 4):
            unwritten = np.zeros(length)
            program(a=np.zeros(length), unwritten=unwritten, at=np.array([0]))
            np.testing.assert_array_equal(unwritten, [1] * (length // 2) + [np.nan] * (length // 2))


@pytest.mark.parametrize("index", [-1, 4])
def test_a_write_outside_an_argument_names_it_and_harms_nothing(index):
    memory = np.zeros(6)
    with shoal.compile(strays, devices="cpu") as program, pytest.raises(shoal.Error, match="outside the array 'a'"):
        program(a=memory[1:5], unwritten=np.zeros(4), at=np.array([index]))
    assert not memory.any()


@pytest.mark.checking("yes")
def test_an_unknown_mode_is_refused():
    with pytest.raises(shoal.Error, match="SHOAL_CHECK is 'yes'"):
        shoal.compile(strays, devices="cpu")
