"""The ``shoal`` command. It exits with 0 when done, 1 if results differ, 2 on bad input and 3 on any other fault."""

import dataclasses
import json
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from libnodes.errors import Error, InputError
from shoal import _demo, _devices, _doctor, _files
from shoal._compile import compile

app = typer.Typer(
    help="Compile ONNX models to native code and run them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Devices = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: the first GPU, else the CPU.")]


@app.command(epilog="Example: shoal run model.onnx --input in.npz --output out.npz --devices cuda")
def run(
    model: Annotated[Path, typer.Argument(help="An ONNX file.")],
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", "-i", help="An .npz file of inputs by name, or NAME=FILE.npy. Repeatable."),
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The .npz file for the outputs.")] = None,
    devices: Devices = None,
    precision: Annotated[str | None, typer.Option(help="tf32, fp16 or bf16. Default: the model's own types.")] = None,
) -> None:
    """Compile a model, or take it from the cache, and run it once."""
    if output is not None and (output.is_dir() or not output.absolute().parent.is_dir()):
        raise InputError(f"Cannot write '{output}'. Name a file in a folder that exists.")
    with compile(model, devices=devices, precision=precision) as program:
        results = program.run(_files.read_inputs(inputs or [], program.inputs))
    if output is not None:
        _files.write_outputs(output, results)
    for name, array in results.items():
        print(f"{name}: {array.dtype}{list(array.shape)}")


@app.command(epilog="Example: shoal demo --devices cpu")
def demo(devices: Devices = None) -> None:
    """Compile a small built-in residual network, and compare it with NumPy."""
    if not _demo.run(",".join(map(str, _devices.parse(devices)))):
        raise typer.Exit(1)


@app.command(epilog="Example: shoal doctor --json")
def doctor(as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False) -> None:
    """Show which compilers, GPUs and libraries were found, and how to get the rest."""
    found = list(_doctor.findings())
    if as_json:
        print(json.dumps(list(map(dataclasses.asdict, found)), indent=2))
    else:
        table = Table("", "", "Needed for", Column("Details", overflow="fold"), box=None)
        for item in found:
            status = Text("found", "green") if item.found else Text("missing", "yellow")
            table.add_row(item.name, status, item.needed_for, Text(item.detail))
        Console().print(table)
    if not found[0].found:
        raise typer.Exit(3)


def main() -> None:
    try:
        app()
    except Error as error:
        print(f"shoal: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 3)
    except Exception:
        traceback.print_exc()
        print("shoal: this is a fault in Shoal. Please report it with the lines above.", file=sys.stderr)
        sys.exit(3)
