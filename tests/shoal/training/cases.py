"""Graphs in float64 whose inputs are all weights. Each ends in ``y``.

A shape draws normal numbers, an array is a weight as it stands, and ``fixed`` marks what is not differentiated.
"""

import numpy as np


class fixed:
    def __init__(self, value, dtype=None):
        self.value = np.asarray(value, dtype)


POSITIVE = np.array([[0.3, 1.7, 0.9], [2.2, 0.6, 1.1]])
SMALL = np.array([[0.3, -0.7, 0.9], [-0.2, 0.6, 0.1]])
WIDE = np.array([[-4.1, -2.7, -0.4], [0.6, 2.2, 3.8]])

UNARY = """Abs Asinh Atan Cos Cosh Elu Erf Exp Gelu Gelu<approximate="tanh"> HardSigmoid HardSwish LeakyRelu Mish Neg
    Reciprocal Relu Selu Shrink Sigmoid Sin Sinh Softplus Softsign Swish Swish<alpha=1.5> Tan Tanh ThresholdedRelu"""
REDUCTIONS = "Sum Mean Max Min Prod L1 L2 SumSquare LogSumExp"

ELEMENTWISE = {
    **{op: (f"y = {op}(x)", {"x": WIDE}) for op in UNARY.split()},
    **{op: (f"y = {op}(x)", {"x": POSITIVE}) for op in ("Log", "Sqrt")},
    **{op: (f"y = {op}(x)", {"x": SMALL}) for op in ("Asin", "Acos", "Atanh")},
    "Acosh": ("y = Acosh(x)", {"x": POSITIVE + 1}),
    **{op: (f"y = {op}(a, b)", {"a": (2, 1, 3), "b": (4, 1)}) for op in ("Add", "Sub", "Mul", "Div", "Max", "Min")},
    "Pow": ("y = Pow(a, b)", {"a": POSITIVE, "b": (3,)}),
    "square of zero": ("y = Pow(a, b)", {"a": np.array([0.0, -1.5]), "b": fixed(2.0)}),
    "Mod": ("y = Mod<fmod=1>(a, b)", {"a": WIDE, "b": np.array([1.3, -0.8, 0.3])}),
    "PRelu": ("y = PRelu(x, a)", {"x": WIDE, "a": (3,)}),
    "Clip": ("y = Clip(x, a, b)", {"x": WIDE, "a": np.array(-1.0), "b": np.array(2.5)}),
    "Where": ("y = Where(c, a, b)", {"c": fixed([True, False, True]), "a": (2, 3), "b": (2, 1)}),
    "one weight twice": ("t = Transpose(x) y = Mul(x, t)", {"x": (3, 3)}),
    "beside a step": ("f = Floor(x) y = Mul(f, x)", {"x": WIDE}),
    **{
        f"Reduce{op}": (f"y = Reduce{op}<keepdims=0>(x, a)", {"x": (2, 3, 2), "a": fixed([0, 2])})
        for op in REDUCTIONS.split()
    },
    "product with a zero": ("y = ReduceProd(x)", {"x": np.array([2.0, 0.0, 3.0])}),
    "CumSum": ("y = CumSum<exclusive=1>(x, a)", {"x": (2, 4, 3), "a": fixed(1)}),
    "Softmax": ("y = Softmax<axis=1>(x)", {"x": (2, 3, 2)}),
    "LogSoftmax": ("y = LogSoftmax(x)", {"x": (2, 4)}),
    "SoftmaxCrossEntropyLoss": (
        "y = SoftmaxCrossEntropyLoss<ignore_index=1>(x, t, w)",
        {"x": (3, 3), "t": fixed([2, 1, 0]), "w": POSITIVE[0]},
    ),
}

MOVES = {
    "Transpose": ("y = Transpose<perm=[2,0,1]>(x)", {"x": (2, 3, 4)}),
    "Reshape": ("y = Reshape(x, s)", {"x": (2, 3, 4), "s": fixed([4, 6])}),
    "Unsqueeze": ("u = Unsqueeze(x, a) f = Flatten<axis=0>(u) y = Squeeze(f)", {"x": (2, 3), "a": fixed([1])}),
    "Concat": ("y = Concat<axis=1>(a, b, a)", {"a": (2, 3), "b": (2, 1)}),
    "Split": ("a, b = Split<axis=1, num_outputs=2>(x) y = Mul(a, b)", {"x": (2, 4)}),
    "Slice": (
        "y = Slice(x, a, b, c, d)",
        {"x": (5, 7), "a": fixed([4, 1]), "b": fixed([0, 7]), "c": fixed([0, 1]), "d": fixed([-2, 3])},
    ),
    "Expand": ("y = Expand(x, s)", {"x": (3, 1), "s": fixed([2, 3, 2])}),
    "Tile": ("y = Tile(x, s)", {"x": (2, 3), "s": fixed([1, 3])}),
    **{
        f"Pad {mode}": (f'y = Pad<mode="{mode}">(x, p)', {"x": (3, 4), "p": fixed([1, 2, 2, -1])})
        for mode in ("constant", "reflect", "edge")
    },
    "Trilu": ("y = Trilu(x)", {"x": (3, 3)}),
    "DepthToSpace": ("y = DepthToSpace<blocksize=2>(x)", {"x": (1, 8, 2, 1)}),
    **{
        f"Resize {mode}": (f'y = Resize<mode="{mode}">(x, , , s)', {"x": (1, 1, 2, 3), "s": fixed([1, 1, 4, 5])})
        for mode in ("nearest", "linear")
    },
    "Gather": ("y = Gather(x, i)", {"x": (4, 3), "i": fixed([[1, -1], [1, 0]])}),
    "Gather along 1": ("y = Gather<axis=1>(x, i)", {"x": (2, 4, 2), "i": fixed([3, 3, 0])}),
    "GatherElements": ("y = GatherElements<axis=1>(x, i)", {"x": (3, 3), "i": fixed([[2, 2], [0, 1]])}),
    "GatherND": ("y = GatherND(x, i)", {"x": (2, 3, 2), "i": fixed([[1, 2], [0, 0], [1, 2]])}),
    **{
        f"ScatterElements {how}": (
            f'y = ScatterElements<axis=1, reduction="{how}">(x, i, u)',
            {"x": (2, 3), "i": fixed([[2, 2], [0, 1]]), "u": (2, 2)},
        )
        for how in ("add", "none")
    },
    "ScatterND": ('y = ScatterND<reduction="add">(x, i, u)', {"x": (3, 2), "i": fixed([[2], [2], [0]]), "u": (3, 2)}),
    "TopK": ("y, i = TopK(x, k)", {"x": (2, 5), "k": fixed([2])}),
}

LAYERS = {
    "MatMul": ("y = MatMul(a, b)", {"a": (2, 3, 4), "b": (4, 2)}),
    "MatMul, broadcast": ("y = MatMul(a, b)", {"a": (2, 1, 2, 3), "b": (3, 3, 2)}),
    "Det": ("y = Det(a)", {"a": (2, 3, 3)}),
    "Det of one matrix": ("y = Det(a)", {"a": (4, 4)}),
    "MatMul of a vector": ("y = MatMul(a, b)", {"a": (3,), "b": (2, 3, 2)}),
    "Gemm": ("y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(a, b, c)", {"a": (3, 2), "b": (4, 3), "c": (4,)}),
    "Einsum": ('y = Einsum<equation="bij,jk,kk->bi">(a, b, c)', {"a": (2, 2, 3), "b": (3, 2), "c": (2, 2)}),
    "Conv": (
        "y = Conv<pads=[1,0,2,1], strides=[2,1], dilations=[1,2]>(x, w, b)",
        {"x": (2, 2, 4, 4), "w": (3, 2, 3, 2), "b": (3,)},
    ),
    "Conv in groups": ("y = Conv<group=2, strides=[3]>(x, w)", {"x": (1, 4, 7), "w": (6, 2, 2)}),
    "depthwise Conv": ("y = Conv<group=2, pads=[1,1,1,1]>(x, w)", {"x": (1, 2, 3, 2), "w": (2, 1, 3, 3)}),
    "Conv in 3-D": ("y = Conv(x, w)", {"x": (1, 1, 2, 3, 2), "w": (2, 1, 2, 2, 1)}),
    "ConvTranspose": (
        "y = ConvTranspose<strides=[2], pads=[1,0]>(x, w, b)",
        {"x": (1, 2, 3), "w": (2, 2, 3), "b": (2,)},
    ),
    "MaxPool": ("y = MaxPool<kernel_shape=[3,2], strides=[2,1], pads=[1,0,1,1]>(x)", {"x": (1, 2, 4, 3)}),
    "AveragePool": ("y = AveragePool<kernel_shape=[3], strides=[2], pads=[1,1], ceil_mode=1>(x)", {"x": (2, 1, 6)}),
    "AveragePool with padding": (
        "y = AveragePool<kernel_shape=[2], pads=[1,1], count_include_pad=1>(x)",
        {"x": (1, 2, 3)},
    ),
    **{op: (f"y = {op}(x)", {"x": (2, 2, 3, 2)}) for op in ("GlobalAveragePool", "GlobalMaxPool", "LpNormalization")},
    "LRN": ("y = LRN<size=3, alpha=0.5>(x)", {"x": (1, 4, 2, 1)}),
    "BatchNormalization": (
        "y, p, q = BatchNormalization<training_mode=1>(x, s, b, m, v)",
        {"x": (3, 2, 2), "s": (2,), "b": (2,), "m": fixed([0.0, 0.0]), "v": fixed([1.0, 1.0])},
    ),
    "LayerNormalization": ("y = LayerNormalization<axis=1>(x, s, b)", {"x": (2, 2, 3), "s": (2, 3), "b": (3,)}),
    "RMSNormalization": ("y = RMSNormalization(x, s)", {"x": (2, 4), "s": (4,)}),
    "InstanceNormalization": ("y = InstanceNormalization(x, s, b)", {"x": (2, 2, 3), "s": (2,), "b": (2,)}),
    "GroupNormalization": ("y = GroupNormalization<num_groups=2>(x, s, b)", {"x": (1, 4, 2), "s": (4,), "b": (4,)}),
    "Attention": (
        "y = Attention<is_causal=1>(q, k, v, m)",
        {"q": (1, 4, 3, 2), "k": (1, 2, 3, 2), "v": (1, 2, 3, 3), "m": (3, 3)},
    ),
    "Attention with capped scores": (
        "y = Attention<softcap=0.6>(q, k, v, m)",
        {"q": (1, 2, 3, 2), "k": (1, 1, 3, 2), "v": (1, 1, 3, 2), "m": (3, 3)},
    ),
    "Attention with a hidden row": (
        "y = Attention(q, k, v, m)",
        {"q": (1, 1, 2, 2), "k": (1, 1, 2, 2), "v": (1, 1, 2, 2), "m": fixed([[True, True], [False, False]])},
    ),
}

RECURRENT = {
    "RNN": ('y = RNN<hidden_size=2, direction="reverse">(x, w, r)', {"x": (3, 2, 2), "w": (1, 2, 2), "r": (1, 2, 2)}),
    "GRU": (
        "u, y = GRU<hidden_size=2>(x, w, r, b, , h)",
        {"x": (3, 1, 2), "w": (1, 6, 2), "r": (1, 6, 2), "b": (1, 12), "h": (1, 1, 2)},
    ),
    "LSTM": (
        'u, h, c = LSTM<hidden_size=2, direction="bidirectional">(x, w, r, b, n, , , p) s = Sum(h, c) y = Mul(u, s)',
        {"x": (3, 2, 1), "w": (2, 8, 1), "r": (2, 8, 2), "b": (2, 16), "n": fixed([3, 2], np.int32), "p": (2, 6)},
    ),
    "a loop in a loop": (
        """e, y = Scan(a, x) <num_scan_inputs=1,
                body = outer (double[2] s, double[3,2] rows) => (double[2] t, double[2] o) {
            t = Scan(s, rows) <num_scan_inputs=1, body = inner (double[2] p, double[2] row) => (double[2] q) {
                m = Mul(p, w) z = Add(m, row) q = Tanh(z)
            }>
            o = Mul(t, s)
        }>""",
        {"a": (2,), "x": (2, 3, 2), "w": (2,)},
    ),
}


def _on_open_sizes(body, **others):
    """``x`` is as much of a weight as the input ``given`` is large."""
    cut = "ends = Shape(given) x = Slice(whole, starts, ends)"
    return f"{cut} {body}", {"whole": (3, 3, 6), "starts": fixed([0, 0, 0]), **others}


OPEN = {
    "Slice": _on_open_sizes("y = Slice(x, a, b, a, c)", a=fixed([-1]), b=fixed([-(2**63)]), c=fixed([-2])),
    "Concat": _on_open_sizes("s = Sin(x) y = Concat<axis=2>(x, s, x)"),
    "Reshape": _on_open_sizes("t = Transpose(x) y = Flatten<axis=2>(t)"),
    "Pad": _on_open_sizes('y = Pad<mode="reflect">(x, p)', p=fixed([0, 1, 2, 1, 0, 1])),
    "Tile": _on_open_sizes("y = Tile(x, s)", s=fixed([2, 1, 2])),
    "DFT": _on_open_sizes("u = Unsqueeze(x, a) f = DFT<onesided=1>(u) y = DFT<inverse=1>(f)", a=fixed([3])),
    "CumSum": _on_open_sizes("y = CumSum<reverse=1>(x, a)", a=fixed(1)),
    "MatMul": _on_open_sizes("t = Transpose<perm=[0,2,1]>(x) p = MatMul(x, t) y = Softmax(p)"),
    "MaxPool": _on_open_sizes("y = MaxPool<kernel_shape=[2], strides=[2], ceil_mode=1>(x)"),
    "AveragePool": _on_open_sizes('y = AveragePool<kernel_shape=[3], strides=[2], auto_pad="SAME_UPPER">(x)'),
    "Conv": _on_open_sizes('y = Conv<strides=[2], auto_pad="SAME_LOWER">(x, w)', w=(2, 3, 2)),
    "ReduceMax": _on_open_sizes("y = ReduceMax(x, a)", a=fixed([0, 2])),
}
