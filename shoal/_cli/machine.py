"""``shoal demo`` and ``shoal doctor``."""

import typer
from rich.text import Text

from shoal._cli.options import AsJson, Devices, print_json, print_table
from shoal._tools.demo import run_demo
from shoal._tools.doctor import findings


def demo(devices: Devices = None) -> None:
    """Compile a small built-in residual network, and compare it with NumPy."""
    if not run_demo(devices):
        raise typer.Exit(1)


def doctor(as_json: AsJson = False) -> None:
    """Show which compilers, GPUs and libraries were found, and how to get the rest."""
    found = list(findings())
    if as_json:
        print_json(found)
    else:
        status = {True: Text("found", "green"), False: Text("missing", "yellow")}
        print_table(
            ["", "", "Needed for", "Details"], ((i.name, status[i.found], i.needed_for, i.detail) for i in found)
        )
    if not found[0].found:
        raise typer.Exit(3)
