import dace
import numpy as np
import pytest

import shoal
from tests.ranks import on
from transforms import GPUMultiTransformMap

N, M, SHIFT = dace.symbol("N"), dace.symbol("M"), dace.symbol("SHIFT")
OFFSETS = np.arange(3, dtype=np.float32)


@dace.program
def scaled(x: dace.float32[N, M + 1], y: dace.float32[N, M], factor: dace.float32 = 2):
    for i, j in dace.map[0:N, 0:M]:
        y[i, j] = factor * x[i, j + 1] + SHIFT
    return x[:, 0] + 1


@pytest.fixture(scope="module", params=on("cpu", "cpu cpu", "cuda", "cuda cuda"))
def program(request):
    source = scaled
    if len(request.param) > 1:
        source = scaled.to_sdfg(factor=np.float32(2))
        source.apply_transformations_repeated(GPUMultiTransformMap)
    with shoal.compile(source, devices=request.param) as compiled:
        yield compiled


def arrays(n=5, m=3):
    return np.random.default_rng(0).random((n, m + 1), np.float32), np.zeros((n, m), np.float32)


@pytest.mark.checking("poison")
def test_it_writes_in_place_and_returns(program):
    for n, m, factor in ((5, 3, 2.0), (5, 3, -1), (1, 9, 0.5), (0, 2, 1)):
        x, y = arrays(n, m)
        first = program(x, y, factor, SHIFT=n)
        np.testing.assert_allclose(y, factor * x[:, 1:] + n, rtol=1e-6)
        np.testing.assert_array_equal(first, x[:, 0] + 1)


def test_strided_views_are_read_and_written_where_they_lie(program):
    x, whole = np.asfortranarray(arrays()[0])[::-1], np.zeros((5, 6), np.float32)
    program(x=x, y=whole[:, ::2], factor=2, SHIFT=0, N=5)
    np.testing.assert_array_equal(whole[:, ::2], 2 * x[:, 1:])
    assert not whole[:, 1::2].any()


@pytest.mark.gpu
def test_gpu_arrays_are_written_in_place(program):
    import cupy

    for n in (5, 5000):
        x, y = map(cupy.asarray, arrays(n))
        first = program(x=x, y=y[::-1], factor=2, SHIFT=0)
        cupy.testing.assert_array_equal(y[::-1], 2 * x[:, 1:])
        cupy.testing.assert_array_equal(first, x[:, 0] + 1)
        assert isinstance(first, cupy.ndarray)


X, Y = arrays()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"z": Y}, "no argument 'z'"),
        ({"y": None}, "'y' is missing"),
        ({"SHIFT": None}, "value of the symbol SHIFT"),
        ({"SHIFT": 1.5}, "'SHIFT' must be a number of type int32"),
        ({"SHIFT": 2**31}, "does not fit into int32"),
        ({"factor": "2"}, "'factor' must be a number"),
        ({"x": X.astype(np.float64)}, "must be of type float32, but is float64"),
        ({"x": X.tolist()}, "must be an array"),
        ({"x": X[0]}, r"'x' must have the shape \[N, M \+ 1\]"),
        ({"y": Y[:4]}, r"'y' must have the shape \[N, M\], but has \[4, 3\], and M = 3, N = 5"),
        ({"N": 6}, "N = 6"),
        ({"y": X[:, 1:]}, "share memory"),
        ({"y": np.broadcast_to(np.float32(0), (5, 3))}, "read-only"),
    ],
)
def test_every_argument_is_checked(program, changes, message):
    given = {"x": X, "y": Y, "factor": 1, "SHIFT": 0} | changes
    with pytest.raises(shoal.Error, match=message):
        program(**{name: value for name, value in given.items() if value is not None})


def test_defaults_and_arrays_from_outside_are_passed(device):
    @dace.program
    def shifted(x: dace.float32[3], by: dace.float32 = 2):
        x += OFFSETS * by

    x = np.ones(3, np.float32)
    with shoal.compile(shifted, devices=device) as program:
        program(x)
    np.testing.assert_array_equal(x, [1, 3, 5])


def test_what_cannot_be_compiled_is_named():
    lost = dace.SDFG("lost")
    lost.add_scalar("s", dace.int32)
    state = lost.add_state()
    state.add_edge(
        state.add_tasklet("one", {}, {"y": None}, "y = 1"), "y", state.add_write("s"), None, dace.Memlet("s")
    )
    for source, options, message in [
        (lost, {}, r"Give it the shape \[1\]"),
        (scaled, {"precision": "fp16"}, "is for ONNX models"),
        (scaled, {"timeout": 0}, "positive number of seconds"),
        (dace.program(arrays), {}, "DaCe cannot use"),
    ]:
        with pytest.raises(shoal.Error, match=message):
            shoal.compile(source, **{"devices": "cpu"} | options)
