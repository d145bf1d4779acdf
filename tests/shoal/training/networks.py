"""Small models to train, and their batches."""

import numpy as np

from tests.models import parse, randoms


def cnn():
    """Has a batch normalization and dropout, which are what could depend on the number of ranks."""
    weights = randoms(0, w=(8, 2, 3, 3), scale=8, shift=8, u=(4, 8, 2, 2), head=(3, 4), bias=3)
    graph = """(float[N, 2, 6, 6] x) => (float[N, 3] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w)
        b, next_mean, next_variance = BatchNormalization<training_mode = 1>(a, scale, shift, mean, variance)
        c = Relu(b)
        d = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
        e = Dropout(d, ratio, is_training)
        f = Conv(e, u)
        g = GlobalAveragePool(f)
        h = Flatten(g)
        y = Gemm<transB = 1>(h, head, bias)
    }"""
    others = {"mean": np.zeros(8, np.float32), "variance": np.ones(8, np.float32), "ratio": np.float32(0.25)}
    return parse(graph, **{name: value / 4 for name, value in weights.items()}, **others, is_training=True)


def images(step, count=7):
    rng = np.random.default_rng(step)
    return {"x": rng.standard_normal((count, 2, 6, 6), np.float32)}, rng.integers(0, 3, count)


def linear(**options):
    return parse(
        "(double[N, 3] x) => (double[N, 2] y) { p = MatMul(x, w) y = Add(p, b) }",
        **randoms(0, np.float64, w=(3, 2), b=2),
        **options,
    )


def rows(step, count=5):
    x, labels = randoms(step, np.float64, x=(count, 3), labels=(count, 2)).values()
    return {"x": x}, labels


def held_by(trainer, rank):
    """The weights in the memory of one rank."""
    return trainer._state.read("weights", rank)
