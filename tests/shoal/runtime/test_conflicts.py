"""Threads that write to one element lose no update, for each type and conflict resolution."""

import functools

import dace
import numpy as np
import pytest

import shoal

INTEGERS = [getattr(dace, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMBERS = [*INTEGERS, dace.float16, dace.float32, dace.float64]
#: A resolution, the same for NumPy's scalars, and its types.
KINDS = [
    ("a + b", np.add, NUMBERS),
    ("a * b", np.multiply, NUMBERS),
    ("min(a, b)", np.minimum, NUMBERS),
    ("max(a, b)", np.maximum, NUMBERS),
    ("a + b + a * b", lambda a, b: a + b + a * b, INTEGERS),
    ("a & b", np.bitwise_and, INTEGERS),
    ("a | b", np.bitwise_or, INTEGERS),
    ("a ^ b", np.bitwise_xor, INTEGERS),
    ("a and b", np.logical_and, [dace.bool_]),
    ("a or b", np.logical_or, [dace.bool_]),
]
CASES = [(wcr, fold, dtype) for wcr, fold, types in KINDS for dtype in types]
WRITES, TARGETS = 512, 5


def values(wcr, dtype, seed):
    """Values whose fold is exact in any order, and does not settle at zero."""
    random, shape = np.random.default_rng(seed), (WRITES + 1, TARGETS)
    if dtype == np.bool_:
        return (random.random(shape) < 1 / WRITES) ^ ("and" in wcr)
    if dtype.kind == "f":
        return (random.choice([-1, 1], shape) * np.where(random.random(shape) < 0.01, 2, 1)).astype(dtype)
    drawn = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    rare = np.where(random.random(shape) < 0.005, drawn, 0)
    return {"a * b": drawn | 1, "a + b + a * b": drawn >> 1 << 1, "a & b": ~rare, "a | b": rare}.get(wcr, drawn)


@pytest.mark.gpu
def test_no_update_is_lost_on_a_gpu():
    sdfg, arrays = dace.SDFG("conflicts"), {}
    state = sdfg.add_state()
    for n, (wcr, _, dtype) in enumerate(CASES):
        first, *rest = values(wcr, dtype.as_numpy_dtype(), n)
        arrays |= {f"x{n}": np.array(rest), f"y{n}": first}
        sdfg.add_array(f"x{n}", [WRITES, TARGETS], dtype), sdfg.add_array(f"y{n}", [TARGETS], dtype)
        read, write = dace.Memlet(f"x{n}[i, j]"), dace.Memlet(f"y{n}[j]", wcr=f"lambda a, b: {wcr}")
        ranges = {"j": f"0:{TARGETS}", "i": f"0:{WRITES}"}
        state.add_mapped_tasklet(f"fold{n}", ranges, {"u": read}, "w = u", {"w": write}, external_edges=True)
    expected = [functools.reduce(fold, arrays[f"x{n}"], arrays[f"y{n}"]) for n, (_, fold, _) in enumerate(CASES)]
    with shoal.compile(sdfg, devices="cuda") as program:
        program(**arrays)
    wrong = [(wcr, dtype) for n, (wcr, _, dtype) in enumerate(CASES) if (arrays[f"y{n}"] != expected[n]).any()]
    assert wrong == []
