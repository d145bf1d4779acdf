"""Shoal beside ONNX Runtime, with all its optimizations, on the CPU in float32. OpenVINO runs too if it is installed.

Each thread count gets a process of its own, since OpenMP reads its settings once.
"""

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import tempfile
import timeit
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from timing import race


def session_for(path, threads):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def onnx_runtime(path, threads):
    session = session_for(path, threads)
    return lambda x: session.run(None, {"x": x})[0]


def openvino(path, threads):
    os.environ["CI"] = "true"  # which switches its telemetry off
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    model = openvino.Core().compile_model(path, "CPU", settings)
    return lambda x: model(x)[0]


def compiled(path, **options):
    import shoal

    program = shoal.compile(path, devices="cpu", **options)
    return lambda x: program.run({"x": x})["y"]


def measure(path, operations, examples, threads, options):
    functions = {"onnxruntime": onnx_runtime(path, threads), "shoal": compiled(path)}
    if importlib.util.find_spec("openvino"):
        functions["openvino"] = openvino(path, threads)
    if options.bf16:
        functions["shoal bf16"] = compiled(path, precision="bf16")
    ratios = []
    for x in examples:
        if options.fixed:
            functions["shoal fixed"] = compiled(path, shapes={"x": x.shape})
        outputs = {name: function(x) for name, function in functions.items()}
        calls = {name: lambda function=function, x=x: function(x) for name, function in functions.items()}
        # A shared machine's speed drifts within seconds, so turns are as short as the calls allow.
        turns = min(max(int(options.seconds / timeit.timeit(calls["shoal"], number=2)), 3), 12)
        # Each runtime's idle threads spin for a while, and would take cores from the next.
        timings = race(calls, options.seconds, turns, pause=0.2 * (threads > 1))
        ratios.append(timings["onnxruntime"].median / timings["shoal"].median)
        rate = operations * len(x) / timings["shoal"].median / 1e6
        print(f"{path.stem}, batch {len(x)}, {threads} threads: {ratios[-1]:.2f}x ONNX Runtime, {rate:.0f} GFLOP/s")
        for name, timing in timings.items():
            difference = np.abs(outputs[name] - outputs["onnxruntime"]).max() / np.abs(outputs["onnxruntime"]).max()
            print(f"  {name:13}{timing} ms, difference {difference:.1e}", flush=True)
            if not difference < (0.1 if "bf16" in name else 1e-4):
                raise RuntimeError(f"{name} differs from ONNX Runtime")
    return ratios


def main():
    import networks

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=networks.NETWORKS, default=list(networks.NETWORKS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, len(os.sched_getaffinity(0))}))
    parser.add_argument("--seconds", type=float, default=2, help="for each contender in each case")
    parser.add_argument("--bf16", action="store_true", help="also time Shoal in bf16")
    parser.add_argument("--fixed", action="store_true", help="also time Shoal with fixed shapes")
    options, ratios = parser.parse_args(), []
    for name in options.networks:
        with tempfile.TemporaryDirectory() as folder:
            network = networks.module(name)
            path, operations = networks.export(network, name, folder), networks.operations(network, name)
            examples = [networks.example(name, batch).numpy() for batch in options.batches]
            for threads in options.threads:
                os.environ["OMP_NUM_THREADS"] = str(threads)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    ratios += process.submit(measure, path, operations, examples, threads, options).result()
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
