import threading

import numpy as np
import pytest

import shoal
from shoal._stream import stream
from tests.models import parse


@pytest.mark.parametrize("devices", ["cpu", pytest.param("cpu,cpu", marks=pytest.mark.slow)])
def test_batches_come_back_in_order_with_a_short_last_one(devices):
    data, buffer = np.arange(46, dtype=np.float32).reshape(23, 2), np.empty((4, 2), np.float32)

    def batches():
        for start in range(0, len(data), 4):
            part = data[start : start + 4]
            buffer[: len(part)] = part  # a loader may reuse its memory
            yield {"x": buffer[: len(part)]}

    with shoal.compile(parse("(float[n, 2] x) => (float[n, 2] y) { y = Mul(x, x) }"), devices=devices) as program:
        np.testing.assert_array_equal(np.concatenate([found["y"] for found in program.map(batches())]), data**2)
        results = program.map([{"x": data}, {"z": data}])
        assert next(results)["y"].shape == (23, 2)
        with pytest.raises(shoal.Error, match="no input 'z'"):
            next(results)


def test_the_next_batch_loads_while_one_runs():
    second_is_loaded = threading.Event()

    def batches():
        yield 1
        second_is_loaded.set()
        yield 2

    assert list(stream(lambda batch: (batch, second_is_loaded.wait(30)), batches())) == [(1, True), (2, True)]
