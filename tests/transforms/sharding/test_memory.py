"""A model that is larger than the memory of a rank."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import shoal
from tests.models import assert_close, parse, randoms

LAYERS, WIDTH = 33, 4096
SIZE = LAYERS * WIDTH * WIDTH * 4


def write_model(folder, x):
    """Gives the path, and the result for ``x``."""
    layers = " ".join(f"m{n} = MatMul(x{n}, w{n}) x{n + 1} = Tanh(m{n})" for n in range(LAYERS))
    model = parse(f"(float[n, {WIDTH}] x0) => (float[n, {WIDTH}] x{LAYERS}) {{ {layers} }}")
    first = randoms(0, w=(WIDTH, WIDTH))["w"] / 64
    with (folder / "weights").open("wb") as file:
        for n in range(LAYERS):
            weight = np.roll(first, n, axis=0)
            tensor = model.graph.initializer.add(name=f"w{n}", data_type=1, dims=weight.shape, data_location=1)
            for key, value in {"location": "weights", "offset": file.tell(), "length": weight.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            weight.tofile(file)
            x = np.tanh(x @ weight)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx", x


@pytest.mark.slow
@pytest.mark.checking("poison")
def test_over_two_gigabytes_of_weights_run_in_half_of_that_on_each_rank(tmp_path, request):
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    x = randoms(1, x=(3, WIDTH))["x"]
    path, expected = write_model(tmp_path, x)
    with shoal.compile(path, devices=["cpu"] * 4, memory_limit=SIZE // 2) as program:
        loaded = program._latest()
        request.addfinalizer(lambda: shutil.rmtree(loaded.build.folder))
        assert_close(program.run({"x0": x})[f"x{LAYERS}"], expected)
        statuses = [Path(f"/proc/{pid}/status").read_text() for pid in loaded.ranks.processes.pids]
    peaks = [1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses]
    assert SIZE > 2**31
    assert max(peaks) <= SIZE // 2
