"""Mixtures of experts at sizes around the kernel's tiles, against NumPy."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import shoal
from libnodes import RoutedGemm
from tests.libnodes.cases import TOLERANCES
from tests.models import assert_close
from tests.ranks import on
from tests.sdfg_frontend.batches import Batch
from tests.sdfg_frontend.cases import Constant, node, normal

#: Tokens, experts, experts of a token, the width and the inner width.
SIZES = [(1, 3, 2, 16, 6), (7, 5, 1, 37, 13), (50, 2, 2, 70, 3), (33, 9, 3, 5, 64), (90, 1, 1, 3000, 7)]


def mixture(tokens, experts, k, width, inner, dtype=np.float32, is_open=False):
    x, scores = normal(tokens, width, dtype=dtype), normal(tokens, experts, seed=1, dtype=dtype)
    up, down = (
        (normal(experts, *shape) * shape[1] ** -0.5).astype(dtype) for shape in ((inner, width), (width, inner))
    )
    options = {"k": k, "normalize_routing_weights": 1, "domain": "com.microsoft", "is_open": is_open}
    case = node("MoE", x, scores, Constant(up), None, Constant(down), **options)
    x, scores, up, down = (array.astype(float) for array in (x, scores, up, down))
    chosen = np.argsort(-scores, kind="stable")[:, :k]
    shares = np.exp(np.take_along_axis(scores, chosen, 1))
    results = np.einsum("tjwi,tji->tjw", down[chosen], np.einsum("tjiw,tw->tji", up[chosen], x).clip(0))
    return case.gives(np.einsum("tj,tjw->tw", shares / shares.sum(1, keepdims=True), results))


def compare(device):
    dtypes = [np.float32, np.float16, ml_dtypes.bfloat16]
    cases = [mixture(*sizes, dtype) for sizes, dtype in itertools.product(SIZES, dtypes)]
    for case, outputs in zip(cases, Batch([c.model for c in cases], device).run([c.feed for c in cases]), strict=True):
        (found,) = outputs.values()
        assert_close(found, case.expected[0], TOLERANCES[found.dtype.name], case.model.graph.name)


def test_the_kernel_equals_numpy(vector_width):
    compare("cpu")


@pytest.mark.parametrize("devices", on("~cpu", "cuda"))
def test_the_formula_equals_numpy(devices, monkeypatch):
    monkeypatch.setattr(RoutedGemm, "default_implementation", "pure")
    compare(devices[0])


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["tensor", "auto"])
def test_ranks_equal_numpy(parallel, device):
    case = mixture(*SIZES[3])
    with shoal.compile(case.model, devices=[device] * 2, parallel=parallel) as program:
        assert_close(program.run(case.feed)["y0"], case.expected[0])


def test_a_cpu_takes_the_kernel_at_any_number_of_tokens():
    with shoal.compile(mixture(*SIZES[1], is_open=True).model, devices="cpu") as program:
        nodes = [node for node, _ in program.sdfg.all_nodes_recursive() if isinstance(node, RoutedGemm)]
        assert [node.implementation for node in nodes] == ["rows"] * 2
        for case in (mixture(tokens, *SIZES[1][1:]) for tokens in (0, 1, 20)):
            assert_close(program.run(case.feed)["y0"], case.expected[0])
