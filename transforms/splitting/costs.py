"""What each way to run a statement costs, in simple operations, for each way to split its arrays."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import dace
import sympy
from dace.subsets import Range

from libnodes import Operator, expression
from libnodes.collectives.synchronize import PEER
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, axes_in, output_axes
from transforms import flow
from transforms.lifting.call_libraries import matmuls
from transforms.lifting.reader import Reader
from transforms.lifting.statement import Statement, new_axes, outermost_reductions
from transforms.multidevice import parts
from transforms.multidevice.shards import can_evaluate
from transforms.splitting.indices import is_fixed, is_near, rising, unwrapped

#: Stands for a dimension where every rank computes all of an array.
WHOLE = -1
#: What it costs to move an element, and how much cheaper a matmul's operations are than others.
_MOVE, _MATMUL = 4, 16
#: The iterations of a loop that nothing is known about, and the value of a symbol that is in no shape.
_UNKNOWN = 100


@dataclass(frozen=True)
class Machine:
    """``latency`` is the cost of a message. Open sizes are taken so that the largest array has ``elements``."""

    ranks: int
    latency: int
    elements: int
    #: Whether the ranks copy the arguments that they only read.
    loads_inputs: bool

    @classmethod
    def of(cls, ranks: int, on_gpu: bool) -> "Machine":
        return cls(ranks, 1 << 20, 1 << 27, True) if on_gpu else cls(ranks, 1 << 13, 1 << 24, False)

    def transfer(self, elements: float) -> float:
        """What one more message adds to an exchange. Their latencies overlap."""
        return self.latency / 4 + _MOVE * elements


@dataclass
class Option:
    """Splitting on ``axis``, or running whole. ``moves`` adds a cost for each dimension of an array, then for WHOLE."""

    axis: str | None
    base: float
    moves: dict[str, list[float]] = field(default_factory=dict)

    def cost(self, dims: Mapping[str, int]) -> float:
        """An array that has no dimension yet gets its best."""
        return self.base + sum(own[dims[name]] if name in dims else min(own) for name, own in self.moves.items())


@dataclass(frozen=True)
class Job:
    """A statement and its options. If it ``is_partial``, those split its reduction, and each rank writes one row."""

    statement: Statement | None
    work: float
    options: list[Option]
    is_partial: bool = False

    def best(self, dims: Mapping[str, int]) -> Option:
        return min(self.options, key=lambda option: option.cost(dims))


class Costs:
    def __init__(self, reader: Reader, machine: Machine) -> None:
        self._reader, self._arrays, self.machine = reader, reader.arrays, machine
        #: The value that each open size is taken to have.
        self.assumed = _assumed(sdfg := reader.sdfg, machine.elements)
        #: The arrays of partial results, whose first dimension counts the ranks.
        self.partials: set[str] = set()
        self._writes = Counter[str]()
        for state in sdfg.states():
            self._writes.update(dict.fromkeys(reader.uses.written(state), self.runs(state)))

    def _around(self, block: Any) -> tuple[int, dict[str, int]]:
        """How often ``block`` runs, and the symbols in its middle run."""
        runs, values, scope = 1, dict(self.assumed), self._reader.scope_of(block)
        for loop in flow.loops_around(block):
            first, step, count = self._reader.span(loop, scope) or (0, 1, _UNKNOWN)
            count = max(_number(count, values), 1)
            runs, values[loop.loop_variable] = runs * count, _number(first, values) + step * (count // 2)
        return runs, values

    def runs(self, block: Any) -> int:
        return self._around(block)[0]

    def number(self, size: Size, block: Any) -> int:
        return max(_number(size, self._around(block)[1]), 0)

    def holding(self, name: str) -> Job:
        """To hold all of an array costs as much as to load it. Outer dimensions are best: their rows have no gaps."""
        shape = self._reader.sdfg.arrays[name].shape
        whole: float = _MOVE * max(_number(sizes.product(shape), self.assumed), 0)
        whole /= 1 if self._writes[name] or self.machine.loads_inputs else 64
        return Job(None, 0, [Option(None, 0, {name: [*(whole * dim / 32 for dim in range(len(shape))), whole]})])

    def gathering(self, block: Any, volumes: Mapping[str, int]) -> Option:
        """What ``block`` costs as it runs whole, if it touches so many elements of each array."""
        runs, moves = self.runs(block), {}
        for name, count in volumes.items():
            cost = (self.machine.latency + _MOVE * count) * min(runs, self._writes[name] + 1)
            moves[name] = [*(float(cost) for _ in self._reader.sdfg.arrays[name].shape), 0.0]
        return Option(None, 0, moves)

    def cutting(self, state: dace.SDFGState, node: Operator, work: float) -> list[Option]:
        """The axes on which an operator that is no statement can be split. It must take whole arrays."""
        edges, arrays, ranks, latency = node.edges(state), state.sdfg.arrays, self.machine.ranks, self.machine.latency
        for edge in edges.values():
            desc = arrays[edge.data.data]
            if type(desc) is not dace.data.Array or edge.data.subset != Range.from_array(desc):
                return []
        options = []
        for axis in (axis for axis in node.space(state).axes if axis.extent != 1 and not axis.reduces):
            if (cuts := parts.probe(state, node, axis, *parts.share(axis.extent, PEER, ranks))) is not None:
                options.append(option := Option(str(axis.symbol), work / ranks + latency / 4 * self.runs(state)))
                for connector, edge in edges.items():
                    moved = _MOVE * self.number(edge.data.subset.num_elements(), state)
                    cut, dims = cuts.get(connector, {}), range(len(edge.data.subset))
                    costs = [0 if dim in cut else latency + moved / (ranks if cut else 1) for dim in dims]
                    _add(option, edge.data.data, [*costs, (latency + moved) * (connector == RESULT)], self.runs(state))
        return options

    def ways(self, statement: Statement, block: Any) -> Iterator[list[Job]]:
        """The lists of jobs that do what ``statement`` does."""
        yield [self._job(statement, block)]
        jobs, folds, ranks = [], {}, self.machine.ranks
        for total in outermost_reductions(statement.body):
            named = zip(map(str, output_axes(len(statement.extents))), statement.extents, strict=True)
            own = {axis: extent for axis, extent in named if axis in expression.symbols(total) and extent != 1}
            (rank,) = new_axes(1)
            made, partial = self._arrays.stored("partial", total, {str(rank): ranks, **own})
            self.partials.add(made.array)
            self._writes[made.array] = self.runs(block)
            if (job := self._job(made, block, is_partial=True)).options:
                jobs.append(job)
                folds[total] = expression.reduce(total.value[0], {rank: ranks}, partial)
        if jobs:
            yield [*jobs, self._job(replace(statement, body=expression.replaced(statement.body, folds)), block)]

    def _job(self, statement: Statement, block: Any, is_partial: bool = False) -> Job:
        runs, values = self._around(block)
        axes = list(map(str, output_axes(len(statement.extents))))
        extents = {a: max(_number(n, values), 0) for a, n in zip(axes, statement.extents, strict=True)}
        if is_partial:
            extents[axes[0]] = 1
        points, known = math.prod(extents.values()), dict(zip(axes, statement.extents, strict=True))
        for part in reversed(statement.parts):
            for axis, extent in zip(*part.value[1:], strict=True) if part.op == "reduce" else ():
                middle = {name: count // 2 for name, count in extents.items()}
                extents[axis], known[axis] = max(_number(extent, values | middle), 0), extent
        work = points * _operations(statement.body, extents) / (_MATMUL if any(matmuls(statement)) else 1)
        if is_partial:
            axes = [axis for axis in statement.body.value[1] if not axes_in(known[axis])]
        options = []
        for axis in axes if is_partial else [None, *axes]:
            sharers = max(min(self.machine.ranks, extents[axis]), 1) if axis else 1
            base = work / sharers + self.machine.latency / 4 * bool(axis)
            own = extents | ({axis: extents[axis] / sharers} if axis else {})
            option = Option(axis, base * runs)
            self._add_loads(option, statement, known, own, values, runs)
            if not is_partial:
                self._add_target(option, statement, points, sharers, runs)
            options.append(option)
        return Job(statement, work * runs, options, is_partial)

    def _add_target(self, option: Option, statement: Statement, points: int, sharers: int, runs: int) -> None:
        """Ranks that write rows of others must hold all of the array."""
        latency, dims = self.machine.latency, len(statement.extents)
        holding = _MOVE * max(_number(sizes.product(self._arrays[statement.array].shape), self.assumed), 0) / runs
        costs = [latency + _MOVE * points + holding] * dims + [0.0]
        if option.axis:
            at = int(option.axis.removeprefix("_i"))
            costs = [latency + _MOVE * points / sharers + holding] * dims + [latency + _MOVE * points]
            costs = [math.inf] * (dims + 1) if statement.extents[at] == 1 else costs  # only its owner can run a row
            costs[at] = 0
        _add(option, statement.array, costs, runs)

    def _add_loads(
        self,
        option: Option,
        statement: Statement,
        known: Mapping[str, Size],
        extents: Mapping[str, float],
        values: Mapping[str, int],
        runs: int,
    ) -> None:
        """What has not changed since it was fetched is not fetched again, but a single row is copied each time."""
        axis, latency = option.axis, self.machine.latency
        is_row = axis and axis.startswith("_i") and known[axis] == 1
        row = statement.target.args[int(axis[2:])].value if axis and is_row else None
        for name in dict.fromkeys(load.value for load in statement.loads):
            loads, costs = [load for load in statement.loads if load.value == name], []
            shape = [max(_number(extent, values), 1) for extent in self._arrays[name].shape]
            touched = {load: [_touched(i, n, extents) for i, n in zip(load.args, shape, strict=True)] for load in loads}
            for dim in range(len(shape)):
                fetched, copied = 0.0, 0.0
                for load in loads:
                    index, count = load.args[dim], math.prod(touched[load])
                    if is_fixed(index):
                        copied += (latency + _MOVE * count) * (row is None or not is_near(index.value, row))
                    elif not (axis and rising(unwrapped(index, axis, known[axis])[0], axis)):
                        fetched = max(fetched, latency + _MOVE * count)
                    elif not rising(index, axis) or any(other.args[dim] is not index for other in loads):
                        fetched = max(fetched, latency + _MOVE * 2 * count / max(touched[load][dim], 1))
                costs.append(fetched * min(runs, self._writes[name] + 1) + copied * runs)
            _add(option, name, [*costs, 0], 1)


def _assumed(sdfg: dace.SDFG, elements: int) -> dict[str, int]:
    """The rows of the first argument are taken to outnumber the rest, as samples outnumber features."""
    changing = flow.assigned_symbols(sdfg).keys()
    arrays = [sdfg.arrays[name] for name in (*sdfg.arg_names, *sdfg.arrays) if name in sdfg.arrays]
    shapes = [desc.shape for desc in arrays if all(map(_can_guess, desc.shape))]
    totals = [n for n in map(sizes.product, shapes) if sizes.names(n) and not sizes.names(n) & changing]
    first = next((sizes.names(shape[0]) for shape in shapes if sizes.names(shape[0])), set())
    for power in range(elements.bit_length(), 5, -1):
        values = {name: 1 << (power if name in first else power - 3) for name in sorted(sizes.names(*totals))}
        if all(_number(total, values) <= elements for total in totals):
            break
    return values


def _add(option: Option, name: str, costs: list[float], times: int) -> None:
    old = option.moves.get(name, [0.0] * len(costs))
    option.moves[name] = [before + cost * times for before, cost in zip(old, costs, strict=True)]


def _number(size: Size, values: Mapping[str, int]) -> int:
    known = {name: values.get(name, _UNKNOWN) for name in sizes.names(size)}
    with contextlib.suppress(OverflowError):
        if _can_guess(size):
            return int(sizes.evaluate(size, known))
    return _UNKNOWN


def _can_guess(size: Size) -> bool:
    """A guess for an exponent would give a number with millions of digits."""
    powers = (part for part in sympy.preorder_traversal(size) if type(part).__name__ in ("Pow", "ipow"))
    return all(sizes.is_static(power.args[1]) for power in powers) and can_evaluate(size)


def _touched(index: Expr, length: int, extents: Mapping[str, float]) -> float:
    """How many values ``index`` takes."""
    return min(length, math.prod(extents[axis] for axis in axes_in(index.value))) if index.op == "index" else length


def _operations(body: Expr, extents: Mapping[str, int]) -> float:
    reached, count = [body], 0.0
    for part in reached:
        if part.op == "reduce":
            count += math.prod(extents[axis] for axis in part.value[1]) * (1 + _operations(part.args[0], extents))
        else:
            count += bool(part.args)
            reached += [arg for arg in part.args if arg not in reached]
    return max(count, 1)
