"""If, Loop and Scan, and the sizes that depend on data."""

import numpy as np
import pytest
from dace.sdfg.state import ConditionalBlock, LoopRegion

import shoal
from sdfg_frontend import import_onnx
from tests.models import parse
from tests.sdfg_frontend.batches import Batch
from tests.sdfg_frontend.cases import assert_same, normal, oracle

CONSTANTS = {
    "zero": np.float32(0),
    "half": np.float32(0.5),
    "first": [0],
    "second": [1],
    "yes": True,
    "one": np.int64(1),
}


def model(inputs, outputs, body, **weights):
    return parse(f"({inputs}) => ({outputs}) {{ {body} }}", **CONSTANTS, **weights)


BRANCHES = [
    model(
        "float[n,3] x, int64 count",
        "y, z",
        """total = ReduceSum <keepdims = 0> (x)  positive = Greater(total, zero)
        y, z = If(positive) <
            then_branch = a () => (p, q) { p = MatMul(x, w)  q = Concat <axis = 0> (x, x) },
            else_branch = b () => (p, q) { p = Identity(w)  places = NonZero(x)  q = Cast <to = 1> (places) }>""",
        w=normal(3, 3),
    ),
    model(  # the first branch only fits one row, and must not be checked otherwise
        "float[n,3] x, int64 count",
        "y",
        """rows = Shape <end = 1> (x)  single = Equal(rows, second)
        y = If(single) <
            then_branch = a () => (p) { p = Squeeze(x, first) },
            else_branch = b () => (p) { p = ReduceMax <keepdims = 0> (x, first) }>""",
    ),
    model(  # the same, with a check that needs a division
        "float[n,3] x, int64 count",
        "y",
        """rows = Shape <end = 1> (x)  single = Equal(rows, second)
        y = If(single) <
            then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (p) { p = Reshape(x, halves) }>""",
        halves=[2, -1],
    ),
]
LOOPS = [
    model(  # swaps its two values, one of which starts as a weight that a product reads
        "float[n,3] x, int64 count",
        "a, b, rows",
        """a, b, rows = Loop(count, yes, w, v) <body = step (int64 i, bool go, float[3,3] p, float[3,3] q)
            => (more, next_p, next_q, row) {
            more = Identity(go)  next_p = Identity(q)  next_q = MatMul(w, p)  row = MatMul(x, p) }>""",
        w=normal(3, 3),
        v=normal(3, 3, seed=1),
    ),
    model(  # stops on the data, and grows what it carries
        "float[n,3] x, int64 count",
        "last, history, steps",
        """last, history, steps = Loop(, yes, x, x) <body = step (int64 i, bool go, float[n,3] p, float[m,3] all)
            => (more, next, longer, row) {
            next = Mul(p, half)  longer = Concat <axis = 0> (all, next)  row = Identity(i)
            size = ReduceL1 <keepdims = 0> (next)  more = Greater(size, half) }>""",
    ),
    model(  # a branch in a loop in a scan
        "float[n,3] x, int64 count",
        "total, rows",
        """total, rows = Scan(start, x) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
            body = outer (float[3] sum, float[3] row) => (float[3] next_sum, float[3] out) {
            next_sum = Loop(count, yes, sum) <body = inner (int64 i, bool go, float[3] s) => (more, t) {
                more = Identity(go)  late = Greater(i, one)
                t = If(late) <then_branch = a () => (u) { u = Add(s, row) },
                              else_branch = b () => (u) { u = Mul(s, half) }>
            }>
            out = Neg(next_sum) }>""",
        start=normal(3),
    ),
]
SELECTIONS = [
    model(
        "float[n,3] x, int64 count",
        "places, mean, product",
        """mask = Greater(x, zero)  found = NonZero(mask)  places = Transpose(found)  chosen = GatherND(x, places)
        column = Unsqueeze(chosen, second)  product = MatMul(column, w)  mean = ReduceSum(product, first)""",
        w=normal(1, 4),
    ),
    model(  # one size that depends on data after another
        "float[n,3] x, int64 count",
        "kept, ramp",
        """rounded = Round(x)  values = Unique(rounded)  mask = Greater(values, zero)  kept = Compress(values, mask)
        top = ReduceMax <keepdims = 0> (values)  ramp = Range(zero, top, half)""",
    ),
]


def compare(models, feeds, device):
    batch = Batch(models, device)
    for x, count in feeds:
        feed = {"x": x, "count": np.array(count)}
        for number, outputs in enumerate(batch.run([feed] * len(models))):
            for (name, found), expected in zip(outputs.items(), oracle(models[number], feed), strict=True):
                assert_same(found, expected, what=f"{name} of model {number} for {x.shape} and {count}")


@pytest.mark.checking("poison")
def test_branches(device):
    compare(BRANCHES, [(sign * np.abs(normal(rows, 3)), 0) for rows in (1, 4) for sign in (1, -1)], device)


@pytest.mark.checking("poison")
def test_loops(device):
    compare(LOOPS, [(normal(2, 3), 4), (100 * normal(5, 3), 1), (normal(9000, 3), 3), (normal(2, 3), 5)], device)


def test_a_loop_may_run_no_iteration():
    outputs = shoal.compile(LOOPS[0], devices="cpu").run({"x": normal(2, 3), "count": 0})
    assert_same(outputs["a"], normal(3, 3))
    assert outputs["rows"].shape == (0, 2, 3)


def test_sizes_that_depend_on_data(device):
    inputs = [3 * normal(4, 3), -np.abs(normal(4, 3)), normal(50_000, 3), 2 * normal(4, 3, seed=1)]
    compare(SELECTIONS, [(x, 0) for x in inputs], device)


def test_they_become_the_control_flow_of_dace():
    kinds = {type(block) for block in import_onnx(LOOPS[2]).sdfg.all_control_flow_blocks()}
    assert {ConditionalBlock, LoopRegion} <= kinds


def test_branches_of_different_ranks_are_built_for_each_outcome():
    squeezing = model(
        "float[n,3] x",
        "y",
        """rows = Shape <end = 1> (x)  single = Equal(rows, second)
        y = If(single) <then_branch = a () => (p) { p = Squeeze(x, first) },
                        else_branch = b () => (p) { p = Neg(x) }>""",
    )
    program = shoal.compile(squeezing, devices="cpu")
    assert_same(program.run({"x": normal(1, 3)})["y"], normal(1, 3)[0])
    assert_same(program.run({"x": normal(2, 3)})["y"], -normal(2, 3))


def test_branches_of_different_ranks_cannot_depend_on_data():
    squeezing = model(
        "float[4,8] x",
        "y",
        """total = ReduceSum(x)  positive = Greater(total, zero)
        y = If(positive) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (p) { p = Neg(zero) }>""",
    )
    with pytest.raises(shoal.Error, match=r"\(If\): one result is either float32\[4, 8\] or float32\[\]"):
        import_onnx(squeezing)


def test_sequences_inside_a_model():
    pieces = model(
        "float[n,4] x, int64 count",
        "y, z",
        """parts = SplitToSequence <axis = 1, keepdims = 0> (x)  z = SequenceAt(parts, one)  rest = SequenceErase(parts)
        all = Loop(count, yes, rest) <body = step (int64 i, bool go, seq(float[n]) s) => (more, longer) {
            more = Identity(go)  old = SequenceAt(s, i)  new = Neg(old)  longer = SequenceInsert(s, new) }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (all)""",
    )
    compare([pieces], [(normal(3, 4), 2)], "cpu")
