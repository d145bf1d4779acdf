"""``shoal tune``: tries one change at a time, and keeps those that are right and faster."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from libnodes.errors import Error, InputError
from shoal._compiler import identity
from shoal._compiler.progress import Report
from shoal._compiler.recipe import Recipe
from shoal._tools import latency, tolerance
from shoal._tools.subjects import Built, Subject

#: A smaller gain may be noise.
_SMALLEST_GAIN = 1.03
_TURNS, _SECONDS_PER_TURN = 5, 0.04


@dataclasses.dataclass(frozen=True)
class Outcome:
    default_milliseconds: float
    milliseconds: float
    is_complete: bool
    trials: list[dict[str, Any]]


def tune(subject: Subject, path: Path, budget: float, report: Report) -> Outcome:
    """Writes the best recipe so far to ``path`` after each trial, and goes on from the one that is there."""
    deadline = time.monotonic() + budget
    recipe = Recipe.read(path) if path.exists() else Recipe()
    report("Building the default")
    with subject.built(Recipe()) as default, contextlib.ExitStack() as holding_best:
        search = recipe.search or {"subject": subject.identity(), "trials": []}
        if search.get("subject") != subject.identity():
            raise InputError(f"'{path}' was tuned for another model, devices or sizes. Choose another --output.")
        recipe, expected = dataclasses.replace(recipe, search=search), default.results()
        best = holding_best.enter_context(subject.built(recipe))
        recipe.write(path)
        while True:
            tried = {trial["change"] for trial in search["trials"]}
            pending = next((change for change in subject.changes(recipe, best) if change[0] not in tried), None)
            if pending is None or time.monotonic() >= deadline:
                before, after = map(statistics.median, _race(default, best))
                return Outcome(before, after, pending is None, search["trials"])
            report(f"Trying {pending[0]}")
            candidate = pending[1](recipe)
            with contextlib.ExitStack() as holding:
                try:
                    built = holding.enter_context(subject.built(candidate))
                    trial = _judge(built, best, expected, subject.precision)
                except Error as error:
                    trial = {"outcome": f"failed: {str(error).splitlines()[0]}"}
                if trial["outcome"] == "kept":
                    holding_best.close()
                    holding_best.push(holding.pop_all())
                    recipe, best = candidate, built
            search["trials"].append({"change": pending[0], **trial})
            recipe.write(path)


def _judge(built: Built, best: Built, expected: Mapping[str, np.ndarray], precision: str | None) -> dict[str, Any]:
    if identity.graph(built.sdfg) == identity.graph(best.sdfg):
        return {"outcome": "changes nothing"}
    for name, found in built.results().items():
        if tolerance.error(found, expected[name]) > tolerance.default(found.dtype.name, precision):
            return {"outcome": f"wrong in {name!r}"}
    old, new = _race(best, built)
    ratios = [a / b for a, b in zip(old, new, strict=True)]
    is_faster = statistics.median(ratios) >= _SMALLEST_GAIN and min(ratios) > 1
    return {"outcome": "kept" if is_faster else "not faster", "speedup": round(statistics.median(ratios), 3)}


def _race(*builds: Built) -> list[list[float]]:
    """For each build, its median milliseconds in each of several turns."""
    turns = [
        [statistics.median(latency.samples(b.call, _SECONDS_PER_TURN, 1)) for b in builds] for _ in range(1 + _TURNS)
    ]
    return list(map(list, zip(*turns[1:], strict=True)))
