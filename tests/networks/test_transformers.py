"""Public transformers against ONNX Runtime, to 1e-4 of the largest output. Each is built once for all its sizes."""

from collections import Counter

import numpy as np
import onnx
import pytest

import shoal
from libnodes import Attention, LayerNorm
from libnodes.nodes.contraction import Contraction
from sdfg_frontend import import_onnx
from tests.models import assert_close, onnx_runtime, passes_for, randoms
from transforms import ExpandStages

pytestmark = pytest.mark.models

EXPORTERS = pytest.mark.parametrize("exporter", ["script", "dynamo"])
SIZES = [(1, 1), (2, 9), (3, 40)]


@pytest.fixture(scope="module")
def exports():
    """Imported late, so that the other tests need no torch."""
    from tests.networks import exports

    return exports


def download(repository, name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, name)


def text(batch, length):
    """Token ids, and a mask that pads each row a little more."""
    ids = np.random.default_rng(length).integers(5, 20_000, (batch, length))
    return {
        "input_ids": ids,
        "attention_mask": (np.arange(length) < length - 3 * np.arange(batch)[:, None]).astype(int),
    }


def compare(path, feeds, device):
    import_onnx(path)  # which fails if the model needs a build for each value or size
    with shoal.compile(path, devices=device) as program:
        for feed in feeds:
            found = program.run(feed)
            for name, expected in onnx_runtime(path, feed).items():
                assert_close(found[name], expected, 1e-4, name)


def fused(path):
    """How many attentions and norms the default passes find, and the activations that they put into products."""
    model = import_onnx(path)
    for step in passes_for(model):
        if isinstance(step, ExpandStages):
            break
        step.apply_pass(model.sdfg, {})
    nodes = [node for node, _ in model.sdfg.all_nodes_recursive()]
    activations = Counter(n.activation for n in nodes if isinstance(n, Contraction) and n.activation != "none")
    return *(sum(isinstance(node, kind) for node in nodes) for kind in (Attention, LayerNorm)), activations


def test_minilm(device):
    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert fused(path) == (6, 13, {"gelu": 6})
    compare(path, [text(*size) | {"token_type_ids": np.ones(size, int)} for size in SIZES], device)


@EXPORTERS
def test_bert(exports, exporter, device):
    path = exports.encoder("google-bert/bert-base-uncased", exporter)
    assert fused(path) == (12, 25, {"gelu": 12})
    compare(path, [text(*size) for size in SIZES], device)


@EXPORTERS
def test_vit(exports, exporter, device):
    path = exports.vision("google/vit-base-patch16-224", exporter)
    assert fused(path) == (12, 25, {"gelu": 12})
    compare(path, [randoms(batch, pixel_values=(batch, 3, 224, 224)) for batch in (1, 3)], device)


@EXPORTERS
def test_distilgpt2(exports, exporter, device):
    path = exports.decoder("distilbert/distilgpt2", exporter)
    assert fused(path) == (6, 13, {"gelu_tanh": 6})
    compare(path, [text(*size) for size in SIZES], device)


def generate(path, devices, count, parallel="auto", **others):
    """Each side feeds its own cache back, so errors may add up."""
    import onnxruntime

    oracle = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    ports = import_onnx(path).inputs
    names, (first, *present) = [n for n in ports if n.startswith("past")], [port.name for port in oracle.get_outputs()]
    _, heads, _, depth = ports[names[0]].shape
    theirs, ids = [np.zeros((2, heads, 0, depth), np.float32)] * len(names), text(2, 5)["input_ids"]
    options = {"devices": devices, "parallel": parallel, "carry": dict(zip(present, names, strict=True))}
    with shoal.compile(path, **options) as program, program.session() as session:
        for step in range(count):
            feed = {"input_ids": ids} | (others or {"attention_mask": np.ones((2, 5 + step), int)})
            logits = session.run(feed)[first]
            expected, *theirs = oracle.run(None, feed | dict(zip(names, theirs, strict=True)))
            assert_close(logits, expected, 1e-4, f"step {step}")
            ids = logits[:, -1:].argmax(-1)
            assert ids.tolist() == expected[:, -1:].argmax(-1).tolist()


@EXPORTERS
def test_distilgpt2_generates_with_a_cache(exports, exporter, device):
    generate(exports.cached_decoder("distilbert/distilgpt2", exporter), device, 20)


def test_smollm2_generates_with_a_cache(exports, device):
    """Rotary positions, RMS norms, and fewer heads of keys than of queries."""
    generate(exports.cached_decoder("HuggingFaceTB/SmolLM2-135M-Instruct", "script"), device, 5)


def test_whisper_generates_with_a_sharded_cache(exports, device):
    path = exports.whisper_decoder("openai/whisper-tiny", "script")
    generate(path, [device] * 3, 64, "tensor", **randoms(0, audio=(2, 30, 384)))


def test_minilm_with_4_bit_weights(device, tmp_path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    (quantizer := MatMulNBitsQuantizer(onnx.load(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")))).process()
    assert sum(node.op_type == "MatMulNBits" for node in quantizer.model.model.graph.node) == 36
    onnx.save(quantizer.model.model, path := tmp_path / "model.onnx")
    compare(path, [text(*size) | {"token_type_ids": np.ones(size, int)} for size in SIZES], device)


def test_t5(exports, device):
    path = exports.translator("google-t5/t5-small", "script")
    assert fused(path) == (18, 32, {"relu": 12})
    compare(path, [text(*size) | {"decoder_ids": text(size[0], 4)["input_ids"]} for size in SIZES], device)


def test_distilbert_without_fused_attention(exports, device):
    path = exports.encoder("distilbert/distilbert-base-uncased", "script", attn_implementation="eager")
    assert fused(path) == (6, 13, {"gelu": 6})
    compare(path, [text(*size) for size in SIZES], device)


def test_dinov2_at_any_image_size(exports, device):
    path = exports.vision("facebook/dinov2-small", "script", is_any_size=True)
    compare(path, [randoms(0, pixel_values=shape) for shape in ((1, 3, 224, 224), (2, 3, 140, 196))], device)


def test_wav2vec2_at_any_length(exports, device):
    path = exports.recognizer("facebook/wav2vec2-base-960h", "script")
    compare(path, [randoms(0, audio=shape) for shape in ((1, 16000), (2, 5001))], device)
