"""ONNX's own node tests."""

import numpy as np
import onnx
import pytest

import shoal
from sdfg_frontend import import_onnx
from shoal import backend
from tests.sdfg_frontend.cases import oracle
from tests.sdfg_frontend.operators import node_suite, operator_table

CPU_PARTS, GPU_PARTS = 24, 12


def supported():
    return [case for case in node_suite.cases() if not (node_suite.refusal(case) or node_suite.is_disputed(case))]


def part_of(cases, part, parts):
    return cases[len(cases) * part // parts : len(cases) * (part + 1) // parts]


def one_for_each_operator():
    """The first case in which an operator stands alone, else the smallest that has it."""
    chosen = {}
    for case in sorted(supported(), key=lambda case: (node_suite.is_random(case), len(case.model.graph.node))):
        for node in case.model.graph.node:
            chosen.setdefault(node.op_type, case)
    return list({case.name: case for _, case in sorted(chosen.items())}.values())


@pytest.mark.slow
@pytest.mark.parametrize("part", range(CPU_PARTS))
def test_every_case_that_is_not_listed_passes(part):
    assert node_suite.failures(part_of(supported(), part, CPU_PARTS), "cpu") == {}


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(GPU_PARTS))
def test_a_case_of_each_operator_passes_on_the_gpu(part):
    assert node_suite.failures(one_for_each_operator()[part::GPU_PARTS], "cuda") == {}


@pytest.mark.slow
def test_the_listed_cases_are_few_and_are_refused_clearly():
    cases = node_suite.cases()
    refused = [case for case in cases if node_suite.refusal(case)]
    for case in refused:
        with pytest.raises(shoal.Error, match=f"does not support these operators(.|\n)*{node_suite.refusal(case)}"):
            import_onnx(case.model)
    assert len(refused) + sum(
        node_suite.is_random(case) or node_suite.is_disputed(case) for case in cases
    ) <= 0.05 * len(cases)


def _inverse_transform(case, x, *_):
    y = np.fft.ifft(x[..., 0] + 1j * x[..., 1].astype(np.float64), axis=1)
    return np.stack([y.real, y.imag], -1)


def _causal_attention(case, *operands):
    q, k, v = (operand.astype(np.float64) for operand in operands)
    powers = np.tril(np.exp(q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])))
    return powers / powers.sum(-1, keepdims=True) @ v


def _pool(case, x):
    return oracle(case.model, {"x": x})[0]


@pytest.mark.slow
def test_the_disputed_cases_differ_from_the_suite_and_are_right():
    """They meet the suite's own tolerances against float64 NumPy, or against ONNX Runtime."""
    references = {"dft": _inverse_transform, "attention": _causal_attention, "averagepool": _pool}
    disputed = list(filter(node_suite.is_disputed, node_suite.cases()))
    assert node_suite.failures(disputed, "cpu").keys() == {case.name for case in disputed}
    for case in disputed:
        inputs = node_suite.arrays(case.data_sets[0][0])
        (found,) = backend.run_model(case.model, inputs)
        np.testing.assert_allclose(found, references[case.name.split("_")[1]](case, *inputs), case.rtol, case.atol)


@pytest.mark.slow
def test_the_table_in_the_docs_is_current():
    written = operator_table.PAGE.read_text().partition(operator_table.MARK)[2]
    if f"onnx {onnx.__version__} " not in written:
        pytest.skip("the table is for another release of onnx")
    assert written == operator_table.generated(), "Run python -m tests.sdfg_frontend.operators.operator_table"
