"""Each rank reads its piece of a weight in the layout in which that was written, whatever the piece's shape."""

import numpy as np
import pytest

import shoal
from sdfg_frontend import import_onnx
from tests.models import assert_close, onnx_runtime, parse, randoms
from tests.ranks import on
from transforms import GPUMultiTransformMap

WEIGHT = np.float32([[1, 2, 3, 4], [5, 6, 7, 8]])


def split_product():
    model = import_onnx(parse("(float[1, 2] x) => (y) { y = MatMul(x, w) }", w=WEIGHT))
    assert model.sdfg.apply_transformations_repeated(GPUMultiTransformMap)
    return model


@pytest.mark.parametrize("devices", on("cpu cpu", "~cpu cpu cpu", "cuda cuda"))
def test_a_product_that_is_split_by_columns(devices):
    with shoal.compile(split_product(), devices=devices) as program:
        np.testing.assert_array_equal(program.run({"x": np.float32([[1, 0]])})["y"], [[1, 2, 3, 4]])


@pytest.mark.parametrize("parallel", ["tensor", pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.parametrize("devices", on("cpu cpu", "cuda cuda"))
def test_shares_of_one_element_beside_shares_of_two(devices, parallel):
    text = "(float[1, 64] x) => (y) { h = MatMul(x, a)  r = Tanh(h)  y = MatMul(r, b) }"
    model, inputs = parse(text, **randoms(0, a=(64, 3), b=(3, 2))), randoms(1, x=(1, 64))
    with shoal.compile(model, devices=devices, parallel=parallel) as program:
        assert_close(program.run(inputs)["y"], onnx_runtime(model, inputs)["y"])


def test_a_weight_with_gaps_is_refused_on_ranks_too():
    model = import_onnx(parse("(float[4, 2] x) => (y) { y = MatMul(x, w) }", w=WEIGHT))
    model.sdfg.arrays[model.arrays["w"]].set_shape((2, 4), strides=(5, 1), total_size=10)
    model.sdfg.apply_transformations_repeated(GPUMultiTransformMap)
    with pytest.raises(shoal.Error, match="strides that leave no gaps"):
        shoal.compile(
            model, devices=["cpu", "cpu"], passes=lambda p: [s for s in p if "LayOut" not in type(s).__name__]
        )
