"""The ``shoal`` command. It exits with 0 when done, 1 if results differ, 2 on bad input and 3 on any other fault."""

import sys
import traceback

import typer

from libnodes.errors import Error, InputError
from shoal._cli import checking, machine, running, studying

app = typer.Typer(
    help="Compile ONNX models and DaCe programs to native code, run them, and study how they run.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

for _command, _example in {
    running.run: "model.onnx --input in.npz --output out.npz --devices cuda",
    checking.check: "model.onnx --devices cuda --precision fp16 --junit report.xml",
    running.compile: "model.onnx --output model.shoal --architecture sm_90 --precision fp16",
    studying.inspect: "model.onnx --html model.html --sdfg fused.sdfg --after FuseEpilogues",
    running.bench: "model.onnx --shape images=64,3,224,224 --precision fp16",
    studying.profile: "model.onnx --shape images=64,3,224,224 --trace timeline.json",
    studying.tune: "model.onnx --shape images=1,3,224,224 --output recipe.json --budget 300",
    machine.demo: "--devices cpu",
    machine.doctor: "--json",
}.items():
    app.command(epilog=f"Example: shoal {_command.__name__} {_example}")(_command)  # type: ignore[type-var]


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
