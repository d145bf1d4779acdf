"""The CPU's own exp, erf and tanh, over all magnitudes of float32."""

import math

import numpy as np
import pytest

import shoal
from tests.libnodes.cases import Cases

FUNCTIONS = {"Exp": np.exp, "Erf": np.vectorize(math.erf), "Tanh": np.tanh}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_results_are_within_two_units_in_the_last_place():
    x = np.concatenate(
        [
            np.arange(0, 1 << 32, 4099).astype(np.uint32).view(np.float32),
            np.linspace(-110, 110, 200_001, dtype=np.float32),
            np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, 88.72283, 88.72284, -103.97, -103.98, 0.6, 1, 4, 10]),
        ]
    )
    cases = Cases(seed=0)
    given = cases.given(x, False)
    for op_type, function in FUNCTIONS.items():
        cases.expect(cases.apply(op_type, function, given), op_type)
    with shoal.compile(cases.model(), devices="cpu") as program:
        results = program.run(cases.inputs)
    for name, (exact, _, what, *_) in cases.expected.items():
        found, rounded = results[name], exact.astype(np.float32)
        finite, zero = np.isfinite(rounded), exact == 0
        np.testing.assert_array_equal(found[~finite], rounded[~finite], what)
        np.testing.assert_array_equal(np.signbit(found[zero]), np.signbit(exact[zero]), what)
        assert np.max(np.abs(found - exact)[finite] / np.spacing(np.abs(rounded[finite]))) <= 2, what
