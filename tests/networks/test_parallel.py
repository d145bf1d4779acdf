"""Pretrained models give the one-device answer under every strategy that applies to them."""

import functools

import numpy as np
import pytest

import shoal
from tests.models import assert_close
from tests.sharded import allreduces, flops_by_rank, weight_bytes_by_rank

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]
BERT, GPT, RESNET = "google-bert/bert-base-uncased", "distilbert/distilgpt2", "microsoft/resnet-50"
CASES = [(name, parallel) for name in (BERT, GPT, RESNET) for parallel in ("data", "tensor", "pipeline")]


@functools.cache
def exported(name):
    from tests.networks import exports

    return {BERT: exports.encoder, GPT: exports.decoder, RESNET: exports.vision}[name](name, "script")


def inputs(name, batch):
    random = np.random.default_rng(batch)
    if name == RESNET:
        return {"pixel_values": random.standard_normal((batch, 3, 224, 224), np.float32)}
    mask = np.arange(11) < random.integers(5, 12, (batch, 1))
    return {"input_ids": random.integers(1000, 9000, mask.shape), "attention_mask": mask.astype(np.int64)}


@functools.cache
def on_one_device(name):
    with shoal.compile(exported(name), devices="cpu") as program:
        return {batch: program.run(inputs(name, batch)) for batch in (1, 5)}


@functools.cache
def whole(name):
    (load,) = shoal.plan(exported(name), devices="cpu").ranks
    return load


@pytest.mark.parametrize("ranks", [4, 3, 2])
@pytest.mark.parametrize(("name", "parallel"), [*CASES, (RESNET, "spatial")])
def test_a_split_model_gives_the_one_device_answer(name, parallel, ranks):
    with shoal.compile(exported(name), devices=["cpu"] * ranks, parallel=parallel) as program:
        for batch, results in on_one_device(name).items():
            for found, expected in zip(program.run(inputs(name, batch)).values(), results.values(), strict=True):
                assert_close(found, expected, 2e-5)
        if ranks == 4:
            share = flops_by_rank(program, 4, batch=16, tokens=128).max() / (4 * whole(name).flops)
            held = weight_bytes_by_rank(program).max() / whole(name).weight_bytes
            print(f"{name} {parallel}: {share:.1%} of the FLOPs, {held:.1%} of the weights")
            assert share <= 0.35
            assert held <= 0.4 or name != BERT or parallel == "data"
            assert allreduces(program) == 2 * 12 or (name, parallel) != (BERT, "tensor")
