"""The solvers of solvers.py on one-thread CPU ranks, beside one process with as many threads.

A call through ranks includes the copies into shared memory and back. Results are checked against NumPy's.
"""

import argparse
import os
import statistics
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
from programs import is_right, milliseconds, outcome  # noqa: E402

import shoal  # noqa: E402


def measure(name):
    """The ratio of the speeds, or None if the kernel is not split."""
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
    print(
        f"{name:22}{alone:10.2f}{split:10.2f}{alone / split:8.2f}{sent:14,}{'   runs whole' * (not is_split)}",
        flush=True,
    )
    return alone / split if is_split else None


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"{'Milliseconds':22}{'Threads':>10}{'Ranks':>10}{'Ratio':>8}{'Bytes sent':>14}")
    if ratios := [ratio for ratio in map(measure, options.kernels or solvers.KERNELS) if ratio]:
        print(
            f"Of those that are split: geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}"
        )
