"""The classic networks that the onnx package ships, with seeded weights in place of their constant ones."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import shoal
from tests.models import assert_close, onnx_runtime

FOLDER = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
NAMES = [
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "resnet50",
    "shufflenet",
    "squeezenet",
    "vgg19",
    "zfnet512",
]


def with_random_weights(model, rng):
    graph = model.graph
    shapes = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    variances = {node.input[4] for node in graph.node if node.op_type == "BatchNormalization"}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape, name = shapes[node.input[0]].tolist(), node.output[0]
        value = rng.standard_normal(shape, np.float32)
        if len(shape) > 1:
            value *= np.float32((2 / max(np.prod(shape[1:]), shape[-1])) ** 0.5)
        else:
            value = 0.5 + np.abs(value) if name in variances else value * np.float32(0.5)
        graph.initializer.append(onnx.numpy_helper.from_array(value, name))
        graph.node.remove(node)
    # A softmax that saturates would hide any error, so its input is compared too.
    if graph.node[-1].op_type == "Softmax":
        graph.output.append(onnx.helper.make_tensor_value_info(graph.node[-1].input[0], onnx.TensorProto.FLOAT, None))
    model.ir_version = max(model.ir_version, 4)  # before that, each initializer had to be an input
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_classic_network_matches_onnx_runtime(name, device, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "model.onnx"
    onnx.save(with_random_weights(onnx.load(FOLDER / f"light_{name}.onnx"), rng), path)
    with shoal.compile(path, devices=device) as program:
        inputs = {name: rng.standard_normal(port.shape, np.float32) for name, port in program.inputs.items()}
        results = program.run(inputs)
    for output, expected in onnx_runtime(path, inputs).items():
        assert np.isfinite(expected).all() and expected.std() > 0
        assert_close(results[output], expected, 1e-4, output)
    path.unlink()
