"""Quantized networks on a GPU, beside their float models. All take `precision="fp16"`, and inputs on the device.

ONNX Runtime's tool makes the int8 files. In an fp8 file, both factors of each matmul with weights are quantized, with
one scale each. An error is the root mean square of the difference from the float model, as a share of that model's.
"""

import argparse
import contextlib
import logging
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import ml_dtypes
import networks
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, version_converter
from onnxruntime import quantization
from timing import race

import shoal
from shoal._devices import parse_devices
from shoal._tools.inputs import on_device

FLOAT8 = ml_dtypes.float8_e4m3fn


def to_int8(source, feed, path):
    class Examples(quantization.CalibrationDataReader):
        feeds = iter([feed])

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(source, path, Examples(), per_channel=True)


def to_fp8(source, feed, path):
    model = onnx.load(source)
    if model.opset_import[0].version < 19:
        model = version_converter.convert_version(model, 19)
    graph, model.ir_version = model.graph, max(model.ir_version, 9)
    weights = {tensor.name: tensor for tensor in graph.initializer}
    matmuls = [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    names, outputs = list(dict.fromkeys(node.input[0] for node in matmuls)), len(graph.output)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = dict(zip(names, onnxruntime.InferenceSession(model.SerializeToString()).run(names, feed), strict=True))
    del graph.output[outputs:]
    values |= {node.input[1]: numpy_helper.to_array(weights[node.input[1]]) for node in matmuls}
    graph.initializer.append(numpy_helper.from_array(np.zeros((), FLOAT8), "zero"))
    nodes, chosen = [], {node.output[0] for node in matmuls}
    for node in graph.node:
        for n, name in enumerate(node.input if node.output[0] in chosen else ()):
            node.input[n] = f"{name} rounded"
            if (value := values.pop(name, None)) is None:
                continue
            step, codes = abs(value).max() / np.float32(448), name
            graph.initializer.append(numpy_helper.from_array(step, scale := f"{name} scale"))
            if name in weights:
                weights[name].CopyFrom(numpy_helper.from_array((value / step).astype(FLOAT8), name))
            else:
                nodes.append(helper.make_node("QuantizeLinear", [name, scale, "zero"], [codes := f"{name} codes"]))
            nodes.append(helper.make_node("DequantizeLinear", [codes, scale, "zero"], [node.input[n]]))
        nodes.append(node)
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    onnx.save(model, path)


FORMS = {"int8": to_int8, "fp8": to_fp8}


def prepare(case, folder):
    """The float model's file and the quantized one."""
    name, form = case.split(":")
    logging.disable(logging.WARNING)
    source = Path(networks.export(networks.module(name), name, tempfile.mkdtemp(dir=folder)))
    FORMS[form](source, {"x": networks.example(name, 2).numpy()}, path := source.with_stem(form))
    return source, path


def build(path, device):
    shoal.compile(path, devices=device, precision="fp16").close()


def measure(case, paths, options):
    feed = {"x": networks.example(case.split(":")[0], 2).numpy()}
    settings = onnxruntime.SessionOptions()
    if case.endswith("fp8"):  # its fusions take 8-bit floats for integers, and then refuse the model
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    right, theirs = (onnxruntime.InferenceSession(path, settings).run(None, feed)[0] for path in paths)
    with contextlib.ExitStack() as stack:
        programs = [stack.enter_context(shoal.compile(p, devices=options.device, precision="fp16")) for p in paths]
        for batch in sorted(options.batches, reverse=True):  # the first call times the kernels
            x = on_device({"x": networks.example(case.split(":")[0], batch).numpy()}, parse_devices(options.device)[0])
            floats, quantized = race({p: lambda p=p, x=x: p.run(x) for p in programs}, options.seconds).values()
            print(f"{case}, batch {batch}: {quantized} ms, fp16 {floats} ms, {floats.median / quantized.median:.2f}x")
        (ours,) = programs[1].run(feed).values()
    errors = [np.linalg.norm(y - right) / np.linalg.norm(right) for y in (ours, theirs)]
    print(f"{case}: error {errors[0]:.4f}, ONNX Runtime's {errors[1]:.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["resnet50:int8", "bert:fp8"], help="as network:form")
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 64])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=1.0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
            files = list(pool.map(prepare, options.cases, [folder] * len(options.cases)))
            paths = [path for pair in files for path in pair]
            list(pool.map(build, paths, [options.device] * len(paths)))
        for case, pair in zip(options.cases, files, strict=True):
            measure(case, pair, options)


if __name__ == "__main__":
    main()
