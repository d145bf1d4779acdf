"""The example's loop, on a small decoder in the form that onnxruntime-genai's builder writes."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import shoal
from tests.models import parse, randoms
from tests.ranks import on
from tests.sdfg_frontend.cases import oracle

EXAMPLE = Path(__file__).parents[2] / "examples" / "generate_text.py"
GRAPH = """(int64[b, s] input_ids, int64[b, total] attention_mask, float[b, 2, t, 16] past_k, float[b, 2, t, 16] past_v)
    => (float[b, s, 50] logits, float[b, 2, total, 16] present_k, float[b, 2, total, 16] present_v) {
    one = Constant<value_int = 1>()
    axes = Constant<value_ints = [1]>()
    lengths = ReduceSum(attention_mask, axes)
    last = Sub(lengths, one)
    lasts = Cast<to = 6>(last)
    shape = Shape(attention_mask)
    length = Gather(shape, one)
    longest = Cast<to = 6>(length)
    x = Gather(table, input_ids)
    packed = MatMul(x, w)
    y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, do_rotary = 1>(
        packed, , , past_k, past_v, lasts, longest, cosines, sines)
    logits = MatMul(y, head)
}"""


@pytest.mark.slow
@pytest.mark.parametrize("devices", on("cpu", "cpu cpu", "cuda", "cuda cuda"))
def test_it_picks_the_tokens_that_onnx_runtime_does_from_the_whole_text(devices):
    weights = randoms(0, table=(50, 8), w=(8, 128), head=(64, 50), cosines=(30, 8), sines=(30, 8))
    (model := parse(GRAPH, **weights)).opset_import.append(helper.make_opsetid("com.microsoft", 1))
    with shoal.compile(model, devices=devices, parallel="tensor" if devices[1:] else "auto", carry=True) as program:
        text = [3, 1, 4, *runpy.run_path(str(EXAMPLE))["generate"](program, [3, 1, 4], 12)]
    feed = dict.fromkeys(("past_k", "past_v"), np.zeros((1, 2, 0, 16), np.float32))
    logits = oracle(model, feed | {"input_ids": np.array([text]), "attention_mask": np.ones((1, 15), np.int64)})[0]
    assert logits[0, 2:-1].argmax(-1).tolist() == text[3:] and len(set(text)) > 5
