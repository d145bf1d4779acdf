"""``shoal run``, ``shoal compile`` and ``shoal bench``."""

import dataclasses
import functools
import re
from pathlib import Path
from typing import Annotated, Any

import dace
import typer

import shoal
from libnodes.build import files
from libnodes.errors import InputError
from shoal._cli import options, summaries
from shoal._compiler import saved
from shoal._compiler.progress import reporting
from shoal._devices import parse_devices
from shoal._tools import guesses, latency, rehearsing, streaming
from shoal._tools import inputs as given_inputs


@options.compiling()
def run(
    how: options.Compiling,
    model: options.ModelOrSaved,
    inputs: options.Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The .npz file for the outputs.")] = None,
    random: Annotated[bool, typer.Option("--random", help="Give random values to inputs that have none.")] = False,
    seed: options.Seed = 0,
    batch: Annotated[
        int | None, typer.Option(min=1, help="Stream the inputs from disk, this many rows at a time.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    options.check_writable(output)
    if batch and (random or output is None):
        raise InputError("--batch streams files to a file. Give --input and --output, and not --random.")
    shapes = how.shapes
    subject = how.sdfg_subject(model, inputs, seed if random else None)
    if subject and batch:
        raise InputError("--batch is for ONNX models. A DaCe program takes its arrays whole.")
    with subject.compile(recipe=how.recipe) if subject else how.program(model) as opened:
        program: Any = opened
        if batch and output:
            with reporting(None) as report:
                forms = streaming.run(program, inputs or [], output, batch, report)
        else:
            if subject:
                results = subject.results(program)
            else:
                arrays = given_inputs.read(inputs or [], program.inputs)
                results = program.run(
                    given_inputs.completed(arrays, program.inputs, shapes, seed) if random else arrays
                )
            if output is not None:
                files.write_arrays(output, results)
            forms = {name: (array.dtype.name, list(array.shape)) for name, array in results.items()}
    if as_json:
        options.print_json({name: {"dtype": dtype, "shape": sizes} for name, (dtype, sizes) in forms.items()})
    else:
        print("\n".join(f"{name}: {dtype}{sizes}" for name, (dtype, sizes) in forms.items()))


@options.compiling("symbol")
def compile(
    how: options.Compiling,
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write, such as model.shoal.")],
    architecture: options.Architecture = None,
    cpu: Annotated[str, typer.Option(help="The oldest processor to run on, as for GCC's -march.")] = "native",
) -> None:
    options.check_writable(output)
    if not re.fullmatch(r"[\w.+-]+", cpu):
        raise InputError(f"There is no processor {cpu!r}. Name one as in x86-64-v3.")
    flags = dace.Config.get("compiler", "cpu", "args").replace("-march=native", f"-march={cpu}")
    builder = how.builder(architecture)
    with dace.config.set_temporary("compiler", "cpu", "args", value=flags), reporting(None) as report:
        build = builder.build(how.source(model), report)
        report("Saving")
        saved.write(output, build, builder.devices)


@options.compiling()
def bench(
    how: options.Compiling,
    model: options.ModelOrSaved,
    inputs: options.Inputs = None,
    seed: options.Seed = 0,
    seconds: Annotated[float, typer.Option(min=0, help="How long to measure.")] = 3.0,
    from_host: Annotated[bool, typer.Option("--from-host", help="On a GPU, time the copies in and out too.")] = False,
    as_json: options.AsJson = False,
    rehearse: Annotated[
        int | None, typer.Option(min=2, max=256, metavar="N", help="Time the busiest of N ranks on this one device.")
    ] = None,
) -> None:
    shapes, subject = how.shapes, how.sdfg_subject(model, inputs, seed)

    def arguments(program: Any) -> dict[str, Any]:
        if subject:
            return subject.arguments()
        given = given_inputs.read(inputs or [], program.inputs)
        if rehearse:  # a trial call would not be a real one
            return given_inputs.completed(given, program.inputs, shapes, seed)
        return guesses.useful_inputs(program, given, shapes, seed)

    def start(devices: list[str]) -> Any:
        if subject:
            return subject.compile(recipe=how.recipe, devices=devices, progress=False)
        own: dict[str, Any] = {"devices": devices} if len(devices) > 1 else {"devices": devices, "parallel": "auto"}
        return shoal.compile(model, **how.arguments() | own, progress=False)

    if rehearse:
        options.refuse_saved(model)
        if from_host:
            raise InputError("--rehearse keeps arrays on the device. Leave out --from-host.")
        with reporting(None) as report:
            rehearsed = rehearsing.rehearse(start, arguments, parse_devices(how.devices), rehearse, seconds, report)
        return options.print_json(rehearsed) if as_json else _print_rehearsal(rehearsed)
    with subject.compile(recipe=how.recipe) if subject else how.program(model) as opened:
        program: Any = opened
        arrays = arguments(program)
        if subject:
            call, rows = subject.caller(program, from_host), 1
        else:
            rows = next((len(array) for array in arrays.values() if array.ndim), 1)
            call = functools.partial(
                program.run, arrays if from_host else given_inputs.on_device(arrays, program._devices[0])
            )
        with reporting(None) as report:
            report("Measuring")
            found = latency.measure(call, seconds, rows)
    if as_json:
        options.print_json(dataclasses.asdict(found) | {"inputs": given_inputs.forms(arrays)})
    else:
        options.print_table(
            [f">{name}" for name in found.milliseconds], [[f"{t:.3f} ms" for t in found.milliseconds.values()]]
        )
        print(f"{found.calls} calls: {found.calls_per_second:.1f} calls/s, {found.rows_per_second:.1f} rows/s")
        summaries.print_ports(input=given_inputs.forms(arrays))


def _print_rehearsal(found: rehearsing.Rehearsed) -> None:
    traffic = f"{found.link_bytes:,} bytes in {found.link_rounds} rounds, at {found.assumed_link}"
    rows = [
        ("measured", f"{found.measured:.3f} ms", f"rank {found.busiest_rank} of {found.ranks}, the busiest, alone"),
        ("predicted", f"{found.predicted_on_links:.3f} ms", f"on its link, if nothing overlaps: {traffic}"),
    ]
    if found.ranks_at_once > 1:
        crowd = f"that rank, while {found.ranks_at_once} share this machine's memory"
        rows.insert(1, ("measured", f"{found.measured_among_others:.3f} ms", crowd))
    if found.measured_on_one_device is None:
        rows.append(("", "", "the whole program did not run on one device, so there is no efficiency"))
    else:
        rows.append(("measured", f"{found.measured_on_one_device:.3f} ms", "the whole program on one device"))
        rows.append(("predicted", f"{found.predicted_efficiency:.0%}", f"efficiency on {found.ranks} ranks"))
    options.print_table(["", ">", ""], rows)
