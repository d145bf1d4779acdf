"""Drawn maps, tiled, equal the original. Integers make the comparison exact."""

import copy
import random

import dace
import numpy as np
import pytest
from dace import Memlet, subsets

import shoal
from transforms import GPUMultiTransformMap

N = dace.symbol("N")
#: Map parameters stay within 0 and LAST, so that the drawn indices stay within EXTENT.
LAST, EXTENT = N + 2, 4 * N + 12
RESOLUTIONS = ["a + b", "a * b", "min(a, b)", "max(a, b)", "a ^ b", "a | b", "a + b + a * b", "a - b"]
CHAINS, MAPS_PER_CHAIN = 5, 3


def draw_range(draw):
    last = draw.choice([N - 1, N - 1, N - 3, LAST, N // 2, 2, 0])
    return draw.choice([0, 0, 1, 2]), last, draw.choice([1, 1, 1, 2, 3])


def draw_index(draw, parameters):
    terms = (draw.choice([1, 1, 2]) * draw.choice([p, p, LAST - p]) for p in parameters)
    return sum(terms) + draw.randrange(4)


def add_map(draw, state, sources, target):
    parameters = [dace.symbol(name) for name in "ijk"[: draw.randint(1, 3)]]

    def element(array, groups=None, **options):
        groups = groups or [draw.sample(parameters, min(len(parameters), draw.choice([0, 1, 1, 2]))) for _ in range(2)]
        return Memlet(data=array, subset=subsets.Range.from_indices([draw_index(draw, g) for g in groups]), **options)

    if len(parameters) < 3 and draw.random() < 0.5:
        written = element(target, draw.sample([parameters[:1], parameters[1:]], 2))
    else:
        written = element(target, wcr=f"lambda a, b: {draw.choice(RESOLUTIONS)}")
    return state.add_mapped_tasklet(
        state.label,
        {str(p): subsets.Range([draw_range(draw)]) for p in parameters},
        {name: element(draw.choice(sources)) for name in "uv"},
        f"w = (u + 3 * v + {' + '.join(map(str, parameters))}) % 13 + 1",
        {"w": written},
        external_edges=True,
    )


def draw_program(draw, dtype):
    """Each chain passes three arrays from map to map, so that values must move between ranks."""
    sdfg = dace.SDFG("drawn")
    state = sdfg.add_state()
    for chain in range(CHAINS):
        arrays = [sdfg.add_array(f"x{chain}_{n}", [EXTENT, EXTENT], dtype)[0] for n in range(3)]
        for step in range(MAPS_PER_CHAIN):
            state = sdfg.add_state_after(state, f"map{chain}_{step}")
            draw.shuffle(arrays)
            add_map(draw, state, arrays[1:], arrays[0])
    return sdfg


def tile_all(draw, sdfg, ranks):
    for state in sdfg.states():
        for entry in [node for node in state.nodes() if isinstance(node, dace.nodes.MapEntry)]:
            options = {
                "dim_idx": draw.randrange(len(entry.map.params)),
                "number_of_gpus": draw.choice([None, None, ranks, draw.randint(1, ranks)]),
                "skip_scalar": draw.random() < 0.5,
            }
            GPUMultiTransformMap.apply_to(sdfg, options, map_entry=entry)
    sdfg.validate()


@pytest.mark.parametrize(
    ("seed", "device"),
    [pytest.param(seed, "cpu", marks=pytest.mark.slow) for seed in range(4)]
    + [pytest.param(seed, "cuda", marks=pytest.mark.gpu) for seed in (4, 5)],
)
def test_tiled_maps_equal_the_original(seed, device):
    draw = random.Random(seed)
    dtype = dace.uint64 if seed % 2 else dace.uint32
    original, ranks = draw_program(draw, dtype), draw.randint(2, 5)
    tiled = copy.deepcopy(original)
    tile_all(draw, tiled, ranks)
    with shoal.compile(original, devices="cpu") as one, shoal.compile(tiled, devices=[device] * ranks) as many:
        for n in (11, 0, 1, 2, 3, 6):
            values = np.random.default_rng(n).integers(1, 9, (len(original.arrays), 4 * n + 12, 4 * n + 12), dtype.type)
            expected, found = values.copy(), values.copy()
            one(**dict(zip(original.arrays, expected, strict=True)))
            many(**dict(zip(original.arrays, found, strict=True)))
            assert n < 11 or (expected != values).any()
            for name, ours, theirs in zip(original.arrays, found, expected, strict=True):
                np.testing.assert_array_equal(ours, theirs, f"{name} with N = {n} on {ranks} ranks")
