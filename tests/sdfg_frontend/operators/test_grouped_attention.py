"""The forms of GroupQueryAttention that onnxruntime-genai's builder writes for windows and for norms."""

import numpy as np
import pytest
from onnx import helper

import shoal
from sdfg_frontend import import_onnx
from tests.models import assert_close, parse
from tests.sdfg_frontend.cases import check, normal, oracle
from tests.sdfg_frontend.operators.test_microsoft import grouped, needs

TABLES = normal(40, 8), normal(40, 8, seed=1)
WINDOW = 4
DECODER = """(float[b, s, 128] x, float[b, 2, past, 16] past_k, float[b, 2, past, 16] past_v, int32[b] lasts,
    float[b, 1, s, total] bias) => (y, present_k, present_v) {{
    one = Constant<value_int = 3>()  shape = Shape(bias)  length = Gather(shape, one)  longest = Cast<to = 6>(length)
    y, present_k, present_v = com.microsoft.GroupQueryAttention
        <num_heads = 4, kv_num_heads = 2, do_rotary = 1, local_window_size = {WINDOW} {more}>
        (x, , , past_k, past_v, lasts, longest, cosines, sines, , bias, sinks)
}}"""
COUNTS = [3, 1, 1, 1, 2, 1, 9, 1, 1, 1, 3]


def decoder(is_windowed):
    text = DECODER.format(WINDOW=WINDOW, more=", sliding_window_cache = 1" * is_windowed)
    model = parse(text, cosines=TABLES[0], sines=TABLES[1], sinks=normal(4))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def steps(model=None, room=0):
    """Each step's inputs, with what ONNX Runtime gives: the result, the keys and the values."""
    model, past = model or decoder(False), [np.zeros((1, 2, room, 16), np.float32)] * 2
    for count, total in zip(COUNTS, np.cumsum(COUNTS), strict=True):
        feed = {
            "x": normal(1, count, 128, seed=total),
            "lasts": np.int32([total - 1]),
            "bias": normal(1, 1, count, total),
        }
        y, *past = oracle(model, feed | dict(zip(("past_k", "past_v"), past, strict=True)))
        yield feed, total, y, past


def kept(total, room):
    """How many rows of a windowed cache have a meaning."""
    run = room - WINDOW + 1
    return total if total <= room else total - run * -((room - total) // run)


@pytest.mark.parametrize("room", [WINDOW, WINDOW + 2])
def test_a_windowed_cache_keeps_its_size_and_the_latest_keys(room, device):
    state = dict.fromkeys(("past_k", "past_v"), np.zeros((1, 2, room, 16), np.float32))
    with shoal.compile(decoder(True), devices=device) as program:
        for feed, total, y, whole in steps():
            found = program.run(feed | state)
            assert_close(found["y"], y)
            state = {f"past_{name}": found[f"present_{name}"] for name in "kv"}
            for ours, theirs in zip(state.values(), whole, strict=True):
                assert ours.shape[2] == room
                assert_close(ours[:, :, : kept(total, room)], theirs[:, :, -kept(total, room) :])
        with pytest.raises(shoal.Error, match="room for its window of 4, unless `carry`"):
            program.run(feed | {name: x[:, :, : WINDOW - 1] for name, x in state.items()})


@needs("GroupQueryAttention", "sliding_window_cache")
def test_onnx_runtime_keeps_the_same_rows():
    for (_, total, _, whole), (*_, windowed) in zip(steps(), steps(decoder(True), room := WINDOW + 2), strict=True):
        assert_close(windowed[0][:, :, : kept(total, room)], whole[0][:, :, -kept(total, room) :])


@needs("GroupQueryAttention", "sliding_window_cache")
def test_each_sequence_of_a_batch_drops_its_own_rows(device):
    window = {"local_window_size": WINDOW, "sliding_window_cache": 1, "do_rotary": 1}
    check(
        [grouped(1, WINDOW, [9, 3, 5], 10, *TABLES, **window), grouped(7, WINDOW, [6, 6], 7, *TABLES, **window)], device
    )


def test_a_session_starts_empty_and_keeps_all_keys(device):
    with shoal.compile(decoder(True), devices=device, carry=True) as program, program.session() as session:
        for feed, total, y, _ in steps():
            assert_close(session.run(feed)["y"], y)
            assert session.length == total


def test_norms_come_before_the_rotation(device):
    cases, weights = [], (normal(16), normal(16, seed=1))
    for attributes, epsilons in ({}, (1e-6, 1e-6)), ({"qk_norm_epsilon": 0.5, "k_norm_epsilon": 2.0}, (0.5, 2)):
        plain = grouped(2, 3, [4], 5, *TABLES, do_rotary=1)
        for name, weight, epsilon in zip(("x0", "x1"), weights, epsilons, strict=True):
            heads = plain.feed[name].reshape(1, 2, -1, 16)
            plain.feed[name] = (heads / np.sqrt((heads**2).mean(3, keepdims=True) + epsilon) * weight).reshape(1, 2, -1)
        case = grouped(2, 3, [4], 5, *TABLES, *[None] * 5, *weights, do_rotary=1, **attributes)
        cases.append(case.gives(*oracle(plain.model, plain.feed)))
    check(cases, device)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (grouped(1, 5, [5], 6, *[None] * 5, normal(1), normal(1)), "a quantized cache"),
        (grouped(1, 5, [5], 6, *[None] * 7, normal(16)), "both queries and keys"),
        (grouped(1, 5, [5], 6, causal=0, local_window_size=2), "only causal attention"),
        (grouped(1, 5, [5], 6, sliding_window_cache=1), "room for its window"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_forms_are_refused_by_name(case, message):
    with pytest.raises(shoal.Error, match=message):
        import_onnx(case.model)
