"""The files that ONNX Runtime's own tools write are about as close to the float model in Shoal as they are there."""

import numpy as np
import pytest

import shoal
from benchmarks import forms
from tests.models import onnx_runtime

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module", params=["minilm", "resnet50"])
def source(request, tmp_path_factory):
    forms.export(request.param, path := tmp_path_factory.mktemp("forms") / f"{request.param}.onnx")
    return path


@pytest.mark.parametrize("form", ["optimized", "dynamic", "qdq", "qoperator", "4-bit"])
def test_the_error_is_at_most_a_fifth_above_onnx_runtimes(source, form, tmp_path, device):
    forms.convert(source.stem, form, source, path := tmp_path / "converted.onnx")
    feed = {"x": np.concatenate([forms.example(source.stem, seed) for seed in (0, 5)])}
    right = onnx_runtime(source, feed)["y"]
    with shoal.compile(path, devices=device) as program:
        results = program.run(feed), onnx_runtime(path, feed)
    ours, theirs = (np.linalg.norm(found["y"] - right) / np.linalg.norm(right) for found in results)
    assert ours <= 1.2 * theirs + 1e-5 < 1  # zeros would have an error of 1
