"""Quantized models on one CPU thread, beside ONNX Runtime, whose own tools make the files.

Each error is the root mean square of the difference from the float model, as a share of that model's.
"""

import argparse
import json
import logging
import os
import statistics
import tempfile
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
from cpu import session_for
from forms import MODELS, convert, example, export
from timing import race

import shoal


def infer(name, path, source):
    feed, session = {"x": example(name, 0)}, session_for(path, 1)
    (right,) = session_for(source, 1).run(None, feed)
    with shoal.compile(path, devices="cpu") as program:
        calls = {"Shoal": lambda: program.run(feed)["y"], "ONNX Runtime": lambda: session.run(None, feed)[0]}
        errors = [np.linalg.norm(call() - right) / np.linalg.norm(right) for call in calls.values()]
        ours, theirs = race(calls, 2).values()
    print(f"{path.stem}: {ours} ms, ONNX Runtime {theirs} ms, errors {errors[0]:.4f} and {errors[1]:.4f}", flush=True)
    return theirs.median / ours.median


def generate(path, prompt=256, count=64):
    """Both sides get the same tokens, and take turns."""
    session, ids = session_for(path, 1), np.random.default_rng(0).integers(0, 1000, (1, prompt + count))
    ports = [port for port in session.get_inputs() if port.name.startswith("past")]
    config, times = json.loads(path.with_name("genai_config.json").read_text())["model"]["decoder"], []
    empty = (1, config["num_key_value_heads"], 0, config["head_size"])
    with shoal.compile(path, devices="cpu", carry=True) as program, program.session() as ours:
        past = {port.name: np.zeros(empty, program.inputs[port.name].dtype) for port in ports}
        warm = {"input_ids": ids[:, :1], "attention_mask": np.ones((1, 1), int), "position_ids": np.zeros((1, 1), int)}
        program.run({name: warm[name] for name in ours.inputs} | past)  # packs the weights
        for first, end in [(0, prompt), *((n, n + 1) for n in range(prompt, prompt + count))]:
            places = np.arange(end)[None]
            feed = {"input_ids": ids[:, first:end], "attention_mask": places * 0 + 1, "position_ids": places[:, first:]}
            feed = {name: feed[name] for name in ours.inputs}
            start = time.perf_counter()
            found = ours.run(feed)["logits"]
            middle = time.perf_counter()
            expected, *present = session.run(None, feed | past)
            times.append([middle - start, time.perf_counter() - middle])
            past = dict(zip(past, present, strict=True))
    (first, step), difference = np.array([times[0], np.median(times[1:], 0)]) * 1e3, abs(found - expected).max()
    print(
        f"{path.parent.name}: {step[0]:.1f} ms a token, ONNX Runtime {step[1]:.1f}; the prompt {first[0]:.0f} ms "
        f"and {first[1]:.0f}; last logits differ by {difference / abs(expected).max():.1e}",
        flush=True,
    )
    return step[1] / step[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=["minilm", "resnet50"])
    parser.add_argument("--decoders", nargs="*", type=Path, default=[], help="folders from onnxruntime-genai's builder")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the models")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    ratios = [generate(folder / "model.onnx") for folder in options.decoders]
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.models:
            if not (source := Path(options.keep or temporary, f"{name}.onnx")).exists():
                export(name, source)
            for form in MODELS[name][1]:
                if not (path := source.with_stem(f"{name} {form}")).exists():
                    convert(name, form, source, path)
                ratios.append(infer(name, path, source))
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
