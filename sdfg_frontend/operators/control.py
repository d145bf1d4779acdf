"""If, Loop and Scan."""

from collections.abc import Sequence

from libnodes import expression
from libnodes.expression import Expr, call, equal, index
from libnodes.formulas.sizes import Size
from sdfg_frontend.importing import flow, known
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.flow import Subgraph
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor, Value
from sdfg_frontend.operators.sequences import concat_from_sequence

_MOST_UNROLLED = 1024


@lowering("If")
def if_else(g: Builder, condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    g.require(then_branch.output_count == else_branch.output_count, "its branches differ in their number of outputs")
    condition = g.reshape(condition, [])
    if not (test := known.as_size(g, condition.item())).is_constant:
        try:
            return tuple(flow.branch(g, test, [then_branch.run, else_branch.run]))
        except flow.MismatchError:  # then each outcome needs a program of its own
            if condition.needs is None:
                raise
    return tuple((then_branch if known.numbers(g, condition)[0] else else_branch).run())


def _scalar(g: Builder, value: Value) -> Expr:
    g.require(isinstance(value, Tensor), "its condition must be a tensor")
    assert isinstance(value, Tensor)
    return known.as_size(g, g.reshape(value, []).item())


@lowering("Loop")
def loop(
    g: Builder, limit: Tensor | None = None, condition: Tensor | None = None, *initial: Value, body: Subgraph
) -> tuple[Value, ...]:
    g.require(body.output_count > len(initial), "its body must give the condition and each carried value")

    def iteration(step: Size, carried: Sequence[Value]) -> tuple[Expr, list[Value], list[Value]]:
        goes_on, *results = body.run(g.compute([], lambda: index(step)), g.constant(True), *carried)
        # Without a condition to start from, the loop just counts.
        test = expression.TRUE if condition is None and limit is not None else _scalar(g, goes_on)
        return test, results[: len(initial)], results[len(initial) :]

    first = expression.TRUE if condition is None else _scalar(g, condition)
    if all(isinstance(value, Tensor) for value in initial):
        count = None if limit is None else g.size(call("max", _scalar(g, limit), 0))
        carried, stacked = flow.loop(g, count, first, initial, iteration)
        return (*carried, *stacked)

    # A sequence has its length at import, so a loop that carries one is unrolled.
    known.together(limit, condition)
    count = _MOST_UNROLLED + 1 if limit is None else known.numbers(g, limit)[0]
    values, rows = list(initial), list[list]()
    while len(rows) < count and known.number(g, first):
        g.require(len(rows) < _MOST_UNROLLED, f"it carries a sequence through more than {_MOST_UNROLLED} iterations")
        first, values, row = iteration(len(rows), values)
        rows.append(row)
    return (*values, *(concat_from_sequence(g, list(column), axis=0, new_axis=1) for column in zip(*rows, strict=True)))


def _slice_at(g: Builder, x: Tensor, dim: int, position: Size) -> Tensor:
    shape = [*x.shape[:dim], *x.shape[dim + 1 :]]
    return g.compute(shape, lambda *at: x[(*at[:dim], position, *at[dim:])], x.dtype)


@lowering("Scan", since=9)
def scan(
    g: Builder,
    *operands: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    g.require(0 < num_scan_inputs <= len(operands), f"it cannot scan {num_scan_inputs} of its inputs")
    initial, scanned = operands[:-num_scan_inputs], operands[-num_scan_inputs:]
    dims = [x.axis(axis) for x, axis in zip(scanned, scan_input_axes or [0] * len(scanned), strict=True)]
    count = scanned[0].shape[dims[0]]
    lengths = [x.shape[dim] for x, dim in zip(scanned, dims, strict=True)]
    g.require(expression.all_of(equal(n, count) for n in lengths), f"its scanned inputs have the lengths {lengths}")

    def iteration(step: Size, carried: Sequence[Value]) -> tuple[Expr, list[Value], list[Value]]:
        parts = zip(scanned, dims, scan_input_directions or [0] * len(scanned), strict=True)
        results = body.run(
            *carried, *(_slice_at(g, x, dim, count - 1 - step if back else step) for x, dim, back in parts)
        )
        return expression.TRUE, results[: len(initial)], results[len(initial) :]

    def arranged(x: Tensor, axis: int, back: int) -> Tensor:
        dim = x.axis(axis)
        y = g.compute(x.shape, lambda i, *at: x[(count - 1 - i, *at)], x.dtype) if back else x
        return g.transpose(y, [*range(1, dim + 1), 0, *range(dim + 1, x.rank)])

    carried, stacked = flow.loop(g, count, expression.TRUE, initial, iteration)
    zeros = [0] * len(stacked)
    layouts = zip(stacked, scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
    return (*carried, *(arranged(*layout) for layout in layouts))


@lowering("Scan", since=8)
def scan_batches(
    g: Builder,
    lengths: Tensor | None,
    *operands: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    g.require(lengths is None, "Shoal does not support its sequence_lens. Export the model with opset 9 or later")
    count = operands[0].shape[0]
    g.require(expression.all_of(equal(x.shape[0], count) for x in operands), "its inputs differ in their batch size")

    def sample(step: Size, carried: Sequence[Value]) -> tuple[Expr, Sequence[Value], Sequence[Value]]:
        parts = (_slice_at(g, x, 0, step) for x in operands)
        results = scan(g, *parts, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        return expression.TRUE, (), results

    return tuple(flow.loop(g, count, expression.TRUE, (), sample)[1])
