"""The fused gradient of attention, against the closed form in NumPy."""

import numpy as np
import pytest
from onnx import helper

import shoal
from libnodes.nodes.attention_gradient import ARCHITECTURES, AttentionGradient
from shoal import _devices
from tests.libnodes.cases import TOLERANCES, Cases
from tests.models import assert_close
from transforms.training import step


def gradients(q, k, v, dy, mask):
    """A query that sees no key gives zeros."""
    groups, scale = k.shape[1], q.shape[3] ** -0.5
    k, v = (np.repeat(x, q.shape[1] // groups, 1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * scale + mask
    powers = np.exp(scores - np.maximum(scores.max(3, keepdims=True), -1e300))
    weights = powers / np.maximum(powers.sum(3, keepdims=True), 1)
    d_weights = dy @ v.swapaxes(2, 3)
    d_products = weights * (d_weights - (weights * d_weights).sum(3, keepdims=True)) * scale
    by_head = d_products.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ dy
    return d_products @ k, *(x.reshape(len(x), groups, -1, *x.shape[2:]).sum(2) for x in by_head)


def draw(cases, queries, keys, depth):
    """Adds a case. Gives its queries, keys and values, their gradients, and the name of its share of the loss."""
    batch, groups, share = cases.integers(1, 2, 3)
    q = cases.random([batch, groups * share, queries, depth], True)
    k, v = (cases.random([batch, groups, keys, depth], True) for _ in range(2))
    dy, inputs, mask, is_causal = cases.random(q[1].shape), [q, k, v], np.zeros((queries, keys)), cases.pick(0, 0, 1)
    if cases.pick(False, True):
        mask = cases.rng.standard_normal([*(cases.pick(1, n) for n in q[1].shape[:3]), keys])
        mask[..., 1:][cases.rng.random(mask[..., 1:].shape) < 0.3] = cases.pick(-np.inf, np.finfo(np.float32).min)
        mask[:, :, 1:2] = -np.inf
        inputs.append(cases.given(mask, False))
    y = cases.apply("Attention", lambda *_: None, *inputs, is_causal=is_causal)
    terms = cases.apply("Mul", lambda *_: None, y, dy)
    share, _ = cases.apply("ReduceSum", lambda *_: None, terms, keepdims=0)
    mask = np.where(np.tri(queries, keys), mask, -np.inf) if is_causal else mask
    return (q, k, v), gradients(q[1], k[1], v[1], dy[1], mask), share


@pytest.mark.slow
def test_drawn_gradients_match_numpy(device, monkeypatch):
    if device == "cpu":  # where the node's formula stands in for the kernel
        monkeypatch.setattr(step, "_fused_type", lambda *_: "bfloat16")
        sizes = [(1, 1, 8), (3, 5, 8), (5, 2, 16), (4, 4, 8), (2, 1, 8), (3, 3, 8), (1, 4, 8), (4, 6, 8)]
    elif _devices.parse_devices(device)[0].architecture() in ARCHITECTURES:
        sizes = [(1, 1, 8), (1, 17, 64), (5, 1, 16), (7, 3, 8), (128, 128, 64), (197, 197, 64), (64, 130, 128)]
        sizes += [(197, 197, 32), (300, 65, 80), (33, 33, 64)]
    else:
        pytest.skip("this GPU takes four products instead")
    cases = Cases(seed=0)
    drawn = [draw(cases, *size) for size in sizes]
    cases.nodes.append(helper.make_node("Sum", [share for *_, share in drawn], ["loss"]))
    cases.expect(("loss", np.zeros(())), "the loss")
    with shoal.Trainer(cases.model(), loss="loss", optimizer=shoal.SGD(1), devices=device, precision="bf16") as trainer:
        trainer.step(cases.inputs)
        found = trainer.weights()
        nodes = [node for node, _ in trainer.sdfg.all_nodes_recursive() if isinstance(node, AttentionGradient)]
    assert [node.implementation for node in nodes] == ["pure" if device == "cpu" else "cuDNN"] * len(sizes)
    for size, (operands, expected, _) in zip(sizes, drawn, strict=True):
        ours = [(value - found[name]).ravel() for name, value in operands]
        assert_close(np.concatenate(ours), np.concatenate(expected, axis=None), TOLERANCES["bf16"], str(size))
