"""A training step beside PyTorch's, with SGD and momentum, on inputs that are on the device.

On a GPU PyTorch gets channels-last tensors and autocast to bf16, and Shoal `precision="bf16"`, and both replay a CUDA
graph. On the CPU both are in float32. Each step waits for its loss.
"""

import argparse
import copy
import tempfile
import time
import warnings
from pathlib import Path

import networks
import torch
from timing import race

import shoal

SETTINGS = {"lr": 1e-3, "momentum": 0.9, "weight_decay": 1e-4}


def pytorch_step(network, x, labels, compiled):
    network = copy.deepcopy(network).to(x.device, memory_format=torch.channels_last).train()
    x = x.contiguous(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(network.parameters(), fused=True, **SETTINGS)

    def forward():
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda, cache_enabled=False):
            return torch.nn.functional.cross_entropy(network(x), labels)

    forward = torch.compile(forward) if compiled else forward

    def step():
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return replayed(step) if x.is_cuda else lambda: step().item()


def replayed(step, warm_ups=3):
    """A call that takes one step: on a stream of its own at first, and then by replaying a CUDA graph."""

    def losses():
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        for _ in range(warm_ups):
            with torch.cuda.stream(stream):
                value = step().item()
            yield value
        with torch.cuda.graph(graph, stream=stream):
            loss = step()
        while True:
            graph.replay()
            yield loss.item()

    return losses().__next__


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", default="resnet50", choices=["resnet50", "mobilenetv2", "vit"])
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--peers", nargs="*", default=["eager", "compile"], choices=["eager", "compile"])
    parser.add_argument("--seconds", type=float, default=3, help="for each contender")
    options = parser.parse_args()

    torch.backends.cudnn.benchmark = True
    network = networks.module(options.network).requires_grad_(True)
    for part in network.modules():
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0  # so that the losses can be compared
    x = networks.example(options.network, options.batch)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path, names = Path(folder) / "model.onnx", {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(network, (x[:2],), path, opset_version=20, dynamo=False, do_constant_folding=False, **names)
        start, precision = time.perf_counter(), "bf16" if options.device == "cuda" else None
        trainer = shoal.Trainer(path, optimizer=shoal.SGD(**SETTINGS), devices=options.device, precision=precision)
        seconds = {"Shoal": time.perf_counter() - start}

    x, labels = x.to(options.device), (torch.arange(options.batch) * 13 % 1000).to(options.device)
    contenders = {"Shoal": lambda: trainer.step({"x": x}, labels)}
    contenders |= {peer: pytorch_step(network, x, labels, peer == "compile") for peer in options.peers}
    losses = {}
    for name, step in contenders.items():
        start = time.perf_counter()
        losses[name] = [step()]
        seconds[name] = seconds.get(name, 0) + time.perf_counter() - start
        losses[name] += [step() for _ in range(4)]
    for found in losses.values():
        torch.testing.assert_close(found, losses["Shoal"], rtol=2e-2, atol=0)

    times = race(contenders, options.seconds)
    print(
        "| Contender | ms | Shoal's speed, as a ratio | First step, s | Loss of steps 1 and 5 |\n|---|---|---|---|---|"
    )
    for name, found in times.items():
        ratio, (first, *_, last) = found.median / times["Shoal"].median, losses[name]
        print(f"| {name} | {found} | {ratio:.2f} | {seconds[name]:.0f} | {first:.3f}, {last:.3f} |")


if __name__ == "__main__":
    main()
