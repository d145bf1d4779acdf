"""The options that several commands share, and how they print."""

import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

import shoal
from libnodes.errors import InputError
from shoal._compiler import saved
from shoal._compiler.builder import Builder, transforming
from shoal._compiler.parallel import Parallel
from shoal._compiler.recipe import Recipe
from shoal._compiler.sources import ModelSource, ProgramSource, Source
from shoal._devices import parse_devices
from shoal._tools.sdfg_subject import SdfgSubject, is_sdfg, read_sdfg
from shoal._tools.subjects import OnnxSubject, Subject

Model = Annotated[Path, typer.Argument(help="An ONNX file, or an SDFG (.sdfg or .sdfgz).", metavar="MODEL")]
ModelOrSaved = Annotated[
    Path, typer.Argument(help="An ONNX file, an SDFG, or what `shoal compile` wrote.", metavar="MODEL")
]
Devices = Annotated[
    str | None,
    typer.Option(help="cpu, cuda or cuda:N, with commas between ranks. Default: the first GPU, else the CPU."),
]
Architecture = Annotated[str | None, typer.Option(help="Build for GPUs such as sm_90, which need not be here.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", help="An .npz file, NAME=FILE.npy, or an ONNX test_data_set folder. Repeatable."),
]
Seed = Annotated[int, typer.Option(min=0, help="For the random values of inputs that are not given.")]
Details = Annotated[bool, typer.Option("--all", help="List every node too.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclasses.dataclass(frozen=True)
class Compiling:
    """The options of all commands that compile. See :func:`compiling`."""

    devices: Devices = None
    parallel: Annotated[
        str, typer.Option(help="auto, data, tensor, spatial, pipeline, annotated, or a plan's .json file.")
    ] = "auto"
    precision: Annotated[str | None, typer.Option(help="tf32, fp16 or bf16. Default: the model's own types.")] = None
    shape: Annotated[
        list[str] | None, typer.Option("--shape", help="Fixes an input's shape: NAME=1,3,224,224. Repeatable.")
    ] = None
    recipe: Annotated[Path | None, typer.Option(help="Choices that `shoal tune` wrote.")] = None
    symbol: Annotated[list[str] | None, typer.Option(help="An SDFG's symbol or scalar: N=1024. Repeatable.")] = None

    @property
    def shapes(self) -> dict[str, list[int]] | None:
        shapes = {}
        for text in self.shape or ():
            if not (match := re.fullmatch(r"(.+)=((?:\d+\s*[,x]\s*)*\d+|)", text)):
                raise InputError(f"Cannot read --shape {text!r}. Write it as NAME=1,3,224,224.")
            shapes[match[1]] = list(map(int, re.findall(r"\d+", match[2])))
        return shapes or None

    def arguments(self) -> dict[str, Any]:
        """For ``shoal.compile``."""
        parallel = shoal.Plan.load(self.parallel) if self.parallel.endswith(".json") else self.parallel
        named = {"devices": self.devices, "precision": self.precision, "recipe": self.recipe}
        return named | {"parallel": parallel, "shapes": self.shapes}

    def builder(self, architecture: str | None) -> Builder:
        devices, parallel = parse_devices(self.devices, architecture), Parallel(self.arguments()["parallel"])
        return Builder(devices, self.precision, parallel, recipe=Recipe.read(self.recipe))

    def source(self, model: Path) -> Source:
        if not is_sdfg(model):
            return ModelSource.of(model, self.shapes)
        self._refuse_options_of_models()
        with transforming():
            return ProgramSource(read_sdfg(model))

    def sdfg_subject(self, model: Path, sources: Sequence[str] | None, seed: int | None) -> SdfgSubject | None:
        """The DaCe program at ``model`` with its arguments, or None if that is no such program."""
        signature = None
        if saved.is_saved(model):
            self._refuse_options_of_builds(model)
            stored = saved.Saved.open(model)
            ranks = parse_devices(self.devices or [name for name, _ in stored.devices])
            signature = stored.unpack(ranks).interface.get("sdfg")
        if not signature and not is_sdfg(model):
            if self.symbol:
                raise InputError("--symbol is for SDFGs. Give a model its sizes with --shape.")
            return None
        self._refuse_options_of_models()
        subject = SdfgSubject(model, self.devices, signature)
        subject.take(self.symbol or [], sources or [], seed)
        return subject

    def subject(self, model: Path, sources: Sequence[str] | None, seed: int, guesses_sizes: bool = False) -> Subject:
        """Something that can be built again."""
        refuse_saved(model)
        return self.sdfg_subject(model, sources, seed) or OnnxSubject(
            model, sources or [], seed, self.arguments(), guesses_sizes
        )

    def program(self, model: Path) -> shoal.Program:
        """The saved model at ``model``, or else the ONNX file there, compiled."""
        return (
            shoal.load(model, devices=self.devices)
            if saved.is_saved(model)
            else shoal.compile(model, **self.arguments())
        )

    def _refuse_options_of_models(self) -> None:
        if (self.parallel, self.precision, self.shape) != ("auto", None, None):
            raise InputError(
                "--parallel, --precision and --shape are for ONNX models. Give an SDFG its sizes with --symbol."
            )

    def _refuse_options_of_builds(self, model: Path) -> None:
        for name in ("precision", "recipe", "parallel"):
            if getattr(self, name) != getattr(Compiling, name):
                raise InputError(f"'{model}' is compiled already. Give --{name} to `shoal compile` instead.")


def refuse_saved(model: Path) -> None:
    if saved.is_saved(model):
        raise InputError(f"'{model}' is compiled already. Give the ONNX file or the SDFG that it was made from.")


def compiling(*without: str) -> Callable[[Callable], Callable]:
    """Gives a command the options of :class:`Compiling`, which it gets as one argument, ``how``."""
    shared = {name: found for name, found in inspect.signature(Compiling).parameters.items() if name not in without}

    def decorate(command: Callable) -> Callable:
        def with_options(**given: Any) -> Any:
            return command(how=Compiling(**{name: given.pop(name) for name in shared}), **given)

        own = [found for name, found in inspect.signature(command).parameters.items() if name != "how"]
        functools.update_wrapper(with_options, command, ("__name__",))
        with_options.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
        with_options.__annotations__ = {found.name: found.annotation for found in (*own, *shared.values())}
        return with_options

    return decorate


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
