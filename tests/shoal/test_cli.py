import json
import sys

import numpy as np
import onnx
import pytest

from shoal import _cli, _demo
from tests.models import assert_close
from tests.shoal.test_program import MODEL, expected, inputs


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs ``shoal`` in a folder with a model and its inputs, and gives its status and what it printed."""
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


@pytest.mark.parametrize("given", [["--input", "in.npz"], ["-i", "x=x.npy", "-i", "b=b.npy"]])
def test_run_writes_the_outputs_and_is_quiet_in_a_pipe(command, given):
    assert command("run", "my model.onnx", *given, "--output", "out.npz", "--devices", "cpu") == (
        0,
        "y: float32[3, 3]\n",
        "",
    )
    assert_close(np.load("out.npz")["y"], expected(inputs(3)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["other.onnx"], "Cannot read"),
        (["my model.onnx", "-i", "x=x.npy"], "'b' is missing"),
        (["my model.onnx", "-i", "x.npy"], "Say which of the inputs"),
        (["my model.onnx", "-i", "my model.onnx"], "not a file of plain arrays"),
        (["my model.onnx", "-i", "in.npz", "-i", "x=x.npy"], "given twice"),
        (["my model.onnx", "-i", "in.npz", "-o", "nowhere/out.npz"], "Cannot write"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(command, arguments, message):
    status, printed, error = command("run", *arguments, "--devices", "cpu")
    assert (status, printed) == (2, "")
    assert message in error and error.count("\n") == 1


def test_the_demo_passes_and_can_fail(command, monkeypatch):
    status, printed, _ = command("demo", "--devices", "cpu")
    assert status == 0 and "matches NumPy" in printed
    monkeypatch.setattr(_demo, "TOLERANCE", 1e-12)
    status, printed, _ = command("demo", "--devices", "cpu")
    assert status == 1 and "DIFFERS" in printed


def test_doctor_says_what_is_missing_and_how_to_get_it(command, monkeypatch):
    status, printed, _ = command("doctor", "--json")
    found = {item["name"]: item for item in json.loads(printed)}
    assert status == 0 and found["C++ compiler"]["found"]
    assert {"GPU", "CUDA toolkit", "cuDNN", "NCCL", "MPI"} <= found.keys()
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, printed, _ = command("doctor", "--json")
    assert status == 3 and "apt install g++" in printed
