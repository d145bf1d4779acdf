"""Runs the manual's commands and snippets, on the sample network."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import libnodes
import sdfg_frontend
import shoal
import transforms
from sdfg_frontend.sample import residual_network
from tests.models import randoms

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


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
@pytest.mark.parametrize("page", ["README.md", "docs/commands.md"])
def test_the_snippets_work(page, images):
    snippets = blocks(ROOT / page, "python")
    assert snippets
    for snippet in snippets:
        exec(snippet, {"images": images})


@pytest.mark.slow
def test_the_snippets_on_segments_work(tmp_path):
    script = tmp_path / "snippets.py"  # DaCe reads a program's source from its file
    script.write_text("".join(blocks(ROOT / "docs" / "ragged.md", "python")))
    runpy.run_path(str(script), run_name=script.stem)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_example_of_an_own_pass_and_expansion():
    script = ROOT / "examples" / "own_pass_and_expansion.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.stdout == "['double']\n", done.stderr


def test_the_public_names_stay():
    """Programs that were written against a release must keep working. Add to these; never take away."""
    pinned = {
        shoal: "Error Hardware Plan Program SdfgProgram compile load plan",
        sdfg_frontend: "Model import_onnx lowering",
        libnodes: """
            Attention Compute Conv Error Gemm LayerNorm Operator Pool RANKS Reshape Routine Softmax allgather
            allreduce alltoall broadcast det gather inv recv reduce reduce_scatter scatter segment_max segment_mean
            segment_sum send
        """,
        transforms: """
            ChannelsLast ExpandStages FoldConstants FoldScales FuseElementwise FuseEpilogues
            GPUMultiTransformMap LayOutMatrices LowerMultidevice LowerPrecision MakeViews MergeProducts Offload
            PackPatches PlanMemory RecognizeActivations RecognizeAttention RecognizeNorms SelectExpansions
            Sequence Shard infer_multidevice validate_multidevice
        """,
    }
    for module, names in pinned.items():
        assert sorted(module.__all__) == names.split()
        assert all(hasattr(module, name) for name in module.__all__)
