"""Each example checks its own results against NumPy."""

import runpy
from pathlib import Path

import pytest

from tests.ranks import on

EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "multidevice").glob("*.py"))


@pytest.mark.parametrize(
    "devices", on("~cpu", "~cpu cpu", "~cpu cpu cpu", "~cpu cpu cpu cpu", "cuda cuda", "cuda " * 4)
)
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_matches_numpy(path, devices, capsys):
    runpy.run_path(str(path), run_name=path.stem)["main"](devices)
    assert f"matches NumPy on {' '.join(devices)}" in capsys.readouterr().out
