"""Quantization, and matmuls of quantized tensors. Sums are exact, in int32."""

from collections.abc import Callable, Sequence
from typing import Any

from libnodes import expression
from libnodes.expression import Expr, call, cast, equal, select
from libnodes.formulas import dtypes, sizes
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators import float8
from sdfg_frontend.operators.matmuls import matmul
from sdfg_frontend.operators.reductions import Reduction
from sdfg_frontend.operators.shapes import replaced
from sdfg_frontend.operators.windows import conv
from sdfg_frontend.reading.loading import FLOAT8, dtype_name


def _parameter(g: Builder, x: Tensor, given: Tensor | None, axis: int, block_size: int) -> Callable[[Sequence], Expr]:
    """The scale or zero point for each index of ``x``: one for all, one for each slice, or one for each block."""
    if given is None or given.size == 1:
        return lambda at: expression.index(0) if given is None else given.item()
    dim = x.axis(axis)
    if block_size <= 0:
        g.require_shape(given, [x.shape[dim]], "a scale or zero point")
        return lambda at: given[at[dim]]
    g.require_shape(given, replaced(x.shape, dim, sizes.ceil_div(x.shape[dim], block_size)), "a scale or zero point")
    return lambda at: given[replaced(at, dim, at[dim] // block_size)]


def _saturated(value: Expr, zero: Expr, dtype: str) -> Expr:
    return call("saturate", call("rint", value) + cast(zero, value.dtype), dtypes.lowest(dtype), dtypes.highest(dtype))


@lowering("QuantizeLinear", since=10)
def quantize(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    real = (
        dtype_name(precision, "Its division")
        if precision
        else scale.dtype
        if scale.dtype in dtypes.FLOATS
        else "float64"
    )
    step, offset = (_parameter(g, x, given, axis, block_size) for given in (scale, zero))

    def quotient(*at: Expr) -> Expr:
        return cast(cast(x[at], real) / cast(step(at), real), real)

    if (kind := output_dtype or (zero and zero.float8)) in FLOAT8:
        wide = dtypes.widened(real)
        return float8.rounded(g, x.shape, lambda *at: quotient(*at) + cast(offset(at), wide), kind, bool(saturate))
    dtype = dtype_name(output_dtype, "Its result") if output_dtype else "uint8" if zero is None else zero.dtype
    g.require(dtype in dtypes.INTEGERS, f"it cannot quantize to {dtype}")
    return g.compute(x.shape, lambda *at: _saturated(quotient(*at), offset(at), dtype), dtype)


@lowering("DequantizeLinear", since=10)
def dequantize(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    step, offset = (_parameter(g, x, given, axis, block_size) for given in (scale, zero))
    whole = "float32" if x.float8 else "int32" if dtypes.to_numpy(x.dtype).itemsize < 4 else "int64"
    return g.compute(
        x.shape,
        lambda *at: cast(cast(x[at], whole) - cast(offset(at), whole), step(at).dtype) * step(at),
        dtype_name(output_dtype, "Its result") if output_dtype else scale.dtype,
    )


@lowering("DynamicQuantizeLinear", since=11)
def dynamic_quantize(g: Builder, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    def extreme(op: str) -> Tensor:
        rows = Reduction(g, x, range(x.rank)[-1:], keepdims=1)
        each = rows.result(lambda at: rows.fold(op, at))  # first, so that most of the work is parallel
        return g.compute([], lambda: call(op, g.reduce(op, each.shape, lambda *at: each[at]), 0))

    low, high = extreme("min"), extreme("max")
    scale = g.elementwise(lambda a, b: select(equal(a, b), 1, (b - a) / 255), low, high)
    zero = g.elementwise(lambda a, step: _saturated(-a / step, expression.index(0), "uint8"), low, scale, dtype="uint8")
    return quantize(g, x, scale, zero), scale, zero


def _along(g: Builder, given: Tensor, trailing: int) -> Tensor:
    """A vector, so shaped that it runs along the dimension that has ``trailing`` others after it."""
    if given.size == 1:
        return g.reshape(given, [])
    return g.reshape(given, [*given.shape, *[1] * trailing]) if given.rank == 1 else given


def _centered(g: Builder, x: Tensor, zero: Tensor | None, trailing: int) -> Tensor:
    zero = g.constant(0, x.dtype) if zero is None else _along(g, zero, trailing)
    g.require_broadcast(zero, x.shape)
    return g.elementwise(lambda value, offset: cast(value, "int32") - cast(offset, "int32"), x, zero, dtype="int32")


@lowering("MatMulInteger", since=10)
def integer_matmul(
    g: Builder, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return matmul(g, _centered(g, a, a_zero, 1), _centered(g, b, b_zero, 0))


@lowering("ConvInteger", since=10)
def integer_conv(
    g: Builder, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **window: Any
) -> Tensor:
    return conv(g, _centered(g, x, x_zero, x.rank - 2), _centered(g, w, w_zero, w.rank - 1), **window)


def _requantized(g: Builder, total: Tensor, first: Tensor, second: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    for given in (first, second, scale, zero):
        g.require_broadcast(given, total.shape)

    def element(value: Expr, a: Expr, b: Expr, step: Expr, offset: Expr) -> Expr:
        return _saturated(cast(value, step.dtype) * (a * b / step), offset, zero.dtype)

    return g.elementwise(element, total, first, second, scale, zero, dtype=zero.dtype)


@lowering("QLinearMatMul", since=10)
def quantized_matmul(g: Builder, *operands: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    factors = _along(g, a_scale, 1), _along(g, b_scale, 0), _along(g, scale, 1), _along(g, zero, 1)
    return _requantized(g, integer_matmul(g, a, b, a_zero, b_zero), *factors)


@lowering("QLinearConv", since=10)
def quantized_conv(g: Builder, *operands: Tensor, **window: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = operands
    centered = _centered(g, x, x_zero, x.rank - 2), _centered(g, w, w_zero, w.rank - 1)
    total = conv(g, *centered, *bias, **window)
    return _requantized(g, total, *(_along(g, given, x.rank - 2) for given in (x_scale, w_scale, scale, zero)))
