"""Hands matmuls to BLAS, and factorizations to LAPACK."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dace
from dace import Memlet, subsets
from dace.libraries.linalg import Cholesky, Inv, Solve

from libnodes import Gemm, dataflow, expression
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, axes_in, is_axis, output_axes
from libnodes.nodes.lapack import STATUS, Lapack
from transforms import flow
from transforms.lifting import library
from transforms.lifting.passes import StatementPass, statements_of
from transforms.lifting.reader import Reader, is_as_parsed
from transforms.lifting.statement import Arrays, Statement, UnliftableError, linear, outermost_reductions, swept
from transforms.lifting.writer import Writer

_TYPES = ("float32", "float64", *dtypes.COMPLEX)
#: With fewer rows or columns, a generated kernel is as fast.
_SHORTEST_SIDE = 8
_FAILURES = {
    "cholesky": "The matrix in np.linalg.cholesky is not positive definite",
    "solve": "The matrix in np.linalg.solve or np.linalg.inv is singular",
}


class CallLibraries(StatementPass):
    """Turns each sum of products of matrices into a :class:`Gemm`, however it was spelled.

    It also takes over ``np.linalg.cholesky``, ``solve`` and ``inv``, which then fail where NumPy's do.
    """

    def __init__(self, on_gpu: bool = False) -> None:
        self._on_gpu = on_gpu

    def rewrite(self, sdfg: dace.SDFG) -> int:
        reader = Reader(sdfg)
        writer, count = Writer(sdfg, reader.arrays), 0
        for state, statement in statements_of(reader):
            if any(matmuls(statement)):
                spans, last = (scope := reader.scope_of(state)).spans, state
                # The other libraries make a plan for each shape.
                varies = sizes.names(*(span[1] for span in statement.spans.values() if span)) & {
                    *spans,
                    *scope.assigned,
                }
                library_name = ("cuBLAS" if self._on_gpu else "OpenBLAS") if varies else None
                state.remove_nodes_from(state.nodes())
                for step in _with_matmuls(statement, reader.arrays):
                    last = flow.state_after(last)
                    if isinstance(step, Statement):
                        writer.write(last, step, spans)
                    else:
                        step.write(last, writer).implementation = library_name
                count += 1
        for state in list(sdfg.states()):
            steps = [node for node in state.nodes() if not isinstance(node, dace.nodes.AccessNode)]
            if len(steps) == 1 and isinstance(steps[0], Cholesky | Inv | Solve) and is_as_parsed(state, steps[0]):
                with contextlib.suppress(UnliftableError):
                    _factorize(state, steps[0], reader, writer)
                    count += 1
        return count


@dataclass(frozen=True)
class _Matmul:
    """``y = x @ w``. ``axes`` are those of the batch, the rows, the columns and the sum, with their extents."""

    x: Expr
    w: Expr
    y: Expr
    axes: dict[str, Size]

    def write(self, state: dace.SDFGState, writer: Writer) -> Gemm:
        *batch, row, column, inner = self.axes
        state.add_node(node := Gemm(self.y.value.partition(":")[0]))
        for connector, load, own in (("_x", self.x, (row, inner)), ("_w", self.w, (inner, column))):
            dataflow.connect(state, node, connector, self._view(state, writer, load, [*batch, *own], False))
        dataflow.connect(state, node, RESULT, self._view(state, writer, self.y, [*batch, row, column], True))
        return node

    def _view(self, state: dace.SDFGState, writer: Writer, load: Expr, axes: list[str], writes: bool) -> Any:
        name, used = writer.name(load.value), expression.symbols(load)
        desc = state.sdfg.arrays[name]
        shape = [self.axes[axis] if axis in used else 1 for axis in axes]
        steps = [[(linear(index.value, axis) or (0, 0))[1] for index in load.args] for axis in axes]
        strides = [sum(step * stride for step, stride in zip(own, desc.strides, strict=True)) or 1 for own in steps]
        view, _ = state.sdfg.add_view(
            f"{name.lstrip('_')}_matrix", shape, desc.dtype, strides=strides, find_new_name=True
        )
        spans = {axis: (0, extent - 1) for axis, extent in self.axes.items()}
        part = subsets.Range([(*(swept(index.value, spans) or ()), 1) for index in load.args])
        array, access = state.add_access(name), state.add_access(view)
        (access.add_out_connector if writes else access.add_in_connector)("views")
        ends = (access, "views", array, None) if writes else (array, None, access, "views")
        state.add_edge(*ends, Memlet(data=name, subset=part))
        return access


def matmuls(statement: Statement) -> Iterator[tuple[Expr, Expr, Expr, list[str]]]:
    """Each sum of products of two matrices, its two factors, and the axes of its batch, its rows and its columns."""
    extents = dict(zip(map(str, output_axes(len(statement.extents))), statement.extents, strict=True))
    for total in outermost_reductions(statement.body):
        op, inner, lengths = total.value
        if op != "add" or len(inner) > 1 or axes_in(lengths[0]) or total.dtype not in _TYPES:
            continue
        factors = {factor: expression.symbols(factor) & extents.keys() for factor in _factors(total.args[0])}
        widest = [
            own for own in dict.fromkeys(map(frozenset, factors.values())) if not any(map(own.__lt__, factors.values()))
        ]
        if len(widest) != 2:
            continue
        left, right = sorted(widest, key=lambda own: max(own - (widest[0] & widest[1])))
        row, column = max(left - right), max(right - left)
        x, w = (
            functools.reduce(Expr.__mul__, [f for f in _factors(total.args[0]) if (factors[f] <= left) == is_left])
            for is_left in (True, False)
        )
        is_long = all(not sizes.is_static(n) or n >= _SHORTEST_SIDE for n in (extents[row], extents[column]))
        if is_long and all(inner[0] in expression.symbols(factor) for factor in (x, w)):
            yield total, x, w, [*sorted((left | right) - {row, column}), row, column]


def _factors(product: Expr) -> list[Expr]:
    return [f for arg in product.args for f in _factors(arg)] if product.op in ("mul", "rounded_mul") else [product]


def _with_matmuls(statement: Statement, arrays: Arrays) -> Iterator[Statement | _Matmul]:
    results = {}
    for total, *factors, own in matmuls(statement):
        extents = {axis: statement.spans[axis][1] + 1 for axis in (*own, *total.value[1])}  # type: ignore[index]
        for n, factor in enumerate(factors):
            if not _is_strided(factor):
                used = {axis: extent for axis, extent in extents.items() if axis in expression.symbols(factor)}
                made, factors[n] = arrays.stored(statement.array, factor, used)
                yield made
        is_whole = len(own) == sum(extent != 1 for extent in statement.extents)
        if total is statement.body and is_whole and statement.array not in statement.reads:
            yield _Matmul(factors[0], factors[1], statement.target, extents)
            return
        _, results[total] = arrays.stored(statement.array, total, {axis: extents[axis] for axis in own})
        yield _Matmul(factors[0], factors[1], results[total], extents)
    yield replace(statement, body=expression.replaced(statement.body, results))


def _is_strided(load: Expr) -> bool:
    """Whether a view with rising indices can stand for it."""
    if load.op != "load" or any(index.op != "index" for index in load.args):
        return False
    steps = (linear(index.value, axis) for index in load.args for axis in filter(is_axis, sizes.names(index.value)))
    return all(found is not None and sizes.is_static(found[1]) and found[1] > 0 for found in steps)


def _factorize(state: dace.SDFGState, node: Any, reader: Reader, writer: Writer) -> None:
    """Copies the operands into arrays of LAPACK's layout, and the result out of one."""
    scope, arrays = reader.scope_of(state), reader.arrays
    a, *sides = (scope.operand(state, e, False) for e in sorted(state.in_edges(node), key=lambda e: e.dst_conn))
    y = scope.operand(state, state.out_edges(node)[0], True)
    (i, j), dtype = output_axes(2), y.at([0] * len(y.shape)).dtype
    dtype = dtype if dtype in _TYPES else "float64"
    if len(a.shape) != 2 or len(y.shape) > 2 or (isinstance(node, Cholesky) and not node.lower):
        raise UnliftableError
    n, count = a.shape[0], (*y.shape, 1)[1]
    i, j = (0 if extent == 1 else axis for axis, extent in ((i, n), (j, n)))
    values = [((n, n), a.at([j, i]))]
    if not isinstance(node, Cholesky):
        i = 0 if count == 1 else output_axes(1)[0]
        values.append(((count, n), sides[0].at([j, i][: len(y.shape)]) if sides else expression.equal(i, j)))
    filled = [Statement(arrays.add("matrix", shape, dtype), shape, expression.cast(x, dtype)) for shape, x in values]
    lapack, status = Lapack("cholesky" if isinstance(node, Cholesky) else "solve"), arrays.add("status", (), "int32")

    def element(*at: Size) -> Expr:
        row, column = (*library.padded(y.shape, at), 0)[:2]
        value = expression.load(filled[-1].array, (column, row), dtype)
        value = expression.select(expression.index(column) <= row, value, 0) if isinstance(node, Cholesky) else value
        return expression.check(expression.equal(status, 0), value, _FAILURES[lapack.function])

    result = library.assigning(y, element)
    state.remove_nodes_from(state.nodes())
    for statement in filled:
        writer.write(state := flow.state_after(state), statement, scope.spans)
    _call(state := flow.state_after(state), lapack, [writer.name(s.array) for s in filled], writer.name(status.value))
    writer.write(flow.state_after(state), result, scope.spans)


def _call(state: dace.SDFGState, node: Lapack, matrices: Sequence[str], status: str) -> None:
    state.add_node(node)
    for connector, name in zip(("_a", "_b"), matrices, strict=False):
        dataflow.connect(state, node, f"{connector}_in", state.add_read(name))
        dataflow.connect(state, node, connector, state.add_write(name))
    dataflow.connect(state, node, STATUS, state.add_write(status))
