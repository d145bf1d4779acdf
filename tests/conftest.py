"""Skips GPU tests where there is no GPU, sets the checking mode, and keeps builds out of the user's cache."""

import os
import sys
from pathlib import Path

import dace
import numpy as np
import onnx
import pytest

os.environ.setdefault("SHOAL_CACHE_DIR", str(Path(__file__).parent.parent / ".cache" / "shoal"))
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # spinning threads would starve those of other workers
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from shoal import _cli, _devices


def pytest_collection_modifyitems(items):
    if _devices.parse_devices(None)[0].is_gpu:
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(tryfirst=True)  # before any fixture compiles
def pytest_runtest_setup(item):
    """Guards keep temporaries apart. So whole networks take poison alone, and cover the reuse of memory."""
    chosen = item.get_closest_marker("checking")
    os.environ["SHOAL_CHECK"] = chosen.args[0] if chosen else "poison" if item.get_closest_marker("models") else "1"


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[None, *(pytest.param(f"x86-64-{level}", marks=pytest.mark.slow) for level in ("v2", "v3"))])
def vector_width(request):
    """Has the CPU's kernels built for this processor, and for those with narrower vectors."""
    if request.param and "avx2" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("needs AVX2")
    flags = dace.Config.get("compiler", "cpu", "args").replace("-march=native", f"-march={request.param or 'native'}")
    with dace.config.set_temporary("compiler", "cpu", "args", value=flags):
        yield


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs ``shoal`` in a folder with a model and its inputs, and gives its status and what it printed."""
    from tests.shoal.runtime.test_program import MODEL, inputs

    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "my model.onnx")
    np.savez("in.npz", **inputs(3))
    for name, value in inputs(3).items():
        np.save(name, value)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["shoal", *arguments])
        with pytest.raises(SystemExit) as stop:
            _cli.main()
        return stop.value.code, *capsys.readouterr()

    return run
