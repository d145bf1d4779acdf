"""The time of a first `shoal.compile`, with an empty cache, beside that of a later one in a new process.

Both count `import shoal`.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor


def seconds_to_compile(path, device):
    start = time.perf_counter()
    import shoal

    with shoal.compile(path, devices=device):
        return time.perf_counter() - start


def main():
    import networks

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", choices=networks.NETWORKS, default="resnet50")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SHOAL_CACHE_DIR"] = folder
        path = networks.export(networks.module(options.network), options.network, folder)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
            first, cached = (processes.submit(seconds_to_compile, path, options.device).result() for _ in range(2))
    print(f"{options.network} on {options.device}: first {first:.1f} s, cached {cached:.2f} s, {first / cached:.0f}x")


if __name__ == "__main__":
    main()
