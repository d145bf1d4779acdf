"""The operators that ONNX Runtime's optimizers, quantizers and model builder write."""

from sdfg_frontend.operators.microsoft import (
    attention,
    blocks,
    causal_conv,
    experts,
    fused,
    grouped_attention,
    quantized,
)

__all__ = ["attention", "blocks", "causal_conv", "experts", "fused", "grouped_attention", "quantized"]
