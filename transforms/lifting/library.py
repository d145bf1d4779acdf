"""The statements of DaCe's library nodes, of copies, and of Shoal's own general operator."""

import ast
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dace
from dace.frontend.operations import detect_reduction_type
from dace.libraries.blas import Dot, MatMul
from dace.libraries.linalg import TensorTranspose, Transpose
from dace.libraries.standard import CShift, MergeLibraryNode, Reduce, ShiftDirection

from libnodes import Compute, expression
from libnodes.expression import Expr, call, cast
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import axes_in, output_axes, size_symbols
from transforms.lifting.scope import Operand
from transforms.lifting.statement import Arrays, Statement, UnliftableError, linear, new_axes, reduced_axes, with_axes
from transforms.multidevice import conflicts

#: The inputs by their connectors.
Inputs = Mapping[Any, Operand]

_FOLDS = {
    dace.ReductionType.Sum: "add",
    dace.ReductionType.Product: "mul",
    dace.ReductionType.Logical_And: "all",
    dace.ReductionType.Logical_Or: "any",
}
_EXTREMES = {dace.ReductionType.Max: "max", dace.ReductionType.Min: "min"}
#: A reduction of no more terms is written out, so that it fuses as elementwise work does.
_WRITTEN_OUT = 4


def assigning(result: Operand, element: Callable[..., Expr]) -> Statement:
    """Gives ``result`` the value ``element(*index)``. The index leaves out the dimensions of length 1."""
    own = new_axes(len(shape := result.squeezed))
    target = result.at_squeezed(own)
    extents: list[Size] = [1] * len(target.args)
    values = {}
    for dim, index in enumerate(target.args):
        if index.op != "index" or len(moving := axes_in(index.value)) > 1:
            raise UnliftableError
        for axis in moving:
            step = (linear(index.value, axis) or (0, 0))[1]
            if axis in values or not sizes.is_static(step) or step <= 0:
                raise UnliftableError
            extents[dim] = shape[list(map(str, own)).index(axis)]
            values[axis] = sizes.symbol(f"_i{dim}")
    if len(values) < len(own):
        raise UnliftableError
    body = cast(element(*(values[str(axis)] for axis in own)), target.dtype)
    return Statement(expression.rewrite(target, values), tuple(extents), body)


def fold_of(wcr: str, dtype: str) -> str:
    """The primitive for a conflict resolution. DaCe's own ``max`` and ``min`` of floats drop NaN."""
    for extreme, text in conflicts.KEEPING_NAN.items():
        if ast.dump(ast.parse(text)) == ast.dump(ast.parse(wcr)):
            return extreme
    kind = detect_reduction_type(wcr)
    op = _FOLDS.get(kind) or (_EXTREMES.get(kind) if dtype in (*dtypes.INTEGERS, "bool") else None)
    if dtype == "bool":
        op = {"all": "min", "any": "max", "add": "max", "mul": "min"}.get(op or "", op)
    if op is None or op in ("all", "any"):
        raise UnliftableError
    return op


def reduced(op: str, extents: Sequence[Size], term: Callable[..., Expr]) -> Expr:
    if not sizes.is_static(*extents) or not 0 < math.prod(max(n, 0) for n in extents) <= _WRITTEN_OUT:
        axes = new_axes(len(extents))
        return expression.reduce(op, dict(zip(axes, extents, strict=True)), term(*axes))
    first, *others = (term(*index) for index in itertools.product(*map(range, extents)))
    for other in others:
        first = call(op, first, other)
    return first


def _require(condition: Any) -> None:
    if not condition:
        raise UnliftableError


def copied(source: Operand, result: Operand) -> Statement:
    _require(sizes.same_shape(source.squeezed, result.squeezed))
    return assigning(result, lambda *at: source.at_squeezed(at))


def padded(shape: Sequence[Size], at: Sequence[Size]) -> list[Size]:
    """``at`` with a 0 for each dimension of length 1."""
    given = iter(at)
    return [0 if extent == 1 else next(given) for extent in shape]


def _reduce(node: Reduce, operands: Inputs, y: Operand) -> Statement:
    (x,) = operands.values()
    axes = [dim for dim, n in enumerate(x.shape) if n != 1 and (node.axes is None or dim in node.axes)]
    kept = [dim for dim, n in enumerate(x.shape) if n != 1 and dim not in axes]
    _require(sizes.same_shape([x.shape[dim] for dim in kept], y.squeezed) and min(node.axes or [0]) >= 0)

    def element(*at: Size) -> Expr:
        old = y.at_squeezed(at)
        op = fold_of(node.wcr, old.dtype)

        def term(*inner: Size) -> Expr:
            given = dict(zip([*kept, *axes], [*at, *inner], strict=True))
            return cast(x.at([given.get(dim, 0) for dim in range(len(x.shape))]), old.dtype)

        total = reduced(op, [x.shape[dim] for dim in axes], term)
        start = old if node.identity is None else expression.literal(_number(node.identity), old.dtype)
        return total if start is expression.identity(op, old.dtype) else call(op, start, total)

    return assigning(y, element)


def _number(value: Any) -> Any:
    infinities = {conflicts.literal(end): end for end in (math.inf, -math.inf)}
    try:
        return infinities.get(str(value)) or ast.literal_eval(str(value))
    except (ValueError, SyntaxError):
        raise UnliftableError from None


def _matmul(node: MatMul, operands: Inputs, y: Operand) -> Statement:
    _require((node.alpha, node.beta, node.transA, node.transB) == (1, 0, False, False) and len(operands) == 2)
    a, b = operands["_a"], operands["_b"]
    for squeezes in (False, True):
        left, right = (x.squeezed if squeezes else x.shape for x in (a, b))
        if not left or not right or not sizes.same(left[-1], right[-2:][0]):
            continue
        longer = max(left, right, key=len)[:-2]
        batch = [
            n if n != 1 else m for n, m in zip(*((longer + x[:-2])[len(x[:-2]) :] for x in (left, right)), strict=True)
        ]
        shape = [*batch, *left[-2:-1], *right[1:][-1:]]
        if sizes.same_shape([n for n in shape if n != 1], y.squeezed):
            break
    else:
        raise UnliftableError

    def element(*at: Size) -> Expr:
        full, dtype = padded(shape, at), y.at_squeezed(at).dtype
        rows, columns = full[len(batch) :][: len(left[-2:-1])], full[len(shape) - len(right[1:][-1:]) :]

        def factor(x: Operand, own: Sequence[Size], last: list[Size]) -> Expr:
            index = [*full[len(batch) - len(own[:-2]) : len(batch)], *last]
            return cast(x.at_squeezed([i for i, n in zip(index, own, strict=True) if n != 1]), dtype)

        return reduced("add", left[-1:], lambda k: factor(a, left, [*rows, k]) * factor(b, right, [k, *columns]))

    _require(y.at([0] * len(y.shape)).dtype != "bool")
    return assigning(y, element)


def _dot(node: Dot, operands: Inputs, y: Operand) -> Statement:
    a, b = operands["_x"], operands["_y"]
    _require(node.n is None and node.accumulator_type is None and not node.conjugate and not y.squeezed)
    _require(sizes.same_shape(a.squeezed, b.squeezed) and (dtype := y.at_squeezed([]).dtype) != "bool")

    def term(*at: Size) -> Expr:
        return cast(a.at_squeezed(at), dtype) * cast(b.at_squeezed(at), dtype)

    return assigning(y, lambda: reduced("add", a.squeezed, term))


def _permuted(x: Operand, y: Operand, order: Sequence[int]) -> Statement:
    _require(len(order) == len(x.shape) and sizes.same_shape([x.shape[dim] for dim in order], y.shape))
    return assigning(y, lambda *at: x.at([padded(y.shape, at)[list(order).index(dim)] for dim in range(len(order))]))


def _transpose(node: Transpose, operands: Inputs, y: Operand) -> Statement:
    x = operands["_inp"]
    _require(len(x.squeezed) <= 2 and sizes.same_shape(x.squeezed[::-1], y.squeezed))
    return assigning(y, lambda *at: x.at_squeezed(at[::-1]))


def _tensor_transpose(node: TensorTranspose, operands: Inputs, y: Operand) -> Statement:
    _require((node.alpha, node.beta) == (1, 0))
    return _permuted(operands["_inp_tensor"], y, node.axes)


def _roll(node: CShift, operands: Inputs, y: Operand) -> Statement:
    x, dim = operands["_x"], node.dim - 1
    _require(node.shift is not None and sizes.same_shape(x.shape, y.shape))
    shift = x.scope.size(node.shift if node.direction is ShiftDirection.FORTRAN else -node.shift)

    def element(*at: Size) -> Expr:
        index = padded(y.shape, at)
        return x.at([*index[:dim], sizes.wrapped(index[dim] + shift, x.shape[dim]), *index[dim + 1 :]])

    return assigning(y, element)


def _where(node: MergeLibraryNode, operands: Inputs, y: Operand) -> Statement:
    def element(*at: Size) -> Expr:
        def repeated(connector: str, dtype: str) -> Expr:
            x = operands[connector]
            pairs = list(zip(x.shape, y.shape[-len(x.shape) :], padded(y.shape, at)[-len(x.shape) :], strict=False))
            _require(len(pairs) == len(x.shape) and all(n == 1 or sizes.same(n, m) for n, m, _ in pairs))
            return cast(x.at([0 if n == 1 else index for n, _, index in pairs]), dtype)

        dtype = y.at_squeezed(at).dtype
        return expression.select(repeated("_mrg_mask", "bool"), repeated("_mrg_t", dtype), repeated("_mrg_f", dtype))

    return assigning(y, element)


def _compute(node: Compute, operands: Inputs, y: Operand) -> Statement:
    _require(not any(part.op == "check" for part in expression.walk(node.body)))
    old = reduced_axes(node.body)
    body = with_axes(node.body, dict(zip(old, new_axes(len(old)), strict=True)))
    variables = {part: y.scope.value(part.value).formula for part in expression.walk(body) if part.op == "variable"}
    symbols = {name: y.scope.size(sizes.symbol(name)) for name in size_symbols(body) - {x.value for x in variables}}

    def element(*at: Size) -> Expr:
        axes = dict(zip(map(str, output_axes(len(y.shape))), padded(y.shape, at), strict=True))
        loaded = expression.rewrite(body, symbols | axes, lambda load: operands[load.value].at(load.args))
        return expression.replaced(loaded, variables)

    return assigning(y, element)


def search(op: str, x: Operand, y: Operand, arrays: Arrays) -> list[Statement]:
    """The index of the first NaN of a vector, or else of its first greatest or least element."""
    _require(len(x.squeezed) == 1 and not y.squeezed)
    (count,), total = x.squeezed, reduced(op, x.squeezed, lambda k: x.at_squeezed([k]))
    best = arrays.add("best", (), total.dtype)

    def place(k: Size) -> Expr:
        value = x.at_squeezed([k])
        return expression.select(expression.equal(value, best) | ~expression.equal(value, value), k, count)

    return [Statement(best, (1,), total), assigning(y, lambda: reduced("min", [count], place))]


STATEMENTS: dict[type, Callable[[Any, Inputs, Operand], Statement]] = {
    Compute: _compute,
    CShift: _roll,
    Dot: _dot,
    MatMul: _matmul,
    MergeLibraryNode: _where,
    Reduce: _reduce,
    TensorTranspose: _tensor_transpose,
    Transpose: _transpose,
}
