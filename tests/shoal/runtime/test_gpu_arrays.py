import numpy as np
import pytest

import shoal
from shoal._runtime.arrays import as_array
from tests.models import assert_close, parse
from tests.shoal.runtime.test_program import MODEL, expected, inputs

pytestmark = [pytest.mark.gpu, pytest.mark.checking("0")]  # a checked call never takes the short way that they test


@pytest.fixture(scope="module")
def program():
    with shoal.compile(MODEL, devices="cuda") as program:
        yield program


def test_replays_see_new_values_and_keep_old_results(program):
    import cupy

    held, results = {name: cupy.empty_like(cupy.asarray(x)) for name, x in inputs(6).items()}, []
    for seed in range(12):
        for name, x in inputs(6, seed).items():
            held[name].set(x)
        result = program.run(held)["y"]
        assert isinstance(result, cupy.ndarray)
        assert_close(result.get(), expected(inputs(6, seed)))
        results += [(seed, result)] * (seed % 4 == 0)
    for seed, result in results:
        assert_close(result.get(), expected(inputs(6, seed)))


def test_a_replay_notices_another_form_at_the_same_address(program):
    import cupy

    given = inputs(4)
    x, b = (cupy.asarray(given[name]) for name in "xb")
    for arrays in [{"x": x.T, "b": b}, {"x": x[:2], "b": b[:2]}, {"x": x.view(np.int32), "b": b}]:
        for _ in range(4):
            assert_close(program.run({"x": x, "b": b})["y"].get(), expected(given))
        if arrays["x"].dtype == np.int32:
            with pytest.raises(shoal.Error, match="must be of type float32"):
                program.run(arrays)
        else:
            assert_close(program.run(arrays)["y"].get(), expected({k: v.get() for k, v in arrays.items()}))


def test_a_replay_reports_an_index_out_of_range():
    import cupy

    model = parse("(int64[n] i) => (float[n] y) { y = Gather(table, i) }", table=np.float32([5, 6, 7]))
    with shoal.compile(model, devices="cuda") as program:
        indices = cupy.array([2, 0])
        for _ in range(4):
            assert program.run({"i": indices})["y"].tolist() == [7, 5]
        indices[1] = 3
        with pytest.raises(shoal.Error, match="Gather"):
            program.run({"i": indices})
        indices[1] = 1
        assert program.run({"i": indices})["y"].tolist() == [7, 6]


def test_strided_misaligned_and_mixed_inputs(program):
    import cupy

    given = inputs(6)
    x, b = (cupy.asarray(given[name]) for name in "xb")
    shifted = cupy.concatenate([b.ravel()[:1], b.ravel()])[1:].reshape(b.shape)
    for arrays in [{"x": cupy.asfortranarray(x), "b": shifted}, {"x": x.astype(np.float64), "b": given["b"]}]:
        assert_close(program.run(arrays)["y"].get(), expected(given))


@pytest.mark.models
def test_torch_tensors_are_shared_and_waited_for(program):
    import torch

    given = inputs(6)
    final = {name: torch.tensor(x, device="cuda") for name, x in given.items()}
    assert as_array("x", final["x"], "float32").data.ptr == final["x"].data_ptr()
    late = {name: torch.zeros_like(x) for name, x in final.items()}
    for stream in [*[torch.cuda.default_stream()] * 4, *[torch.cuda.Stream()] * 4]:
        for x in late.values():
            x.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)  # the copies below are still queued when the program is called
            for name, x in late.items():
                x.copy_(final[name])
            result = torch.from_dlpack(program.run(late)["y"]).cpu()
        assert_close(result, expected(given))


def test_a_gpu_that_does_not_exist_is_refused():
    with pytest.raises(shoal.Error, match="There is no cuda:99"):
        shoal.compile(MODEL, devices="cuda:99")
