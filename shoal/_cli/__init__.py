"""The ``shoal`` command. It exits with 0 when done, 1 if results differ, 2 on bad input and 3 on any other fault."""

import importlib
import sys
import traceback
from collections.abc import Container

import typer

#: Each command's module, what it does, and an example.
COMMANDS = {
    "run": (
        "running",
        "Run a model or a DaCe program once, or over a data set in batches.",
        "model.onnx --input in.npz --output out.npz --devices cuda",
    ),
    "check": (
        "checking",
        "Compare a compiled model with a reference. On a mismatch, find the node and the pass, and exit with 1.",
        "model.onnx --devices cuda --precision fp16 --junit report.xml",
    ),
    "compile": (
        "running",
        "Write a model's code, weights and plan into one file, which runs without a compiler.",
        "model.onnx --output model.shoal --architecture sm_90 --precision fp16",
    ),
    "inspect": (
        "studying",
        "Show a model's inputs and outputs, where its work is, and which nodes missed a fast kernel.",
        "model.onnx --html model.html --sdfg fused.sdfg --after FuseEpilogues",
    ),
    "bench": (
        "running",
        "Measure the latency and the throughput of whole calls.",
        "model.onnx --shape images=64,3,224,224 --precision fp16",
    ),
    "profile": (
        "studying",
        "Time each node, and compare its rates with this machine's peaks. Nodes are NVTX ranges for Nsight too.",
        "model.onnx --shape images=64,3,224,224 --trace timeline.json",
    ),
    "tune": (
        "studying",
        "Search for faster expansions, fusions, splits, schedules and sizes of blocks and tiles, and write a recipe.",
        "model.onnx --shape images=1,3,224,224 --output recipe.json --budget 300",
    ),
    "demo": ("machine", "Compile a small built-in residual network, and compare it with NumPy.", "--devices cpu"),
    "doctor": ("machine", "Show which compilers, GPUs and libraries were found, and how to get the rest.", "--json"),
}


def application(wanted: Container[str] = COMMANDS) -> typer.Typer:
    """The commands that are not ``wanted`` are only listed, so that their modules stay unloaded."""
    app = typer.Typer(
        help="Compile ONNX models and DaCe programs to native code, run them, and study how they run.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for name, (module, summary, example) in COMMANDS.items():
        command = getattr(importlib.import_module(f"{__name__}.{module}"), name) if name in wanted else lambda: None
        app.command(name, help=summary, epilog=f"Example: shoal {name} {example}")(command)
    return app


def main() -> None:
    try:
        application(sys.argv[1:])()
    except Exception as error:
        from libnodes.errors import Error, InputError

        if isinstance(error, Error):
            print(f"shoal: {error}", file=sys.stderr)
            sys.exit(2 if isinstance(error, InputError) else 3)
        traceback.print_exc()
        print("shoal: this is a fault in Shoal. Please report it with the lines above.", file=sys.stderr)
        sys.exit(3)
