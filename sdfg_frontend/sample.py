"""Built-in models: a small residual network for trying Shoal, and two that measure a device's peaks."""

import numpy as np
import onnx
import onnx.parser

#: Each convolution's input channels, output channels and kernel size. Each is followed by a batch normalization.
LAYERS = {
    "stem": (3, 16, 3),
    "a1": (16, 16, 3),
    "a2": (16, 16, 3),
    "b1": (16, 32, 3),
    "b2": (32, 32, 3),
    "skip": (16, 32, 1),
}
CLASSES = 10


def _layer(name: str, source: str, stride: int = 1) -> str:
    pads = [LAYERS[name][2] // 2] * 4
    return f"""
        {name}_conv = Conv <pads = {pads}, strides = [{stride}, {stride}]> ({source}, {name}_weight)
        {name} = BatchNormalization({name}_conv, {name}_scale, {name}_bias, {name}_mean, {name}_variance)"""


_TEXT = f"""
    <ir_version: 9, opset_import: ["" : 19]>
    residual_network (float[batch, 3, 32, 32] images) => (float[batch, {CLASSES}] logits) {{
        {_layer("stem", "images")}
        stem_active = Relu(stem)
        pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (stem_active)
        {_layer("a1", "pooled")}
        a1_active = Relu(a1)
        {_layer("a2", "a1_active")}
        a_sum = Add(a2, pooled)
        a = Relu(a_sum)
        {_layer("b1", "a", stride=2)}
        b1_active = Relu(b1)
        {_layer("b2", "b1_active")}
        {_layer("skip", "a", stride=2)}
        b_sum = Add(b2, skip)
        b = Relu(b_sum)
        average = GlobalAveragePool(b)
        features = Flatten(average)
        logits = Gemm <transB = 1> (features, head_weight, head_bias)
    }}"""


def residual_network(seed: int = 0) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The network, which maps ``images`` (batch, 3, 32, 32) to ``logits``, and its weights by name."""
    rng = np.random.default_rng(seed)
    weights = {"head_weight": rng.normal(0, 0.2, (CLASSES, 32)), "head_bias": rng.normal(0, 0.1, CLASSES)}
    for name, (channels, filters, size) in LAYERS.items():
        weights[f"{name}_weight"] = rng.normal(
            0, np.sqrt(2 / (channels * size * size)), (filters, channels, size, size)
        )
        weights |= {f"{name}_{part}": rng.uniform(0.5, 1.5, filters) for part in ("scale", "variance")}
        weights |= {f"{name}_{part}": rng.normal(0, 0.1, filters) for part in ("bias", "mean")}
    weights = {name: value.astype(np.float32) for name, value in weights.items()}
    model = onnx.parser.parse_model(_TEXT)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    return model, weights


def _parsed(graph: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19]> {graph}')


def product(width: int) -> tuple[onnx.ModelProto, int]:
    """A chain of products of square matrices, and its floating-point operations."""
    square = f"float[{width}, {width}]"
    body = "a = MatMul(x, w) b = MatMul(a, w) c = MatMul(b, w) y = MatMul(c, w)"
    return _parsed(f"product ({square} x, {square} w) => ({square} y) {{ {body} }}"), 4 * 2 * width**3


def copy(count: int) -> tuple[onnx.ModelProto, int]:
    """A pass over ``count`` floats, and the bytes that it reads and writes."""
    return _parsed(f"copy (float[{count}] x) => (float[{count}] y) {{ y = Neg(x) }}"), 2 * 4 * count
