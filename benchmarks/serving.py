"""What a server waits for, beside ONNX Runtime: its start, and a small request while a large one runs."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import networks
from cpu import session_for

import shoal


def seconds_to_start(folder, *scripts):
    """The median for a new process that runs each script. They take turns, and their exit is not timed."""

    def timed(script):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", f"{script}; import os; os._exit(0)", folder], check=True)
        return time.perf_counter() - start

    return [statistics.median(times) for times in zip(*(map(timed, scripts) for _ in range(5)), strict=True)]


def milliseconds_behind(run, small, large):
    times = []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run, {"x": large})
        while not running.done():
            start = time.perf_counter()
            run({"x": small})
            times.append(time.perf_counter() - start)
        running.result()
    return statistics.median(times) * 1e3


def main():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        path, large = networks.export(networks.module("bert"), "bert", folder), networks.example("bert", 8).numpy()
        with shoal.compile(path, devices="cpu", threads=1) as program:
            program.save(Path(folder, "bert.shoal"))
            session = session_for(path, 1)
            for name, run in {"Shoal": program.run, "ONNX Runtime": lambda feed: session.run(None, feed)}.items():
                run({"x": large})
                print(f"{name}: 8 tokens beside 8 x 128 take {milliseconds_behind(run, large[:1, :8], large):.0f} ms")
        times = seconds_to_start(
            folder,
            "import shoal",
            "import dace",
            "import sys, shoal; shoal.load(sys.argv[1] + '/bert.shoal')",
            "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1] + '/bert.onnx')",
        )
    for name, seconds in zip(
        ("import shoal", "import dace", "shoal.load", "ONNX Runtime's session"), times, strict=True
    ):
        print(f"A new process, up to {name}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
