"""Reductions over axes."""

from collections.abc import Callable, Sequence
from typing import Any

from libnodes import expression
from libnodes.expression import Expr, call, cast, equal, select
from libnodes.formulas import dtypes, sizes
from sdfg_frontend.importing import known
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor


class Reduction:
    """The elements of ``x`` along ``dims``, for each element of a result."""

    def __init__(self, g: Builder, x: Tensor, dims: Sequence[int], keepdims: int = 1) -> None:
        self.g, self.x, self.keepdims = g, x, keepdims
        self.dims = sorted({x.axis(dim) for dim in dims})
        self.extents = [x.shape[dim] for dim in self.dims]
        self.count = sizes.product(self.extents)
        self.shape = [1 if d in self.dims else n for d, n in enumerate(x.shape) if keepdims or d not in self.dims]

    def fold(self, op: str, at: Sequence[Expr], term: Callable[..., Expr] = lambda value, *place: value) -> Expr:
        """For the result's element ``at``, folds ``term(element of x, its indices along dims...)`` with ``op``."""

        def at_place(*place: Expr) -> Expr:
            outer = iter(i for dim, i in enumerate(at) if not (self.keepdims and dim in self.dims))
            inner = iter(place)
            return term(self.x[[next(inner if d in self.dims else outer) for d in range(self.x.rank)]], *place)

        return self.g.reduce(op, self.extents, at_place)

    def result(self, element: Callable[[Sequence[Expr]], Expr], dtype: str | None = None) -> Tensor:
        return self.g.compute(self.shape, lambda *at: element(at), dtype or self.x.dtype)

    def back(self, at: Sequence[Expr]) -> list[Any]:
        """The place in the result of the element ``at`` of ``x``."""
        return [0 if dim in self.dims else i for dim, i in enumerate(at) if self.keepdims or dim not in self.dims]


def reduction(op_type: str) -> Callable[[Callable[[Reduction], Tensor]], Callable[..., Tensor]]:
    """Registers an operator that takes its axes as an attribute, or in later opsets as an input."""

    def register(define: Callable[[Reduction], Tensor]) -> Callable[..., Tensor]:
        @lowering(op_type)
        def lower(
            g: Builder,
            x: Tensor,
            axes_input: Tensor | None = None,
            *,
            axes: Sequence[int] = (),
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Tensor:
            dims = axes if axes_input is None else known.numbers(g, axes_input)
            return define(Reduction(g, x, dims if dims or noop_with_empty_axes else range(x.rank), keepdims))

        return lower

    return register


def _real(value: Expr) -> Expr:
    return value if value.dtype in dtypes.FLOATS else cast(value, "float64")


@reduction("ReduceSum")
def reduce_sum(r: Reduction) -> Tensor:
    return r.result(lambda at: r.fold("add", at))


@reduction("ReduceProd")
def reduce_prod(r: Reduction) -> Tensor:
    return r.result(lambda at: r.fold("mul", at))


@reduction("ReduceMax")
def reduce_max(r: Reduction) -> Tensor:
    return r.result(lambda at: r.fold("max", at))


@reduction("ReduceMin")
def reduce_min(r: Reduction) -> Tensor:
    return r.result(lambda at: r.fold("min", at))


@reduction("ReduceMean")
def reduce_mean(r: Reduction) -> Tensor:
    wide = "int64" if r.x.dtype == "int32" else "uint64" if r.x.dtype == "uint32" else dtypes.widened(r.x.dtype)
    return r.result(lambda at: r.fold("add", at, lambda v, *_: cast(v, wide)) / r.count)


@reduction("ReduceSumSquare")
def reduce_sum_square(r: Reduction) -> Tensor:
    return r.result(lambda at: r.fold("add", at, lambda v, *_: v * v))


@reduction("ReduceL1")
def reduce_l1(r: Reduction) -> Tensor:
    return r.result(lambda at: r.fold("add", at, lambda v, *_: call("abs", v)))


@reduction("ReduceL2")
def reduce_l2(r: Reduction) -> Tensor:
    return r.result(lambda at: call("sqrt", r.fold("add", at, lambda v, *_: _real(v) * _real(v))))


@reduction("ReduceLogSum")
def reduce_log_sum(r: Reduction) -> Tensor:
    return r.result(lambda at: call("log", r.fold("add", at, lambda v, *_: _real(v))))


@reduction("ReduceLogSumExp")
def reduce_log_sum_exp(r: Reduction) -> Tensor:
    largest = r.result(lambda at: r.fold("max", at))

    def element(at: Sequence[Expr]) -> Expr:
        shift = select(call("is_inf", _real(largest[at])), 0, _real(largest[at]))
        return shift + call("log", r.fold("add", at, lambda v, *_: call("exp", _real(v) - shift)))

    return r.result(element)


def _place_of(op: str) -> Callable[..., Tensor]:
    def lower(g: Builder, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        r = Reduction(g, x, [axis], keepdims)
        g.require(expression.index(r.count) > 0, "its axis is empty")
        best = r.result(lambda at: r.fold(op, at))
        pick, other = ("max", 0) if select_last_index else ("min", r.count - 1)
        return r.result(
            lambda at: r.fold(pick, at, lambda v, i: select(equal(v, best[at]) | call("is_nan", v), i, other)), "int64"
        )

    return lower


arg_max = lowering("ArgMax")(_place_of("max"))
lowering("ArgMin")(_place_of("min"))
