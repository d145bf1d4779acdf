"""Decides which conflict resolutions need no atomics.

DaCe looks at each parameter of a map alone. So it takes ``y[i + j] += ...`` for a write that no two iterations share,
and its threads lose terms.
"""

from typing import Any

import sympy
from dace import subsets, symbolic
from dace.codegen.targets.cpp import _check_range_conflicts as _dace_steps_apart
from dace.sdfg import nodes


def iterations_are_apart(map: nodes.Map, edge: Any) -> bool:
    """Whether the indices that ``edge`` writes tell each parameter of ``map``, one after another."""
    steps = {name: step for name, (_, _, step) in zip(map.params, map.range, strict=True)}
    while told := [name for name in steps if _tells(edge.data.subset, name, steps)]:
        steps = {name: step for name, step in steps.items() if name not in told}
    return not steps


def _tells(written: subsets.Subset, name: str, unknown: dict[str, Any]) -> bool:
    others, parameter = unknown.keys() - {name}, symbolic.pystr_to_symbolic(name)
    alone = subsets.Range([span for span in written.ndrange() if not subsets.Range([span]).free_symbols & others])
    factor, offset = (sympy.Wild(part, exclude=[parameter]) for part in "ab")
    return bool(_dace_steps_apart(alone, factor, parameter, offset, unknown[name]))
