"""Arrays of other libraries, whose memory does not always hold their values."""

import dace
import ml_dtypes
import numpy as np
import pytest

import shoal
from shoal import backend
from tests.models import parse

COPY = parse("(float[n] x) => (float[n] y) { y = Identity(x) }")


@dace.program
def double(z: dace.complex64[2], out: dace.complex64[2]):
    out[:] = z + z


@pytest.fixture
def torch():
    import torch

    return torch


def test_masked_elements_are_refused():
    with shoal.compile(COPY, devices="cpu") as program:
        assert program.run({"x": np.ma.array([1.0, 2.0])})["y"].tolist() == [1, 2]
        with pytest.raises(shoal.Error, match=r"'x' has masked elements.*filled"):
            program.run({"x": np.ma.array([1.0, 2.0], mask=[0, 1])})
    with pytest.raises(shoal.Error, match="masked elements"):
        backend.prepare(COPY, "CPU").run([np.ma.array([1.0, 2.0], mask=[0, 1])])


@pytest.mark.models
@pytest.mark.checking("0")  # so that calls on a GPU are replayed
def test_a_model_reads_the_values_of_lazy_tensors(device, torch):
    z, x = torch.tensor([1 + 2j, 3 + 4j], device=device), torch.tensor([2.0, 4.0], device=device)
    with shoal.compile(COPY, devices=device) as program:
        for _ in range(4):
            assert program.run({"x": x})["y"].tolist() == [2, 4]
        for lazy in (torch._neg_view(x), z.conj().imag):
            assert program.run({"x": lazy})["y"].tolist() == [-2, -4]
            assert [outputs["y"].tolist() for outputs in program.map([{"x": lazy}])] == [[-2, -4]]
        assert program.run({"x": torch._efficientzerotensor(2, device=device)})["y"].tolist() == [0, 0]
        for other in (x.to_sparse(), x.to("meta"), torch.masked.masked_tensor(x, x > 3)):
            with pytest.raises(shoal.Error, match="'x' cannot be read as an array"):
                program.run({"x": other})


@pytest.mark.models
def test_a_dace_program_reads_lazy_tensors_and_refuses_to_write_them(device, torch):
    z, out = torch.tensor([1 + 2j, 3 + 4j], device=device), torch.zeros(2, dtype=torch.complex64, device=device)
    with shoal.compile(double, devices=device) as program:
        program(z.conj(), out)
        assert out.tolist() == [2 - 4j, 6 - 8j]
        with pytest.raises(shoal.Error, match=r"writes to 'out'.*clone"):
            program(z, out.conj())


@pytest.mark.models
def test_a_trainer_reads_the_values_of_lazy_tensors(torch):
    model = parse("(float[n] x) => (float[n] y) { y = Mul(x, w) }", w=np.float32([1]))
    z = torch.tensor([1 + 2j, 3 + 4j])
    with shoal.Trainer(model, loss="mse", optimizer=shoal.SGD(0), devices="cpu") as trainer:
        assert trainer.step({"x": z.conj().imag}, z.imag) == trainer.step({"x": z.imag}, z.conj().imag) == 40


@pytest.mark.models
def test_bfloat16_tensors_are_taken(device, torch):
    x = torch.tensor([[1.5, 0], [-2.25, 0]], dtype=torch.bfloat16, device=device, requires_grad=True)[:, 0]
    for element, dtype in (("bfloat16", ml_dtypes.bfloat16), ("float", np.float32)):
        with shoal.compile(parse(f"({element}[n] x) => ({element}[n] y) {{ y = Neg(x) }}"), devices=device) as program:
            y = program.run({"x": x})["y"]
        y = y if device == "cpu" else y.get()
        assert y.dtype == dtype and y.tolist() == [-1.5, 2.25]
