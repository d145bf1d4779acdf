"""``shoal check``."""

import dataclasses
import math
from pathlib import Path
from typing import Annotated, Any
from xml.etree import ElementTree

import typer

from libnodes.build import files
from libnodes.errors import Error
from sdfg_frontend.reading import data_sets, loading
from shoal._cli import options, summaries
from shoal._compiler.progress import reporting
from shoal._tools import guesses, references
from shoal._tools import inputs as given_inputs
from shoal._tools.checking import Check, Verdict


@options.compiling()
def check(
    how: options.Compiling,
    model: options.Model,
    inputs: options.Inputs = None,
    seed: options.Seed = 0,
    reference: Annotated[
        str,
        typer.Option(help="numpy, onnxruntime, an .npz file, a test_data_set folder, or for an SDFG FILE.py:FUNCTION."),
    ] = "numpy",
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="A share of each output's largest value. Default: by type and precision."),
    ] = None,
    junit: Annotated[Path | None, typer.Option(help="Write the outcome as JUnit XML.")] = None,
    reproducer: Annotated[Path, typer.Option(help="Where a small model that shows a mismatch goes.")] = Path(
        "reproducer.onnx"
    ),
    as_json: options.AsJson = False,
    search: Annotated[bool, typer.Option(help="Look for the node and the pass that cause a mismatch.")] = True,
) -> None:
    options.check_writable(junit, reproducer)
    shapes, arguments = how.shapes, how.arguments()

    def inputs_for(program: Any) -> dict:
        return guesses.useful_inputs(program, given_inputs.read(inputs or [], program.inputs), shapes, seed, batch=2)

    try:
        options.refuse_saved(model)
        with reporting(None) as report:
            if subject := how.sdfg_subject(model, inputs, seed):
                verdict = subject.check(reference, tolerance, how.recipe)
            else:
                checker = Check(model, _expected(model, reference), tolerance, arguments, report, search)
                verdict = checker.run(inputs_for, reproducer)
    except Error as error:
        if junit:
            files.write_text(junit, _junit(model.name, error))
        raise
    if junit:
        files.write_text(junit, _junit(model.name, verdict))
    if as_json:
        stored = {"matches": verdict.matches, **dataclasses.asdict(verdict)}
        for comparison in stored["comparisons"]:  # JSON has no infinity
            comparison["error"] = comparison["error"] if math.isfinite(comparison["error"]) else None
        options.print_json(stored)
    else:
        print(verdict)
        summaries.print_ports(input=verdict.inputs)
    if not verdict.matches:
        raise typer.Exit(1)


def _expected(model: Path, reference: str) -> Any:
    if reference in references.NAMES or not Path(reference).exists():
        return reference
    names = [output.name for output in loading.parse(model).graph.output]
    return (
        data_sets.read(Path(reference), "output", names)
        if Path(reference).is_dir()
        else given_inputs.read([reference], names)
    )


def _junit(model: str, outcome: Verdict | Error) -> str:
    """One test case for each output."""
    cases = (
        [("run", "error")]
        if isinstance(outcome, Error)
        else [(c.output, "" if c.matches else "failure") for c in outcome.comparisons]
    )
    counts = {f"{kind}s": str(sum(found == kind for _, found in cases)) for kind in ("failure", "error")}
    suite = ElementTree.Element("testsuite", {"name": "shoal check", "tests": str(len(cases)), **counts})
    for name, kind in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=_printable(model), name=_printable(name))
        if kind:
            ElementTree.SubElement(case, kind, message=_printable(str(outcome))).text = _printable(str(outcome))
    return ElementTree.tostring(suite, encoding="unicode", xml_declaration=True) + "\n"


def _printable(text: str) -> str:
    """XML cannot hold control characters, which a model's names may."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)
