"""The operators that ONNX Runtime's optimizers, quantizers and model builder write."""

from sdfg_frontend.operators.microsoft import attention, blocks, experts, fused, quantized

__all__ = ["attention", "blocks", "experts", "fused", "quantized"]
