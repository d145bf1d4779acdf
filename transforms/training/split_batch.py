"""Turns a program over a whole batch into that of a rank that holds some of its samples.

Every value stays what it is on one device. So the batch size and a sample's number, where they are used as values,
are those of the whole batch, and each sum over the batch is completed by an allreduce. Whatever else mixes samples is
refused.
"""

import functools
from dataclasses import dataclass
from typing import Any

import dace
import sympy

from libnodes import Compute, Operator, Reshape, Routine, dataflow, expression
from libnodes.collectives import Collective
from libnodes.errors import NodeRefusedError
from libnodes.expression import Expr, index
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Shape, Size
from libnodes.formulas.space import RESULT, output_axes, places
from libnodes.gradients.backward import outermost_reductions
from transforms.multidevice.schedule import RANK
from transforms.training.program import operand, reads_of, result_of, steps_of

#: The samples in the whole batch, and the number of this rank's first one.
TOTAL, FIRST = sizes.symbol("batch_total"), sizes.symbol("batch_first")

_MIXES = "mixes the samples of a batch in a way that ranks cannot share. Train on one device."


@dataclass(frozen=True)
class _Samples:
    """Dimension ``dim`` has ``each`` indices for each sample, in runs of ``run``."""

    dim: int
    each: Size
    run: Size


def split_batch(sdfg: dace.SDFG, batch: str) -> None:
    """The symbol ``batch`` becomes the number of this rank's samples. Raises NodeRefusedError."""
    for symbol in (TOTAL, FIRST, RANK):
        sdfg.add_symbol(symbol.name, dace.int64)
    in_heads = {
        region
        for region in sdfg.all_control_flow_regions()
        if any(batch in code.get_free_symbols() for code in region.get_meta_codeblocks())
    }
    for region in in_heads:
        for node, _ in steps_of(region):
            raise NodeRefusedError(node.origin, _MIXES)
    splitter = _Splitter(sdfg, batch)
    for node, state in list(steps_of(sdfg)):
        splitter.split(node, state)


def _quotient(a: Size, b: Size) -> Size | None:
    a, b = (sizes.substitute(size, {name: sizes.symbol(name) for name in sizes.names(size)}) for size in (a, b))
    found = sympy.cancel(sympy.sympify(a) / b)
    return sizes.plain(found) if found.is_integer else None


class _Splitter:
    def __init__(self, sdfg: dace.SDFG, batch: str) -> None:
        self._sdfg, self._batch = sdfg, batch
        self._runs: dict[str, Size] = {}
        self._origin = ""

    def _require(self, condition: Any) -> None:
        if not condition:
            raise NodeRefusedError(self._origin, _MIXES)

    def _each(self, extent: Size) -> Size | None:
        """How many of ``extent`` belong to one sample. None if it does not depend on the batch."""
        if self._batch not in sizes.names(extent):
            return None
        each = _quotient(extent, sizes.symbol(self._batch))
        self._require(each is not None and self._batch not in sizes.names(each))
        return each

    def _samples(self, array: str) -> _Samples | None:
        shape = operand(self._sdfg, array).shape
        found = [(dim, each) for dim, extent in enumerate(shape) if (each := self._each(extent)) is not None]
        self._require(len(found) < 2)
        return _Samples(*found[0], self._runs.get(array, found[0][1])) if found else None

    def _note_run(self, array: str, run: Size) -> None:
        self._require(sizes.same(self._runs.setdefault(array, run), run))

    def split(self, node: Any, state: dace.SDFGState) -> None:
        self._origin, result = node.origin, result_of(node, state)
        if isinstance(node, Reshape):
            self._reshape(reads_of(node, state)[0], result)
        elif isinstance(node, Operator):
            self._operator(node, state, result)
        elif read := [found for name in reads_of(node, state) if (found := self._samples(name))]:
            # Rows are independent, but a scatter's offsets count through the whole batch.
            self._require(isinstance(node, Routine) and node.function != "scatter" and self._samples(result))
            self._require(self._batch not in sizes.names(*node.extents[1:]))
            self._note_run(result, read[0].run)

    def _reshape(self, x: str, result: str) -> None:
        before, after = self._samples(x), self._samples(result)
        self._require((before is None) == (after is None))
        if before and after:
            rows = [sizes.product(operand(self._sdfg, n).shape[s.dim + 1 :]) for n, s in ((x, before), (result, after))]
            run = _quotient(before.run * rows[0], rows[1])
            self._require(run is not None and _quotient(after.each, run) is not None)
            self._note_run(result, run)

    def _operator(self, node: Operator, state: dace.SDFGState, result: str) -> None:
        formula, own, edges = node.formula(state), self._samples(result), node.edges(state)
        read = {c: found for c, edge in edges.items() if c != RESULT and (found := self._samples(edge.data.data))}
        each = {} if own is None else {str(output_axes(own.dim + 1)[-1]): own.each}
        sums = [p for p in expression.walk(formula) if p.op == "reduce" and self._batch in sizes.names(*p.value[2])]
        for total in sums:
            self._require(own is None and total.value[0] == "add" and total in outermost_reductions(formula))
            summed = {axis: n for axis, extent in zip(*total.value[1:], strict=True) if (n := self._each(extent))}
            self._require(len(summed) == 1)
            each |= summed
        runs: dict[str, Size] = {}
        for load in expression.loads(formula):
            if load.value in read and (axis := str(load.args[read[load.value].dim])) in each:
                self._require(sizes.same(runs.setdefault(axis, read[load.value].run), read[load.value].run))
        if own is not None:
            self._note_run(result, runs.get(next(iter(each)), own.each))
        whole = self._over_all(formula, read, each, {axis for axis in runs if not sizes.same(runs[axis], each[axis])})
        if whole is not formula or sums:
            self._require(isinstance(node, Compute))
            self._replace(node, state, whole)

    def _over_all(self, formula: Expr, read: dict[str, _Samples], each: dict[str, Size], mixed: set[str]) -> Expr:
        """``formula`` with the whole batch's numbers. The axes ``mixed`` do not pass the samples one after another."""
        values = {self._batch: TOTAL} | {axis: sizes.symbol(axis) + FIRST * count for axis, count in each.items()}

        @functools.cache
        def visit(part: Expr) -> Expr:
            if part.op == "index":
                self._require(not sizes.names(part.value) & mixed)
                return index(sizes.substitute(part.value, values))
            if part.op != "load" or (samples := read.get(part.value)) is None:
                return Expr(part.op, tuple(map(visit, part.args)), part.dtype, part.value)
            position = part.args[samples.dim]

            def at(row: Expr) -> Expr:
                indices = (row if dim == samples.dim else visit(i) for dim, i in enumerate(part.args))
                return expression.load(part.value, indices, part.dtype)

            if sizes.same(each.get(str(position), -1), samples.each):
                return at(position)
            self._require(each and sizes.same(samples.run, samples.each))
            row = visit(position) - FIRST * samples.each
            if row.op == "index":
                self._require(sizes.same(row.value, position.value))
                return at(position)
            is_here = expression.within(row, 0, sizes.symbol(self._batch) * samples.each)
            return expression.check(is_here, at(row), f"Node {self._origin!r} reads a sample that another rank holds")

        return visit(formula)

    def _replace(self, node: Operator, state: dace.SDFGState, formula: Expr) -> None:
        edges = node.edges(state)
        target, shape = edges[RESULT].dst, node.operands(state)[RESULT].shape
        arrays = {connector: edge.src for connector, edge in edges.items() if connector != RESULT}
        state.remove_node(node)

        def add(body: Expr, result: Any) -> None:
            step, names = Compute.over_arrays(body, node.origin)
            dataflow.add_operator(state, step, {connector: arrays[name] for connector, name in names.items()}, result)

        sums = [part for part in outermost_reductions(formula) if self._batch in sizes.names(*part.value[2])]
        loads = {}
        for total in sums:
            partial, whole = (dataflow.add_array(state, target.data, shape, total.dtype) for _ in range(2))
            add(total, partial)
            _allreduce(state, partial, whole, shape)
            arrays[whole.data], loads[total] = whole, expression.load(whole.data, places(shape), total.dtype)
        add(expression.replaced(formula, loads), target)


def _allreduce(state: dace.SDFGState, source: Any, target: Any, shape: Shape) -> None:
    node = Collective("allreduce", shape)
    state.add_edge(source, None, node, "_in", state.sdfg.make_array_memlet(source.data))
    state.add_edge(node, "_out", target, None, state.sdfg.make_array_memlet(target.data))
