"""The commands take a DaCe program as an .sdfg file."""

import json
from pathlib import Path

import dace
import numpy as np
import pytest

import shoal

N = dace.symbol("N")
RANKS = ("--devices", "cpu,cpu")


@dace.program
def smoothed(u: dace.float64[N, N], scale: dace.float64):
    u[1:-1] = (u[:-2] + u[2:]) * scale
    return np.sum(u, axis=1)


@pytest.fixture
def expected(command):
    smoothed.to_sdfg().save("smooth it.sdfg")
    np.savez("arguments.npz", u=(u := np.random.default_rng(0).random((6, 6))), scale=0.5)
    total = smoothed.f(u, 0.5)
    return {"u": u, "result_0": total}


def assert_saved(path, expected):
    with np.load(path) as found:
        assert found.keys() == expected.keys()
        for name, array in expected.items():
            np.testing.assert_allclose(found[name], array, 1e-14)


@pytest.mark.slow
def test_run_compile_and_bench(command, expected):
    status, printed, _ = command("run", "smooth it.sdfg", "-i", "arguments.npz", "-o", "out.npz", *RANKS)
    assert (status, printed) == (0, "u: float64[6, 6]\nresult_0: float64[6]\n")
    assert_saved("out.npz", expected)
    assert command("compile", "smooth it.sdfg", "-o", "smooth.shoal", *RANKS)[0] == 0
    assert command("run", "smooth.shoal", "-i", "arguments.npz", "-o", "again.npz")[0] == 0
    assert_saved("again.npz", expected)
    sizes = ("--symbol", "N=9", "--symbol", "scale=0.5")
    assert json.loads(command("bench", "smooth.shoal", *sizes, "--seconds", "0", "--json")[1])["calls"] == 5
    status, _, error = command("profile", "smooth.shoal")
    assert status == 2 and "compiled already" in error


@pytest.mark.slow
def test_check_compares_with_the_plain_program_or_with_saved_results(command, expected):
    options = ("check", "smooth it.sdfg", "-i", "arguments.npz", *RANKS)
    status, printed, _ = command(*options)
    assert status == 0 and printed.count("matches") == 2
    np.savez("wrong.npz", **expected | {"result_0": expected["result_0"] + 1})
    status, printed, _ = command(*options, "--reference", "wrong.npz")
    assert status == 1 and "u: matches" in printed and "result_0: DIFFERS" in printed
    Path("mine.py").write_text("def f(u, scale):\n    u[1:-1] = (u[:-2] + u[2:]) * scale\n    return u.sum(0)")
    status, printed, _ = command(*options, "--reference", "mine.py:f")
    assert status == 1 and "u: matches" in printed and "result_0: DIFFERS" in printed
    assert "no function 'g'" in command(*options, "--reference", "mine.py:g")[2]


@pytest.mark.slow
def test_inspect_shows_the_plan_and_profile_a_timeline_for_each_rank(command, expected):
    found = json.loads(command("inspect", "smooth it.sdfg", "--json", "--html", "page.html", *RANKS)[1])
    assert found["inputs"] == {"u": "float64[N, N]", "scale": "float64[1]"} and "u" in found["outputs"]
    assert "Split: " in found["plan"] and any(step["is_transfer"] for step in found["steps"])
    assert command("profile", "smooth it.sdfg", "-i", "arguments.npz", "--trace", "t.json", *RANKS)[0] == 0
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events if event["name"] == "fetch_u"} == {0, 1}


@dace.program
def sweeps(u: dace.float64[N, N], v: dace.float64[N, N]):
    v[1:-1, 1:-1] = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    u[1:-1, 1:-1] = v[:-2, 1:-1] + v[2:, 1:-1] + v[1:-1, :-2] + v[1:-1, 2:]


@pytest.mark.slow
def test_inspect_gives_the_bytes_of_a_halo(command):
    sweeps.to_sdfg().save("sweeps.sdfg")
    found = json.loads(command("inspect", "sweeps.sdfg", "--json", *RANKS)[1])
    assert {step["bytes"] for step in found["steps"] if step["is_transfer"]} == {0, 8 * (found["assumed"]["N"] - 2)}


@pytest.mark.slow
def test_tune_searches_the_split(command, expected):
    options = ("-o", "recipe.json", "-i", "arguments.npz", "--budget", "600", "--json", *RANKS)
    (sdfg := smoothed.to_sdfg()).save("smooth it.sdfg")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shoal._tools.sdfg_subject.named_maps", lambda sdfg: {})
        trials = json.loads(command("tune", "smooth it.sdfg", *options)[1])["trials"]
    tried = {trial["change"]: trial["outcome"] for trial in trials}
    assert tried["u: whole"] in ("kept", "not faster")
    assert all(outcome in ("kept", "not faster", "changes nothing") for outcome in tried.values())
    with shoal.compile(sdfg, devices=["cpu"] * 2, recipe="recipe.json") as program, np.load("arguments.npz") as given:
        np.testing.assert_allclose(program(given["u"], 0.5), expected["result_0"], 1e-14)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["run"], "'u' is missing. Give it with --input, or use --random"),
        (["run", "--random"], "--symbol N=1024"),
        (["bench", "--precision", "fp16"], "are for ONNX models"),
        (["compile", "-o", "out.shoal", "--shape", "u=2,2"], "are for ONNX models"),
        (["check", "-i", "arguments.npz", "--reference", "onnxruntime"], "no reference 'onnxruntime'"),
        (["run", "-i", "arguments.npz", "-o", "out.npz", "--batch", "2"], "--batch is for ONNX models"),
    ],
)
def test_misuse_is_named(command, expected, options, message):
    status, _, error = command(options[0], "smooth it.sdfg", *options[1:])
    assert status == 2 and message in error
