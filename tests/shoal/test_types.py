"""A user's type checker sees which kind of program `compile` gives."""

import subprocess
import sys
from pathlib import Path

import pytest

import shoal

SCRIPT = """
from typing import assert_type

import shoal

assert_type(shoal.compile("model.onnx"), shoal.Program)
shoal.compile("model.onnx", precision=16)
"""


@pytest.mark.slow
def test_mypy_knows_the_result_and_the_options_of_compile(tmp_path):
    pytest.importorskip("mypy", reason="`make lint` installs it")
    root = Path(shoal.__file__).parents[1]
    assert (root / "shoal" / "py.typed").exists()
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", script]
    report = subprocess.run(command, cwd=root, capture_output=True, text=True).stdout
    assert [line.split(":")[1] for line in report.splitlines() if ": error:" in line] == ["7"], report
