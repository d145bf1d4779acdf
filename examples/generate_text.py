"""Generates text with a decoder, whose cache of keys and values stays on the devices.

Usage: python generate_text.py FOLDER PROMPT [DEVICE ...]

FOLDER has a model.onnx and its tokenizer, as onnxruntime-genai's builder writes them:

    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -o FOLDER -p int4 -e cpu
"""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import shoal

MOST_TOKENS = 256


def generate(program: shoal.Program, prompt: list[int], count: int) -> Iterator[int]:
    """Takes the likeliest token each time."""
    tokens = np.array([prompt])
    with program.session(capacity=len(prompt) + count) as session:
        for _ in range(count):
            places = np.arange(session.length + tokens.shape[1])[None]
            given = {
                "input_ids": tokens,
                "attention_mask": np.ones_like(places),
                "position_ids": places[:, session.length :],
            }
            tokens = session.run({name: given[name] for name in session.inputs})["logits"][:, -1:].argmax(-1)
            yield int(tokens[0, 0])


def main(folder: str, question: str, *devices: str) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    with shoal.compile(Path(folder, "model.onnx"), devices=devices or None, carry=True) as program:
        tokens = generate(program, chat["input_ids"], MOST_TOKENS)
        print(tokenizer.decode(list(itertools.takewhile(lambda token: token != tokenizer.eos_token_id, tokens))))


if __name__ == "__main__":
    main(*sys.argv[1:])
