"""Spelled-out operators become library nodes, and look-alikes that mean something else do not."""

from collections import Counter

import numpy as np
import pytest

import transforms
from libnodes import Attention, Compute, Operator
from sdfg_frontend import import_onnx
from tests.models import parse
from tests.sdfg_frontend.cases import Case, check, normal

NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "root2": 2**0.5, "root_half": 0.5**0.5, "eps": 1e-3}
NUMBERS |= {"c0": 0.7978845608, "c1": 0.044715, "minus_half": -0.5, "lowest": np.finfo("f").min, "mild": -3}
WEIGHTS = {name: np.float32(value) for name, value in NUMBERS.items()}
WEIGHTS |= {
    "gamma": normal(4),
    "beta": normal(4, seed=1),
    "per_row": normal(4, 1),
    "flat": [-1, 4, 4],
    "full": [-1, 3, 4, 4],
}

MASK = np.where(normal(2, 1, 4, 4) > 0.5, -np.inf, normal(2, 1, 4, 4)).astype("f")
MASK[1, 0, 2] = -np.inf
FEED = {"x": normal(2, 3, 4, 4), "k": normal(2, 3, 4, 4, seed=1), "v": normal(2, 3, 4, 4, seed=2), "mask": MASK}
INPUTS = "float[n,3,4,4] x, float[n,3,4,4] k, float[n,3,4,4] v, float[n,1,4,4] mask"

ERF = "e = Erf(u)  p = Add(e, one)"
CENTER = "m = ReduceMean <axes = [-1]> (x)  d = Sub(x, m)"
SPREAD = "s = Pow(d, two)  w = ReduceMean <axes = [-1]> (s)  a = Add(w, eps)"
POWERS = "m = ReduceMax <axes = [2]> (x)  d = Sub(x, m)  e = Exp(d)"
SCORES = "t = Transpose <perm = [0, 1, 3, 2]> (k)  s = MatMul(x, t)"
WEIGH = "p = Softmax <axis = 3> (l)  y = MatMul(p, v)"

#: Each spelling, and the operators that are left of it.
SPELLINGS = [
    (f"u = Div(x, root2) {ERF}  m = Mul(x, p)  y = Mul(m, half)", ["gelu"]),
    (f"u = Mul(root_half, x) {ERF}  h = Mul(half, p)  y = Mul(h, x)", ["gelu"]),
    (
        """h = Mul(x, half)  c = Pow(x, three)  d = Mul(c, c1)  s = Add(x, d)  u = Mul(s, c0)  t = Tanh(u)
        p = Add(t, one)  y = Mul(h, p)""",
        ["gelu_tanh"],
    ),
    (
        """a = Mul(x, c0)  b = Mul(x, c1)  c = Mul(b, x)  d = Add(one, c)  u = Mul(a, d)  t = Tanh(u)
        p = Add(one, t)  m = Mul(x, p)  y = Div(m, two)""",
        ["gelu_tanh"],
    ),
    ("s = Sigmoid(x)  y = Mul(x, s)", ["swish"]),
    (f"{CENTER} {SPREAD}  r = Sqrt(a)  q = Div(d, r)  g = Mul(q, gamma)  y = Add(g, beta)", ["LayerNorm"]),
    (f"{CENTER} {SPREAD}  r = Pow(a, minus_half)  q = Mul(r, d)  y = Mul(q, per_row)", ["LayerNorm", "mul"]),
    (f"{CENTER} {SPREAD}  r = Sqrt(a)  q = Div(d, r)  g = Add(q, beta)  y = Mul(g, gamma)", ["LayerNorm", "mul"]),
    (f"d = Identity(x) {SPREAD}  r = Sqrt(a)  i = Div(one, r)  q = Mul(d, i)  y = Mul(gamma, q)", ["LayerNorm"]),
    (
        """m = ReduceMean <axes = [2, 3]> (x)  d = Sub(x, m)  s = Mul(d, d)  w = ReduceMean <axes = [2, 3]> (s)
        r = Sqrt(w)  i = Reciprocal(r)  again = Sub(x, m)  y = Mul(again, i)""",
        ["LayerNorm"],
    ),
    (f"{POWERS}  t = ReduceSum <axes = [2]> (e)  y = Div(e, t)", ["Softmax"]),
    (f"{POWERS}  t = ReduceSum <axes = [2]> (e)  l = Log(t)  y = Sub(d, l)", ["Softmax"]),
    (f"{SCORES}  d = Div(s, two)  l = Add(d, mask) {WEIGH}", ["Attention"]),
    (f"{SCORES}  a = Add(mask, s)  l = Mul(a, half) {WEIGH}", ["Attention", "mul"]),
    (f"{SCORES}  seen = Greater(mask, zero)  l = Where(seen, s, lowest) {WEIGH}", ["Attention", "less", "select"]),
    (
        """f = Reshape(k, flat)  g = Transpose <perm = [0, 2, 1]> (f)  t = Reshape(g, full)
        a = Mul(x, root_half)  b = Mul(t, root_half)  s = MatMul(a, b)  l = Add(s, mask)
        p = Softmax <axis = 3> (l)  bad = IsNaN(p)  w = Where(bad, zero, p)  y = MatMul(w, v)""",
        ["Attention"],
    ),
    (
        """t = ReduceMax <axes = [1]> (k)  u = ReduceMin <axes = [0, 1]> (v)  s = MatMul(x, t)
        p = Softmax <axis = 3> (s)  y = MatMul(p, u)""",
        ["Attention", *["reduce"] * 2, *["load"] * 2],
    ),
    (
        """q = Reshape(x, flat)  t = Reshape(k, flat)  u = Reshape(v, flat)  s = MatMul(q, t)
        p = Softmax <axis = 2> (s)  y = MatMul(p, u)""",
        ["Attention", *["Reshape"] * 3, *["load"] * 4],
    ),
]
#: Each look-alike, and what it must not be taken for.
LOOK_ALIKES = [
    (f"u = Div(x, two) {ERF}  m = Mul(x, p)  y = Mul(m, half)", "gelu"),
    (f"u = Div(x, root2) {ERF}  m = Mul(k, p)  y = Mul(m, half)", "gelu"),
    ("t = Transpose <perm = [0, 1, 3, 2]> (x)  s = Sigmoid(t)  y = Mul(x, s)", "swish"),
    (f"{CENTER}  s = Pow(d, two)  w = ReduceMean <axes = [2]> (s)  r = Sqrt(w)  y = Div(d, r)", "LayerNorm"),
    (f"{CENTER}  s = Pow(d, two)  w = ReduceSum <axes = [3]> (s)  r = Sqrt(w)  y = Div(d, r)", "LayerNorm"),
    (f"{CENTER} {SPREAD}  r = Sqrt(a)  y = Div(x, r)", "LayerNorm"),
    (f"{CENTER} {SPREAD}  r = Sqrt(a)  e = Add(r, eps)  y = Div(d, e)", "LayerNorm"),
    (f"{POWERS}  t = ReduceSum <axes = [3]> (e)  y = Div(e, t)", "Softmax"),
    (f"{POWERS}  t = ReduceSum <axes = [2]> (e)  y = Div(d, t)", "Softmax"),
    (f"{SCORES}  l = Transpose <perm = [0, 1, 3, 2]> (s) {WEIGH}", "Attention"),
    (f"{SCORES}  l = Mul(s, gamma) {WEIGH}", "Attention"),
    (f"{SCORES}  l = Mul(s, s) {WEIGH}", "Attention"),
    (f"{SCORES}  seen = Greater(mask, zero)  l = Where(seen, s, mild) {WEIGH}", "Attention"),
    (f"{SCORES}  p = LogSoftmax <axis = 3> (s)  y = MatMul(p, v)", "Attention"),
    (f"{SCORES}  p = Softmax <axis = 3> (s)  o = MatMul(p, v)  y = Add(o, p)", "Attention"),
]


def model(body):
    made = parse(f"({INPUTS}) => (y) {{ {body} }}", 12, **WEIGHTS)
    made.graph.name = " ".join(body.split())
    return made


def recognized(body):
    sdfg = import_onnx(model(body)).sdfg
    for step in (transforms.RecognizeActivations, transforms.RecognizeNorms, transforms.RecognizeAttention):
        step().apply_pass(sdfg, {})
    nodes = (node for node, _ in sdfg.all_nodes_recursive() if isinstance(node, Operator))
    return Counter(node.body.op if isinstance(node, Compute) else type(node).__name__ for node in nodes)


@pytest.mark.parametrize("number", range(len(SPELLINGS)))
def test_a_spelling_is_recognized(number):
    body, left = SPELLINGS[number]
    assert recognized(body) == Counter(left)


@pytest.mark.parametrize("number", range(len(LOOK_ALIKES)))
def test_a_look_alike_is_not(number):
    body, mistaken = LOOK_ALIKES[number]
    assert mistaken not in recognized(body)


def test_the_results_stay_the_same(device):
    check([Case(model(body), FEED) for body, _ in SPELLINGS + LOOK_ALIKES], device)


def grouped(keys, values, narrow="float"):
    """Attention with six heads, of which the keys and the values have fewer, as `transformers` repeats them."""
    repeats = "".join(
        f"{x}1 = Unsqueeze<axes = [2]>({x}) {x}2 = Expand({x}1, {x}_repeats) {x}3 = Reshape({x}2, heads) " for x in "kv"
    )
    body = f"""{repeats} t = Transpose<perm = [0, 1, 3, 2]>(k3) half = MatMul(x, t) s = Cast<to = 1>(half)
        p = Softmax<axis = 3>(s) wide = Cast<to = 1>(v3) y = MatMul(p, wide)"""
    inputs = ", ".join(f"{narrow}[n,{heads},5,8] {x}" for x, heads in zip("xkv", (6, keys, values), strict=True))
    shapes = {"k_repeats": [1, 1, 6 // keys, 1, 1], "v_repeats": [1, 1, 6 // values, 1, 1], "heads": [0, 6, 5, 8]}
    dtype = np.float32 if narrow == "float" else np.float16
    feed = {x: normal(2, n, 5, 8, seed=ord(x), dtype=dtype) for x, n in zip("xkv", (6, keys, values), strict=True)}
    return Case(
        parse(f"({inputs}) => (y) {{ {body} }}", 12, **shapes), feed, tolerance=1e-5 if narrow == "float" else 5e-3
    )


GROUPS = [(2, 2, "float", 2), (1, 1, "float", 1), (3, 3, "float16", 3), (2, 3, "float", 6)]


@pytest.mark.parametrize(("keys", "values", "narrow", "read"), GROUPS)
def test_attention_reads_repeated_keys_in_place_and_through_casts(keys, values, narrow, read):
    sdfg = import_onnx(grouped(keys, values, narrow).model).sdfg
    transforms.RecognizeAttention().apply_pass(sdfg, {})
    (operands,) = (node.operands(state) for node, state in sdfg.all_nodes_recursive() if isinstance(node, Attention))
    assert [operands[name].shape[1] for name in ("_q", "_k", "_v")] == [6, read, read]


def test_repeated_keys_give_the_same_results(device):
    check([grouped(*group[:3]) for group in GROUPS], device)
