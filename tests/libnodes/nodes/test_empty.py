"""Each fast expansion, with each of its open sizes 0 in turn."""

import re

import numpy as np
import pytest

import shoal
from libnodes import Attention, Conv, Gemm, LayerNorm, Pool
from tests.libnodes import references
from tests.models import assert_close, parse, randoms

#: The inputs' shapes. A letter is an open size.
SHAPES = {
    **{"a": "bmk", "c": "bkn", "bias": "n", "rows": ("b", "m", 8)},
    **{"image": "bkmn", "filters": ("e", "k", 2, 2), "shift": "e", "planes": ("b", 8, "m", "n"), "line": ("b", "k", 4)},
    **{"q": ("b", "h", "m", "k"), "keys": ("b", 1, "n", "k"), "v": ("b", 1, "n", "e"), "mask": "mn"},
    **{"q8": ("b", "h", "m", 8), "keys8": ("b", 1, "n", 8)},
}
NODES = """
    p = MatMul(a, c)  product = Add(p, bias)  dense = MatMul(rows, matrix)  normal = LayerNormalization(rows, scale)
    conv = Conv <pads = [1, 1, 1, 1]> (image, filters, shift)  fixed = Conv <pads = [1, 1, 1, 1]> (planes, kernel)
    largest = MaxPool <kernel_shape = [2]> (line)  mean = AveragePool <kernel_shape = [2]> (line)
    attended = Attention <scale = 0.5> (q, keys, v, mask)
    causal = Attention <scale = 0.5, is_causal = 1> (q8, keys8, keys8)
"""
WEIGHTS = {"matrix": (8, 16), "scale": (8,), "kernel": (16, 8, 2, 2)}


def attention(q, k, v, mask):
    weights = np.exp(q @ k.swapaxes(2, 3) / 2 + mask)
    return weights / weights.sum(3, keepdims=True) @ v


def expected(x):
    window, centered = (
        {"strides": [1, 1], "dilations": [1, 1], "pads": [1] * 4},
        x["rows"] - x["rows"].mean(2)[..., None],
    )
    pairs = np.stack([x["line"][..., 1:], x["line"][..., :-1]])
    return {
        "product": x["a"] @ x["c"] + x["bias"],
        "dense": x["rows"] @ x["matrix"],
        "normal": centered / np.sqrt((centered**2).mean(2)[..., None] + 1e-5) * x["scale"],
        "conv": references.conv(x["image"], x["filters"], **window) + x["shift"][:, None, None],
        "fixed": references.conv(x["planes"], x["kernel"], **window),
        "largest": pairs.max(0),
        "mean": pairs.mean(0),
        "attended": attention(x["q"], x["keys"], x["v"], x["mask"]),
        "causal": attention(x["q8"], x["keys8"], x["keys8"], np.where(np.tri(*x["mask"].shape), 0, -np.inf)),
    }


def on_gpu(*values):
    return pytest.param("cuda", *values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("device", "dtype", "chosen"),
    [
        ("cpu", "float32", {Gemm: "oneDNN", Conv: "oneDNN", Pool: "oneDNN", Attention: "rows", LayerNorm: "rows"}),
        ("cpu", "float32", {Gemm: "tiled", Conv: "tiled", Pool: "tiled"}),
        on_gpu("float32", {Gemm: "cuBLASLt", Conv: "cuDNN", Pool: "cuDNN", LayerNorm: "fused"}),
        on_gpu("float16", {Gemm: "tuned", Conv: "tuned", Attention: "fused"}),
    ],
)
def test_any_size_may_be_zero(device, dtype, chosen, monkeypatch):
    for kind, expansion in chosen.items():
        monkeypatch.setattr(kind, "default_implementation", expansion)
    weights, element = randoms(0, dtype, **WEIGHTS), dtype.removesuffix("32")
    inputs = ", ".join(f"{element}[{', '.join(map(str, shape))}] {name}" for name, shape in SHAPES.items())
    outputs = ", ".join(f"{element}[] {name}" for name in re.findall(r"(\w+) = [A-Z]", NODES) if name != "p")
    with shoal.compile(parse(f"({inputs}) => ({outputs}) {{ {NODES} }}", 23, **weights), devices=device) as program:
        used = {(type(node), getattr(node, "implementation", None)) for node, _ in program.sdfg.all_nodes_recursive()}
        assert used >= set(chosen.items())
        for empty in ["", *"bhmnke"]:
            sizes = {letter: 0 if letter == empty else size for letter, size in zip("bhmnke", range(2, 8), strict=True)}
            given = randoms(1, dtype, **{name: [sizes.get(n, n) for n in shape] for name, shape in SHAPES.items()})
            results = program.run(given)
            for name, value in expected({n: x.astype(float) for n, x in (given | weights).items()}).items():
                assert_close(results[name], value, 1e-5 if dtype == "float32" else 2e-3, f"{name} with {empty} = 0")


@pytest.mark.parametrize("depth", ["0", "d"])
def test_attention_with_heads_of_no_size_needs_no_scale(depth):
    graph = f"(float[1, 1, 2, {depth}] q, float[1, 1, 2, 1] v) => (float[1, 1, 2, 1] y) {{ y = Attention(q, q, v) }}"
    with shoal.compile(parse(graph, 23), devices="cpu") as program:
        y = program.run({"q": np.zeros((1, 1, 2, 0), np.float32), "v": [[[[1.0], [3.0]]]]})["y"]
    assert y.ravel().tolist() == [2, 2]
