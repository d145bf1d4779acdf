"""``shoal inspect``, ``shoal profile`` and ``shoal tune``."""

import json
import shutil
from pathlib import Path
from typing import Annotated

import typer

from libnodes.build import files
from libnodes.errors import InputError
from sdfg_frontend.reading.survey import Survey, survey
from shoal._cli import options, summaries
from shoal._compiler.builder import transforming
from shoal._compiler.progress import reporting
from shoal._tools import inspecting, page, profiling, tuning
from shoal._tools.sdfg_subject import is_sdfg


@options.compiling("symbol")
def inspect(
    how: options.Compiling,
    model: options.Model,
    html: Annotated[Path | None, typer.Option(help="Write a page that draws the graph by rank.")] = None,
    sdfg: Annotated[Path | None, typer.Option(help="Write the graph, for DaCe's viewer.")] = None,
    after: Annotated[str | None, typer.Option(help="The pass after which --sdfg is taken, or `import`.")] = None,
    code: Annotated[Path | None, typer.Option(help="Copy the generated code into this folder.")] = None,
    architecture: options.Architecture = None,
    as_json: options.AsJson = False,
    details: options.Details = False,
) -> None:
    options.check_writable(html, sdfg)
    if after and not sdfg:
        raise InputError("--after chooses the graph that --sdfg writes. Give --sdfg too.")
    source, builder = how.source(model), how.builder(architecture)
    try:
        with reporting(None) as report:
            found, graph = inspecting.inspect(source, builder, after, report)
    except InputError:
        if not is_sdfg(model):
            _print_survey(survey(model), as_json)
        raise
    if sdfg:
        with files.replacing(sdfg) as partial, transforming():
            graph.save(str(partial), compress=sdfg.suffix == ".sdfgz")
    if html:
        files.write_text(html, page.render(model.name, found))
    if code:
        try:
            code.mkdir(parents=True, exist_ok=True)
            found.code = [str(shutil.copy(path, code / f"{n}_{Path(path).name}")) for n, path in enumerate(found.code)]
        except OSError as error:
            raise InputError(f"Cannot write into '{code}': {error.strerror}. Choose another folder.") from error
    if as_json:
        return options.print_json(found)
    summaries.print_ports(input=found.inputs, output=found.outputs)
    print()
    summaries.print_inspection(found)
    print(found.plan or f"It runs on {', '.join(found.devices)}.")
    if not details:
        return print("--all lists each pass and node.")
    print()
    passes = ((p.name, p.changes or "", p.operators, f"{p.seconds:.2f}") for p in found.passes)
    options.print_table(["Pass", ">Changes", ">Operators left", ">Seconds"], passes)
    print()
    steps = ((s.name, s.kind, s.result, s.expansion, s.reason) for s in found.steps)
    options.print_table(["Node", "Kind", "Result", "Expansion", "Why"], steps)
    print("", *(f"Code: {path}" for path in found.code), sep="\n")


def _print_survey(found: Survey, as_json: bool) -> None:
    if as_json:
        return options.print_json({"inputs": found.inputs, "outputs": found.outputs, "operators": found.operators})
    summaries.print_ports(input=found.inputs, output=found.outputs)
    print("Operators:", ", ".join(f"{name} ({count})" for name, count in found.operators.items()), flush=True)


@options.compiling()
def profile(
    how: options.Compiling,
    model: options.Model,
    inputs: options.Inputs = None,
    seed: options.Seed = 0,
    calls: Annotated[int, typer.Option(min=1, help="How many calls to take the median of.")] = 10,
    trace: Annotated[Path | None, typer.Option(help="Write a timeline of all ranks, for ui.perfetto.dev.")] = None,
    as_json: options.AsJson = False,
    details: options.Details = False,
) -> None:
    options.check_writable(trace)
    found, timeline = profiling.profile(how.subject(model, inputs, seed, guesses_sizes=True), calls, how.recipe)
    if trace:
        files.write_text(trace, json.dumps(timeline))
    if as_json:
        return options.print_json(found)
    summaries.print_ports(input=found.inputs)
    print()
    summaries.print_profile(found)
    total = sum(node.milliseconds for node in found.nodes)
    print(
        f"{total:.3f} ms in all. The peaks are those of a large matmul, {found.peak_gflops:.0f} GFLOP/s, "
        f"and of a large copy, {found.peak_gigabytes_per_second:.0f} GB/s."
    )
    if not details:
        return print("--all lists each node.")
    print()
    rows = (
        (
            node.name,
            node.kind,
            f"{node.milliseconds:.3f}",
            f"{node.milliseconds / total:.0%}",
            *(f"{node.gflops:.1f}", f"{node.gflops / found.peak_gflops:.0%}"),
            *(f"{node.gigabytes_per_second:.1f}", f"{node.gigabytes_per_second / found.peak_gigabytes_per_second:.0%}"),
        )
        for node in sorted(found.nodes, key=lambda node: -node.milliseconds)
    )
    options.print_table(["Node", "Kind", ">ms", ">Share", ">GFLOP/s", ">of peak", ">GB/s", ">of peak"], rows)


@options.compiling("recipe")
def tune(
    how: options.Compiling,
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The recipe. If it is there, tuning goes on from it.")],
    budget: Annotated[float, typer.Option(min=0, help="The seconds after which no new candidate is started.")] = 120,
    inputs: options.Inputs = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    options.check_writable(output)
    subject = how.subject(model, inputs, seed)
    with reporting(None) as report:
        outcome = tuning.tune(subject, output, budget, report)
    if as_json:
        return options.print_json(outcome)
    rows = ((t["change"], f"{t['speedup']:.2f}x" if "speedup" in t else "", t["outcome"]) for t in outcome.trials)
    options.print_table(["Change", ">Speed-up", "Outcome"], rows)
    print(f"{outcome.default_milliseconds:.3f} ms by default, and {outcome.milliseconds:.3f} ms with '{output}'.")
    if not outcome.is_complete:
        print("Candidates are left. Run the same command again to go on.")
