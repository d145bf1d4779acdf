"""``shoal demo``: compiles the sample network, and compares it with the same network written in NumPy."""

import textwrap
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from libnodes.build import toolchain
from libnodes.collectives import mpi
from sdfg_frontend.sample import residual_network
from shoal._api import compile
from shoal._devices import Device, parse_devices

TOLERANCE = 1e-4


def reference(weights: Mapping[str, np.ndarray], images: np.ndarray) -> np.ndarray:
    """The sample network's logits, in float64."""

    def layer(name: str, x: np.ndarray, stride: int = 1) -> np.ndarray:
        kernel = weights[f"{name}_weight"]
        pad = kernel.shape[-1] // 2
        windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)]), kernel.shape[2:], (2, 3))
        y = np.einsum("nchwij,mcij->nmhw", windows[:, :, ::stride, ::stride], kernel, optimize=True)
        scale, bias, mean, variance = (
            weights[f"{name}_{p}"][:, None, None] for p in ("scale", "bias", "mean", "variance")
        )
        return (y - mean) / np.sqrt(variance + 1e-5) * scale + bias

    def relu(x: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0)

    x = relu(layer("stem", images.astype(np.float64)))
    x = x.reshape(len(x), -1, 16, 2, 16, 2).max((3, 5))
    x = relu(layer("a2", relu(layer("a1", x))) + x)
    x = relu(layer("b2", relu(layer("b1", x, 2))) + layer("skip", x, 2))
    return x.mean((2, 3)) @ weights["head_weight"].T + weights["head_bias"]


def run_demo(devices: Any) -> bool:
    """Prints how the comparison went on the first device, and split over several ranks. Says whether all agree."""
    model, weights = residual_network()
    first, *others = ranks = parse_devices(devices)
    agrees = _compare(model, weights, [first], f"a residual network of {len(model.graph.node)} nodes")
    if not others and not (toolchain.NCCL.find() if first.is_gpu else mpi.find()):
        print(f"Two ranks were not tried. {toolchain.NCCL.remedy if first.is_gpu else mpi.REMEDY}.")
        return agrees
    return _compare(model, weights, ranks if others else [first] * 2, "it") and agrees


def _compare(model: Any, weights: Mapping[str, np.ndarray], devices: Sequence[Device], what: str) -> bool:
    agrees, start, names = True, time.perf_counter(), ",".join(map(str, devices))
    with compile(model, devices=names) as program:
        print(f"Compiled {what} for {names} in {time.perf_counter() - start:.1f} s.")
        if program.plan:
            print(textwrap.indent(str(program.plan), "  "))
        for batch in (1, 5):
            images = np.random.default_rng(batch).standard_normal((batch, 3, 32, 32), np.float32)
            expected = reference(weights, images)
            error = np.abs(program.run({"images": images})["logits"] - expected).max() / np.abs(expected).max()
            verdict = "matches" if error <= TOLERANCE else "DIFFERS FROM"
            print(f"  batch {batch}: {verdict} NumPy (error {error:.1e} of the largest logit, limit {TOLERANCE:.0e})")
            agrees &= bool(error <= TOLERANCE)
    return agrees
