"""``shoal check`` as an assertion, for pytest."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import dace
from dace.frontend.python.parser import DaceProgram

from libnodes.errors import InputError
from shoal._compiler.progress import silent
from shoal._tools import program_checks
from shoal._tools.checking import Check
from shoal._tools.guesses import useful_inputs

__all__ = ["assert_matches"]


def assert_matches(
    source: Any,
    inputs: Mapping[str, Any] | None = None,
    *,
    reference: str | Mapping[str, Any] | Callable = "numpy",
    tolerance: float | None = None,
    seed: int = 0,
    reproducer: str | os.PathLike | None = None,
    search: bool = True,
    **options: Any,
) -> None:
    """Compiles and runs a model or a DaCe program, and compares its outputs with a reference.

    :param source: The path of an ONNX file, its bytes, an ``onnx.ModelProto``, a ``dace.SDFG`` or a ``@dace.program``.
    :param inputs: Arrays by name. Those that are left out are random, from ``seed``. A DaCe program needs
        all of its arguments. They are not changed.
    :param reference: ``"numpy"``, ``"onnxruntime"``, or the expected outputs by name. For a DaCe program it may
        be a NumPy function of its arguments, and ``"numpy"`` is the program's own Python function.
    :param tolerance: As a share of each output's largest value. The default follows the type and the precision.
    :param reproducer: Where to write a small model that shows a mismatch. Its inputs go beside it, as an .npz file.
    :param search: Whether to look for the cause of a model's mismatch, which takes many builds.
    :param options: For :func:`shoal.compile`.
    :raises AssertionError: If an output differs. It names the first node that diverges, and the pass that caused it.
    :raises shoal.Error: If the model cannot be compiled or run, or the reference cannot run it.
    """
    __tracebackhide__ = True
    if isinstance(source, dace.SDFG | DaceProgram):
        verdict = program_checks.check(source, inputs or {}, reference, tolerance, options)
    elif callable(reference):
        raise InputError("A function is a reference for DaCe programs. For a model, give the outputs that it returns.")
    else:
        verdict = Check(source, reference, tolerance, options, silent, search).run(
            lambda program: useful_inputs(program, inputs or {}, None, seed, batch=2),
            Path(reproducer) if reproducer else None,
        )
    if not verdict.matches:
        raise AssertionError(str(verdict))
