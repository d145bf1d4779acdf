"""Strategies beside each other, on one-thread CPU ranks. Usage: python benchmarks/parallel.py MODEL [--ranks 1 2 4 8]

The peer of "data" is as many independent processes, each with its share of the batch. The model's first dimension must
be an open batch; any other open size is 128.
"""

import argparse
import multiprocessing
import os
import statistics
import time

import numpy as np

import shoal

SAMPLES_PER_RANK, REPEATS = 4, 5


def inputs_for(program, batch):
    def sizes(shape):
        return [batch, *(extent if isinstance(extent, int) else 128 for extent in shape[1:])]

    return {name: np.ones(sizes(port.shape), port.dtype) for name, port in program.inputs.items()}


def seconds(program, batch, before=lambda: None):
    inputs, times = inputs_for(program, batch), []
    for _ in range(REPEATS + 1):
        before()
        start = time.perf_counter()
        program.run(inputs)
        times.append(time.perf_counter() - start)
    return times[1:]


def alone(model, barrier, results):
    with shoal.compile(model, devices="cpu") as program:
        results.put(seconds(program, SAMPLES_PER_RANK, barrier.wait))


def independent(model, count):
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(count), context.Queue()
    processes = [context.Process(target=alone, args=(model, barrier, results)) for _ in range(count)]
    for process in processes:
        process.start()
    times = [results.get(timeout=1800) for _ in processes]
    for process in processes:
        process.join()
    return statistics.median(np.max(times, axis=0))


def main(model, counts):
    os.environ["OMP_NUM_THREADS"] = "1"
    start = time.perf_counter()
    shoal.plan(model, devices=shoal.Hardware.h100(64, nodes=8))
    print(f"Importing and planning for 64 devices: {time.perf_counter() - start:.1f} s")
    for count in counts:
        batch, peer = count * SAMPLES_PER_RANK, independent(model, count)
        print(f"{count} ranks, batch {batch}: independent processes {peer * 1e3:.0f} ms")
        for parallel in ("data", "tensor", "spatial", "pipeline", "auto")[: 5 if count > 1 else 1]:
            try:
                with shoal.compile(model, devices=["cpu"] * count, parallel=parallel) as program:
                    ours, plan = statistics.median(seconds(program, batch)), program.plan
            except shoal.Error as error:
                print(f"  {parallel}: {error}")
                continue
            predicted = f", {plan.strategy} predicted at {plan.predicted_seconds * 1e3:.0f} ms" if plan else ""
            print(f"  {parallel}: {ours * 1e3:.0f} ms, {peer / ours:.2f} of their throughput{predicted}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4, 8])
    arguments = parser.parse_args()
    main(arguments.model, arguments.ranks)
