"""Encodes a batch of texts of any lengths, as one vector each. Usage: python text_encoder.py [DEVICE]"""

import math
import sys

import dace
import numpy as np

import libnodes
import shoal

TOKENS, TEXTS, LONGEST, BUCKETS, WIDTH, HIDDEN = (
    dace.symbol(name) for name in ("TOKENS", "TEXTS", "LONGEST", "BUCKETS", "WIDTH", "HIDDEN")
)
WINDOW, PIECES = 3, 2


@dace.program
def encode(
    tokens: dace.uint32[TOKENS],  # of all texts, one text after another
    lengths: dace.int64[TEXTS],  # none above LONGEST
    starts: dace.int64[TEXTS],
    table: dace.float32[BUCKETS, WIDTH],
    weights: dace.float32[WINDOW, WIDTH, PIECES, HIDDEN],
):
    # Two hashes pick two rows, so that tokens which collide in one still differ.
    embedded = np.empty((TOKENS, WIDTH), np.float32)
    for t, d in dace.map[0:TOKENS, 0:WIDTH]:
        token = np.int64(tokens[t])
        first, second = (token * 1540483477 >> 16) % BUCKETS, (token * 461845907 >> 16) % BUCKETS
        embedded[t, d] = table[first, d] + table[second, d]

    # Each text gets its positions, and zeros on both sides, so that no window sees another text.
    padded = np.zeros((TEXTS, LONGEST + WINDOW - 1, WIDTH), np.float32)
    for s, p, d in dace.map[0:TEXTS, 0:LONGEST, 0:WIDTH]:
        if p < lengths[s]:
            angle = p * math.exp(-9.21 * (d - d % 2) / WIDTH)
            padded[s, p + WINDOW // 2, d] = embedded[starts[s] + p, d] + math.sin(angle + d % 2 * (math.pi / 2))

    # Maxout: the largest of several linear functions of the window around each token.
    hidden = np.empty((TOKENS, HIDDEN), np.float32)
    for s, p, h in dace.map[0:TEXTS, 0:LONGEST, 0:HIDDEN]:
        if p < lengths[s]:
            largest = np.float32(-np.inf)
            for piece in range(PIECES):
                total = np.float32(0)
                for w in range(WINDOW):
                    for d in range(WIDTH):
                        total += padded[s, p + w, d] * weights[w, d, piece, h]
                largest = max(largest, total)
            hidden[starts[s] + p, h] = largest

    return libnodes.segment_mean(hidden, lengths) + libnodes.segment_max(hidden, lengths)


def encode_with_numpy(tokens, table, weights):
    """The vector of one text."""
    if len(tokens) == 0:
        return np.zeros(weights.shape[-1])
    d = np.arange(table.shape[1])
    angles = np.outer(range(len(tokens)), np.exp(-9.21 * (d - d % 2) / len(d)))
    x = sum(table[(np.int64(tokens) * factor >> 16) % len(table)] for factor in (1540483477, 461845907))
    x = np.pad(x + np.where(d % 2, np.cos(angles), np.sin(angles)), [(WINDOW // 2, WINDOW // 2), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(x, WINDOW, axis=0)
    hidden = np.einsum("tdw,wdph->tph", windows, weights).max(axis=1)
    return hidden.mean(axis=0) + hidden.max(axis=0)


def main(device):
    random = np.random.default_rng(0)
    lengths = np.array([5, 0, 12, 1, 7])
    starts = np.cumsum(lengths) - lengths
    tokens = random.integers(1 << 32, size=lengths.sum(), dtype=np.uint32)
    table = random.standard_normal((1000, 16), np.float32)
    weights = random.standard_normal((WINDOW, 16, PIECES, 8), np.float32)
    with shoal.compile(encode, devices=device) as program:
        vectors = program(tokens, lengths, starts, table, weights, LONGEST=lengths.max())
    expected = [encode_with_numpy(text, table, weights) for text in np.split(tokens, starts[1:])]
    np.testing.assert_allclose(vectors, expected, rtol=1e-4, atol=1e-4)
    print("the text encoder matches NumPy on", device)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "cpu")
