"""``apply_gpu_transformations``, and so ``auto_optimize``, makes a kernel of every outermost map."""

import sys
from typing import Any

from dace.sdfg import nodes
from dace.transformation.interstate import GPUTransformSDFG


def keep_schedule(entry: nodes.MapEntry) -> None:
    """Has the map ignore that. So a multi-device map stays one, and the maps in it do not become loops."""
    entry.map.__class__ = _Map


class _Map(nodes.Map):
    def __setattr__(self, name: str, value: Any) -> None:
        # Only who assigns a schedule tells it from a real choice. The entry node passes it on, in two calls.
        if name != "schedule" or sys._getframe(3).f_code is not GPUTransformSDFG.apply.__code__:
            super().__setattr__(name, value)
