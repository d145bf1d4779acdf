"""The solvers of solvers.py on one-thread CPU ranks, beside one process with as many threads.

The ranks are timed with NumPy arrays, which each call copies in and out, and with arrays that stay on them.
Results are checked against NumPy's.
"""

import argparse
import os
import statistics
import time
import warnings

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kernels", nargs="*")
parser.add_argument("--ranks", type=int, default=4)
parser.add_argument("--seconds", type=float, default=1.0, help="for each kernel")
options = parser.parse_args()
os.environ["OMP_NUM_THREADS"] = str(options.ranks)

import dace  # noqa: E402
import numpy as np  # noqa: E402
import solvers  # noqa: E402
from programs import are_close, is_right, milliseconds, outcome  # noqa: E402

import shoal  # noqa: E402


def resident_milliseconds(ranks, arguments, expected):
    """Each call starts from the same values, which are written to the shards before the clock starts."""
    arrays = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}
    given = arguments | {name: ranks.put(name, x) for name, x in arrays.items()}
    samples, end = [], time.perf_counter() + options.seconds
    while len(samples) < 5 or time.perf_counter() < end:
        for name, x in arrays.items():
            for shard in given[name].shards:
                shard.data[...] = x[shard.index]
        start = time.perf_counter()
        returned = ranks(**given)
        samples.append((time.perf_counter() - start) * 1e3)
    results = [*given.values(), *(returned if isinstance(returned, tuple) else [returned])]
    if not are_close([np.asarray(value) for value in results if hasattr(value, "shape")], expected):
        raise RuntimeError("The ranks are wrong on arrays that stay")
    return statistics.median(samples)


def measure(name):
    """The ratios of the speeds with each kind of array, or None if the kernel is not split."""
    kernel = solvers.KERNELS[name]
    program, arguments = dace.program(kernel.function), kernel.arguments(kernel.sizes["cpu"])
    expected, _ = outcome(kernel.interpreted(np), arguments, np)
    os.environ["OMP_NUM_THREADS"] = str(options.ranks)
    with shoal.compile(program, devices="cpu") as threads:
        if not is_right(threads, expected, arguments, np):
            raise RuntimeError(f"One process is wrong on {name}")
        # They take no turns, since the idle threads of one would spin on the cores of the other.
        (alone,) = milliseconds({"shoal": threads}, arguments, np, options.seconds).values()
    os.environ["OMP_NUM_THREADS"] = "1"
    with shoal.compile(program, devices=["cpu"] * options.ranks) as ranks:
        if not is_right(ranks, expected, arguments, np):
            raise RuntimeError(f"The ranks are wrong on {name}")
        (split,) = milliseconds({"shoal": ranks}, arguments, np, options.seconds).values()
        is_split, sent = ranks.plan.whole_share <= 0.5, max(ranks.bytes_sent)
        resident = resident_milliseconds(ranks, arguments, expected)
    columns = "".join(f"{value:10.2f}" for value in (alone, split, alone / split, resident, alone / resident))
    print(f"{name:22}{columns}{sent:14,}{'   runs whole' * (not is_split)}", flush=True)
    return (alone / split, alone / resident) if is_split else None


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    titles = "".join(f"{title:>10}" for title in ("Threads", "Ranks", "Ratio", "Resident", "Ratio"))
    print(f"{'Milliseconds':22}{titles}{'Bytes sent':>14}")
    found = [pair for pair in map(measure, options.kernels or solvers.KERNELS) if pair]
    for kind, ratios in zip(("NumPy", "resident"), zip(*found, strict=True), strict=False):
        mean = statistics.geometric_mean(ratios)
        print(f"Those that are split, with {kind} arrays: geometric mean {mean:.2f}, lowest {min(ratios):.2f}")
