"""The example checks its own results against NumPy."""

import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "text_encoder.py"


def test_the_text_encoder_matches_numpy(device, capsys):
    runpy.run_path(str(EXAMPLE), run_name=EXAMPLE.stem)["main"](device)
    assert f"matches NumPy on {device}" in capsys.readouterr().out
