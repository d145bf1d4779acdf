"""Times contenders in turns, so that all of them meet the same drift in clocks and load."""

import statistics
import time
from dataclasses import dataclass


@dataclass
class Timing:
    """Milliseconds for one call: the median, and the distance between the quartiles."""

    median: float
    spread: float

    def __str__(self):
        return f"{self.median:.3f} ±{self.spread / 2:.3f}"


def race(contenders, seconds=1.0, turns=10, pause=0.0):
    """A timing for each function of ``contenders``, which each run for about ``seconds`` in all."""
    samples = {name: [] for name in contenders}
    for _ in range(turns):
        for name, call in contenders.items():
            time.sleep(pause)
            call()  # brings its own data back into the caches
            end = time.perf_counter() + seconds / turns
            while (start := time.perf_counter()) < end:
                call()
                samples[name].append((time.perf_counter() - start) * 1e3)
    quartiles = {name: statistics.quantiles(times) for name, times in samples.items()}
    return {name: Timing(median, high - low) for name, (low, median, high) in quartiles.items()}
