"""Faults of other systems with windows: their edges, automatic padding, and what padding holds."""

import numpy as np

from tests.models import parse
from tests.sdfg_frontend.cases import Case, Constant, check, floats, node, normal

NEGATIVE = floats([[[-3, -1, -2]]])


def line(*values):
    return floats([[values]])


def test_windows_at_the_edge(device):
    edge = {"kernel_shape": [7], "strides": [3], "pads": [0, 3], "ceil_mode": 1}
    cases = [
        node("AveragePool", line(*range(1, 10)), opset=19, count_include_pad=1, **edge).gives(line(4, 5.571429, 4))
    ]
    for rank, is_open in ((1, True), (2, False), (3, False)):
        x = normal(2, 2, *[8, 6, 5][:rank])
        window = {"kernel_shape": [3] * rank, "strides": [2, 3, 2][:rank], "pads": [1, 0, 1][:rank] + [1] * rank}
        window |= {"ceil_mode": 1, "is_open": is_open}
        cases += [node("AveragePool", x, count_include_pad=counts, **window) for counts in (0, 1)]
        cases += [node("MaxPool", x, outputs=2, **window), node("LpPool", x, p=3, **window)]
    # A window that would start in the padding is left out.
    cases.append(node("MaxPool", line(1, 2), kernel_shape=[2], strides=[3], pads=[1, 1], ceil_mode=1).gives(line(1)))
    check(cases, device)


def test_automatic_padding(device):
    ones = Constant(line(1, 1, 1))
    cases = [node("Conv", line(1, 2, 3, 4, 5), ones, dilations=[2], auto_pad="SAME_UPPER").gives(line(4, 6, 9, 6, 8))]
    x, pair = line(1, 2, 3, 4, 5), {"kernel_shape": [2], "dilations": [3]}
    cases += [
        node("Conv", x, Constant(line(1, 1)), auto_pad="SAME_UPPER", **pair).gives(line(3, 5, 7, 3, 4)),
        node("Conv", x, Constant(line(1, 1)), auto_pad="SAME_LOWER", **pair).gives(line(2, 3, 5, 7, 3)),
        node("MaxPool", -x, auto_pad="SAME_UPPER", **pair).gives(line(-3, -1, -2, -3, -4)),
        node("AveragePool", x, auto_pad="SAME_LOWER", **pair).gives(line(2, 3, 2.5, 3.5, 3)),
        node("LpPool", x, p=1, auto_pad="SAME_UPPER", **pair).gives(line(3, 5, 7, 3, 4)),
    ]
    image, codes = normal(1, 2, 5, 6), np.arange(60, dtype=np.uint8).reshape(1, 2, 5, 6)
    for auto_pad, is_open in (("SAME_UPPER", True), ("SAME_LOWER", False), ("VALID", False)):
        window = {"auto_pad": auto_pad, "strides": [2, 3], "is_open": is_open}
        cases += [node(op, image, Constant(normal(2, 2, 2, 4)), **window) for op in ("Conv", "ConvTranspose")]
        cases += [node(op, image, kernel_shape=[2, 4], **window) for op in ("MaxPool", "AveragePool", "LpPool")]
        cases.append(node("ConvInteger", codes, Constant(codes[:, :, :2, :4]), Constant(7, np.uint8), **window))
    check(cases, device)


def test_padding_is_not_zero(device):
    window = {"kernel_shape": [2], "pads": [1, 1]}
    codes, one = np.array([[[3, 1, 2]]], np.uint8), Constant(1, np.float32)
    zero_point, no_zero_point, weights = Constant(10, np.uint8), Constant(0, np.uint8), Constant([[[1, 1]]], np.uint8)
    cases = [node("MaxPool", NEGATIVE.astype(t), **window).gives(line(-3, -1, -1, -2).astype(t)) for t in "fdeb"]
    cases += [
        node("MaxPool", NEGATIVE, outputs=2, **window).gives(line(-3, -1, -1, -2), [[[0, 1, 1, 2]]]),
        node("AveragePool", NEGATIVE, **window).gives(line(-3, -2, -1.5, -2)),
        node("ConvInteger", codes, weights, zero_point, **window).gives([[[-7, -16, -17, -8]]]),
        node(
            "QLinearConv", codes, one, zero_point, weights, one, no_zero_point, one, Constant(100, np.uint8), **window
        ).gives([[[93, 84, 83, 92]]]),
    ]
    check(cases, device)


def test_fusions_keep_the_meaning(device):
    def padded(value, mode, consumer, *expected):
        graph = f'(float[1,1,3] x) => (float[1,1,4] y) {{ p = Pad <mode = "{mode}"> (x, pads, value)  y = {consumer} }}'
        model = parse(graph, pads=[0, 0, 1, 0, 0, 1], value=np.float32(value), w=line(1, 1))
        return Case(model, {"x": NEGATIVE}, [line(*expected)])

    cases = [
        padded(0, "constant", "MaxPool <kernel_shape = [2]> (p)", 0, -1, -1, 0),
        padded(0, "constant", "AveragePool <kernel_shape = [2]> (p)", -1.5, -2, -1.5, -1),
        padded(5, "constant", "Conv(p, w)", 2, -4, -3, 3),
        padded(0, "reflect", "Conv(p, w)", -4, -4, -3, -3),
    ]
    weights = {"w": normal(2, 2, 3), "s": floats([[-2], [3]]), "row": normal(5), "zero": np.float32(0)}
    for body in (
        "a = Add(x, s)  y = Conv <pads = [1, 1]> (a, w)",  # the shift must not reach the padding
        "c = Conv <pads = [1, 1]> (x, w)  r = Relu(c)  y = Mul(r, s)",
        "c = Conv <pads = [1, 1]> (x, w)  y = Mul(c, row)",
        "c = Conv <pads = [1, 1]> (x, w)  r = Relu(c)  y = Sub(r, c)",
        "c = Conv <pads = [1, 1]> (x, w)  y = Div(s, c)",
        "m = Mul(x, s)  y = MaxPool <kernel_shape = [3], pads = [1, 1]> (m)",
        "i = Cast <to = 6> (x)  y = Cast <to = 1> (i)",
        "q = Div(x, zero)  y = Mul(q, zero)",
    ):
        model = parse(f"(float[1,2,5] x) => (float[1,2,5] y) {{ {body} }}", **weights)
        model.graph.name = body
        cases.append(Case(model, {"x": 3 * normal(1, 2, 5)}))
    check(cases, device)


def test_transposed_convolutions(device):
    cases, rng = [], np.random.default_rng(0)
    for n in range(36):
        rank, group = (1, 1, 2, 2, 2, 3)[n % 6], int(rng.choice([1, 1, 2, 4]))
        kernel, strides, dilations = (rng.choice(c, rank).tolist() for c in (range(1, 6), range(1, 5), [1, 1, 1, 2, 3]))
        window = {"strides": strides, "dilations": dilations, "output_padding": rng.integers(0, strides).tolist()}
        x, w = normal(2, 4, *[5, 3, 2][:rank]), normal(4, int(rng.choice([1, 3, 16])), *kernel)
        operands = [x, w if n % 5 == 0 else Constant(w), Constant(normal(group * w.shape[1]))][: 2 + (n % 4 > 0)]
        pads = [int(rng.integers(k)) // 2 + (n % 2 if rank == 1 else 0) for k in kernel * 2]
        cases.append(node("ConvTranspose", *operands, group=group, pads=pads, is_open=n % 6 in (0, 3), **window))
    x, w = normal(1, 2, 5), Constant(normal(2, 2, 3))
    cases += [node("ConvTranspose", x, w, strides=[2], output_shape=[n], is_open=True) for n in (8, 11, 12)]
    # No cell that the kernel lacks meets the infinity.
    spike = node("ConvTranspose", line(1, np.inf, 2), Constant(line(1, 1, 1)), strides=[2])
    check([*cases, spike.gives(line(1, 1, np.inf, np.inf, np.inf, 2, 2))], device)
