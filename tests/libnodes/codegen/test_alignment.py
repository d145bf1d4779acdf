"""What a GPU's thread works out once for all its lanes."""

import itertools
import re

import numpy as np
import pytest

import shoal
from libnodes import Compute, expression
from libnodes.build.settings import dace_settings
from libnodes.codegen.alignment import LEAD, known_factor, with_lead
from libnodes.codegen.lanes import stride_along
from libnodes.expression import index, select
from libnodes.formulas.evaluate import number
from libnodes.formulas.space import Operand, output_axes
from tests.libnodes.cases import Cases
from tests.models import assert_close, onnx_runtime, parse, randoms
from tests.transforms.test_passes import transformed
from transforms.dace_faults import code_generation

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


@pytest.mark.gpu
def test_a_branch_that_some_lanes_take_loads_for_all():
    cases = Cases(seed=2)
    for width in (8, 12, 5):
        cases.begin("float16", "float32")
        x, *sides = (cases.random([rows, width]) for rows in (6, 9, 9))
        a, b = (cases.apply("Slice", lambda x, *_: x[2:8], side, *map(cases.integer_list, (2, 8))) for side in sides)
        zero = cases.given(0, True)
        is_above, is_less = cases.apply("Greater", np.greater, x, zero), cases.apply("Less", np.less, a, x)
        cases.expect(cases.apply("Where", np.where, is_above, cases.apply("Where", np.where, is_less, b, a), x), width)
    cases.check(Compute, "cuda", "pure")


def test_a_factor_is_known_only_if_it_divides_every_value():
    sizes = (24 * ROW, 16 * ROW + 4, 8 * ROW + AXIS, 2 * (ROW + 3), 64 * ROW * AXIS, 0, 48)
    assert list(map(known_factor, sizes)) == [8, 4, 1, 2, 16, 16, 16]


def cuda_of(model):
    sdfg = transformed(model, on_gpu=True).sdfg
    with dace_settings("90"):
        return next(part.code for part in code_generation.generate_code(sdfg) if part.language == "cu")


def scattered(channels):
    """Moves patches of 2 x 2 pixels into the innermost axis."""
    body = "s = SpaceToDepth<blocksize = 2>(x) t = Transpose<perm = [0, 2, 3, 1]>(s) y = Relu(t)"
    return parse(f"(float[n, {channels}, 6, 10] x) => (y) {{ {body} }}")


def test_a_thread_takes_all_of_an_axis_with_scattered_indices_only_if_it_is_short():
    assert ['_Pragma("unroll") for' in cuda_of(scattered(channels)) for channels in (3, 16)] == [True, False]


@pytest.mark.gpu
def test_a_short_axis_with_scattered_indices_matches_onnx_runtime():
    given = randoms(0, x=(5, 3, 6, 10))
    with shoal.compile(scattered(3), devices="cuda") as program:
        assert_close(program.run(given)["y"], onnx_runtime(scattered(3), given)["y"], 0)


@pytest.mark.parametrize(("first", "loads"), [(4, ["shoal::Aligned()"]), (2, ["_valid"])])
def test_only_temporaries_at_known_places_go_without_a_check_of_their_address(first, loads):
    body = "p = MatMul(x, w) s = Slice(p, first, stop, axis) y = Mul(s, s) z = Relu(s)"
    weights = {"w": np.ones((8, 32), np.float32), "first": [first], "stop": [first + 16], "axis": [1]}
    model = parse(f"(float[n, 8] x) => (float[n, 16] y, float[n, 16] z) {{ {body} }}", **weights)
    cuda = cuda_of(model)
    assert re.findall(r"load_lanes<.*, (\S+)\);", cuda) == 2 * loads
    assert re.findall(r"store_lanes\(.*, (\S+)\);", cuda) == 2 * ["_valid"]  # the caller's arrays may lie anywhere
    matmuls = len(re.findall("__global__.* Gemm_", cuda))  # one, if cuBLAS is not installed
    assert cuda.count("await_inputs") == cuda.count("__global__") == 2 + matmuls
    assert not re.search("__global__.*__restrict__", cuda)


@pytest.mark.gpu
def test_rows_that_share_their_factors_and_sums_down_columns_match_numpy():
    cases = Cases(seed=1)
    for rows, width in itertools.product((17, 49, 300, 9001), (7, 30, 32, 136)):
        cases.begin("float16", "float32")
        x = cases.apply("MatMul", np.matmul, cases.random([3, rows, 4]), cases.random([4, width], True))
        mean = cases.apply("ReduceMean", lambda x, _: x.mean(1, keepdims=True), x, cases.integer_list(1))
        top = cases.apply("ReduceMax", lambda x, _: x.max(1, keepdims=True), x, cases.integer_list(1))
        y = cases.apply("Mul", np.multiply, cases.apply("Sub", np.subtract, x, mean), top)
        cases.expect(cases.apply("Add", np.add, y, cases.random([width], True)), f"{rows} x {width}")
    cases.check(Compute, "cuda", "pure")
