"""A mixture of experts. Each token reads the weights of its own experts alone."""

import math

from libnodes.expression import Expr, call, cast, equal, index, select
from libnodes.formulas import dtypes, sizes
from libnodes.nodes.routed_gemm import RoutedGemm
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators.microsoft.domain import microsoft, require_floats
from sdfg_frontend.operators.normalization import softmax

_ACTIVATIONS = {"relu": "relu", "gelu": "gelu_tanh", "silu": "swish", "identity": "", "swiglu": ""}


@microsoft("MoE")
def mixture(
    g: Builder,
    x: Tensor,
    scores: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None = None,
    gated: Tensor | None = None,
    gated_bias: Tensor | None = None,
    *,
    k: int = 1,
    activation_type: str = "relu",
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    use_sparse_mixer: int = 0,
) -> Tensor:
    """Weights are (experts, outputs, inputs). With ``"swiglu"``, gates and values alternate in ``up``."""
    require_floats(g, x, scores, up, up_bias, down, down_bias, gated, gated_bias)
    is_swiglu = activation_type == "swiglu"
    g.require(activation_type in _ACTIVATIONS, f"it has no activation {activation_type!r}")
    g.require(
        not (use_sparse_mixer or gated or gated_bias) and swiglu_fusion == is_swiglu,
        "Shoal supports no sparse mixer and no third matrix, and SwiGLU only with swiglu_fusion=1",
    )
    g.require(x.rank > 1 and down.rank == 3, "it needs tokens, and weights of three dimensions")
    (experts, width, inner), tokens = down.shape, sizes.product(x.shape[:-1])
    g.require(
        equal(x.shape[-1], width) & (index(experts) >= k) & (index(k) > 0), "its experts do not fit its input or k"
    )
    g.require_shape(up, [experts, inner * (1 + is_swiglu), width], "its first matrix")
    rows, logits = g.reshape(x, [tokens, width]), g.reshape(scores, [tokens, experts])

    def beats(t: Expr, other: Expr, e: Expr) -> Expr:
        return cast((logits[t, other] > logits[t, e]) | (equal(logits[t, other], logits[t, e]) & (other > e)), "int64")

    places = g.compute(logits.shape, lambda t, e: g.reduce("add", [experts], lambda other: beats(t, other, e)))
    chosen = g.compute(
        [tokens, k], lambda t, j: g.reduce("max", [experts], lambda e: select(equal(places[t, e], j), e, 0))
    )
    source = logits if normalize_routing_weights else softmax(g, logits, 1)
    shares = g.compute([tokens, k], lambda t, j: source[t, chosen[t, j]])
    shares = softmax(g, shares, 1) if normalize_routing_weights else shares
    routes = g.elementwise(lambda e: e, chosen, dtype="int32")

    def layer(given: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        g.require_shape(bias or weights, weights.shape[: 2 if bias else 3], "a bias")
        inputs, shape = {"_x": given, "_w": weights, "_routes": routes}, [tokens, k, weights.shape[1]]
        total = g.add(RoutedGemm(g.name), inputs, shape, dtypes.widened(x.dtype))
        return g.compute(shape, lambda t, j, n: total[t, j, n] + bias[chosen[t, j], n]) if bias else total

    hidden = layer(g.reshape(rows, [tokens, 1, width]), up, up_bias)

    def activated(t: Expr, j: Expr, i: Expr) -> Expr:
        if not is_swiglu:
            return call(name, hidden[t, j, i]) if (name := _ACTIVATIONS[activation_type]) else hidden[t, j, i]
        gate = call("min", hidden[t, j, 2 * i], swiglu_limit)
        value = call("clip", hidden[t, j, 2 * i + 1], -swiglu_limit, swiglu_limit)
        return gate * call("sigmoid", activation_alpha * gate) * (value + activation_beta)

    results = layer(g.compute([tokens, k, inner], activated), down, down_bias)
    y = g.compute(rows.shape, lambda t, n: g.reduce("add", [k], lambda j: shares[t, j] * results[t, j, n]), x.dtype)
    return g.reshape(y, x.shape)
