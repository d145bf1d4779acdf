"""Public transformers, exported with either of PyTorch's exporters. Exports are kept in the tests' cache."""

import os
import shutil
from pathlib import Path

import torch
import transformers

BATCH, TOKENS, PAST = "batch", "tokens", "past"


class _Flat(torch.nn.Module):
    """Calls ``function(model, *tensors)``, since exporters take only tensors."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *tensors):
        return self.function(self.model, *tensors)


def export(name, exporter, make):
    """The path of an export. ``make()`` gives the model, its function, and (example, open axes) for each input."""
    folder = Path(os.environ["SHOAL_CACHE_DIR"]).parent / "exports" / f"{name.replace('/', '--')}-{exporter}"
    if not folder.exists():
        model, function, inputs = make()
        partial = folder.with_name(f"{folder.name}.{os.getpid()}")
        partial.mkdir(parents=True)
        axes = {key: open_axes for key, (_, open_axes) in inputs.items()}
        options = {"dynamic_shapes": (tuple(axes.values()),)} if exporter == "dynamo" else {"dynamic_axes": axes}
        with torch.no_grad():
            torch.onnx.export(
                _Flat(model, function).eval(),
                tuple(example for example, _ in inputs.values()),
                partial / "model.onnx",
                input_names=list(inputs),
                dynamo=exporter == "dynamo",
                verbose=False,
                **options,
            )
        try:
            partial.rename(folder)
        except OSError:  # another worker was quicker
            shutil.rmtree(partial)
    return folder / "model.onnx"


def _tokens(length=7, axis=TOKENS):
    return torch.ones(2, length, dtype=torch.int64), {0: BATCH, 1: axis}


def encoder(name, exporter, **config):
    """``input_ids`` and ``attention_mask`` to the last hidden state."""

    def function(model, ids, mask):
        return model(input_ids=ids, attention_mask=mask).last_hidden_state

    def make():
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, **config)
        return model, function, {"input_ids": _tokens(), "attention_mask": _tokens()}

    return export("-".join([name, *config.values()]), exporter, make)


def vision(name, exporter, is_any_size=False):
    """``pixel_values`` to the last hidden state."""

    def make():
        model = transformers.AutoModel.from_pretrained(name)
        images = torch.zeros(2, 3, 224, 224), {0: BATCH}
        if is_any_size:
            images = torch.zeros(2, 3, 224, 252), {0: BATCH, 2: "height", 3: "width"}
        return model, lambda model, images: model(images).last_hidden_state, {"pixel_values": images}

    return export(name, exporter, make)


def recognizer(name, exporter):
    """``audio`` to the logits of letters."""

    def make():
        model = transformers.AutoModelForCTC.from_pretrained(name)
        return (
            model,
            lambda model, audio: model(audio).logits,
            {"audio": (torch.zeros(2, 8000), {0: BATCH, 1: "samples"})},
        )

    return export(name, exporter, make)


def translator(name, exporter):
    """``input_ids``, ``attention_mask`` and ``decoder_ids`` to the logits."""

    def function(model, ids, mask, decoder_ids):
        return model(input_ids=ids, attention_mask=mask, decoder_input_ids=decoder_ids, use_cache=False).logits

    def make():
        inputs = {"input_ids": _tokens(), "attention_mask": _tokens(), "decoder_ids": _tokens(3, "targets")}
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(name), function, inputs

    return export(name, exporter, make)


def decoder(name, exporter):
    """``input_ids`` and ``attention_mask`` to the logits."""

    def function(model, ids, mask):
        return model(input_ids=ids, attention_mask=mask, use_cache=False).logits

    def make():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model, function, {"input_ids": _tokens(), "attention_mask": _tokens()}

    return export(name, exporter, make)


def cached_decoder(name, exporter):
    """The same with the inputs ``past_0``, ``past_1``..., each layer's keys and values. New ones follow the logits."""

    def function(model, ids, mask, *past):
        cache = transformers.DynamicCache(config=model.config)
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = model(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    def make():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        config = model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        shape = (2, heads, 5, config.hidden_size // config.num_attention_heads)
        past = {f"past_{n}": (torch.zeros(shape), {0: BATCH, 2: PAST}) for n in range(2 * config.num_hidden_layers)}
        return model, function, {"input_ids": _tokens(3), "attention_mask": _tokens(8, "total"), **past}

    return export(f"{name}-cached", exporter, make)


def whisper_decoder(name, exporter):
    """``input_ids``, the encoder's ``audio`` and the ``past`` of self-attention, to the logits and the new cache."""

    def function(model, ids, audio, *past):
        own = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            own.update(keys, values, layer)
        cache = transformers.EncoderDecoderCache(own, transformers.DynamicCache())
        hidden = model.model.decoder(ids, encoder_hidden_states=audio, past_key_values=cache, use_cache=True)[0]
        return model.proj_out(hidden), *(tensor for layer in own.layers for tensor in (layer.keys, layer.values))

    def make():
        model = transformers.WhisperForConditionalGeneration.from_pretrained(name, attn_implementation="eager")
        width, heads = model.config.d_model, model.config.decoder_attention_heads
        cache = torch.zeros(2, heads, 5, width // heads), {0: BATCH, 2: PAST}
        inputs = {"input_ids": _tokens(3), "audio": (torch.zeros(2, 9, width), {0: BATCH, 1: "frames"})}
        return model, function, inputs | {f"past_{n}": cache for n in range(2 * model.config.decoder_layers)}

    return export(f"{name}-decoder", exporter, make)
