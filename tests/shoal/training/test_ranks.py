"""Several ranks learn what one device learns."""

import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shoal
from libnodes.collectives import StartSum
from libnodes.nodes.conv_gradients import ConvWeightGradient
from tests.models import assert_close, parse, randoms
from tests.ranks import on
from tests.shoal.runtime.test_ranks import mpiexec
from tests.shoal.training.networks import cnn, held_by, images, linear, rows
from transforms.training import vectors
from transforms.training.program import steps_of

ROOT = Path(__file__).parents[3]
OPTIMIZER = shoal.SGD(0.05, momentum=0.9)


def assert_alike(one, many, batches, tolerance=1e-5):
    assert [many.step(*batch) for batch in batches] == pytest.approx([one.step(*b) for b in batches], rel=tolerance)
    for name, value in one.weights().items():
        assert_close(many.weights()[name], value, tolerance, name)
    for rank in many._ranks.ranks:
        np.testing.assert_equal(held_by(many, rank), held_by(many, 0))


@pytest.mark.parametrize("devices", on("~cpu cpu cpu", "cuda cuda cuda"))
def test_uneven_and_empty_shares_faults_and_checkpoints(devices, tmp_path, monkeypatch):
    monkeypatch.setattr(vectors, "BUCKET_BYTES", 256)
    options = {"optimizer": OPTIMIZER, "clip_norm": 2.0}
    with (
        shoal.Trainer(cnn(), devices=devices[0], **options) as one,
        shoal.Trainer(cnn(), devices=devices, **options) as many,
    ):
        order = [type(node) for node, _ in steps_of(many.sdfg) if isinstance(node, StartSum | ConvWeightGradient)]
        assert order[:3] == [ConvWeightGradient, StartSum, ConvWeightGradient]  # sums set out during the backward pass
        assert_alike(one, many, [images(step, count) for step, count in enumerate([7, 2, 1, 30, 3])])

        inputs, labels = images(0)
        with pytest.raises(shoal.Error, match="a label is neither"):
            many.step(inputs, np.append(labels[1:], 3))  # only the last rank sees it
        os.kill(many._ranks.processes.pids[1], signal.SIGKILL)
        with pytest.raises(shoal.Error, match="Rank 1"):
            many.step(inputs, labels)
        assert_alike(one, many, [images(5)])

        one.save(tmp_path / "of one")
        many.step(inputs, labels)
        many.load(tmp_path / "of one")
        assert_alike(one, many, [images(6)])
        many.save(tmp_path / "of many")
        one.step(inputs, labels)
        one.load(tmp_path / "of many")
        assert_alike(one, many, [images(7)])


@pytest.mark.slow
@pytest.mark.parametrize("devices", on("cpu cpu cpu", "cuda cuda"))
def test_a_loss_of_the_model_over_a_batch_that_is_not_first(devices):
    graph = """(float[T, N, 2] x, int64[N] t) => (float loss) {
        u, h = GRU<hidden_size = 3, direction = "bidirectional">(x, w, r)
        each = ReduceMean<keepdims = 0>(u, first_two)
        centre = ReduceMean(each, first)
        centred = Sub(each, centre)
        shape = Shape(t) count = Squeeze(shape) numbers = Range(zero, count, one)
        again = Gather(centred, numbers)
        fit = SoftmaxCrossEntropyLoss<ignore_index = 0>(again, t)
        penalty = ReduceSumSquare<keepdims = 0>(w)
        loss = Add(fit, penalty)
    }"""
    weights = {name: value / 3 for name, value in randoms(0, w=(2, 9, 2), r=(2, 9, 3)).items()}
    model = parse(graph, **weights, first_two=[0, 1], first=[0], zero=0, one=1)
    batches = [(randoms(n, x=(4 + n, n, 2)) | {"t": np.arange(1, n + 1) % 3},) for n in (5, 2, 7)]
    options = {"loss": "loss", "optimizer": OPTIMIZER}
    with (
        shoal.Trainer(model, devices=devices[0], **options) as one,
        shoal.Trainer(model, devices=devices, **options) as many,
    ):
        assert_alike(one, many, batches)


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis = 0>(p)",
        "m = ReduceMax(p, zeros) [mix] y = Sub(p, m)",
        "t = Transpose(p) m = MatMul(p, t) y = MatMul(m, p)",
        "y = CumSum(p, zero)",
        "m = Gather(p, zero) y = Sub(p, m)",
        "t = Transpose(p) s = Shape(p) y = Reshape(t, s)",
        "y = Slice(p, last, lowest, zeros, last)",
    ],
)
def test_other_ways_to_mix_samples_are_refused(body):
    graph = f"(float[N, 2] x) => (float[N, 2] y) {{ p = MatMul(x, w) {body} }}"
    model = parse(graph, **randoms(0, w=(2, 2)), zeros=[0], zero=0, last=[-1], lowest=[-(2**63)])
    with pytest.raises(shoal.Error, match=r"Node '\w+' \(\w+\) mixes the samples"):
        shoal.Trainer(model, loss="mse", devices=["cpu", "cpu"])


@pytest.mark.slow
def test_a_fixed_batch_is_shared_too():
    model = linear()
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_value = 5
    with (
        shoal.Trainer(linear(), loss="mse", devices="cpu") as one,
        shoal.Trainer(model, loss="mse", devices="cpu,cpu") as many,
    ):
        assert_alike(one, many, [rows(0), rows(1)], 1e-12)


SCRIPT = """
import os, sys, shoal
from tests.shoal.training.networks import linear, rows
model = linear()
if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "1":
    model.graph.initializer[0].raw_data = bytes(48)  # rank 0's weights count
with shoal.Trainer(model, loss="mse", devices=["cpu", "cpu"]) as trainer:
    trainer.step(*rows(0))
    trainer.save(sys.argv[1])
    trainer.step(*rows(5))
    trainer.load(sys.argv[1])
    sys.stdout.write(f"{trainer.step(*rows(1))} {trainer.weights()['w'].sum()}\\n")
"""


@pytest.mark.slow
def test_a_script_trains_on_the_ranks_of_mpiexec(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    command = [*mpiexec(2), sys.executable, "-c", SCRIPT, tmp_path / "run"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    with shoal.Trainer(linear(), loss="mse", devices="cpu") as trainer:
        trainer.step(*rows(0))
        expected = [trainer.step(*rows(1)), trainer.weights()["w"].sum()]
    assert list(map(float, done.stdout.split())) == pytest.approx(expected * 2, rel=1e-12)


@pytest.mark.slow
def test_the_example_learns_the_digits_on_two_ranks():
    pytest.importorskip("sklearn")
    assert (
        runpy.run_path(str(ROOT / "examples" / "train_digits.py"), run_name="example")["main"](["cpu", "cpu"]) >= 0.97
    )
