"""Compile ONNX models and DaCe programs to native code for one device or many."""

from shoal import _shadowing

_shadowing.check()

from libnodes.errors import Error  # noqa: E402
from shoal import _job  # noqa: E402
from shoal._api import compile, load, plan  # noqa: E402
from shoal._runtime.program import Program  # noqa: E402
from shoal._runtime.sdfg_program import SdfgProgram  # noqa: E402
from shoal._runtime.session import Session  # noqa: E402
from shoal._runtime.sharded.array import Array  # noqa: E402
from shoal._training.optimizers import SGD, Adam  # noqa: E402
from shoal._training.trainer import Trainer  # noqa: E402
from transforms.sharding import Hardware, Plan  # noqa: E402

_job.choose_mpi()

__all__ = [
    "SGD",
    "Adam",
    "Array",
    "Error",
    "Hardware",
    "Plan",
    "Program",
    "SdfgProgram",
    "Session",
    "Trainer",
    "compile",
    "load",
    "plan",
]
