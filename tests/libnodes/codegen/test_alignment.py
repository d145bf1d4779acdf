"""What a GPU's thread works out once for all its lanes."""

import itertools

import numpy as np
import pytest

from libnodes import Compute, expression
from libnodes.codegen.alignment import LEAD, with_lead
from libnodes.codegen.lanes import stride_along
from libnodes.expression import index, select
from libnodes.formulas.evaluate import number
from libnodes.formulas.space import Operand, output_axes
from tests.libnodes.cases import Cases

ROW, AXIS = output_axes(2)


def test_every_lane_keeps_its_value():
    i, shared = index(AXIS), 0
    for a, b, c in itertools.product((0, 3, -8, 16), (3, 4, 12, -8), (7, 8)):
        moved = i + a + index(ROW) * c
        for formula in (moved // b, moved % b // 4, (a - i) // b, select(moved % b < c, i, 0), select(i > c, i, 0)):
            rewritten = with_lead(formula, AXIS, 4)
            shared += LEAD.name in expression.symbols(rewritten)
            for row, at in itertools.product((0, 1), range(24)):
                values = {str(ROW): row, str(AXIS): at, LEAD.name: at - at % 4}
                assert number(rewritten, values) == number(formula, values), (formula, values)
    assert shared > 20


def test_a_load_behind_a_reshape_is_gapless_if_rows_fill_whole_lanes():
    x = Operand("x", "float16", (9, 16), (100, 1))
    load = x[index(AXIS) // 16, index(AXIS) % 16]
    assert [stride_along(with_lead(load, AXIS, lanes), AXIS, {"x": x}) for lanes in (8, 32)] == [1, None]


@pytest.mark.gpu
def test_joined_reshaped_and_transposed_rows_match_numpy():
    cases = Cases(seed=0)
    for _ in range(24):
        cases.begin("float16", "float32", "float64")
        rows, widths = cases.pick(3, 40), [cases.pick(4, 8, 8, 24, 32, 5) for _ in range(cases.pick(2, 5))]
        y = cases.apply(
            "Concat", lambda *xs: np.concatenate(xs, 2), *(cases.random([2, rows, n]) for n in widths), axis=2
        )
        order = cases.pick([0, 1, 2], [0, 2, 1], [1, 0, 2], [2, 1, 0])
        y = cases.apply("Transpose", lambda x, order=order: x.transpose(order), y, perm=order)
        if cases.pick(False, True):
            y = cases.apply("Flatten", lambda x: x.reshape(len(x), -1), y)
        cases.expect(cases.apply("Relu", lambda x: np.maximum(x, 0), y), f"{rows} x {widths} in the order {order}")
        x = cases.random([2, cases.pick(33, 64, 100), cases.pick(5, 32, 70)])
        cases.expect(cases.apply("Transpose", lambda x: x.swapaxes(1, 2), x, perm=[0, 2, 1]), f"{x[1].shape}")
        x = cases.random([2, cases.pick(5, 32, 70), cases.pick(33, 64, 100)])
        cases.expect(cases.apply("Transpose", np.transpose, x), f"{x[1].shape} reversed")
    cases.check(Compute, "cuda", "pure")
