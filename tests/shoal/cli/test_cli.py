import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import shoal
from libnodes.build import toolchain
from shoal import _cli
from shoal._compiler.saved import Saved
from shoal._tools import demo
from tests.models import assert_close
from tests.shoal.runtime.test_program import expected, inputs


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
    monkeypatch.setattr(demo, "TOLERANCE", 1e-12)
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


@pytest.mark.parametrize("name", _cli.COMMANDS)
def test_each_command_has_help_with_an_example(command, name):
    status, printed, _ = command(name, "--help")
    assert status == 0 and f"Example: shoal {name}" in printed


def test_run_takes_test_data_sets_and_seeded_random_inputs(command, tmp_path):
    (tmp_path / "test_data_set_0").mkdir()
    for n, value in enumerate(inputs(3).values()):
        onnx.save_tensor(onnx.numpy_helper.from_array(value), tmp_path / "test_data_set_0" / f"input_{n}.pb")
    assert command("run", "my model.onnx", "-i", "test_data_set_0", "-o", "out.npz", "--devices", "cpu")[0] == 0
    assert_close(np.load("out.npz")["y"], expected(inputs(3)))

    def random(seed):
        _, printed, _ = command(
            "run", "my model.onnx", "-i", "x=x.npy", "--random", "--seed", seed, "-o", "r.npz", "--json"
        )
        assert json.loads(printed) == {"y": {"dtype": "float32", "shape": [3, 3]}}
        return np.load("r.npz")["y"].tolist()

    assert random("1") == random("1") != random("2")


@pytest.mark.parametrize("rows", [0, 4, 11])
def test_run_streams_files_in_batches(command, monkeypatch, rows):
    given, batches, run = inputs(rows), [], shoal.Program.run
    monkeypatch.setattr(
        shoal.Program, "run", lambda self, arrays: batches.append(len(arrays["x"])) or run(self, arrays)
    )
    np.save("x.npy", given["x"].astype(">f8"))
    np.savez_compressed("b.npz", b=given["b"])
    assert command("run", "my model.onnx", "-i", "x=x.npy", "-i", "b.npz", "-o", "out.npz", "--batch", "4")[0] == 0
    assert batches == {0: [0], 4: [4], 11: [4, 4, 3]}[rows]
    assert_close(np.load("out.npz")["y"], expected(given))


def test_a_stream_that_breaks_off_leaves_the_earlier_output(command, tmp_path):
    (tmp_path / "out.npz").write_text("earlier")
    (tmp_path / "x.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-8])
    before = set(tmp_path.iterdir())
    status, _, error = command(
        "run", "my model.onnx", "-i", "x=x.npy", "-i", "b=b.npy", "-o", "out.npz", "--batch", "2"
    )
    assert status == 2 and "'x.npy' is not a file of plain arrays, or is damaged" in error
    assert set(tmp_path.iterdir()) == before and (tmp_path / "out.npz").read_text() == "earlier"


def test_compile_then_run_and_bench_the_saved_file(command):
    assert command("compile", "my model.onnx", "-o", "m.shoal", "--devices", "cpu") == (0, "", "")
    assert command("run", "m.shoal", "-i", "in.npz", "-o", "out.npz")[0] == 0
    assert_close(np.load("out.npz")["y"], expected(inputs(3)))
    report = json.loads(command("bench", "m.shoal", "--shape", "x=16,4", "--seconds", "0", "--json")[1])
    assert report["calls"] == 5 and report["rows_per_second"] == 16 * report["calls_per_second"]
    assert list(report["milliseconds"].values()) == sorted(report["milliseconds"].values())
    status, _, error = command("run", "m.shoal", "--precision", "fp16")
    assert status == 2 and "compiled already" in error


@pytest.mark.slow
@pytest.mark.skipif(not (toolchain.find_nvcc() and toolchain.CUBLASLT.find()), reason="needs nvcc and cuBLASLt")
def test_compile_for_a_gpu_that_is_not_here(command):
    assert command("compile", "my model.onnx", "-o", "m.shoal", "--architecture", "sm_90")[0] == 0
    saved = Saved.open(Path("m.shoal"))
    assert saved.devices == [("cuda:0", "90")] and "cuBLASLt" in saved.needs["libraries"]
    status, _, error = command("run", "m.shoal", "--devices", "cpu")
    assert status == 2 and "built for a GPU of the architecture sm_90" in error
