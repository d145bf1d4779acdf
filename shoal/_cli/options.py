"""The options that several commands share, and how they print."""

import dataclasses
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

import shoal
from libnodes.errors import InputError
from shoal._compiler import saved

Onnx = Annotated[Path, typer.Argument(help="An ONNX file.", metavar="MODEL")]
OnnxOrSaved = Annotated[Path, typer.Argument(help="An ONNX file, or one that `shoal compile` wrote.", metavar="MODEL")]
Devices = Annotated[
    str | None,
    typer.Option(help="cpu, cuda or cuda:N, with commas between ranks. Default: the first GPU, else the CPU."),
]
Parallel = Annotated[
    str, typer.Option(help="auto, data, tensor, spatial, pipeline, annotated, or a plan's .json file.")
]
Precision = Annotated[str | None, typer.Option(help="tf32, fp16 or bf16. Default: the model's own types.")]
Architecture = Annotated[str | None, typer.Option(help="Build for GPUs such as sm_90, which need not be here.")]
Recipe = Annotated[Path | None, typer.Option(help="Choices that `shoal tune` wrote.")]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", help="Fixes an input's shape: NAME=1,3,224,224. Repeatable.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", help="An .npz file, NAME=FILE.npy, or an ONNX test_data_set folder. Repeatable."),
]
Seed = Annotated[int, typer.Option(min=0, help="For the random values of inputs that are not given.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def shapes_of(given: Sequence[str] | None) -> dict[str, list[int]] | None:
    shapes = {}
    for text in given or ():
        if not (match := re.fullmatch(r"(.+)=((?:\d+\s*[,x]\s*)*\d+|)", text)):
            raise InputError(f"Cannot read --shape {text!r}. Write it as NAME=1,3,224,224.")
        shapes[match[1]] = list(map(int, re.findall(r"\d+", match[2])))
    return shapes or None


def strategy_of(parallel: str) -> str | shoal.Plan:
    return shoal.Plan.load(parallel) if parallel.endswith(".json") else parallel


def program_of(model: Path, devices: str | None, parallel: str, shapes: Any, **options: Any) -> shoal.Program:
    """The saved program at ``model``, or else the ONNX file there, compiled with ``options``."""
    if not saved.is_saved(model):
        return shoal.compile(model, devices=devices, parallel=strategy_of(parallel), shapes=shapes, **options)
    if given := [name for name, value in options.items() if value is not None] + ["parallel"] * (parallel != "auto"):
        raise InputError(f"'{model}' is compiled already. Give --{given[0]} to `shoal compile` instead.")
    return shoal.load(model, devices=devices)


def check_writable(*paths: Path | None) -> None:
    """Fails now, rather than after a long run."""
    for path in filter(None, paths):
        if path.is_dir() or not path.absolute().parent.is_dir():
            raise InputError(f"Cannot write '{path}'. Name a file in a folder that exists.")


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2, default=dataclasses.asdict))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Headings that start with > are those of numbers. In a pipe, no line is wrapped."""
    columns = (Column(h.lstrip(">"), justify="right" if h[:1] == ">" else "left", overflow="fold") for h in headings)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(str(cell)) for cell in row))
    Console(width=None if Console().is_terminal else 1000).print(table)
