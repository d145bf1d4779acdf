"""The short convolution over a sequence that hybrid decoders have between their attention layers."""

from libnodes.expression import Expr, call
from sdfg_frontend.importing import known
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators.microsoft.domain import microsoft, require_floats
from sdfg_frontend.operators.shapes import concat


@microsoft("CausalConvWithState")
def causal_conv(
    g: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> tuple[Tensor, Tensor]:
    """Each channel has its own filter. The state holds the last inputs, as far back as that reaches."""
    require_floats(g, x, weights, bias, past)
    g.require(ndim == 1 and not state_window, "Shoal supports only one dimension, and no window of states")
    g.require(activation in ("none", "silu", "swish"), f"it has no activation {activation!r}")
    g.require(x.rank == weights.rank == 3 and dilation > 0, "it needs three dimensions and a positive dilation")
    (batch, channels, count), taps = x.shape, known.static(g, weights.shape[2])
    g.require_shape(weights, [channels, 1, max(taps, 1)], "its filter")
    g.require_shape(bias or weights, [channels] if bias else weights.shape, "its bias")
    state = [batch, channels, (taps - 1) * dilation]
    g.require_shape(past := past or g.full(state, 0, x.dtype), state, "its past")
    whole = concat(g, past, x, axis=2)

    def element(b: Expr, c: Expr, t: Expr) -> Expr:
        total = g.reduce("add", [taps], lambda j: whole[b, c, t + j * dilation] * weights[c, 0, j])
        total = total + bias[c] if bias else total
        return total if activation == "none" else call("swish", total)

    return g.compute(x.shape, element, x.dtype), g.compute(state, lambda b, c, t: whole[b, c, t + count], x.dtype)
