"""Each conflict resolution combines the writes of several ranks, for each type."""

import functools

import dace
import numpy as np
import pytest

import shoal
from tests.ranks import on
from transforms import GPUMultiTransformMap

N = dace.symbol("N")
FLOATS, COMPLEX = [dace.float16, dace.float32, dace.float64], [dace.complex64, dace.complex128]
INTEGERS = [dace.int8, dace.uint8, dace.int16, dace.uint16, dace.int32, dace.uint32, dace.int64, dace.uint64]
#: A resolution, the same for NumPy, and its types.
KINDS = [
    ("a + b", np.add, INTEGERS + FLOATS + COMPLEX),
    ("a * b", np.multiply, INTEGERS + FLOATS + COMPLEX),
    ("a - b", np.subtract, INTEGERS + FLOATS + COMPLEX),
    ("min(a, b)", np.minimum, [*INTEGERS, *FLOATS, dace.bool_]),
    ("max(a, b)", np.maximum, [*INTEGERS, *FLOATS, dace.bool_]),
    ("a + b + a * b", lambda a, b: a + b + a * b, INTEGERS + FLOATS[1:] + COMPLEX),
    ("a & b", np.bitwise_and, [*INTEGERS, dace.bool_]),
    ("a | b", np.bitwise_or, [*INTEGERS, dace.bool_]),
    ("a ^ b", np.bitwise_xor, [*INTEGERS, dace.bool_]),
    ("a and b", np.logical_and, [dace.bool_]),
    ("a or b", np.logical_or, [dace.bool_]),
]
EVERY = [(wcr, fold, dtype) for wcr, fold, types in KINDS for dtype in types]
SOME = [case for case in EVERY if case[2] in (dace.float64, dace.complex128) or case[0] == "a or b"]


def values(dtype, n):
    drawn = np.random.default_rng(n).integers(-2, 3, (2, n + 1, 3))
    return (drawn[0] + 1j * drawn[1] if dtype.kind == "c" else drawn[0]).astype(dtype)


@pytest.mark.parametrize("devices", on("cpu cpu cpu", "cuda cuda"))
@pytest.mark.parametrize(
    "cases", [pytest.param(SOME, id="some"), pytest.param(EVERY, id="every", marks=pytest.mark.slow)]
)
def test_ranks_combine_their_writes(cases, devices):
    sdfg = dace.SDFG("resolutions")
    state = sdfg.add_state()
    for n, (wcr, _, dtype) in enumerate(cases):
        sdfg.add_array(f"x{n}", [N, 3], dtype), sdfg.add_array(f"y{n}", [3], dtype)
        read, write = dace.Memlet(f"x{n}[i, j]"), dace.Memlet(f"y{n}[j]", wcr=f"lambda a, b: {wcr}")
        state = sdfg.add_state_after(state)
        _, entry, _ = state.add_mapped_tasklet(
            f"fold{n}", {"i": "0:N", "j": "0:3"}, {"u": read}, "w = u", {"w": write}, external_edges=True
        )
        GPUMultiTransformMap.apply_to(sdfg, map_entry=entry, save=False)
    with shoal.compile(sdfg, devices=devices) as program:
        for length in (5, 1, 0):
            given = [values(dtype.as_numpy_dtype(), length) for _, _, dtype in cases]
            expected = [
                functools.reduce(fold, x[1:], x[0].copy()) for (_, fold, _), x in zip(cases, given, strict=True)
            ]
            program(**{f"{name}{n}": part for n, x in enumerate(given) for name, part in (("x", x[1:]), ("y", x[0]))})
            wrong = [case[::2] for case, x, y in zip(cases, given, expected, strict=True) if (x[0] != y).any()]
            assert wrong == [], f"with N = {length}"


@pytest.mark.parametrize("devices", on("~cpu cpu", "cuda cuda"))
def test_a_partial_result_may_be_an_empty_slice(devices):
    @dace.program
    def inner_sums(b: dace.int64[N, 7]):
        return np.sum(b[1:-1, ::3], axis=1)

    sdfg = inner_sums.to_sdfg()
    sdfg.expand_library_nodes()
    sdfg.apply_transformations_repeated(GPUMultiTransformMap, {"dim_idx": 1})
    with shoal.compile(sdfg, devices=devices) as program:
        assert [program(np.ones((n, 7), np.int64)).tolist() for n in (0, 4)] == [[], [3, 3]]


@pytest.mark.parametrize("devices", on("cpu cpu", "cuda cuda"))
def test_ranks_add_to_an_element_that_moves_with_a_loop(devices):
    @dace.program
    def moving(b: dace.int64[N], c: dace.int64[N, 3]):
        for j in range(2, 0, -1):
            for k in range(N - 1):
                for i in dace.map[0:N]:
                    b[(k + 1) % N] += c[i, j]

    sdfg, b, c = moving.to_sdfg(), np.arange(5), np.arange(15).reshape(5, 3)
    assert sdfg.apply_transformations_repeated(GPUMultiTransformMap)
    with shoal.compile(sdfg, devices=devices) as program:
        program(b, c.copy())
    assert b.tolist() == [0, *(np.arange(1, 5) + c[:, 1:].sum())]
