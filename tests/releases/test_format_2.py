"""A model, a DaCe program and a training step that were saved in format 2 still run. Never write them again."""

import platform

import numpy as np
import pytest

import shoal
from tests.releases import FIXTURES
from tests.releases.sources import SCALED

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
X = np.float32([[1, 2], [3, 4]])


def test_the_model_runs():
    with shoal.load(FIXTURES / "format-2-model.shoal") as program:
        assert program.run({"x": X})["y"].tolist() == [[2, -2], [6, -4]]


def test_the_program_runs_with_its_default():
    with shoal.load(FIXTURES / "format-2-program.shoal") as program:
        assert program(np.arange(4.0)).tolist() == [0.5, 1.5, 2.5]


def test_the_training_step_learns():
    options = {"loss": "mse", "optimizer": shoal.SGD(lr=0.125), "devices": "cpu"}
    with shoal.Trainer(SCALED, compiled=FIXTURES / "format-2-step.shoal", **options) as trainer:
        assert trainer.step({"x": X}, np.zeros_like(X)) == 15
        assert trainer.weights()["w"].tolist() == [0.75, 0.25]
