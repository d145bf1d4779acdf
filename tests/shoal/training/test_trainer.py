"""The trainer on one device: optimizers, losses, what is trained, and bad input."""

import numpy as np
import onnx
import pytest

import shoal
from libnodes.build import toolchain
from sdfg_frontend.training import trainable
from shoal._compiler.builder import Builder
from shoal._devices import Device
from shoal._training.source import StepSource
from tests.models import assert_close, onnx_runtime, parse, randoms
from tests.shoal.training.networks import cnn, images, linear, rows


def initializers(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def sgd(o, lr, step, w, g, kept):
    g = g + o.weight_decay * w
    kept[0] = o.momentum * kept[0] + g
    return w - lr * (g + o.momentum * kept[0] if o.nesterov else kept[0])


def adam(o, lr, step, w, g, kept):
    w, g = (w * (1 - lr * o.weight_decay), g) if o.decoupled_weight_decay else (w, g + o.weight_decay * w)
    kept[:] = [beta * old + (1 - beta) * new for beta, old, new in zip(o.betas, kept, (g, g * g), strict=True)]
    first, second = (moment / (1 - beta**step) for moment, beta in zip(kept, o.betas, strict=True))
    return w - lr * first / (np.sqrt(second) + o.eps)


@pytest.mark.parametrize(
    ("optimizer", "rule", "clip_norm"),
    [
        (shoal.SGD(0.1, weight_decay=0.1), sgd, None),
        (shoal.SGD(0.1, momentum=0.9), sgd, 1.5),
        (shoal.SGD(0.1, momentum=0.5, weight_decay=0.1, nesterov=True), sgd, None),
        (shoal.Adam(0.1, weight_decay=0.1), adam, 1.5),
        (shoal.Adam(0.1, (0.5, 0.8), 1e-2, 0.3, decoupled_weight_decay=True), adam, None),
    ],
)
def test_optimizers_follow_their_formulas(optimizer, rule, clip_norm, device):
    weights, kept = initializers(linear()), {"w": [0, 0], "b": [0, 0]}
    with shoal.Trainer(linear(), loss="mse", optimizer=optimizer, clip_norm=clip_norm, devices=device) as trainer:
        for step in range(1, 9):
            trainer.lr = lr = 0.1 / step
            inputs, labels = rows(step, count=step)
            error = inputs["x"] @ weights["w"] + weights["b"] - labels
            assert trainer.step(inputs, labels) == pytest.approx(np.mean(error**2), rel=1e-12)
            gradients = {"w": inputs["x"].T @ error * 2 / error.size, "b": error.sum(0) * 2 / error.size}
            norm = np.sqrt(sum(np.sum(g**2) for g in gradients.values()))
            scale = min(1, (clip_norm or np.inf) / (norm + 1e-6))
            weights = {n: rule(optimizer, lr, step, weights[n], gradients[n] * scale, kept[n]) for n in weights}
        for name, value in trainer.weights().items():
            assert_close(value, weights[name], 1e-12)
        assert (trainer.steps, list(trainer.weights())) == (8, ["w", "b"])


@pytest.mark.parametrize(("shape", "axis"), [((4, 2, 3), 2), ((2, 3, 2, 2), 1)])
def test_cross_entropy_finds_the_classes_and_skips_ignored_labels(shape, axis, device):
    (logits,) = randoms(0, np.float64, w=shape).values()
    labels = np.random.default_rng(0).integers(0, 3, np.delete(shape, axis))
    labels[0, 1] = -100
    chances = np.moveaxis(np.exp(logits) / np.exp(logits).sum(axis, keepdims=True), axis, -1)
    counted, chosen = labels != -100, labels[..., None] == np.arange(3)
    model = parse("() => (double[] y) { y = Identity(w) }", w=logits)
    with shoal.Trainer(model, optimizer=shoal.SGD(1), devices=device) as trainer:
        assert trainer.step({}, labels) == pytest.approx(-np.log(chances[chosen]).mean())
        gradient = np.moveaxis((chances - chosen) * counted[..., None], -1, axis) / counted.sum()
        assert_close(logits - trainer.weights()["w"], gradient, 1e-12)


def test_bf16_does_not_round_away_which_element_was_chosen(device):
    """Products round the results of these operators, but not their operands."""
    graph = """() => (float y) {
        p = MaxPool<kernel_shape = [2]>(pooled) q = ReduceMax(reduced, last) r = Clip(clipped, , high)
        a = MatMul(p, one) b = MatMul(q, one) c = MatMul(r, ones) y = Sum(a, b, c)
    }"""
    weights = dict.fromkeys(("pooled", "reduced", "clipped"), np.float32([[[0.301, 0.903]]]))
    others = {"high": np.float32(0.7), "one": np.ones((1, 1), np.float32), "ones": np.ones((2, 1), np.float32)}
    options = {"loss": "y", "optimizer": shoal.SGD(1), "trainable": weights, "precision": "bf16", "devices": device}
    with shoal.Trainer(parse(graph, **weights, **others, last=[2]), **options) as trainer:
        trainer.step({})
        found = {
            name: (weights[name] - value).ravel().round(5).tolist()
            for name, value in trainer.weights().items()
            if name in weights
        }
    assert found == {"pooled": [0, 1], "reduced": [0, 1], "clipped": [1, 0]}


def test_a_step_that_fails_changes_nothing(device):
    inputs, labels = images(0)
    with shoal.Trainer(cnn(), devices=device) as trainer, shoal.Trainer(cnn(), devices=device) as undisturbed:
        assert trainer.step(inputs, labels) == undisturbed.step(inputs, labels)
        for given, message in [
            (({"x": inputs["x"] * np.nan}, labels), "loss is nan in step 2"),
            ((inputs, labels + 1), "a label is neither -100 nor from 0 to below 3"),
            ((inputs, labels[:3]), r"labels must have the shape \[7\]"),
            ((inputs, labels / 2), "must be of type int64"),
            ((inputs,), "needs labels"),
            (({"y": inputs["x"]}, labels), "no input 'y'"),
            (({}, labels), "'x' is missing"),
            ((inputs["x"], labels), "must be a dict"),
            (images(0, count=0), "empty batch"),
        ]:
            with pytest.raises(shoal.Error, match=message):
                trainer.step(*given)
        assert trainer.step(inputs, labels) == undisturbed.step(inputs, labels)
        np.testing.assert_equal(trainer.weights(), undisturbed.weights())
    with pytest.raises(shoal.Error, match="closed"):
        trainer.weights()


def test_a_finite_loss_with_an_infinite_gradient_is_refused():
    model = parse("() => (float[2] y) { y = Sqrt(w) }", w=np.float32([0, 1]))
    with shoal.Trainer(model, loss="y", devices="cpu") as trainer:
        with pytest.raises(shoal.Error, match="gradient's norm is inf"):
            trainer.step({})
        assert trainer.weights()["w"].tolist() == [0, 1]


@pytest.mark.parametrize("is_large", [False, True])
def test_the_export_is_for_inference_and_has_the_new_weights(is_large, tmp_path, monkeypatch):
    monkeypatch.setattr(trainable, "_LARGEST_INLINE", 0 if is_large else 1 << 30)
    inputs, labels = images(0)
    with shoal.Trainer(cnn(), devices="cpu") as trainer:
        for _ in range(2):
            trainer.step(inputs, labels)
            trainer.export(tmp_path / "trained.onnx")
        weights = trainer.weights()
    assert len(list(tmp_path.iterdir())) == 1 + is_large
    exported = onnx.load(tmp_path / "trained.onnx")
    onnx.checker.check_model(exported, full_check=True)
    np.testing.assert_equal({name: initializers(exported)[name] for name in weights}, weights)
    assert all(np.all(weights[name] != initializers(cnn())[name]) for name in ("head", "mean", "variance"))
    # Neither dropout nor the rest of the batch has an effect.
    whole, alone = (onnx_runtime(tmp_path / "trained.onnx", {"x": inputs["x"][:n]})["y"] for n in (7, 1))
    assert_close(whole[:1], alone)


def test_frozen_weights_and_statistics_stay(tmp_path):
    inputs, labels = images(0)
    model = cnn()
    model.graph.initializer[-1].CopyFrom(onnx.numpy_helper.from_array(np.array(False), "is_training"))
    with shoal.Trainer(
        model, frozen=["w", "s*", "mean"], optimizer=shoal.SGD(0.1, weight_decay=1), devices="cpu"
    ) as trainer:
        trainer.export(tmp_path / "before.onnx")
        logits = onnx_runtime(tmp_path / "before.onnx", inputs)["y"]
        expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(7), labels])
        assert trainer.step(inputs, labels) == pytest.approx(expected, rel=1e-5)
        np.testing.assert_array_equal(trainer.weights()["w"], initializers(model)["w"])
        trainer.export(tmp_path / "after.onnx")
    before, after = (initializers(onnx.load(tmp_path / name)) for name in ("before.onnx", "after.onnx"))
    assert [name for name in before if np.any(before[name] != after[name])] == ["u", "head", "bias"]


def test_numbers_masks_and_settings_are_no_weights():
    graph = """(float[N, 2] x) => (float[N, 2] y, float[2] other) {
        a = Mul(x, half) b = Add(a, mask) c = Clip(b, low) d = Mul(c, gain) y = Add(d, w) other = Neg(unused)
    }"""
    values = {"half": 0.5, "mask": [0, -np.inf], "low": [-1], "gain": [2], "w": [1, 2], "unused": [1, 1]}
    model = parse(graph, **{name: np.float32(value) for name, value in values.items()})
    assert trainable.Trainable(model, None, ()).weights == ["gain", "w", "unused"]
    with shoal.Trainer(model, loss="y", trainable=["half", "unused"], optimizer=shoal.SGD(1), devices="cpu") as trainer:
        trainer.step({"x": [[3.0, 1.0]]})
        assert {n: v.tolist() for n, v in trainer.weights().items()} == {
            "half": -2.5,
            "gain": [2],
            "w": [1, 2],
            "unused": [1, 1],
        }


MULTIPLYING = """at = Constant<value = int64[2, 2] {0, 1, 1, 0}>()
                 [picks] y = ScatterElements<reduction = "mul">(w, at, w)"""
IF = """y = If(c) <then_branch = a () => (float[2, 2] p) { [inner] p = Neg(w) },
                   else_branch = b () => (float[2, 2] q) { q = Identity(w) }>"""


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (MULTIPLYING, r"'picks' \(ScatterElements\) has no gradient"),
        ("a = Neg(w) [steps] b = Floor(a) y = Neg(b)", r"'steps' \(Floor\) has no gradient"),
        ("[whole] a = Cast<to = 6>(w) y = Cast<to = 1>(a)", r"'whole' \(Cast\) has no gradient"),
        (IF, r"\(If\) has no gradient through a branch"),
        ("y = Cast<to = 1>(c)", "depends on no weight"),
        ("y = NonZero(w)", "must be a tensor of floats"),
    ],
)
def test_what_has_no_gradient_is_named_at_once(body, message):
    with pytest.raises(shoal.Error, match=message):
        shoal.Trainer(parse(f"(bool c) => (float[] y) {{ {body} }}", **randoms(0, w=(2, 2))), loss="y", devices="cpu")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: shoal.SGD(lr=-1), "`lr` must be a number from 0"),
        (lambda: shoal.SGD(nesterov=True), "needs a momentum"),
        (lambda: shoal.Adam(betas=(0.9, 1)), "`betas` must be a number from 0 to below 1"),
        (lambda: shoal.Adam(eps=float("nan")), "`eps`"),
        (lambda: shoal.Trainer(linear(), loss="hinge"), r"no loss 'hinge'.*\['y'\]"),
        (lambda: shoal.Trainer(linear(), optimizer="adam"), "`optimizer` must be"),
        (lambda: shoal.Trainer(linear(), precision="fp16"), "Use 'bf16'"),
        (lambda: shoal.Trainer(linear(), clip_norm=0), "above 0"),
        (lambda: shoal.Trainer(linear(), frozen=["v"]), r"'v', which matches no initializer.*\['w', 'b'\]"),
        (lambda: shoal.Trainer(linear(), frozen="*"), "depends on no weight"),
        (lambda: shoal.Trainer(b"no model"), "not an ONNX model"),
        (lambda: shoal.Trainer(np.ones(3)), "Cannot train a ndarray"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(shoal.Error, match=message):
        make()


@pytest.mark.slow
@pytest.mark.skipif(not (toolchain.find_nvcc() and toolchain.CUDNN.find()), reason="needs nvcc and cuDNN")
def test_a_step_for_two_gpus_compiles_without_one():
    source, devices = trainable.Trainable(cnn(), None, ()), [Device(0, "90"), Device(1, "90")]
    step = Builder(devices, "bf16").build(StepSource(source, "cnn", "cross_entropy", shoal.Adam(), {}))
    (code,) = (path.read_text() for path in step.folder.glob("*/src/cpu/*.cpp"))
    assert code.count("shoal::cudnn::conv_gradient(") == 3
    assert code.count("shoal::ranks::start_sum(") == 1
