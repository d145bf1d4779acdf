"""The bandwidth of the generated kernels that matter to a network, in fp16 at its large batch, as a share of a copy's.

The times are those of `shoal profile`, so each node is a kernel of its own, with an event before it. Nodes that move
as many bytes for as many operations count as one kernel, as those of repeated layers do.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import networks
import numpy as np

from shoal._tools import profiling
from shoal._tools.subjects import OnnxSubject


def report(name, options):
    with tempfile.TemporaryDirectory() as folder:
        path, inputs = networks.export(networks.module(name), name, folder), Path(folder, "inputs.npz")
        np.savez(inputs, x=networks.example(name, options.batch or networks.NETWORKS[name].batch).numpy())
        how = {"devices": options.device, "parallel": "auto", "precision": "fp16", "shapes": None}
        found, _ = profiling.profile(OnnxSubject(path, [str(inputs)], 0, how), 5, None)
    kernels, total = defaultdict(list), sum(node.milliseconds for node in found.nodes)
    for node in found.nodes:
        if "(pure)" in node.kind:
            amounts = (round(rate * node.milliseconds * 1e3) for rate in (node.gflops, node.gigabytes_per_second))
            kernels[node.kind, *amounts].append(node)
    lines = [f"{name}: {total:.2f} ms, and a copy reaches {found.peak_gigabytes_per_second:.0f} GB/s"]
    for (*_, kilobytes), nodes in kernels.items():
        if (time := sum(node.milliseconds for node in nodes)) > options.share * total:
            speed = kilobytes * len(nodes) / time / 1e3 / found.peak_gigabytes_per_second
            what = f"{len(nodes)} x {kilobytes / 1e3:.1f} MB, {nodes[0].name}"
            lines.append(f"  {time / total:4.0%} of the time at {speed:4.0%} of a copy: {what}")
    print(*lines, sep="\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=networks.NETWORKS, default=list(networks.NETWORKS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch", type=int, help="in place of each network's own")
    parser.add_argument("--share", type=float, default=0.03, help="of the time, above which a kernel is shown")
    options = parser.parse_args()
    for name in options.networks:
        report(name, options)


if __name__ == "__main__":
    main()
