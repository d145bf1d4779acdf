"""``shoal check`` as an assertion, for pytest."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shoal._compiler.progress import silent
from shoal._tools.checking import Check
from shoal._tools.inputs import completed

__all__ = ["assert_matches"]


def assert_matches(
    source: Any,
    inputs: Mapping[str, Any] | None = None,
    *,
    reference: str | Mapping[str, Any] = "numpy",
    tolerance: float | None = None,
    seed: int = 0,
    reproducer: str | os.PathLike | None = None,
    **options: Any,
) -> None:
    """Compiles and runs a model, and compares its outputs with a reference.

    :param source: The path of an ONNX file, its bytes, or an ``onnx.ModelProto``.
    :param inputs: Arrays by name. Those that are left out are random, from ``seed``.
    :param reference: ``"numpy"``, ``"onnxruntime"``, or the expected outputs by name.
    :param tolerance: As a share of each output's largest value. The default follows the type and the precision.
    :param reproducer: Where to write a small model that shows a mismatch. Its inputs go beside it, as an .npz file.
    :param options: For :func:`shoal.compile`.
    :raises AssertionError: If an output differs. It names the first node that diverges, and the pass that caused it.
    :raises shoal.Error: If the model cannot be compiled or run, or the reference cannot run it.
    """
    __tracebackhide__ = True
    verdict = Check(source, reference, tolerance, options, silent).run(
        lambda program: completed(inputs or {}, program.inputs, None, seed), Path(reproducer) if reproducer else None
    )
    if not verdict.matches:
        raise AssertionError(str(verdict))
