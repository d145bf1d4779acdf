"""A quick run of each generator on fixed seeds, and the driver's handling of failures."""

import os
from dataclasses import replace

import pytest

from tests.fuzz import driver, graph_builds, graphs, programs
from tests.fuzz.driver import Trial, examine
from tests.fuzz.graph_cases import joined
from tests.ranks import on
from tests.sdfg_frontend.cases import oracle


def seed_for(way, ranks):
    return next(seed for seed in range(1000) if graphs.way_of(seed, ranks) == way)


def assert_clean(trial):
    outcome = examine(trial, shrink_for=30)
    assert not outcome.failures, str(outcome)
    assert outcome.right > 4 * outcome.refused


QUICK = {"optimized": 1, "tensor": 2, "split as imported": 3}


@pytest.mark.parametrize(
    ("way", "ranks"),
    [
        *QUICK.items(),
        pytest.param("unoptimized", 1, marks=pytest.mark.slow),
        *(
            pytest.param(way, 2 + n % 3, marks=pytest.mark.slow)
            for n, way in enumerate(dict.fromkeys(graph_builds.WAYS[1]))
            if way not in QUICK
        ),
    ],
)
def test_graphs_agree_with_onnx_runtime(way, ranks, device):
    ranks = min(ranks, 2) if device == "cuda" else ranks
    assert_clean(Trial("graphs", seed_for(way, ranks), (device,) * ranks, limit=10))


@pytest.mark.parametrize("devices", on("cpu", "cpu cpu cpu", "~cpu cpu", "cuda", "cuda cuda"))
def test_programs_agree_with_numpy(devices):
    assert_clean(Trial("programs", len(devices), tuple(devices), limit=10))


@pytest.mark.parametrize("devices", on("~cpu cpu cpu", "cuda cuda"))
def test_programs_that_shoal_splits_agree_with_numpy(devices):
    assert_clean(Trial("programs", 7, tuple(devices), limit=10))


def test_no_shrunk_program_loops_forever():
    case = replace(programs.draw(1, 1)[0], body="t = 0\nwhile t < 2:\n    u = t\n    t += 1")
    bodies = [variant.body for variant in programs.smaller(case)]
    assert any("while" in body for body in bodies)
    assert all("t += 1" in body for body in bodies if "while" in body)


def test_a_seed_gives_the_same_graphs_again_and_they_shrink_to_valid_ones():
    first, again = (graphs.draw(7, 3) for _ in range(2))
    assert list(map(str, first)) == list(map(str, again))
    variants = [variant for graph in first[:4] for variant in graphs.smaller(graph)]
    assert variants
    for variant in variants:
        feed = {name: variant.values[0][name] for name in variant.inputs}
        found = oracle(joined([variant], prefixed=False), feed)
        assert variant.mismatch(0, dict(zip(variant.outputs, found, strict=True))) is None
        assert variant.mismatch(0, {name: x + 1 for name, x in zip(variant.outputs, found, strict=True)}) or not any(
            x.size for x in found
        )


# This module is a generator too. Its cases are numbers: those from 40 are wrong, 13 raises, and 17 crashes.
def draw(seed, ranks):
    return [seed, 1, 2, 3, 0]


def run(cases, devices):
    if 17 in cases:
        os.abort()
    if 13 in cases or {5, 3} <= set(cases):
        raise ValueError("unlucky")
    return [driver.REFUSED if case == 0 else "too large" if case >= 40 else None for case in cases]


def smaller(case):
    return [case // 2, case - 1] if case >= 40 else []


@pytest.mark.parametrize(
    ("seed", "verdict", "blamed"),
    [
        (90, "too large", [40]),
        (13, "ValueError: unlucky", [13]),
        (17, "SIGABRT", [17]),
        (5, "unlucky", [5, 1, 2, 3, 0]),
    ],
)
def test_the_driver_finds_the_smallest_case_to_blame(seed, verdict, blamed):
    outcome = examine(Trial("test_generators", seed, ("cpu",)))
    ((found, cases),) = outcome.failures
    assert verdict in found
    assert (cases, outcome.refused) == (blamed, 1)
    assert outcome.right == 3 + (seed == 5)
