"""RNN, GRU and LSTM: one matmul for all of the input, then a loop over time.

That loop is one node for the usual kinds of cell. For the others, and in training, it is a loop in the graph.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from libnodes import expression
from libnodes.errors import InputError
from libnodes.expression import Expr, call, cast, index, select
from libnodes.formulas import dtypes
from libnodes.formulas.sizes import Size
from libnodes.nodes.recurrence import Recurrence
from sdfg_frontend.importing import flow
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators.activations import softplus_of
from sdfg_frontend.operators.arithmetic import converted
from sdfg_frontend.operators.matmuls import matmul
from sdfg_frontend.operators.shapes import concat

#: Each activation, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "relu": (partial(call, "relu"), ()),
    "tanh": (partial(call, "tanh"), ()),
    "sigmoid": (partial(call, "sigmoid"), ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1, 0)),
    "leakyrelu": (partial(call, "leaky_relu"), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: select(x > alpha, x, 0), (1,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * call("tanh", beta * x), (1, 1)),
    "hardsigmoid": (lambda x, alpha, beta: call("clip", alpha * x + beta, 0, 1), (0.2, 0.5)),
    "elu": (lambda x, alpha: select(x < 0, alpha * call("expm1", x), x), (1,)),
    "softsign": (lambda x: x / (1 + call("abs", x)), ()),
    "softplus": (softplus_of, ()),
}


class _Cell:
    """One direction of a layer. ``given(t, b, gate, j)`` is a gate's share of the input, with the input's bias."""

    def __init__(
        self, g: Builder, side: int, x: Tensor, w: Tensor, r: Tensor, bias: Tensor | None, clip: float
    ) -> None:
        self.g, self.side, self.r, self.bias, self.clip = g, side, r, bias, clip
        self.dtype, self.width, self.batch = dtypes.widened(x.dtype), r.shape[2], x.shape[1]
        self.shares = matmul(g, x, g.compute([w.shape[2], w.shape[1]], lambda i, j: w[side, j, i]))
        self.functions: list[Callable[[Expr], Expr]] = []

    def weights(self, first: int, count: int) -> Tensor:
        """The matrix that takes the state to ``count`` gates."""
        start = first * self.width
        return self.g.compute([self.width, count * self.width], lambda i, j: self.r[self.side, start + j, i])

    def given(self, t: Size, b: Expr, gate: int, j: Expr) -> Expr:
        share = self.shares[t, b, gate * self.width + j]
        return share if self.bias is None else share + self.bias[self.side, gate * self.width + j]

    def fed_back(self, product: Tensor, b: Expr, gate: int, j: Expr, first: int = 0) -> Expr:
        value = product[b, (gate - first) * self.width + j]
        return value if self.bias is None else value + self.bias[self.side, self.r.shape[1] + gate * self.width + j]

    def activate(self, number: int, value: Expr) -> Expr:
        return self.functions[number](call("clip", value, -self.clip, self.clip) if self.clip else value)

    def state(self, element: Callable[[Expr, Expr], Expr]) -> Tensor:
        return self.g.compute([self.batch, self.width], element)


#: Does what can be done before the loop, and gives the function from a time and the states to the next states.
Step = Callable[[_Cell], Callable[..., list[Tensor]]]


def _functions(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Callable[[Expr], Expr]]:
    supplies, found = (iter(alphas), iter(betas)), []
    for name in names:
        if name not in _ACTIVATIONS:
            raise InputError(f"there is no activation {name!r}")
        function, defaults = _ACTIVATIONS[name]
        parameters = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        found.append(partial(lambda f, rest, x: f(x, *rest), function, parameters))
    return list(found)


def _layer(
    g: Builder,
    step: Step,
    gates: int,
    defaults: Sequence[str],
    operands: Sequence[Any],
    initial: Sequence[Tensor | None],
    cells: Mapping[tuple[str, ...], str],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float = 0.0,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    """``cells`` has the kind of :class:`Recurrence` that does ``step``, for each list of activations that one does."""
    x, w, r, bias, lengths = operands
    g.require(direction in ("forward", "reverse", "bidirectional"), f"there is no direction {direction!r}")
    g.require(x.rank == r.rank == 3, "its input and its weights must have three dimensions")
    sides, dtype, swap = 1 + (direction == "bidirectional"), x.dtype, [1, 0, 2] if layout else [0, 1, 2]
    x = converted(g, g.transpose(x, swap), dtypes.widened(dtype))
    (count, batch, depth), width = x.shape, hidden_size or r.shape[2]
    starts = [g.full([sides, batch, width], 0, dtype) if t is None else g.transpose(t, swap) for t in initial]
    for what, tensor, shape in (
        ("W", w, [sides, gates * width, depth]),
        ("R", r, [sides, gates * width, width]),
        ("B", bias, [sides, 2 * gates * width]),
        ("sequence_lens", lengths, [batch]),
        *(("an initial state", start, [sides, batch, width]) for start in starts),
    ):
        if tensor is not None:
            g.require_shape(tensor, shape, what)
    names = tuple(name.lower() for name in activations or [*defaults] * sides)
    functions = _functions(names, activation_alpha, activation_beta)
    g.require(len(functions) >= sides * len(defaults), f"it needs {sides * len(defaults)} activations")

    def length(b: Expr) -> Expr:
        given = cast(lengths[b], "int64")
        return g.check(expression.within(given, 0, count + 1), given, "a sequence's length is out of range")

    def run(side: int) -> list[Tensor]:
        cell, is_back = _Cell(g, side, x, w, r, bias, clip), side == 1 or direction == "reverse"
        cell.functions = functions[side * len(defaults) :]
        advance = step(cell)

        def iteration(n: Size, states: list[Tensor]) -> tuple[Expr, list[Tensor], list[Tensor]]:
            t = count - 1 - n if is_back else n
            after = advance(t, *states)
            if lengths is not None:
                after = [_where_running(cell, t, length, new, old) for new, old in zip(after, states, strict=True)]
            return expression.TRUE, after, after[:1] if g.wanted[0] else []

        first = [cell.state(partial(lambda t, b, j: t[side, b, j], start)) for start in starts]
        last, stacked = flow.loop(g, count, expression.TRUE, first, iteration)

        def output(t: Expr, _: Expr, b: Expr, j: Expr) -> Expr:
            value = stacked[0][count - 1 - t if is_back else t, b, j] if stacked else expression.literal(0, dtype)
            return value if lengths is None else select(t < length(b), value, 0)

        def final(state: Tensor, _: Expr, b: Expr, j: Expr) -> Expr:
            return state[b, j] if lengths is None else select(length(b) > 0, state[b, j], 0)

        finals = (g.compute([1, batch, width], partial(final, state), dtype) for state in last)
        return [g.compute([count, 1, batch, width], output, dtype), *finals]

    kind = next((kind for own, kind in cells.items() if own * sides == names), None)
    if kind and x.dtype == "float32" and not (clip or g.is_training or 0 in (x.size, width)):
        node = Recurrence(kind, direction == "reverse", g.name)
        y, *states = _in_one_node(g, node, x, w, r, bias, starts, None if lengths is None else length)
    else:
        ys, *parts = zip(*map(run, range(sides)), strict=True)
        y, states = concat(g, *ys, axis=1), [concat(g, *own, axis=0) for own in parts]
    return g.transpose(y, [2, 0, 1, 3] if layout else range(4)), *(g.transpose(state, swap) for state in states)


def _in_one_node(
    g: Builder,
    node: Recurrence,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    starts: list[Tensor],
    length: Callable[[Expr], Expr] | None,
) -> list[Tensor]:
    """The outputs and the last states, in ONNX's first layout."""
    (count, batch, depth), (sides, columns, width), dtype = x.shape, r.shape, r.dtype
    shares = matmul(g, x, g.compute([depth, sides * columns], lambda i, j: w[j // columns, j % columns, i]))
    inputs = {"_w": g.compute(r.shape, lambda *at: r[at])}
    if bias is not None:
        added = 2 * width if node.cell == "gru" else columns  # the reset gate scales the rest

        def both(side: Expr, j: Expr) -> Expr:
            return bias[side, j] + select(j < added, bias[side, columns + j], 0)

        joined = g.compute([sides * columns], lambda j: both(j // columns, j % columns))
        shares = g.elementwise(lambda a, b: a + b, shares, joined)
        if node.cell == "gru":
            inputs["_bias"] = g.compute([sides, width], lambda side, j: bias[side, columns + added + j])
    if length is not None:
        inputs["_running"] = g.compute([count, batch], lambda t, b: cast(t < length(b), x.dtype))
    inputs["_start"] = g.compute(
        [len(starts), batch, sides, width],
        lambda part, b, side, j: select(part < 1, starts[0][side, b, j], starts[-1][side, b, j]),
    )
    y = g.add(node, {"_x": shares, **inputs}, [count + len(starts), batch, sides, width], x.dtype)

    def final(part: int, side: Expr, b: Expr, j: Expr) -> Expr:
        value = y[count + part, b, side, j]
        return value if length is None else select(length(b) > 0, value, 0)

    finals = (g.compute([sides, batch, width], partial(final, part), dtype) for part in range(len(starts)))
    return [g.compute([count, sides, batch, width], lambda t, side, b, j: y[t, b, side, j], dtype), *finals]


def _where_running(cell: _Cell, t: Size, length: Callable[[Expr], Expr], new: Tensor, old: Tensor) -> Tensor:
    return cell.state(lambda b, j: select(index(t) < length(b), new[b, j], old[b, j]))


def _padded(operands: Sequence[Tensor | None], count: int) -> list[Tensor | None]:
    return [*operands, *[None] * (count - len(operands))]


@lowering("RNN", since=7)
def rnn(g: Builder, *operands: Tensor | None, **attributes: Any) -> tuple[Tensor, ...]:
    def step(cell: _Cell) -> Callable[..., list[Tensor]]:
        weights = cell.weights(0, 1)

        def advance(t: Size, h: Tensor) -> list[Tensor]:
            product = matmul(g, h, weights)
            return [cell.state(lambda b, j: cell.activate(0, cell.given(t, b, 0, j) + cell.fed_back(product, b, 0, j)))]

        return advance

    *shared, start = _padded(operands, 6)
    return _layer(g, step, 1, ["Tanh"], shared, [start], {("tanh",): "tanh", ("relu",): "relu"}, **attributes)


@lowering("GRU", since=7)
def gru(g: Builder, *operands: Tensor | None, linear_before_reset: int = 0, **attributes: Any) -> tuple[Tensor, ...]:
    def step(cell: _Cell) -> Callable[..., list[Tensor]]:
        weights, last_weights = cell.weights(0, 3 if linear_before_reset else 2), cell.weights(2, 1)

        def advance(t: Size, h: Tensor) -> list[Tensor]:
            product = matmul(g, h, weights)

            def gate(number: int, b: Expr, j: Expr) -> Expr:
                return cell.activate(0, cell.given(t, b, number, j) + cell.fed_back(product, b, number, j))

            reset = (
                None if linear_before_reset else matmul(g, cell.state(lambda *at: gate(1, *at) * h[at]), last_weights)
            )

            def element(b: Expr, j: Expr) -> Expr:
                past = cell.fed_back(reset, b, 2, j, 2) if reset else gate(1, b, j) * cell.fed_back(product, b, 2, j)
                update = gate(0, b, j)
                return (1 - update) * cell.activate(1, cell.given(t, b, 2, j) + past) + update * h[b, j]

            return [cell.state(element)]

        return advance

    *shared, start = _padded(operands, 6)
    cells: dict[tuple[str, ...], str] = {("sigmoid", "tanh"): "gru"} if linear_before_reset else {}
    return _layer(g, step, 3, ["Sigmoid", "Tanh"], shared, [start], cells, **attributes)


@lowering("LSTM", since=7)
def lstm(g: Builder, *operands: Tensor | None, input_forget: int = 0, **attributes: Any) -> tuple[Tensor, ...]:
    *shared, first_h, first_c, peepholes = _padded(operands, 8)

    def step(cell: _Cell) -> Callable[..., list[Tensor]]:
        weights = cell.weights(0, 4)
        if peepholes is not None:
            g.require_shape(peepholes, [cell.r.shape[0], 3 * cell.width], "P")

        def advance(t: Size, h: Tensor, c: Tensor) -> list[Tensor]:
            product = matmul(g, h, weights)

            def gate(number: int, memory: Tensor, b: Expr, j: Expr) -> Expr:
                """The gates are input, output, forget and cell."""
                value = cell.given(t, b, number, j) + cell.fed_back(product, b, number, j)
                if peepholes is not None and number < 3:
                    value += peepholes[cell.side, number * cell.width + j] * memory[b, j]
                return cell.activate(int(number == 3), value)

            def remembered(*at: Expr) -> Expr:
                kept = 1 - gate(0, c, *at) if input_forget else gate(2, c, *at)
                return kept * c[at] + gate(0, c, *at) * gate(3, c, *at)

            memory = cell.state(remembered)
            return [cell.state(lambda *at: gate(1, memory, *at) * cell.functions[2](memory[at])), memory]

        return advance

    is_usual = peepholes is None and not input_forget
    cells: dict[tuple[str, ...], str] = {("sigmoid", "tanh", "tanh"): "lstm"} if is_usual else {}
    return _layer(g, step, 4, ["Sigmoid", "Tanh", "Tanh"], shared, [first_h, first_c], cells, **attributes)
