"""Compile ONNX models and DaCe programs to native code for one device or many."""

import importlib
import threading
from typing import TYPE_CHECKING, Any

from shoal import _first_import, _launcher, _shadowing

if TYPE_CHECKING:
    from libnodes.errors import Error
    from shoal._api import compile, plan
    from shoal._runtime.loading import load
    from shoal._runtime.program import Program
    from shoal._runtime.sdfg_program import SdfgProgram
    from shoal._runtime.session import Session
    from shoal._runtime.sharded.array import Array
    from shoal._training.optimizers import SGD, Adam
    from shoal._training.trainer import Trainer
    from transforms.sharding import Hardware, Plan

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

#: Each name's module, which is imported when the name is first used.
_HOMES = {
    "SGD": "shoal._training.optimizers",
    "Adam": "shoal._training.optimizers",
    "Array": "shoal._runtime.sharded.array",
    "Error": "libnodes.errors",
    "Hardware": "transforms.sharding",
    "Plan": "transforms.sharding",
    "Program": "shoal._runtime.program",
    "SdfgProgram": "shoal._runtime.sdfg_program",
    "Session": "shoal._runtime.session",
    "Trainer": "shoal._training.trainer",
    "compile": "shoal._api",
    "load": "shoal._runtime.loading",
    "plan": "shoal._api",
}
_LOCK = threading.RLock()  # two threads could each hold a package that the other needs

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'shoal' has no attribute {name!r}")
        with _LOCK, _first_import.without_collections():
            found = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_shadowing.check()
_first_import.register_with_dace()
if _launcher.launched_size() > 1:
    importlib.import_module("shoal._job").choose_mpi()
