"""The paths under which earlier releases wrote our classes into SDFG files."""

import importlib
import sys

import dace.library

from libnodes.environments import Routines

#: For each module of ``libnodes`` that held a node or an expansion, where that is now.
_MODULES = {
    name: f"libnodes.nodes.{name}"
    for name in (
        *("attention", "attention_gradient", "compute", "conv", "conv_gradients", "gemm", "layer_norm", "matrices"),
        *("pool", "reshape", "routine", "segments", "softmax"),
    )
}


def register() -> None:
    """Lets DaCe find each class under its old path too."""
    for old, new in _MODULES.items():
        module = sys.modules[f"libnodes.{old}"] = importlib.import_module(new)
        setattr(sys.modules["libnodes"], old, module)
    # The tasklets of expanded nodes name their environments.
    dace.library.environment(type("Routines", (Routines,), {"__module__": "libnodes.routine"}))
