import json
import zipfile

import numpy as np
import pytest

import shoal
from shoal._training import checkpoint
from tests.releases import FIXTURES
from tests.shoal.training.networks import cnn, images, linear, rows

FIXTURE = FIXTURES / "checkpoint-1.zip"


def train(trainer, steps):
    return [trainer.step(*images(trainer.steps)) for _ in range(steps)]


def test_a_resumed_run_is_the_run_that_never_stopped(device, tmp_path):
    with shoal.Trainer(cnn(), seed=5, devices=device) as first:
        first.lr = 0.02
        train(first, 3)
        first.save(tmp_path / "run")
        with shoal.Trainer(cnn(), devices=device) as second:
            second.load(tmp_path / "run")
            assert (second.steps, second.lr) == (3, 0.02)
            assert train(second, 4) == train(first, 4)
            np.testing.assert_equal(second.weights(), first.weights())


def test_the_first_format_still_loads():
    """The file is of three steps on ``rows``, at a rate of 0.1."""
    options = {"loss": "mse", "devices": "cpu"}
    with (
        shoal.Trainer(linear(), optimizer=shoal.Adam(0.1), **options) as fresh,
        shoal.Trainer(linear(), **options) as loaded,
    ):
        losses = [fresh.step(*rows(step)) for step in range(6)]
        loaded.load(FIXTURE)
        assert [loaded.step(*rows(step)) for step in range(3, 6)] == pytest.approx(losses[3:], rel=1e-12)


def test_a_damaged_or_foreign_file_is_refused_and_changes_nothing(tmp_path):
    path, data, rng = tmp_path / "run", FIXTURE.read_bytes(), np.random.default_rng(0)
    with shoal.Trainer(linear(), loss="mse", devices="cpu") as trainer:
        trainer.load(FIXTURE)
        before = trainer.weights()
        for _ in range(300):
            damaged = bytearray(data[: rng.choice([len(data), rng.integers(1, len(data))])])
            damaged[rng.integers(len(damaged))] ^= 1 << rng.integers(8)
            path.write_bytes(damaged)
            try:
                trainer.load(path)  # some bytes, such as dates, do not matter
            except shoal.Error as error:
                assert str(path) in str(error)
            np.testing.assert_equal(trainer.weights(), before)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("checkpoint.json", json.dumps({"version": checkpoint.VERSION + 1}))
        with pytest.raises(shoal.Error, match="Upgrade Shoal"):
            trainer.load(path)
        with pytest.raises(shoal.Error, match="no such file"):
            trainer.load(tmp_path / "missing")
    with shoal.Trainer(linear(), loss="mse", optimizer=shoal.SGD(), devices="cpu") as other:
        with pytest.raises(shoal.Error, match="has the first moment of 'b', unlike this trainer"):
            other.load(FIXTURE)
        assert other.steps == 0


def test_a_save_that_fails_keeps_the_earlier_file(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    with shoal.Trainer(linear(), loss="mse", devices="cpu") as trainer:
        trainer.save(tmp_path / "run")
        trainer.step(*rows(0))
        monkeypatch.setattr(np.lib.format, "write_array", full)
        with pytest.raises(shoal.Error, match="No space left"):
            trainer.save(tmp_path / "run")
        trainer.load(tmp_path / "run")
        assert (trainer.steps, [path.name for path in tmp_path.iterdir()]) == (0, ["run"])
