"""A Llama of `transformers` as the ONNX file that onnxruntime-genai's builder writes for a GPU."""

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

#: The weights that share a scale in the 4-bit form.
BLOCK = 32


def in_four_bits(matrix):
    """The codes and the scales of ``matrix``, whose rows are outputs. It gets the values that they stand for."""
    blocks = matrix.view(len(matrix), -1, BLOCK)
    scales = (blocks.abs().amax(2, keepdim=True) / 7).clamp(min=1e-4)
    codes = (blocks / scales).round()
    blocks.copy_(codes * scales)
    codes = (codes + 8).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales.flatten()


class Writer:
    def __init__(self, is_quantized):
        self.nodes, self.weights, self.is_quantized = [], [], is_quantized

    def constant(self, value):
        value = value.cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
        self.weights.append(numpy_helper.from_array(value, f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def add(self, op_type, inputs, outputs=(None,), **attributes):
        """Gives the first and the last output. None stands for a new name."""
        names = [f"value{len(self.nodes)}_{n}" if name is None else name for n, name in enumerate(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, f"{op_type}{len(self.nodes)}", **attributes))
        return names[0] if len(names) == 1 else (names[0], names[-1])

    def linear(self, x, *layers, output=None):
        if not self.is_quantized:
            return self.add("MatMul", [x, self.constant(torch.cat([layer.weight for layer in layers]).T)], [output])
        parts = zip(*(in_four_bits(layer.weight) for layer in layers), strict=True)
        sizes = {"K": layers[0].in_features, "N": sum(layer.out_features for layer in layers), "block_size": BLOCK}
        inputs = [x, *(self.constant(torch.cat(part)) for part in parts)]
        return self.add("MatMulNBits", inputs, [output], domain="com.microsoft", bits=4, **sizes)

    def normalized(self, x, skipped, norm):
        """The norm of the sum, and the sum."""
        scale, how = self.constant(norm.weight), {"epsilon": norm.variance_epsilon}
        if skipped is None:
            return self.add("SimplifiedLayerNormalization", [x, scale], axis=-1, **how), x
        outputs = (None, "", "", None)
        return self.add("SkipSimplifiedLayerNormalization", [x, skipped, scale], outputs, domain="com.microsoft", **how)


def write(network, path, is_quantized, capacity):
    """``network`` is in fp16. If the file is quantized, the network gets the same rounded weights."""
    config, w = network.config, Writer(is_quantized)
    lengths = w.add("ReduceSum", ["attention_mask", w.constant([1])])
    lasts = w.add("Cast", [w.add("Sub", [lengths, w.constant([1])])], to=TensorProto.INT32)
    total = w.add("Cast", [w.add("Gather", [w.add("Shape", ["attention_mask"]), w.constant(1)])], to=TensorProto.INT32)
    table = network.model.embed_tokens.weight
    turns = network.model.rotary_emb(table, torch.arange(capacity, device=table.device)[None])
    turns = [w.constant(part[0, :, : config.head_dim // 2]) for part in turns]
    heads = {"num_heads": config.num_attention_heads, "kv_num_heads": config.num_key_value_heads}
    x, last, past, present = w.add("Gather", [w.constant(table), "input_ids"]), None, [], []
    for n, layer in enumerate(network.model.layers):
        past += [f"past_key_values.{n}.{kind}" for kind in ("key", "value")]
        present += [f"present.{n}.{kind}" for kind in ("key", "value")]
        attention, mlp = layer.self_attn, layer.mlp
        h, x = w.normalized(x, last, layer.input_layernorm)
        inputs = [w.linear(h, attention.q_proj, attention.k_proj, attention.v_proj), "", "", *past[-2:], lasts, total]
        h, _ = w.add(
            "GroupQueryAttention", inputs + turns, [None, *present[-2:]], domain="com.microsoft", do_rotary=1, **heads
        )
        h, x = w.normalized(x, w.linear(h, attention.o_proj), layer.post_attention_layernorm)
        gate = w.linear(h, mlp.gate_proj)
        gate = w.add("Mul", [gate, w.add("Sigmoid", [gate])])
        last = w.linear(w.add("Mul", [gate, w.linear(h, mlp.up_proj)]), mlp.down_proj)
    w.linear(w.normalized(x, last, network.model.norm)[0], network.lm_head, output="logits")

    def port(name, shape, kind=TensorProto.FLOAT16):
        return helper.make_tensor_value_info(name, kind, ["batch", *shape])

    def caches(names, length):
        return [port(name, [config.num_key_value_heads, length, config.head_dim]) for name in names]

    inputs = [port("input_ids", ["tokens"], TensorProto.INT64), port("attention_mask", ["total"], TensorProto.INT64)]
    outputs = [port("logits", ["tokens", config.vocab_size]), *caches(present, "total")]
    graph = helper.make_graph(w.nodes, "decoder", inputs + caches(past, "past"), outputs)
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    )
    for weight in w.weights:
        model.graph.initializer.add().CopyFrom(weight)
    onnx.save(model, path, save_as_external_data=True)
