"""Times whole calls."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

#: The first call makes plans, and on a GPU the next ones capture graphs.
WARM_UP_CALLS = 3
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class Latency:
    calls: int
    milliseconds: dict[str, float]
    calls_per_second: float
    rows_per_second: float


def samples(call: Callable[[], object], seconds: float, fewest: int) -> list[float]:
    """The milliseconds of each call, for ``seconds`` or ``fewest`` calls, whichever takes longer."""
    found: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(found) < fewest:
        call()
        found.append((time.perf_counter() - start) * 1e3)
    return found


def measure(call: Callable[[], object], seconds: float, rows: int = 1) -> Latency:
    samples(call, 0, WARM_UP_CALLS)
    found = samples(call, seconds, 5)
    rate = len(found) / sum(found) * 1e3
    return Latency(
        len(found), {name: float(np.percentile(found, p)) for name, p in _PERCENTILES.items()}, rate, rate * rows
    )
