"""What it costs to feed a GPU from NumPy arrays: ResNet-50 in fp16, beside the same program on GPU arrays."""

import argparse
import tempfile
from collections import deque

import cupy
import networks
from timing import race

import shoal

#: How many batches one call of `map` takes.
STREAM = 16


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=64)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = networks.export(networks.module("resnet50"), "resnet50", folder)
        program = shoal.compile(path, devices="cuda", precision="fp16")
    # Several of them, as a loader would give, so that they do not stay in the processor's caches.
    batches = [{"x": networks.example("resnet50", options.batch).numpy()} for _ in range(STREAM)]
    resident = {"x": cupy.asarray(batches[0]["x"])}
    with program:
        contenders = {
            "GPU arrays": lambda: [program.run(resident) for _ in batches],
            "NumPy arrays": lambda: [program.run(batch) for batch in batches],
            "NumPy arrays through map": lambda: deque(program.map(batches), 0),
        }
        times = race(contenders, turns=5)
    for name, found in times.items():
        print(f"{name}: {found.median / STREAM:.2f} ms a batch, {found.median / times['GPU arrays'].median:.2f}x")


if __name__ == "__main__":
    main()
