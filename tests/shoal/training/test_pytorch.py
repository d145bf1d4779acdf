"""Twenty steps beside PyTorch, from exports by both of its exporters."""

import copy
import functools

import numpy as np
import pytest

import shoal
from tests.models import assert_close
from tests.ranks import on
from tests.shoal.training.networks import held_by

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]


def resnet(torch, nn):
    def normed(inputs, outputs, size, stride=1):
        return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]

    class Block(nn.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.main = nn.Sequential(*normed(inputs, outputs, 3, stride), nn.ReLU(), *normed(outputs, outputs, 3))
            self.skip = nn.Sequential(*normed(inputs, outputs, 1, stride) if stride > 1 else [])

        def forward(self, x):
            return torch.relu(self.main(x) + self.skip(x))

    stem = [*normed(3, 8, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    network = nn.Sequential(
        *stem, Block(8, 8, 1), Block(8, 16, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)
    )
    settings = {"lr": 0.01, "momentum": 0.9, "weight_decay": 1e-2}
    return network, lambda n: (torch.randn(n, 3, 16, 16), torch.randint(5, (n,))), "SGD", settings


def transformer(torch, nn):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.positions = nn.Embedding(30, 16), nn.Parameter(torch.randn(6, 16))
            layer = functools.partial(nn.TransformerEncoderLayer, 16, 2, 32, 0.0, "gelu", batch_first=True)
            self.layers, self.head = nn.ModuleList([layer(), layer(norm_first=True)]), nn.Linear(16, 30, bias=False)
            self.head.weight = self.words.weight
            self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(6))

        def forward(self, tokens):
            x = self.words(tokens) + self.positions
            for layer in self.layers:
                x = layer(x, self.mask)
            return self.head(x) / 4

    settings = {"lr": 3e-3, "weight_decay": 0.1, "decoupled_weight_decay": True}
    return Network(), lambda n: torch.randint(30, (2, n, 6)).unbind(), "Adam", settings


def recurrent(torch, nn):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(4, 8, batch_first=True, bidirectional=True), nn.Linear(16, 3)

        def forward(self, x):
            return self.head(self.lstm(x)[0].mean(1))

    return Network(), lambda n: (torch.randn(n, 5 + n % 2, 4), torch.randint(3, (n,))), "Adam", {"lr": 1e-2}


def follow(make, devices, tmp_path, precision=None):
    """Gives both lists of losses, Shoal's weights and PyTorch's."""
    import torch

    torch.manual_seed(0)
    network, draw, kind, settings = make(torch, torch.nn)
    batches = [draw(count) for count in (8, 7, 10, 5)] * 5
    open_sizes = {0: "batch", 1: "time"} if make is recurrent else {0: "batch"}
    if make is transformer:
        options = {"dynamo": True, "optimize": False, "dynamic_shapes": (open_sizes,), "verbose": False}
    else:
        options = {"dynamo": False, "do_constant_folding": False, "dynamic_axes": {"x": open_sizes}}
    torch.onnx.export(copy.deepcopy(network), batches[0][:1], tmp_path / "model.onnx", input_names=["x"], **options)

    peer, found, expected = getattr(torch.optim, kind)(network.parameters(), **settings), [], []
    options = {"optimizer": getattr(shoal, kind)(**settings), "clip_norm": 1.0, "precision": precision}
    with shoal.Trainer(tmp_path / "model.onnx", devices=devices, **options) as trainer:
        for step, (x, labels) in enumerate(batches):
            trainer.lr = peer.param_groups[0]["lr"] = settings["lr"] * 0.95**step
            loss = torch.nn.functional.cross_entropy(network(x).flatten(0, -2), labels.flatten())
            peer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            peer.step()
            expected.append(loss.item())
            found.append(trainer.step({"x": x}, labels))
        for rank in range(len(devices)):
            np.testing.assert_equal(held_by(trainer, rank), held_by(trainer, 0))
        assert sum(expected[-4:]) < sum(expected[:4]) - 0.1
        return found, expected, trainer.weights(), network.state_dict()


@pytest.mark.parametrize("devices", on("cpu", "cpu cpu cpu", "cuda", "cuda cuda"))
@pytest.mark.parametrize("make", [resnet, transformer, recurrent])
def test_the_loss_follows_pytorch(make, devices, tmp_path):
    found, expected, weights, theirs = follow(make, devices, tmp_path)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)
    if make is not transformer:  # Adam turns the rounding in a gradient of zero, as the keys' bias has, into steps
        assert weights.keys() == {name for name in theirs if not name.endswith("num_batches_tracked")}
        for name, value in weights.items():
            assert_close(value, theirs[name], 1e-3, name)


def test_bf16_stays_near_float32_with_weights_that_bf16_cannot_hold(device, tmp_path):
    found, expected, weights, _ = follow(resnet, [device], tmp_path, "bf16")
    assert 1e-5 < np.abs(np.subtract(found, expected)).max() < 3e-2
    assert all(value.dtype == np.float32 and np.any(value.view(np.uint32) & 0xFFFF) for value in weights.values())
