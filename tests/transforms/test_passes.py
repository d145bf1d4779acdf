"""What the default passes make of small graphs, and that the results stay right."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shoal
import transforms
from libnodes import Attention, Compute, Conv, Gemm, Operator
from libnodes.formulas import sizes
from sdfg_frontend import import_onnx
from sdfg_frontend.sample import residual_network
from tests.models import assert_close, onnx_runtime, parse, passes_for, randoms
from transforms.placement.plan_memory import ALIGNMENT, live_ranges, place


def transformed(source, on_gpu=False, precision=None):
    model = import_onnx(source)
    for step in passes_for(model, on_gpu, precision):
        step.apply_pass(model.sdfg, {})
    model.sdfg.validate()
    return model


def operators(sdfg, kind=Operator):
    return [(node, state) for node, state in sdfg.all_nodes_recursive() if isinstance(node, kind)]


def run_and_compare(model, inputs, tolerance=1e-5, **options):
    with shoal.compile(model, devices="cpu", **options) as program:
        results = program.run(inputs)
        for name, expected in onnx_runtime(model, inputs).items():
            assert_close(results[name], expected, tolerance, name)
        return program.sdfg


def test_a_residual_network_becomes_convolutions_with_epilogues_and_no_transposes():
    sdfg = transformed(residual_network()[0]).sdfg
    convs = operators(sdfg, Conv)
    assert sorted((node.activation, "_residual" in node.in_connectors) for node, _ in convs) == [
        ("none", False),
        *[("relu", False)] * 3,
        *[("relu", True)] * 2,
    ]
    assert all("_bias" in node.in_connectors for node, _ in convs)
    assert all(node.operands(state)[name].strides[1] == 1 for node, state in convs for name in ("_x", "_y"))
    assert len(operators(sdfg, Compute)) == 2  # the input's change of layout, and the global average


def test_halves_are_stored_inside_and_arguments_keep_their_types():
    model = transformed(residual_network()[0], on_gpu=True, precision="fp16")
    for node, state in operators(model.sdfg, Conv | Gemm):
        assert {operand.dtype for operand in node.operands(state).values()} == {"float16"}
    ports = [*model.inputs.values(), *model.outputs.values()]
    assert {model.sdfg.arrays[port.array].dtype.type for port in ports} == {np.float32}


def test_attention_on_rotated_queries_stays_fused_in_fp16():
    graph = """(float[1, 2, t, 16] x, float[t, 16] turns) => (float[1, 2, t, 16] y) {
        v = MatMul(x, w)  q = Mul(v, turns)  mixed = Attention(q, q, v)  y = MatMul(mixed, w)
    }"""
    sdfg = transformed(parse(graph, 23, **randoms(0, w=(16, 16))), on_gpu=True, precision="fp16").sdfg
    ((node, state),) = operators(sdfg, Attention)
    assert {operand.dtype for operand in node.operands(state).values()} == {"float16"}


def test_zeros_around_a_convolution_s_input_become_its_padding():
    graph = """(float[n, 2, h, 5] x) => (float[] y, float[] other) {
        padded = Pad(x, pads)  y = Conv <strides = [2, 1], pads = [1, 0, 0, 1]> (padded, w)
        ones = Pad(x, pads, one)  other = Conv(ones, w)
    }"""
    model = parse(graph, pads=[0, 0, 0, 2, 0, 0, 1, 3], one=np.float32(1), **randoms(0, w=(3, 2, 3, 3)))
    sdfg = run_and_compare(model, randoms(1, x=(2, 2, 6, 5)))
    assert {tuple(node.pads) for node, _ in operators(sdfg, Conv)} == {(1, 2, 1, 4), (0, 0, 0, 0)}


def test_an_image_that_is_rolled_along_two_axes_moves_once():
    graph = """(float[h, 6] x) => (float[h, 6] y) {
        a = Slice(x, two, far, zero)  b = Slice(x, zero, two, zero)  down = Concat <axis = 0> (a, b)
        c = Slice(down, two, far, one)  d = Slice(down, zero, two, one)  y = Concat <axis = 1> (c, d)
    }"""
    sdfg = run_and_compare(parse(graph, zero=[0], one=[1], two=[2], far=[1 << 62]), randoms(0, x=(5, 6)))
    assert len(operators(sdfg)) == 1


def test_weights_that_float16_cannot_hold_are_refused():
    model = parse("(float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, w) }", w=np.full((2, 2), 1e6, np.float32))
    with pytest.raises(shoal.Error, match="float16 cannot hold"):
        shoal.compile(model, devices="cpu", precision="fp16")


def test_fusion_keeps_what_others_read_and_the_order_of_operators():
    graph = """(float[n, 4, 6, 6] x, float[n, 4, 6, 6] r) => (float a, float b, float c, float d, float e, float f) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w)
        b = Relu(a)
        shared = Conv <pads = [1, 1, 1, 1]> (r, w)
        active = Relu(shared)
        c = Add(active, shared)
        third = Conv <pads = [1, 1, 1, 1]> (b, w)
        early = Relu(third)
        scaled = Mul(early, scale)
        d = Add(scaled, r)
        fourth = Conv <pads = [1, 1, 1, 1]> (c, w)
        joined = Add(fourth, r)
        e = Mul(joined, scale)
        fifth = Conv <pads = [1, 1, 1, 1]> (x, w)
        across = Mul(fifth, columns)
        f = Sub(scale, across)
    }"""
    model = parse(graph, **randoms(0, w=(4, 4, 3, 3), scale=(4, 1, 1), columns=6))
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    run_and_compare(model, randoms(1, x=(2, 4, 6, 6), r=(2, 4, 6, 6)))


def test_an_elementwise_chain_is_one_loop_and_constants_are_folded():
    graph = """(float[n, 8] x) => (float[8, n] y) {
        folded = Exp(w)
        gate = Sigmoid(x)
        gated = Mul(x, gate)
        shifted = Add(gated, folded)
        y = Transpose(shifted)
    }"""
    sdfg = run_and_compare(parse(graph, **randoms(0, w=8)), randoms(1, x=(3, 8)))
    ((node, _),) = operators(sdfg)
    assert "exp" not in repr(node.body)


def test_products_that_share_an_input_become_one():
    graph = """(float[n, 5, 8] x) => (float[n, 5, 16] y, float[n, 5, 8] z) {
        q = MatMul(x, a)
        biased = Add(q, c)
        k = MatMul(x, b)
        shifted = Add(k, d)
        y = Softmax(biased)
        z = Softmax(shifted)
    }"""
    model = parse(graph, **randoms(0, a=(8, 16), b=(8, 8), c=16, d=8))
    assert len(operators(run_and_compare(model, randoms(1, x=(2, 5, 8))), Gemm)) == 1


def test_packed_patches_give_the_same_convolution():
    graph = """(float[n, 3, h, 11] x) => (float[n, 4, p, q] y, float[n, 4, r, s] z) {
        y = Conv <strides = [2, 2], pads = [3, 2, 1, 3]> (x, seven)
        z = Conv <strides = [4, 1], auto_pad = "SAME_LOWER"> (x, four)
    }"""
    model = parse(graph, **randoms(0, seven=(4, 3, 7, 7), four=(4, 3, 4, 2)))
    for height in (9, 12):
        sdfg = run_and_compare(model, randoms(1, x=(2, 3, height, 11)), passes=lambda p: [transforms.PackPatches(), *p])
    assert [node.operands(state)["_x"].shape[1] for node, state in operators(sdfg, Conv)] == [16, 16]


def test_patches_are_packed_for_weights_that_change_too():
    model = parse(
        "(float[n, 3, 9, 9] x, float[4, 3, 3, 3] w) => (float[n, 4, 4, 4] y) { y = Conv<strides=[2, 2]>(x, w) }"
    )
    given = randoms(1, x=(2, 3, 9, 9), w=(4, 3, 3, 3))
    sdfg = run_and_compare(model, given, passes=lambda p: [transforms.PackPatches(), *p])
    assert [node.operands(state)["_x"].shape[1] for node, state in operators(sdfg, Conv)] == [16]


def test_a_formula_over_windows_keeps_the_channels_innermost():
    graph = """(float[2, 3, 8, 8] x) => (float[2, 8, 7, 7] y) {
        c = Conv(x, w)
        p = LpPool<kernel_shape = [2, 2]>(c)
        y = Softmax(p)
    }"""
    model = parse(graph, **randoms(0, w=(8, 3, 1, 1)))
    sdfg = run_and_compare(model, randoms(1, x=(2, 3, 8, 8)), passes=lambda _: [transforms.ChannelsLast()])
    assert {desc.strides[1] for desc in sdfg.arrays.values() if desc.transient and desc.shape == (2, 8, 7, 7)} == {1}


@pytest.mark.checking("poison")
def test_weights_that_are_left_unfolded_may_share_an_address():
    graph = """(float[2, 64] x) => (float[2, 64] y) {
        first = Exp(a)
        h = MatMul(x, first)
        g = Softmax(h)
        second = Exp(b)
        y = MatMul(g, second)
    }"""
    model = parse(graph, **randoms(0, a=(64, 64), b=(64, 64)))
    run_and_compare(model, randoms(1, x=(2, 64)), passes=lambda _: [transforms.Sequence(), transforms.PlanMemory()])


def test_a_chain_of_layers_needs_room_for_two_results():
    layers = " ".join(f"h{n + 1} = MatMul(h{n}, w)" for n in range(40))
    sdfg = transformed(
        parse(f"(float[64, 64] h0) => (float[64, 64] h40) {{ {layers} }}", **randoms(0, w=(64, 64)))
    ).sdfg
    buffers = [(sizes.plain(sdfg.arrays[name].total_size) * 4, *steps) for name, steps in live_ranges(sdfg).items()]
    assert len(buffers) == 39
    assert place(buffers)[1] == 2 * 64 * 64 * 4


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 8), st.integers(0, 4)), max_size=20))
def test_buffers_that_are_live_together_never_overlap(drawn):
    buffers = [(size, first, first + length) for size, first, length in drawn]
    offsets, total = place(buffers)
    for n, (offset, (size, first, last)) in enumerate(zip(offsets, buffers, strict=True)):
        assert offset % ALIGNMENT == 0 and offset + size <= total
        for other, (extent, start, stop) in zip(offsets[:n], buffers, strict=False):
            assert last < start or stop < first or offset + size <= other or other + extent <= offset
