"""The networks that the benchmarks time, as PyTorch modules with seeded random weights, and their ONNX exports.

Each takes one tensor and gives one. The token 0 is padding, from which a network with a mask makes it. Those of
torchvision and timm are there if their package is.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import own_networks
import torch
import transformers as hf
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


@dataclass(frozen=True)
class Network:
    make: Callable[[], nn.Module]
    #: That of one example. Tokens have one dimension, which stays open in the export.
    shape: tuple[int, ...] = (3, 224, 224)
    vocabulary: int | None = None
    #: The large batch on a GPU.
    batch: int = 32
    attends: bool = False


class Wrapped(nn.Module):
    """A model that is called through ``function(model, x)``."""

    def __init__(self, model, function=lambda model, x: model(x).logits):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, x):
        return self.function(self.model, x)


def configured(kind, config, *function):
    return Wrapped(kind.from_config(config), *function)


def classifier(config, **settings):
    return lambda: configured(hf.AutoModelForImageClassification, config(num_labels=1000, **settings))


def masked_bert():
    return configured(hf.AutoModel, hf.BertConfig(), lambda model, x: model(x, attention_mask=x != 0).last_hidden_state)


def llama():
    """The shape of SmolLM2-135M, in which three heads share their keys. It gives the last position's logits."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    config = hf.LlamaConfig(num_attention_heads=9, num_key_value_heads=3, use_cache=False, **sizes)
    return configured(hf.AutoModelForCausalLM, config, lambda model, x: model(x, x != 0, logits_to_keep=1).logits)


def t5():
    def translate(model, x):
        return model(input_ids=x, attention_mask=x != 0, decoder_input_ids=x[:, :32]).logits

    return configured(hf.AutoModelForSeq2SeqLM, hf.T5Config(use_cache=False), translate)


def whisper():
    """The encoder of Whisper base: six layers of 512, over 1,500 frames."""
    sizes = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
    config = hf.WhisperConfig(decoder_layers=0, **sizes)
    return configured(hf.AutoModel, config, lambda model, x: model.encoder(x).last_hidden_state)


def detr():
    backbone = hf.ResNetConfig(out_features=["stage4"])
    return configured(hf.AutoModelForObjectDetection, hf.DetrConfig(backbone_config=backbone, num_labels=91))


def segformer():
    return configured(hf.AutoModelForSemanticSegmentation, hf.SegformerConfig(num_labels=150))


def wav2vec2():
    """It has no mask. `transformers` would make one while it is traced, on which PyTorch leaves fused attention."""
    hf.AttentionInterface.register("unmasked", hf.AttentionInterface()["sdpa"])
    return configured(hf.AutoModelForCTC, hf.Wav2Vec2Config(mask_time_prob=0, attn_implementation="unmasked"))


def deeplab():
    """Its head has dilations of up to 36."""
    model = import_module("torchvision.models.segmentation").deeplabv3_mobilenet_v3_large(weights_backbone=None)
    return Wrapped(model, lambda model, x: model(x)["out"])


_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}
NETWORKS = {
    "resnet50": Network(classifier(hf.ResNetConfig), batch=64),
    "mobilenetv2": Network(classifier(hf.MobileNetV2Config, tf_padding=False), batch=64),
    "bert": Network(own_networks.Bert, (own_networks.TOKENS,), own_networks.VOCABULARY, 64, attends=True),
    "vit": Network(own_networks.Vit, batch=64, attends=True),
    "efficientnet": Network(classifier(hf.EfficientNetConfig, **_B0)),
    "convnext": Network(classifier(hf.ConvNextConfig, layer_scale_init_value=0.1)),
    "densenet": Network(own_networks.DenseNet),
    "swin": Network(classifier(hf.SwinConfig)),
    "unet": Network(own_networks.UNet, (3, 256, 256), batch=8, attends=True),
    "segformer": Network(segformer, (3, 512, 512), batch=8),
    "detr": Network(detr, (3, 480, 640), batch=8),
    "lstm": Network(own_networks.Lstm, (128, 256)),
    "masked_bert": Network(masked_bert, (384,), 30522, attends=True),
    "llama": Network(llama, (512,), 49152, 8, attends=True),
    "t5": Network(t5, (128,), 32128),
    "whisper": Network(whisper, (80, 3000), batch=8, attends=True),
    "wav2vec2": Network(wav2vec2, (80000,), batch=8, attends=True),
}
if find_spec("torchvision"):
    NETWORKS["deeplab"] = Network(deeplab, (3, 384, 384), batch=8)
    NETWORKS["shufflenet"] = Network(lambda: import_module("torchvision.models").shufflenet_v2_x1_0(), batch=64)
if find_spec("timm"):
    NETWORKS["ghostnet"] = Network(lambda: import_module("timm").create_model("ghostnet_100"), batch=64)
    NETWORKS["mixnet"] = Network(lambda: import_module("timm").create_model("mixnet_m"), batch=64)


def example(name, batch):
    network, generator = NETWORKS[name], torch.Generator().manual_seed(batch)
    if network.vocabulary is None:
        return torch.randn(batch, *network.shape, generator=generator)
    (count,) = network.shape
    lengths = torch.randint(count // 2, count, (batch, 1), generator=generator)
    return torch.randint(1, network.vocabulary, (batch, count), generator=generator) * (torch.arange(count) < lengths)


def module(name):
    torch.manual_seed(0)
    network = NETWORKS[name].make().requires_grad_(False)
    for part in network.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 1.0
        if isinstance(part, nn.BatchNorm2d | nn.LayerNorm | nn.GroupNorm):
            part.weight.uniform_(0.25, 0.75)
            part.bias.uniform_(0, 0.5)
    if any(isinstance(part, nn.BatchNorm2d) for part in network.modules()):
        network.train()(example(name, 4))  # gives them statistics that keep the activations in range
    return network.eval()


def operations(network, name):
    """The floating-point operations of the products and convolutions, for one example."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # it misses the CPU's fused attention
        network(example(name, 1))
    return counter.get_total_flops()


def export(network, name, folder):
    """The path of ``network`` as ONNX, from the input ``x`` to the output ``y``, with an open batch and length."""
    path = Path(folder) / f"{name}.onnx"
    open_sizes = {0: "batch", 1: "tokens"} if NETWORKS[name].vocabulary else {0: "batch"}
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": open_sizes}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (example(name, 2),), path, opset_version=20, dynamo=False, **names)
    return path
