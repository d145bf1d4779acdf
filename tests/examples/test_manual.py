"""Runs the manual's commands and snippets, on the sample network."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import dace
import numpy as np
import onnx
import pytest

import shoal
from sdfg_frontend.importing import registry
from sdfg_frontend.sample import residual_network
from tests.models import assert_close, onnx_runtime, parse, randoms
from tests.ranks import on

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIALS = sorted((ROOT / "docs" / "tutorials").glob("*.md"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def snippets_of(page, **given):
    """Runs each snippet in turn, with CPUs for GPUs, and gives the names after it."""
    for snippet in blocks(ROOT / "docs" / page, "python"):
        exec(re.sub(r'"cuda(:\d)?"', '"cpu"', snippet), given)
        yield dict(given)


@pytest.fixture
def images(command):
    given = randoms(0, images=(5, 3, 32, 32))
    onnx.save(residual_network()[0], "model.onnx")
    np.savez("in.npz", **given)
    np.save("images.npy", given["images"])
    return given["images"]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_the_commands_work(page, command, images):
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "shoal":
            status, _, error = command(*arguments)
            assert status == 0, f"{line}\n{error}"
        elif program == "make":
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.slow
def test_the_example_of_a_split_prints_the_plan_that_the_manual_shows(tmp_path, capsys):
    (script := tmp_path / "relaxed.py").write_text("".join(blocks(ROOT / "docs" / "splitting.md", "python")))
    runpy.run_path(str(script), run_name=script.stem)
    assert [capsys.readouterr().out] == blocks(ROOT / "docs" / "splitting.md", "text")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/commands.md"])
def test_the_snippets_work(page, images):
    snippets = "".join(blocks(ROOT / page, "python"))
    assert snippets
    Path("page.py").write_text(re.sub(r'"cuda:\d"', '"cpu"', snippets))
    runpy.run_path("page.py", {"images": images, "grid": np.eye(4)}, "page")


@pytest.mark.slow
@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_a_tutorial_prints_what_it_shows(page, command, capsys):
    """Each block that is followed by an output must print just that."""
    names, lines = {"__name__": "__main__"}, 0
    Path("script.py").write_text("".join(blocks(page, "python")))  # DaCe reads a program from its file
    found = re.findall(r"```(python|sh)\n(.*?)```(?:\s*```text\n(.*?)```)?", page.read_text(), re.DOTALL)
    for language, text, shown in found:
        if language == "python":
            exec(compile("\n" * lines + text, Path("script.py").absolute(), "exec"), names)
            printed, lines = capsys.readouterr().out, lines + text.count("\n")
        for line in text.splitlines() if language == "sh" else ():
            status, printed, error = command(*shlex.split(line)[1:])
            assert status == 0, f"{line}\n{error}"
        assert printed == shown or not shown
    assert sum(bool(shown) for *_, shown in found) == len(blocks(page, "text")) > 0


@pytest.mark.slow
def test_the_snippets_on_segments_work(tmp_path):
    script = tmp_path / "snippets.py"  # DaCe reads a program's source from its file
    script.write_text("".join(blocks(ROOT / "docs" / "ragged.md", "python")))
    runpy.run_path(str(script), run_name=script.stem)


@pytest.mark.slow
def test_the_snippet_on_optimizing_leaves_one_kernel(tmp_path):
    (script := tmp_path / "optimized.py").write_text("".join(blocks(ROOT / "docs" / "optimizing.md", "python")))
    sdfg = runpy.run_path(str(script), run_name=script.stem)["program"].sdfg
    assert sum(isinstance(node, dace.nodes.CodeNode) for node, _ in sdfg.all_nodes_recursive()) == 1
    assert not any(desc.transient for desc in sdfg.arrays.values())


@pytest.mark.slow
def test_the_snippets_on_tuning_work(command):
    graph = "(float[n, 2, 6, 6] images) => (float[n, 3, 4, 4] y) { a = Conv(images, w)  y = Relu(a) }"
    onnx.save(model := parse(graph, **randoms(0, w=(3, 2, 3, 3))), "model.onnx")
    given = randoms(1, images=(3, 2, 6, 6))
    assert len(list(snippets_of("tuning.md"))) == 1
    split = list(snippets_of("multi-gpu-maps.md", **given))
    dace.SDFG.from_file("model.sdfg").validate()
    assert len(split) == 2
    for names in split:
        assert_close(names["outputs"]["y"], onnx_runtime(model, given)["y"])


@pytest.mark.slow
def test_the_snippet_on_training_works(command):
    graph = "(float[n, 4] images) => (float[n, 3] y) { y = MatMul(images, w) }"
    onnx.save(parse(graph, **randoms(0, w=(4, 3))), "model.onnx")
    (names,) = snippets_of("training.md", **randoms(1, images=(3, 4)), labels=np.arange(3))
    found = onnx_runtime("trained.onnx", {"images": np.eye(4, dtype=np.float32)})["y"]
    assert_close(found, names["weights"]["w"])
    assert np.all(found != randoms(0, w=(4, 3))["w"])


@pytest.mark.slow
def test_the_snippets_on_sharding_work(command):
    graph = '(float[n, 4] x) => (float[n, 3] y) { a = MatMul(x, "encoder.weight")  [head_node] y = MatMul(a, head) }'
    onnx.save(model := parse(graph, **randoms(0, head=(8, 3), **{"encoder.weight": (4, 8)})), "bert.onnx")
    batches = [randoms(n, x=(n, 4)) for n in (3, 1)]
    named, saved, annotated, _ = snippets_of("parallel.md", inputs=batches[0], batches=batches)
    with annotated["program"] as program:
        assert dict(program.plan.operators)["head_node"].column == 0
    found = [named["outputs"], saved["outputs"], np.load("outputs-0.npz"), np.load("outputs-1.npz")]
    for outputs, inputs in zip(found, [batches[0], batches[0], *batches], strict=True):
        assert_close(outputs["y"], onnx_runtime(model, inputs)["y"])


@pytest.mark.slow
def test_the_snippets_on_many_devices_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(ROOT / "examples" / "multidevice" / "jacobi.py"), run_name="example")
    a, x = randoms(0, np.float64, a=(9, 5))["a"], np.arange(6, dtype=np.float32).reshape(2, 3)
    expected = example["with_numpy"](a.copy(), a.copy(), steps=50), np.tile(x.mean(axis=0), (2, 1))
    # DaCe reads a program from its file.
    (tmp_path / "page.py").write_text("".join(blocks(ROOT / "docs" / "multi-device.md", "python")))
    names = runpy.run_path(str(tmp_path / "page.py"), {"jacobi": example["jacobi"], "a": a, "b": a.copy()}, "page")
    with shoal.compile(names["average"], devices=["cpu"] * 2) as program:
        program(x)
    np.testing.assert_allclose(a, expected[0])
    np.testing.assert_allclose(x, expected[1])
    assert (names["corner"] == 1).all() and np.load("u.npy").shape == (1000, 1000)


@pytest.mark.slow
def test_the_snippet_on_sessions_works(command):
    graph = """(int64[1, s] input_ids, int64[1, t] past) => (float[1, n] logits, int64[1, n] present) {
        present = Concat<axis = 1>(past, input_ids)  logits = Cast<to = 1>(present) }"""
    onnx.save(parse(graph), "decoder.onnx")
    (names,) = snippets_of("sessions.md", pieces=[np.array([[5, 6]]), np.array([[7]])])
    assert names["logits"].tolist() == [[5, 6, 7]]


def test_the_snippets_on_operators_work(monkeypatch):
    monkeypatch.setattr(registry, "LOWERINGS", dict(registry.LOWERINGS))
    model = parse("(float[n] x) => (float[n] y) { y = example.Snake <alpha = 2.0> (x) }")
    model.opset_import.add(domain="example", version=1)
    x = np.linspace(-3, 3, 7, dtype=np.float32)
    *_, names = snippets_of("operators.md", model=model, images=x)
    assert_close(names["logits"], x + np.sin(2 * x) ** 2 / 2)


@pytest.mark.parametrize("page", PAGES + TUTORIALS, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], target


@pytest.mark.slow
def test_the_example_of_an_own_pass_and_expansion():
    script = ROOT / "examples" / "own_pass_and_expansion.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.stdout == "['double']\n", done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("devices", on("cpu cpu cpu", "cuda cuda"))
def test_the_example_of_a_tuned_matmul_is_right_after_each_step(devices, capsys):
    runpy.run_path(str(ROOT / "examples" / "tune_a_matmul.py"), run_name="example")["main"](devices, size=128)
    steps = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert steps == ["library", "expand", "tile", "interchange", "split"]
