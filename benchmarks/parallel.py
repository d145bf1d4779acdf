"""Strategies beside each other, on one-thread CPU ranks. Usage: python benchmarks/parallel.py MODEL [--ranks 1 2 4 8]

The peer of "data" is as many independent processes, each with its share of the batch. The model's first dimension must
be an open batch; any other open size is 128. Each program is held by a process of its own, and they take turns.
Planning is timed beside the first compile, which only counts with an empty cache.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import shoal

SAMPLES_PER_RANK = 4
held = {}


def hold(model, ranks, parallel):
    """Compiles in this process, and says what the plan is, or why there is none."""
    try:
        program = held["program"] = shoal.compile(model, devices=["cpu"] * ranks, parallel=parallel)
    except shoal.Error as error:
        return False, str(error)
    random, held["inputs"] = np.random.default_rng(0), {}
    for name, port in program.inputs.items():
        shape = [ranks * SAMPLES_PER_RANK, *(n if isinstance(n, int) else 128 for n in port.shape[1:])]
        held["inputs"][name] = (2 * random.random(shape)).astype(port.dtype)
    run()
    plan = program.plan
    return True, f"{plan.strategy} predicted at {plan.predicted_seconds * 1e3:.0f} ms" if plan else "one device"


def run():
    held["program"].run(held["inputs"])


def release():
    held.pop("program").close()


def seconds(processes, function):
    start = time.perf_counter()
    for future in [process.submit(function) for process in processes]:
        future.result()
    return time.perf_counter() - start


def compare(model, count, repeats):
    strategies = ("data", "tensor", "spatial", "pipeline", "auto")[: 5 if count > 1 else 1]
    wanted = {"independent": [(1, "auto")] * count} | {name: [(count, name)] for name in strategies}
    with contextlib.ExitStack() as stack:
        context, processes, started = multiprocessing.get_context("spawn"), {}, {}
        for name, programs in wanted.items():
            processes[name] = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in programs]
            started[name] = [p.submit(hold, model, *one) for p, one in zip(processes[name], programs, strict=True)]
        outcomes = {name: future.result() for name, futures in started.items() for future in futures}
        times = {name: [] for name, (applies, _) in outcomes.items() if applies}
        for name in [*times] * repeats:
            times[name].append(seconds(processes[name], run))
        for name in times:
            seconds(processes[name], release)

    medians = {name: statistics.median(found) for name, found in times.items()}
    print(f"{count} ranks, batch {count * SAMPLES_PER_RANK}")
    for name, (applies, remark) in outcomes.items():
        if applies:
            ratio, spread = medians["independent"] / medians[name], (max(times[name]) - min(times[name])) / 2
            remark = f"{medians[name] * 1e3:.0f} ±{spread * 1e3:.0f} ms, {ratio:.2f} of the peer's throughput; {remark}"
        print(f"  {name}: {remark}", flush=True)


def main(model, counts, repeats):
    os.environ["OMP_NUM_THREADS"] = "1"
    start = time.perf_counter()
    shoal.plan(model, devices=shoal.Hardware.h100(64, nodes=8))
    planned = time.perf_counter()
    shoal.compile(model, devices="cpu").close()
    print(f"Planning for 64 devices: {planned - start:.1f} s. Compiling for one: {time.perf_counter() - planned:.1f} s")
    for count in counts:
        compare(model, count, repeats)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--ranks", type=int, nargs="*", default=[1, 2, 4, 8])
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    main(arguments.model, arguments.ranks, arguments.repeats)
