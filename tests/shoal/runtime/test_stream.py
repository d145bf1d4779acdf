import threading

import numpy as np
import pytest

import shoal
from shoal._runtime.stream import Transfers, stream
from tests.models import parse
from tests.ranks import on


@pytest.mark.parametrize("devices", on("cpu", "~cpu cpu", "cuda"))
def test_batches_come_back_in_order_with_a_short_last_one(devices):
    data, buffer = np.arange(46, dtype=np.float32).reshape(23, 2), np.empty((4, 2), np.float32)

    def batches():
        for start in range(0, len(data), 4):
            part = data[start : start + 4]
            buffer[: len(part)] = part  # a loader may reuse its memory
            yield {"x": buffer[: len(part)]}

    with shoal.compile(parse("(float[n, 2] x) => (float[n, 2] y) { y = Mul(x, x) }"), devices=devices) as program:
        for _ in range(20):  # later passes meet addresses again, and replay
            results = [found["y"] for found in program.map(batches())]
            assert {type(y) for y in results} == {np.ndarray}
            np.testing.assert_array_equal(np.concatenate(results), data**2)
            data += 1
        others = [{"x": data.astype(np.float64)}, {"x": data[::-2]}, {"x": data[:0]}]
        np.testing.assert_equal(list(program.map(others)), [{"y": batch["x"] ** 2} for batch in others])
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

    results = stream(lambda batch: (batch, second_is_loaded.wait(30)), batches(), Transfers())
    assert list(results) == [(1, True), (2, True)]
