"""Operators on 8-bit tensors. Each is its float operator, between a dequantization and a quantization."""

from collections.abc import Callable
from typing import Any

from libnodes.expression import Expr, cast, select
from libnodes.formulas import dtypes, sizes
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators import activations, quantization, windows
from sdfg_frontend.operators.arithmetic import primitive
from sdfg_frontend.operators.microsoft.domain import microsoft, plus, require_floats
from sdfg_frontend.operators.microsoft.fused import embed_norm
from sdfg_frontend.operators.normalization import softmax
from sdfg_frontend.operators.shapes import concat

Zero = Tensor | None


@microsoft("QuantizeLinear")
def quantize(g: Builder, x: Tensor, scale: Tensor, zero: Zero = None, *, axis: int = 1) -> Tensor:
    require_floats(g, x, scale)
    return quantization.quantize(g, x, scale, zero, axis=axis)


@microsoft("DequantizeLinear")
def dequantize(g: Builder, x: Tensor, scale: Tensor, zero: Zero = None, *, axis: int = 1) -> Tensor:
    require_floats(g, scale)
    g.require(x.dtype in dtypes.INTEGERS, f"it needs integers, not {x.dtype}")
    return quantization.dequantize(g, x, scale, zero, axis=axis)


def _like(g: Builder, model: Tensor, y: Tensor, scale: Tensor, zero: Zero) -> Tensor:
    """``y`` quantized, in the type of ``model`` unless there is a zero point."""
    return quantize(g, y, scale, zero or g.constant(0, model.dtype))


def _unary(op_type: str, function: Callable[..., Tensor]) -> None:
    @microsoft(op_type)
    def lower(
        g: Builder, x: Tensor, x_scale: Tensor, x_zero: Zero, scale: Tensor, zero: Zero = None, **attributes: Any
    ) -> Tensor:
        is_last = attributes.pop("channels_last", 0)
        real = dequantize(g, x, x_scale, x_zero)
        y = function(g, g.transpose(real, [0, x.rank - 1, *range(1, x.rank - 1)]) if is_last else real, **attributes)
        return _like(g, x, g.transpose(y, [0, *range(2, x.rank), 1]) if is_last else y, scale, zero)


def _binary(op_type: str, function: Callable[[Expr, Expr], Expr]) -> None:
    @microsoft(op_type)
    def lower(
        g: Builder,
        a: Tensor,
        a_scale: Tensor,
        a_zero: Zero,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Zero,
        scale: Tensor,
        zero: Zero = None,
    ) -> Tensor:
        y = g.elementwise(function, dequantize(g, a, a_scale, a_zero), dequantize(g, b, b_scale, b_zero))
        return _like(g, a, y, scale, zero)


def _softmax(g: Builder, x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    dim = x.axis(axis)
    rows = x if opset >= 13 else g.reshape(x, [*x.shape[:dim], sizes.product(x.shape[dim:])])
    return g.reshape(softmax(g, rows, dim), x.shape)


_unary("QLinearSigmoid", lambda g, x: primitive("sigmoid", g, x))
_unary("QLinearLeakyRelu", activations.leaky_relu)
_unary("QLinearAveragePool", windows.average_pool)
_unary("QLinearGlobalAveragePool", windows.global_average_pool)
_unary("QLinearSoftmax", _softmax)
_binary("QLinearAdd", Expr.__add__)
_binary("QLinearMul", Expr.__mul__)


@microsoft("QLinearConcat")
def quantized_concat(g: Builder, scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    g.require(bool(triples) and len(triples) % 3 == 0 and all(triples), "each tensor needs a scale and a zero point")
    parts = (dequantize(g, *triples[at : at + 3]) for at in range(0, len(triples), 3))
    return quantize(g, concat(g, *parts, axis=axis), scale, zero)


@microsoft("QLinearWhere")
def quantized_where(g: Builder, condition: Tensor, *operands: Tensor) -> Tensor:
    g.require(len(operands) == 8 and all(operands), "each tensor needs a scale and a zero point")
    a, b = dequantize(g, *operands[:3]), dequantize(g, *operands[3:6])
    return quantize(g, g.elementwise(lambda x, y, flag: select(flag, x, y), a, b, condition), *operands[6:])


@microsoft("QEmbedLayerNormalization")
def quantized_embed_norm(
    g: Builder, tokens: Tensor, segments: Tensor | None, *operands: Tensor | None, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """``operands`` are three tables, the norm's two vectors, the mask, five scales and five zero points."""
    g.require(len(operands) == 16, "it needs 18 inputs")
    triples = zip(operands[:5], operands[6:11], operands[11:], strict=True)
    reals: list[Any] = [x and scale and dequantize(g, x, scale, zero) for x, scale, zero in triples]
    words, positions, kinds, scale, shift = reals
    g.require(all((words, positions, scale, shift)), "it lacks a table or its scale")
    return embed_norm(g, tokens, segments, words, positions, kinds, scale, shift, operands[5], epsilon=epsilon)[:2]


@microsoft("MatMulIntegerToFloat")
def integer_product_as_float(
    g: Builder,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Zero = None,
    b_zero: Zero = None,
    bias: Tensor | None = None,
) -> Tensor:
    require_floats(g, a_scale, b_scale, bias)
    return plus(g, _scaled(g, _product(g, a, b, a_zero, b_zero), a_scale, b_scale), bias)


def _product(g: Builder, a: Tensor, b: Tensor, a_zero: Zero, b_zero: Zero) -> Tensor:
    g.require({a.dtype, b.dtype} <= {"int8", "uint8"}, f"it needs 8-bit integers, not {a.dtype} and {b.dtype}")
    return quantization.integer_matmul(g, a, b, a_zero, b_zero)


def _scaled(g: Builder, total: Tensor, first: Tensor, second: Tensor, alpha: float = 1.0) -> Tensor:
    factor = g.elementwise(lambda x, y: x * y * alpha, first, second, dtype=dtypes.widened(first.dtype))
    g.require_broadcast(factor, total.shape)
    return g.elementwise(lambda value, step: cast(value, step.dtype) * step, total, factor, dtype=first.dtype)


@microsoft("DynamicQuantizeMatMul")
def dynamic_product(
    g: Builder, x: Tensor, b: Tensor, b_scale: Tensor, b_zero: Zero = None, bias: Tensor | None = None
) -> Tensor:
    require_floats(g, x, b_scale)
    a, a_scale, a_zero = quantization.dynamic_quantize(g, x)
    return integer_product_as_float(g, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@microsoft("QGemm")
def quantized_gemm(
    g: Builder,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Zero = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require_floats(g, a_scale, b_scale, scale)
    a, b = (g.transpose(x, [1, 0] if swaps else [0, 1]) for x, swaps in ((a, transA), (b, transB)))
    y = _scaled(g, plus(g, _product(g, a, b, a_zero, b_zero), bias), a_scale, b_scale, alpha)
    return y if scale is None else _like(g, a, y, scale, zero)
