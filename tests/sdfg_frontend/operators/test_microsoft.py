"""The operators of the domain com.microsoft, against ONNX Runtime."""

import functools
import itertools
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import shoal
from sdfg_frontend import import_onnx
from sdfg_frontend.importing import registry
from tests.sdfg_frontend.batches import Batch
from tests.sdfg_frontend.cases import Constant, assert_same, check, node, normal, oracle

op = functools.partial(node, domain="com.microsoft")


def needs(op_type, attribute):
    """Skips a test if ONNX Runtime is too old to be its oracle."""
    schemas = (schema for schema in get_all_operator_schema() if schema.domain == "com.microsoft")
    is_known = any(schema.name == op_type and attribute in schema.attributes for schema in schemas)
    return pytest.mark.skipif(not is_known, reason=f"needs an ONNX Runtime whose {op_type} has {attribute}")


def integers(*shape, dtype=np.uint8, seed=0, below=None):
    low, high = (0, below) if below else (np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def only(case, *kept):
    """``case`` without its other outputs."""
    graph = case.model.graph
    for n in reversed([n for n in range(len(graph.output)) if n not in kept]):
        graph.node[0].output[n] = ""
        del graph.output[n]
    return case


def fused():
    x, v, w = normal(2, 3, 8), normal(8, seed=1), normal(8, seed=2)
    yield from (op("Gelu", x), op("BiasGelu", x, v), op("FastGelu", x), op("FastGelu", x, v), op("QuickGelu", x))
    yield node("SimplifiedLayerNormalization", x, v, epsilon=0.1, is_open=True)
    yield only(op("SkipLayerNormalization", x, normal(3, 8), v, w, -v, outputs=4), 0, 3)
    yield only(op("SkipSimplifiedLayerNormalization", x, x * x, v, w, outputs=4, epsilon=0.1, is_open=True), 0, 3)
    ids, mask = integers(2, 3, dtype=np.int32, below=5), np.int32([[1, 1, 0], [1, 0, 0]])
    yield op("EmbedLayerNormalization", ids, ids % 2, normal(5, 8), normal(4, 8), normal(2, 8), v, w, mask, outputs=3)
    yield op("EmbedLayerNormalization", ids, None, normal(5, 8), normal(6, 8), None, v, w, None, ids[:1], outputs=2)
    yield op("FusedMatMul", x, normal(2, 5, 8), transB=1, alpha=0.5)
    yield op("FusedMatMul", normal(4, 2, 3, 5), normal(4, 2, 3, 6), transA=1, transBatchA=1, transBatchB=1)
    yield op("TransposeMatMul", x, normal(3, 4), transA=1)
    tables = integers(5, 8), integers(4, 8), integers(2, 8), integers(8), integers(8, seed=1)
    steps, zeros = np.float32([1, 2, 3, 4, 5]) / 100, np.uint8([128, 100, 7, 0, 130])
    yield op("QEmbedLayerNormalization", ids, ids % 2, *tables, mask, *steps, *zeros, outputs=2)
    image, filters = normal(1, 2, 5, 5), Constant(normal(3, 2, 3, 3))
    yield op("FusedConv", image, filters, normal(3), normal(1, 3, 3, 3), activation="Relu")
    for name, parameters in {"Clip": [-1.0, 2.0], "LeakyRelu": [0.3], "HardSigmoid": [0.1, 0.6]}.items():
        yield op("FusedConv", image, filters, activation=name, activation_params=parameters, pads=[1, 0, 1, 0])
    yield op("FusedGemm", x[0], normal(4, 8), normal(4), transB=1, activation="LeakyRelu", activation_alpha=0.2)
    yield op("FusedGemm", x[0], normal(8, 4), activation="Tanh", alpha=0.3)


def attentions():
    x, w, b = normal(2, 3, 8), Constant(normal(8, 24) / 3), Constant(normal(24))
    flags = np.int32([[1, 1, 0], [0, 1, 1]])
    for mask in (
        None,
        flags,
        np.int32([3, 2]),
        np.int32([3, 2, 1, 0]),
        integers(2, 3, 3, dtype=np.int32, below=2) | np.eye(3, dtype=np.int32),
    ):
        yield op("Attention", x, w, b, mask, num_heads=2)
    yield op("Attention", x, w, b, None, normal(2, 2, 2, 4, 4), num_heads=2, unidirectional=1, outputs=2)
    yield op("Attention", x, w, b, flags, None, normal(1, 2, 3, 3), num_heads=2, qkv_hidden_sizes=[6, 6, 12], scale=0.3)
    scales = np.float32(0.02), np.float32(0.003)
    yield op(
        "QAttention", integers(2, 3, 8), integers(8, 24), b, *scales, flags, np.uint8(120), np.uint8(131), num_heads=2
    )

    k, v, past = normal(2, 5, 8), normal(2, 5, 8, seed=1), normal(2, 2, 4, 4)
    yield op("MultiHeadAttention", x, k, v, b, np.int32([5, 2]), num_heads=2, is_open=True)
    yield op("MultiHeadAttention", x, past, -past, None, None, normal(2, 1, 3, 4), num_heads=2)
    yield op(
        "MultiHeadAttention", x, -x, x * x, None, None, None, past, -past, num_heads=2, unidirectional=1, outputs=3
    )
    yield op("MultiHeadAttention", x, -x, x * x, num_heads=2, unidirectional=1)

    cos, sin, places = normal(9, 2), normal(9, 2, seed=1), integers(2, 3, dtype=np.int64, below=9)
    yield op("RotaryEmbedding", x, places, cos, sin)
    yield op("RotaryEmbedding", x, np.int64([4]), cos, sin, interleaved=1)
    yield op("RotaryEmbedding", normal(2, 2, 3, 8), places, cos, sin, num_heads=2, rotary_embedding_dim=4)


def grouped(count, held, lasts, total, *more, is_packed=False, **attributes):
    batch = len(lasts)
    q, k, v = (normal(batch, count, heads * 16, seed=seed) for seed, heads in enumerate((4, 2, 2)))
    new = (np.concatenate([q, k, v], 2), None, None) if is_packed else (q, k, v)
    past = [None if held is None else normal(batch, 2, held, 16, seed=seed) for seed in (0, 1)]
    lengths = np.int32(lasts), Constant(total, np.int32)
    return op("GroupQueryAttention", *new, *past, *lengths, *more, num_heads=4, kv_num_heads=2, outputs=3, **attributes)


def groups():
    tables = normal(12, 8), normal(12, 8, seed=1)
    yield grouped(4, None, [3, 3], 4)
    yield grouped(4, 0, [3], 4, *tables, do_rotary=1, is_packed=True)
    yield grouped(1, 5, [5, 2], 6, *tables, do_rotary=1, rotary_interleaved=1)
    yield grouped(3, 5, [7], 8, *tables, do_rotary=1, local_window_size=3)
    yield grouped(1, 10, [4, 6], 7, scale=0.1, softcap=1.5)
    yield grouped(37, 0, [36], 37, softcap=0.7, local_window_size=20)
    yield grouped(1, 5, [5, 5], 6, *tables, np.int64([[9], [2]]), normal(2, 1, 1, 6), do_rotary=1)
    yield grouped(2, 3, [4], 5, None, None, None, None, normal(4))
    yield grouped(2, 3, [4], 5, smooth_softmax=1)


def recent():
    x, w = normal(2, 5, 3), normal(5, 1, 4)
    yield op("CausalConvWithState", x, w, outputs=2)
    yield op("CausalConvWithState", x, Constant(w), normal(5), normal(2, 5, 3, seed=1), activation="silu", outputs=2)
    yield op("CausalConvWithState", x[..., :1], w[..., :3], None, normal(2, 5, 4), dilation=2, outputs=2)
    yield grouped(3, 2, [4], 5, causal=0)


def blocks():
    for bits, zeros in itertools.product((2, 4, 8), ("none", "packed", "real")):
        offsets = {"none": None, "packed": integers(5 * -(-3 * bits // 8)), "real": normal(15)}[zeros]
        operands = [x if x is None else Constant(x) for x in (integers(5, 3, 2 * bits), normal(15), offsets)]
        if bits == 4 or zeros != "real":
            yield op("MatMulNBits", normal(2, 3, 40), *operands, None, normal(5), K=40, N=5, block_size=16, bits=bits)
    order = Constant(integers(32, dtype=np.int32, below=2))
    yield op("MatMulNBits", normal(3, 32), integers(5, 2, 8), normal(5, 2), None, order, K=32, N=5, block_size=16)
    for kind in (0, 1):
        yield op("MatMulBnb4", normal(3, 23), integers(58), normal(8), K=23, N=5, block_size=16, quant_type=kind)
    rows = np.int64([[0, -1], [3, 3]])
    yield op("GatherBlockQuantized", integers(6, 24), rows, normal(6, 3), block_size=16)
    yield op("GatherBlockQuantized", integers(6, 24), rows, normal(6, 3), integers(6, 2), block_size=16)
    yield op("GatherBlockQuantized", integers(6, 32), rows, normal(6, 2), integers(6, 2), block_size=16, bits=8)


def experts():
    x, scores, down = normal(2, 3, 8), normal(6, 4), normal(4, 8, 6)
    for kind, normalizes in zip(("relu", "gelu", "silu", "identity"), itertools.cycle((0, 1)), strict=False):
        weights = normal(4, 6, 8), normal(4, 6), down, normal(4, 8)
        yield op("MoE", x, scores, *weights, k=2, activation_type=kind, normalize_routing_weights=normalizes)
    swiglu = {"swiglu_fusion": 1, "swiglu_limit": 2.0, "activation_alpha": 1.7, "activation_beta": 1.0}
    yield op("MoE", x, scores, normal(4, 12, 8), None, down, k=3, activation_type="swiglu", **swiglu)


def quantized():
    for dtype in (np.uint8, np.int8):
        first, second, result = ((np.float32(s), dtype(z)) for s, z in ((0.031, 90), (0.017, 7), (0.043, 100)))
        a, b, fine = integers(2, 3, 4, 5, dtype=dtype), integers(3, 1, 5, dtype=dtype), (np.float32(1 / 256), dtype(0))
        yield from (op(name, a, *first, b, *second, *result) for name in ("QLinearAdd", "QLinearMul"))
        yield op("QLinearSigmoid", a, *first, *fine)
        yield op("QLinearLeakyRelu", a, *first, *result, alpha=0.2)
        yield op("QLinearSoftmax", a, *first, *fine, axis=1)
        yield op("QLinearGlobalAveragePool", a, *first, *result, channels_last=int(dtype == np.int8))
        yield op("QLinearAveragePool", a, *first, *result, kernel_shape=[2, 3], pads=[1, 0, 0, 1])
        yield op("QLinearConcat", *result, a, *first, a[:1], *second, axis=0)
        yield op("QLinearWhere", a > 60, a, *first, b, *second, *result)
        yield op("DequantizeLinear", a, *first)
        yield op("QuantizeLinear", normal(3, 4), *first)
    a, b, steps, zeros = integers(3, 8), integers(8, 4, dtype=np.int8) // 2, abs(normal(4)) / 50, np.int8([0, 1, -2, 3])
    own, bias = (np.float32(0.03), np.uint8(99)), integers(4, dtype=np.int32, below=999)
    yield op("QGemm", a, *own, b, steps, zeros, bias, np.float32(0.2), np.uint8(120))
    yield op("QGemm", a.T, *own, b.T, np.float32(0.1), np.int8(0), transA=1, transB=1, alpha=0.5)
    yield op("MatMulIntegerToFloat", a, b, own[0], steps, own[1], zeros, normal(4))
    yield op("DynamicQuantizeMatMul", normal(2, 3, 8), b, steps, zeros, normal(4))


def with_opset_attribute(case):
    """QLinearSoftmax has an attribute called `opset`, which `node` takes for the model's."""
    if case.model.graph.node[0].op_type == "QLinearSoftmax":
        case.model.graph.node[0].attribute.append(helper.make_attribute("opset", 13))
    return case


FAMILIES = (fused, attentions, groups, blocks, experts)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_they_agree_with_onnx_runtime(family, device):
    check(family(), device)


@needs("CausalConvWithState", "dilation")
@needs("GroupQueryAttention", "causal")
def test_recent_ones_agree_with_onnx_runtime(device):
    check(recent(), device)


@pytest.mark.slow
def test_quantized_results_are_within_one_step_and_mostly_equal(device):
    cases = list(map(with_opset_attribute, quantized()))
    results = Batch([case.model for case in cases], device).run([case.feed for case in cases])
    for case, outputs in zip(cases, results, strict=True):
        (found,), (expected,), name = outputs.values(), oracle(case.model, case.feed), case.model.graph.name
        if found.dtype.kind == "f":
            assert_same(found, expected, what=name)
        else:
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
            assert abs(found.astype(int) - expected).max() <= 1 and (found != expected).mean() < 0.05, name


def test_each_is_tested_and_named_in_the_manual():
    lowered = {name for domain, name in registry.LOWERINGS if domain == "com.microsoft"}
    cases = itertools.chain(*(family() for family in (*FAMILIES, recent, quantized)))
    assert lowered <= {case.model.graph.node[0].op_type for case in cases}
    page = (Path(__file__).parents[3] / "docs" / "operators.md").read_text()
    assert lowered <= set(
        re.findall(r"`(\w+)`", page.partition("## ONNX Runtime's operators")[2].partition("\n## ")[0])
    )


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_weights_of_four_bits(dtype, device):
    table, zeros = (Constant(integers(*shape, below=16).astype(dtype)) for shape in ((17, 33), (17, 3)))
    gathered = op("GatherBlockQuantized", table, np.int32([16, 2]), normal(17, 3), None, block_size=16)
    for case in (gathered, node("DequantizeLinear", table, normal(17, 3), zeros, block_size=16)):
        with shoal.compile(case.model.SerializeToString(), devices=device) as program:
            assert_same(program.run(case.feed)["y0"], oracle(case.model, case.feed)[0])
    with pytest.raises(shoal.Error, match=r"has the type u?int4"):
        import_onnx(node("QuantizeLinear", normal(17, 33), normal(17, 3), zeros, block_size=16).model)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (op("BiasGelu", normal(3), normal(3, dtype=np.float64)), "floats of one type, not float32 and float64"),
        (op("SkipLayerNormalization", normal(3), None, normal(3)), "lacks its skip"),
        (op("SkipLayerNormalization", normal(3), normal(3), normal(3), outputs=2), "its mean"),
        (op("FusedGemm", normal(2, 2), normal(2, 2), activation="Abs"), "its activation 'Abs'"),
        (op("MatMulNBits", normal(3, 32), integers(5, 2, 7), normal(10), K=32, N=5, block_size=16), "does not fit"),
        (
            op(
                "MatMulNBits", normal(3, 16), integers(5, 1, 8), normal(5), K=16, N=5, block_size=16, weight_prepacked=1
            ),
            "prepacking",
        ),
        (op("CausalConvWithState", normal(1, 2, 3), normal(2, 1, 2), state_window=2), "no window of states"),
        (grouped(1, 5, [5], 6, k_quant_type="PER_TENSOR"), "k_quant_type"),
        (grouped(1, 5, [5], 6, do_rotary=1), "needs tables"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_forms_are_refused_by_name(case, message):
    with pytest.raises(shoal.Error, match=message):
        import_onnx(case.model)


def test_a_length_beyond_the_cache_is_an_error(device):
    case = grouped(1, 5, [5, 2], 6)
    with (
        shoal.compile(case.model, devices=device) as program,
        pytest.raises(shoal.Error, match="does not fit its past"),
    ):
        program.run(case.feed | {"x5": np.int32([5, 6])})
