"""Branches and loops, as DaCe's control flow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from dace.sdfg.state import ConditionalBlock, LoopRegion

from libnodes import Reshape, expression
from libnodes.errors import InputError
from libnodes.expression import Expr, equal, index
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.tensor import Tensor, Value
from sdfg_frontend.model import ValuesNeededError


@dataclass
class Subgraph:
    """A graph attribute. Each call of ``run`` lowers it anew, at the current point of the program."""

    run: Callable[..., list[Value]]
    output_count: int


class MismatchError(InputError):
    """The branches give values that no one variable can hold."""


def reserve(g: Builder, capacity: Size, needed: Size) -> None:
    """Stops the run unless ``capacity`` is at least ``needed``. The caller then starts again with more."""
    with g.leaving_if(g.as_code(index(needed) > capacity)):
        g.report(capacity.name, index(needed))


def new_vector(g: Builder, dtype: str) -> Tensor:
    """An array for tensors whose sizes are not known when the run starts."""
    capacity = g.new_symbol("capacity", running=False)
    g.capacities.append(capacity.name)
    return g.new_tensor(g.name, [capacity], dtype)


def fill_vector(g: Builder, vector: Tensor, x: Tensor) -> None:
    if x.size != 0:
        reserve(g, vector.size, x.size)
        g.put(Reshape(g.name), {"_x": g.stored(x)}, vector, {RESULT: [(0, x.size)]})


class _Variable:
    """Holds a tensor that several places write. The sizes that are None in ``shape`` may differ between them."""

    def __init__(self, g: Builder, shape: Sequence[Size | None], dtype: str) -> None:
        self.g, self.dtype = g, dtype
        self.changing = {dim: g.new_symbol("extent", running=True) for dim, n in enumerate(shape) if n is None}
        self.shape = [self.changing.get(dim, extent) for dim, extent in enumerate(shape)]
        is_vector = sizes.names(*self.shape) & g.running
        self.vector = new_vector(g, dtype) if is_vector else None
        self.array = self.vector or g.new_tensor(g.name, self.shape, dtype)

    def load(self) -> Tensor:
        """A copy, since the variable may be overwritten while its old value is still needed."""
        g = self.g
        result = g.new_tensor(g.name, self.shape, self.dtype)
        if self.vector is None:
            return g.copy(self.array, result, is_variable=True)
        if result.size != 0:
            g.put(Reshape(g.name), {"_x": self.vector}, result, {"_x": [(0, result.size)]})
        return result


def _store(g: Builder, variables: Sequence[_Variable], tensors: Sequence[Tensor], symbols: Mapping[Size, Size]) -> None:
    """Gives all ``variables`` and ``symbols`` their new values at once."""
    g.next_state()
    extents = dict(symbols)
    for variable, x in zip(variables, tensors, strict=True):
        if variable.vector is None:
            g.copy(x, variable.array, is_variable=True)
        else:
            fill_vector(g, variable.vector, x)
        extents |= {symbol: x.shape[dim] for dim, symbol in variable.changing.items()}
    if extents:  # DaCe makes an edge's assignments in turn
        held = {symbol: g.new_symbol("next", running=True) for symbol in extents}
        g.next_state({held[symbol]: extent for symbol, extent in extents.items()})
        g.next_state(held)


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    if not all(isinstance(value, Tensor) for value in values):
        raise MismatchError("sequences and optionals cannot depend on a condition that is decided in the run")
    return [value for value in values if isinstance(value, Tensor)]


def _common_shape(a: Tensor, b: Tensor, local: set[str]) -> list[Size | None]:
    if (a.rank, a.dtype) != (b.rank, b.dtype):
        raise MismatchError(f"one result is either {a.dtype}{list(a.shape)} or {b.dtype}{list(b.shape)}")
    return [
        m if sizes.same(m, n) and not sizes.names(m) & local else None for m, n in zip(a.shape, b.shape, strict=True)
    ]


def branch(g: Builder, condition: Expr, sides: Sequence[Callable[[], list[Value]]]) -> list[Tensor]:
    """The results of the first of ``sides`` where ``condition`` holds, else those of the second."""
    block, code = ConditionalBlock(g.label("if"), g.sdfg), g.as_code(condition)
    outer = set(g.running)
    ends, failures = [], []
    for side, head in zip(sides, (code, None), strict=True):
        with g.at(g.new_branch(block, head)):
            try:
                results = _tensors(side())
                ends.append((g.state, results))
            except (ValuesNeededError, MismatchError):
                raise
            except InputError as error:  # a branch need not make sense for the shapes with which it is not taken
                failures.append(error)
                g.fail_if(expression.TRUE, f"the branch that is taken fails. {str(error).rstrip('.')}")
    if not ends:
        raise failures[0]
    local = g.running - outer
    variables = [
        _Variable(g, _common_shape(a, b, local), a.dtype) for a, b in zip(ends[0][1], ends[-1][1], strict=True)
    ]
    for state, results in ends:
        with g.at(state):
            _store(g, variables, results, {})
    g.next_state(after=block)
    return [variable.load() for variable in variables]


#: Takes the iteration's number and the carried tensors. Gives whether to go on, the next ones, and those to stack.
Body = Callable[[Size, list[Tensor]], tuple[Expr, Sequence[Value], Sequence[Value]]]


def loop(
    g: Builder, count: Size | None, first: Expr, initial: Sequence[Value], body: Body
) -> tuple[list[Tensor], list[Tensor]]:
    """Runs ``body`` up to ``count`` times, if ``first`` holds. Gives the last carried tensors and the stacked ones."""
    starts = _tensors(initial)
    shapes: list[list[Size | None]] = [list(x.shape) for x in starts]
    go_first = None if first is expression.TRUE else g.size(expression.cast(first, "int64"))
    while True:  # until the shapes that are taken to stay the same do so
        outer = set(g.running)
        variables = [_Variable(g, shape, x.dtype) for shape, x in zip(shapes, starts, strict=True)]
        step, go = g.new_symbol("step", running=True), g.new_symbol("go", running=True)
        head = f"{go} != 0" + (f" and {step} < {count}" if count is not None else "")
        region = LoopRegion(g.label("loop"), head, sdfg=g.sdfg)
        with g.at(g.start(region)):
            carried = [variable.load() for variable in variables]
            g.steps.append(step)
            try:
                goes_on, results, stacked = body(step, carried)
            finally:
                g.steps.pop()
            ends, rows = _tensors(results), _tensors(stacked)
            local = g.running - outer
            found = [_common_shape(a, b, local) for a, b in zip(carried, ends, strict=True)]
            if found != shapes:
                shapes = found
                continue
            # The sizes of rows that are found inside the body outlive it in symbols of their own.
            inner = dict.fromkeys(n for row in rows for n in row.shape if sizes.names(n) & local)
            kept = {extent: g.new_symbol("extent", running=True) for extent in inner}
            for extent, symbol in kept.items():
                g.require(equal(step, 0) | equal(extent, symbol), "what it stacks must keep its shape")
            go_next = g.size(expression.cast(goes_on, "int64"))
            length = count if go_first is None and go_next == 1 else None
            stacks = [_stack(g, row, step, length) for row in rows]
            _store(g, variables, ends, {symbol: extent for extent, symbol in kept.items()})
            g.next_state({step: step + 1, go: go_next})
        break
    _store(g, variables, starts, dict.fromkeys(kept.values(), 0))
    g.next_state({step: 0, go: 1 if go_first is None else go_first})
    g.next_state(after=region)

    def finished(stack: Tensor, row: Tensor) -> Tensor:
        result = g.new_tensor(
            g.name, [step if length is None else length, *(kept.get(n, n) for n in row.shape)], row.dtype
        )
        if result.size != 0:
            g.put(Reshape(g.name), {"_x": stack}, result, {"_x": [(0, result.size)]})
        return result

    return [variable.load() for variable in variables], list(map(finished, stacks, rows))


def _stack(g: Builder, row: Tensor, step: Size, length: Size | None) -> Tensor:
    """The vector in which each iteration puts its ``row`` after those before."""
    if length is None or sizes.names(length, row.size) & g.running:
        stack = new_vector(g, row.dtype)
        reserve(g, stack.size, (step + 1) * row.size)
    else:
        stack = g.new_tensor(g.name, [length * row.size], row.dtype)
    if row.size != 0 and stack.size != 0:
        g.put(Reshape(g.name), {"_x": g.stored(row)}, stack, {RESULT: [(step * row.size, (step + 1) * row.size)]})
    return stack
