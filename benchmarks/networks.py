"""The networks that the benchmarks time, as PyTorch modules with seeded random weights, and their ONNX exports.

BERT and ViT are written out here because the classes in `transformers` lose fused attention once they are compiled or
captured, which would make PyTorch an easy peer to beat.
"""

import warnings
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

WIDTH, HEADS, LAYERS, TOKENS, VOCABULARY = 768, 12, 12, 128, 30522


class Layer(nn.Module):
    def __init__(self, norm_first):
        super().__init__()
        self.norm_first = norm_first
        self.query, self.key, self.value, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, eps=1e-12) for _ in range(2))

    def attend(self, x):
        batch, tokens, _ = x.shape
        parts = (f(x).view(batch, tokens, HEADS, -1).transpose(1, 2) for f in (self.query, self.key, self.value))
        return self.output(nn.functional.scaled_dot_product_attention(*parts).transpose(1, 2).reshape(x.shape))

    def forward(self, x):
        for step, norm in zip((self.attend, self.feed), self.norms, strict=True):
            x = x + step(norm(x)) if self.norm_first else norm(x + step(x))
        return x


class Bert(nn.Module):
    """BERT-base: token numbers to the last hidden state."""

    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.randn(TOKENS, WIDTH))
        self.layers = nn.Sequential(nn.LayerNorm(WIDTH, eps=1e-12), *(Layer(norm_first=False) for _ in range(LAYERS)))

    def forward(self, tokens):
        return self.layers(self.words(tokens) + self.positions[: tokens.shape[1]])


class Vit(nn.Module):
    """ViT-B/16: images to the logits of 1,000 classes."""

    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, WIDTH, 16, stride=16), nn.Linear(WIDTH, 1000)
        self.first, self.positions = nn.Parameter(torch.randn(1, 1, WIDTH)), nn.Parameter(torch.randn(197, WIDTH))
        self.layers = nn.Sequential(*(Layer(norm_first=True) for _ in range(LAYERS)), nn.LayerNorm(WIDTH, eps=1e-12))

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.first.expand(x.shape[0], -1, -1), x], 1) + self.positions
        return self.head(self.layers(x)[:, 0])


class Classifier(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.model = transformers.AutoModelForImageClassification.from_config(config)

    def forward(self, images):
        return self.model(images).logits


NETWORKS = {
    "resnet50": lambda: Classifier(transformers.ResNetConfig(num_labels=1000)),
    "mobilenetv2": lambda: Classifier(transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)),
    "bert": Bert,
    "vit": Vit,
}


def example(name, batch):
    generator = torch.Generator().manual_seed(batch)
    if name == "bert":
        return torch.randint(VOCABULARY, (batch, TOKENS), generator=generator)
    return torch.randn(batch, 3, 224, 224, generator=generator)


def module(name):
    torch.manual_seed(0)
    network = NETWORKS[name]().requires_grad_(False)
    for part in network.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 1.0
        if isinstance(part, nn.BatchNorm2d | nn.LayerNorm):
            part.weight.uniform_(0.25, 0.75)
            part.bias.uniform_(0, 0.5)
    network.train()(example(name, 4))  # gives batch norms statistics that keep the activations in range
    return network.eval()


def operations(network, name):
    """The floating-point operations of the products and convolutions, for one example."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # it misses the CPU's fused attention
        network(example(name, 1))
    return counter.get_total_flops()


def export(network, name, folder):
    """The path of ``network`` as ONNX, from the input ``x`` to the output ``y``, with an open batch and length."""
    path = Path(folder) / f"{name}.onnx"
    open_sizes = {0: "batch", 1: "tokens"} if isinstance(network, Bert) else {0: "batch"}
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": open_sizes}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (example(name, 2),), path, opset_version=20, dynamo=False, **names)
    return path
