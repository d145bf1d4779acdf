"""A decoder of Llama 3.2 1B's shape on a GPU, generating at batch 1, in fp16 and with weights of four bits.

Shoal runs a user's loop over `session.run`. PyTorch has a cache of a fixed size, and replays its compiled step as a
CUDA graph. On both sides a step takes a token from the host and gives its logits back, and the tokens are the same.
"""

import argparse
import copy
import statistics
import tempfile
import time
from pathlib import Path

import decoder_file
import numpy as np
import torch
import torch._inductor.config
import transformers as hf

import shoal

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 8}


class Peer(torch.nn.Module):
    """One step of ``network``, with the queries, keys and values in one product and both halves of the gate in one."""

    def __init__(self, network, capacity):
        super().__init__()
        self.network, config, device = network, network.config, network.device
        layers = network.model.layers
        self.packed = [
            torch.cat([x.self_attn.q_proj.weight, x.self_attn.k_proj.weight, x.self_attn.v_proj.weight]) for x in layers
        ]
        self.gated = [torch.cat([x.mlp.gate_proj.weight, x.mlp.up_proj.weight]) for x in layers]
        shape = (1, config.num_key_value_heads, capacity, config.head_dim)
        self.caches = [[torch.zeros(shape, dtype=torch.float16, device=device) for _ in "kv"] for _ in layers]
        self.places = torch.arange(capacity, device=device)
        self.turns = network.model.rotary_emb(self.packed[0], self.places[None])

    def forward(self, token, place):
        model, config, functional = self.network.model, self.network.config, torch.nn.functional
        x, (cos, sin), mask = model.embed_tokens(token), (part[0, place] for part in self.turns), self.places <= place
        heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        for layer, packed, gated, (keys, values) in zip(
            model.layers, self.packed, self.gated, self.caches, strict=True
        ):
            q, k, v = (
                functional.linear(layer.input_layernorm(x), packed).view(1, -1, 1, config.head_dim).split(heads, 1)
            )
            q, k = (t * cos + torch.cat([-t.chunk(2, 3)[1], t.chunk(2, 3)[0]], 3) * sin for t in (q, k))
            keys[:, :, place], values[:, :, place] = k, v
            # The heads that share keys are queries of one head, which all of PyTorch's fused kernels take.
            mixed = functional.scaled_dot_product_attention(
                q.view(1, heads[1], -1, config.head_dim), keys, values, mask[None]
            )
            x = x + layer.self_attn.o_proj(mixed.reshape(x.shape))
            gate, up = functional.linear(layer.post_attention_layernorm(x), gated).chunk(2, 2)
            x = x + layer.mlp.down_proj(functional.silu(gate) * up)
        return self.network.lm_head(model.norm(x))


def replayed(network, capacity):
    """A function from a token and its place to the logits."""
    torch._inductor.config.freezing = True
    step, graph, stream = torch.compile(Peer(network, capacity)), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    given = torch.zeros(2, dtype=torch.int64, device="cuda")
    arguments = given[:1].view(1, 1), given[1:]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(*arguments)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        logits = step(*arguments)

    def call(token, place):
        given.copy_(torch.tensor([token, place]))
        graph.replay()
        return logits.cpu().numpy()

    return call


def generate(step, tokens, prompt):
    """The mean milliseconds of a step after the prompt, and the last logits."""
    start = time.perf_counter()
    for place in range(prompt, len(tokens)):
        logits = step(tokens[place], place)
    return (time.perf_counter() - start) * 1e3 / (len(tokens) - prompt), logits


def with_shoal(program, tokens, prompt):
    with program.session(capacity=len(tokens)) as session:

        def step(token, place):
            given = {"input_ids": np.reshape(token, (1, -1)), "attention_mask": np.ones((1, place + 1), np.int64)}
            return session.run(given)["logits"]

        step(tokens[:prompt], prompt - 1)
        return generate(step, tokens, prompt)


def with_peer(step, tokens, prompt):
    generate(step, tokens[:prompt], 0)
    return generate(step, tokens, prompt)


def prepared(form, folder, capacity):
    """The program, the network with its weights, and the bytes that it takes on the GPU and in its file."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        network = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**SHAPE), dtype=torch.float16).eval()
    (path := Path(folder, form, "model.onnx")).parent.mkdir()
    decoder_file.write(network, path, form == "int4", capacity)
    before = torch.cuda.mem_get_info()[0]
    program = shoal.compile(path, devices="cuda", carry=True)
    return program, network, before - torch.cuda.mem_get_info()[0], sum(x.stat().st_size for x in path.parent.iterdir())


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", nargs="+", choices=["fp16", "int4"], default=["fp16", "int4"])
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--length", type=int, default=512)
    options = parser.parse_args()
    tokens, contenders = np.random.default_rng(0).integers(0, SHAPE["vocab_size"], options.length).tolist(), {}
    with tempfile.TemporaryDirectory() as folder:
        for form in options.forms:
            program, network, held, stored = prepared(form, folder, options.length)
            print(f"{form}: {held / 1e6:.0f} MB on the GPU, {held / stored:.2f}x its file", flush=True)
            wide = copy.deepcopy(network).float()
            right = wide(torch.tensor([tokens], device="cuda"), logits_to_keep=1).logits.cpu().numpy()
            contenders[f"Shoal {form}"] = with_shoal, program, right
            if form == "fp16":
                contenders["torch.compile"] = with_peer, replayed(network, options.length), right
        turns = [[run(own, tokens, options.prompt) for run, own, _ in contenders.values()] for _ in range(4)]
    for (name, (*_, right)), found in zip(contenders.items(), zip(*turns[1:], strict=True), strict=True):
        error = np.linalg.norm(found[-1][1] - right) / np.linalg.norm(right)
        print(f"{name}: {statistics.median(ms for ms, _ in found):.3f} ms a token, error {error:.1e}")
        if not error < 0.05:
            raise RuntimeError(f"{name} is wrong")
    print(torch.cuda.get_device_name())


if __name__ == "__main__":
    main()
