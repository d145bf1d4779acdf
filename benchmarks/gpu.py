"""Shoal beside PyTorch on a GPU, in fp16, with the inputs on the device.

PyTorch gets channels-last halves and is replayed as a CUDA graph. Shoal gets the float32 input of the ONNX model, and
is timed through `program.run`. Both wait for the result. Each case is prepared in a process of its own, all at once,
and then they are measured one at a time.
"""

import argparse
import copy
import itertools
import multiprocessing
import re
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import networks
import torch
import torch._inductor.config
from timing import race
from torch.utils.flop_counter import FlopCounterMode

import shoal

PEERS = {"eager": None, "compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}


@torch.no_grad()
def replayed(function, x):
    """A call that replays ``function(x)`` as a CUDA graph."""
    torch.backends.cudnn.benchmark = torch._inductor.config.freezing = True
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            function(x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        y = function(x)

    def call():
        graph.replay()
        torch.cuda.current_stream().synchronize()
        return y

    return call


def kernel_times(call, calls=5):
    """The microseconds and the launches of each kernel in one call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            call()
    events = (event for event in profile.key_averages() if event.device_time_total)
    return {event.key: (event.device_time_total / calls, event.count // calls) for event in events}


@torch.no_grad()
def run_case(name, batch, peers, profiles, barrier, turn):
    try:
        torch.set_num_threads(2)
        torch.backends.cudnn.allow_tf32 = False
        torch._inductor.config.freezing, torch._inductor.config.compile_threads = True, 2
        network, x = networks.module(name), networks.example(name, batch).cuda()
        with tempfile.TemporaryDirectory() as folder:
            program = shoal.compile(networks.export(network, name, folder), devices="cuda", precision="fp16")
        with FlopCounterMode(display=False) as counter:
            expected = network.cuda()(x)
        half = network.half().to(memory_format=torch.channels_last)
        x_half = x.half().contiguous(memory_format=torch.channels_last) if x.is_floating_point() else x
        functions = {p: torch.compile(copy.deepcopy(half), mode=PEERS[p]) if PEERS[p] else half for p in peers}
        for peer in filter(PEERS.get, peers):
            functions[peer](x_half)
        barrier.wait()
        start = time.perf_counter()
        program.run({"x": x})  # times the candidates for each kernel
        first_call = time.perf_counter() - start
        barrier.wait()
    except BaseException:
        barrier.abort()
        raise

    # PyTorch keeps its choices of cuDNN kernels by thread. In a new one it times them afresh, alone on the GPU.
    with turn, ThreadPoolExecutor(1) as thread:
        calls = {peer: thread.submit(replayed, function, x_half).result() for peer, function in functions.items()}
        calls["shoal"] = lambda: program.run({"x": x})["y"]
        timings = race(calls, seconds=0.5)
        errors = {k: float((torch.as_tensor(f()) - expected).norm() / expected.norm()) for k, f in calls.items()}
        kernels = {key: kernel_times(call) for key, call in calls.items()}
    for peer in peers if name in ("bert", "vit") else ():
        if not any(re.search("flash|fmha|sdpa", kernel, re.IGNORECASE) for kernel in kernels[peer]):
            raise RuntimeError(f"{peer} ran {name} without fused attention, so it is no fair peer")

    ratio = min(timings[peer].median for peer in peers) / timings["shoal"].median
    rate = counter.get_total_flops() / timings["shoal"].median / 1e9
    lines = [f"{name}, batch {batch}: {ratio:.2f}x the fastest peer, {rate:.0f} TFLOP/s, first call {first_call:.1f} s"]
    for key, timing in timings.items():
        lines.append(f"  {key:13}{timing} ms, error {errors[key]:.1e}")
        for kernel, (total, count) in Counter(kernels[key]).most_common(
            profiles * (key == "shoal" or key == peers[-1])
        ):
            short = re.sub(r"void |\w+::|.anonymous namespace.::", "", kernel)[:90]
            lines.append(f"    {total:7.1f} us {count:3}x {short}")
    return ratio, "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=networks.NETWORKS, default=list(networks.NETWORKS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 64])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=["eager", "compile"])
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="show the N kernels that take longest")
    options = parser.parse_args()
    cases, context = list(itertools.product(options.networks, options.batches)), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        shared = (options.peers, options.profile, manager.Barrier(len(cases)), manager.Lock())
        futures = [pool.submit(run_case, *case, *shared) for case in cases]
        if failures := [future.exception() for future in futures if future.exception()]:
            raise ExceptionGroup("some cases failed", failures)
    ratios, reports = zip(*(future.result() for future in futures), strict=True)
    print(torch.cuda.get_device_name(), *reports, sep="\n")
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
