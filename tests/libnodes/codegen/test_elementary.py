"""The CPU's own elementary functions, over all magnitudes of float32."""

import math

import dace
import numpy as np
import pytest

import shoal
from tests.libnodes.cases import Cases

FUNCTIONS = {"Exp": np.exp, "Erf": np.vectorize(math.erf), "Tanh": np.tanh}
FUNCTIONS |= {name.title(): getattr(np, name) for name in ["log", "sin", "cos", "tan", "sinh", "cosh"]}
FUNCTIONS |= {f"A{name}": getattr(np, f"arc{name}") for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]}
N = dace.symbol("N")


def every_magnitude():
    return np.concatenate(
        [
            np.arange(0, 1 << 32, 4099).astype(np.uint32).view(np.float32),
            np.linspace(-110, 110, 200_001, dtype=np.float32),
            np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, 88.72283, 88.72284, -103.97, -103.98, 0.6, 1, -1, 4, 10]),
            np.float32(np.arange(10_000) * np.pi / 2),
        ]
    )


def assert_within_two_units(found, exact, what):
    rounded = exact.astype(np.float32)
    finite, zero = np.isfinite(rounded), exact == 0
    np.testing.assert_array_equal(found[~finite], rounded[~finite], what)
    np.testing.assert_array_equal(np.signbit(found[zero]), np.signbit(exact[zero]), what)
    assert np.max(np.abs(found - exact)[finite] / np.spacing(np.abs(rounded[finite]))) <= 2, what


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_results_are_within_two_units_in_the_last_place():
    cases = Cases(seed=0)
    given = cases.given(every_magnitude(), False)
    for op_type, function in FUNCTIONS.items():
        cases.expect(cases.apply(op_type, function, given), op_type)
    with shoal.compile(cases.model(), devices="cpu") as program:
        results = program.run(cases.inputs)
    for name, (exact, _, what, *_) in cases.expected.items():
        assert_within_two_units(results[name], exact, what)


def logarithms(x: dace.float32[N]):
    return np.log2(x), np.log10(x), np.log1p(x), np.expm1(x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_so_are_those_that_only_programs_call():
    x = every_magnitude()
    with shoal.compile(dace.program(logarithms), devices="cpu") as program:
        assert all(f"shoal::op::{name}(" in code_of(program) for name in ("log2", "log10", "log1p", "expm1"))
        for n, pair in enumerate(zip(program(x), logarithms(x.astype(float)), strict=True)):
            assert_within_two_units(*pair, f"result {n}")


def code_of(program):
    return "".join(path.read_text() for path in program._build.folder.rglob("*.cpp"))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_powers_follow_numpy_at_any_base_and_exponent():
    odd = np.float32([0, 1, 2, 3, 0.5, 0.3, 1e-45, 3e38, 2**24 - 1, 1 + 2**-23, 1 - 2**-24, np.inf, np.nan])
    cases, exponents = Cases(seed=0), np.concatenate([odd, -odd])
    bases = cases.given(np.concatenate([exponents, every_magnitude()[::50]])[:, None], False)
    cases.expect(cases.apply("Pow", np.power, bases, cases.given(exponents, False)), "any exponent")
    for exponent in (2, -1, 3):
        cases.expect(cases.apply("Pow", np.power, bases, cases.given(exponent, True)), f"the constant {exponent}")
    with shoal.compile(cases.model(), devices="cpu") as program:
        results = program.run(cases.inputs)
    for name, (exact, _, what, *_) in cases.expected.items():
        assert_within_two_units(results[name], exact, what)
