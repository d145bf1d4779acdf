"""Writes a statement as a multi-device map in which each rank computes the elements that it owns."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import dace
from dace import subsets
from dace.sdfg import nodes

from libnodes import Compute, Operator, expression
from libnodes.codegen.nests import certain_loads
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Axis, output_axes, places
from transforms import flow
from transforms.lifting.statement import (
    Arrays,
    Spans,
    Statement,
    is_inside,
    is_natural,
    reduced_axes,
    swept,
)
from transforms.lifting.writer import Writer
from transforms.multidevice import parts
from transforms.multidevice.intervals import static_difference
from transforms.multidevice.schedule import MULTIDEVICE
from transforms.splitting.indices import NEAR, Piece, is_fixed, is_near, pieces, rising


@dataclass(frozen=True)
class Frame:
    """The ranks own equal shares of ``length`` rows, and row *n* of an array is row ``offset + step * n`` of those."""

    length: Size
    offset: Size = 0
    step: int = 1


def frames(lengths: Mapping[str, Size]) -> dict[str, Frame]:
    """An array that is a little shorter than another lies in its middle, as the interior of a grid does."""
    found = {}
    for name, length in lengths.items():
        excesses = (static_difference(other, length) for other in dict.fromkeys(lengths.values()))
        excess = max(n for n in excesses if n is not None and n <= 2 * NEAR)
        found[name] = Frame(sizes.plain(length + excess), excess // 2)
    return found


class Shares:
    """Appends states to :attr:`state`. ``dims`` has the split dimension of each array that has one."""

    def __init__(self, sdfg: dace.SDFG, arrays: Arrays, ranks: int, dims: Mapping[str, int]) -> None:
        self._arrays, self._ranks, self._dims, self._writer = arrays, ranks, dict(dims), Writer(sdfg, arrays)
        self._frames = frames({name: arrays[name].shape[dim] for name, dim in dims.items() if name not in arrays.new})
        self._rank = sizes.symbol(dace.utils.find_new_name("_device", {*sdfg.symbols, *sdfg.arrays}))
        self.state: dace.SDFGState
        self.outer: Spans = {}

    def align(self, statement: Statement, names: Collection[str]) -> None:
        """Has the temporaries ``names``, which only ``statement`` reads, lie with the rows that it makes of them."""
        if (frame := self._frames.get(statement.array)) is None:
            return
        dim = self._dims[statement.array]
        axis, extent = str(output_axes(dim + 1)[dim]), statement.extents[dim]
        for name in self._frames.keys() & names if (found := rising(statement.target.args[dim], axis)) else ():
            indices = {load.args[self._dims[name]] for load in statement.loads if load.value == name}
            is_whole = sizes.same(extent, self._arrays[name].shape[self._dims[name]])
            if found and is_whole and [rising(index, axis) for index in indices] == [(0, 1)]:
                self._frames[name] = Frame(frame.length, frame.offset + frame.step * found[0], frame.step * found[1])

    def whole(self, statement: Statement) -> None:
        self._write(self._staged(statement))

    def along(self, statement: Statement, axis: str) -> None:
        dim = int(axis.removeprefix("_i"))
        for piece in pieces(statement, dim, self._dims, self._arrays):
            own = piece.statement
            if own.extents[dim] == 1 and self._dims.get(own.array) == dim:
                row = self._frames[own.array], own.target.args[dim].value
                self._one_row(replace(piece, statement=self._staged(own, row)), dim, *row)
            elif own.extents[dim] == 1 and sizes.is_static(piece.exists):
                if piece.exists > 0:
                    self.whole(own)
            elif own.extents[dim] == 1:
                self._one_row(replace(piece, statement=self._staged(own)), dim, Frame(1), 0)
            elif not any(sizes.is_static(extent) and extent <= 0 for extent in own.extents):
                own = self._staged(own)
                self._cut(own, Axis(sizes.symbol(axis), own.extents[dim]), self._share(own, axis, own.extents[dim]))

    def partial(self, statement: Statement, axis: str) -> None:
        """Each rank reduces its share of ``axis`` into its own row of the target."""
        op, axes, extents = statement.body.value
        target = expression.rewrite(statement.target, {"_i0": 0})
        statement = self._staged(Statement(target, (1, *statement.extents[1:]), statement.body))
        extent, written = extents[axes.index(axis)], sizes.symbol(f"_r{reduced_axes(statement.body).index(axis)}")
        part = self._cut(statement, Axis(written, extent, op), self._share(statement, axis, extent))
        inner, outer = self.state.memlet_path(part.edges(self.state)[RESULT])
        _set_range(inner.data, 0, self._rank, self._rank)
        _set_range(outer.data, 0, 0, self._ranks - 1)

    def cut(self, state: dace.SDFGState, node: Operator, name: str) -> None:
        """Has each rank compute its share of the axis ``name`` of an operator that is no statement."""
        axis = next(axis for axis in node.space(state).axes if str(axis.symbol) == name)
        self._enclose(state, node)
        parts.cut(state, node, axis, *parts.share(axis.extent, self._rank, self._ranks))

    def _enclose(self, state: dace.SDFGState, node: Operator) -> None:
        ranks = subsets.Range([(0, self._ranks - 1, 1)])
        parts.enclose(state, [node], nodes.Map(f"{node.label}_ranks", [self._rank.name], ranks, MULTIDEVICE))

    def _write(self, statement: Statement) -> Compute:
        self.state = flow.state_after(self.state)
        self._writer.write(self.state, statement, self.outer)
        return next(node for node in self.state.nodes() if isinstance(node, Compute))

    def _in_a_map(self, statement: Statement) -> Compute:
        node = self._write(statement)
        self._enclose(self.state, node)
        return node

    def _cut(self, statement: Statement, axis: Axis, share: tuple[Size, Size]) -> Compute:
        node = self._in_a_map(statement)
        return parts.cut(self.state, node, axis, *share)  # type: ignore[return-value]

    def _owned(self, frame: Frame, first: Size, step: int, count: Size) -> tuple[Size, Size]:
        """Where a rank's own rows start and stop among ``count`` that lie ``step`` apart. It may stop earlier."""
        first, step = frame.offset + frame.step * first, frame.step * step
        start, stop = (sizes.ceil_div(end - first, step) for end in parts.share(frame.length, self._rank, self._ranks))
        if (first, step) == (0, 1) and sizes.same(count, frame.length):
            return start, stop
        return sizes.maximum(start, 0), sizes.minimum(stop, count)

    def _share(self, statement: Statement, axis: str, extent: Size) -> tuple[Size, Size]:
        """It follows the target, or else the largest array that it surely stays inside."""
        spans, certain = {**self.outer, **statement.spans}, certain_loads(statement.body)
        for access in (statement.target, *sorted(statement.loads, key=lambda load: -len(expression.symbols(load)))):
            if (frame := self._frames.get(access.value)) is None:
                continue
            dim, shape = self._dims[access.value], self._arrays[access.value].shape
            is_sure = access is statement.target or (access in certain and axis.startswith("_r"))
            if (found := rising(access.args[dim], axis)) and (is_sure or is_inside(access, shape, spans)[dim]):
                return self._owned(frame, *found, extent)
        return parts.share(sizes.natural(extent), self._rank, self._ranks)

    def _one_row(self, piece: Piece, dim: int, frame: Frame, row: Size) -> None:
        """The rank that owns ``row`` of ``frame`` runs it. The memlets of the others are empty."""
        if sizes.is_static(piece.exists) and piece.exists <= 0:
            return
        start, stop = self._owned(frame, row, 1, sizes.minimum(piece.exists, 1))
        outer, self.outer = self.outer, {**piece.facts, **self.outer}
        node, self.outer = self._in_a_map(piece.statement), outer
        split = {self._writer.name(load.value): self._dims.get(load.value) for load in piece.statement.loads}
        for connector, edge in node.edges(self.state).items():
            at = dim if connector == RESULT else split[edge.data.data]
            if at is not None and (first := edge.data.subset[at][0]) == edge.data.subset[at][1]:
                _set_range(edge.data, at, sizes.plain(first) + start, sizes.plain(first) + stop - 1)

    def _staged(self, statement: Statement, near: tuple[Frame, Size] | None = None) -> Statement:
        """Has the owner of each single row that ``statement`` reads copy it out, unless it is ``near`` a given one.

        Otherwise the shards of its array would have to reach from each rank's own rows to that one.
        """
        copies: dict[Expr, Expr] = {}
        for load in statement.loads:
            if (frame := self._frames.get(load.value)) is None or not is_fixed(load.args[self._dims[load.value]]):
                continue
            row = load.args[self._dims[load.value]].value
            is_alike = near and sizes.same(near[0].length, frame.length) and near[0].step == frame.step == 1
            if not (near and is_alike and is_near(row + frame.offset, near[1] + near[0].offset)):
                copies[load] = self._copied(load, statement)
        return replace(statement, body=expression.replaced(statement.body, copies))

    def _copied(self, load: Expr, statement: Statement) -> Expr:
        """Copies what ``load`` reads into an array of one row, and gives the load from that."""
        dim, shape = self._dims[load.value], self._arrays[load.value].shape
        others, row = [d for d in range(len(shape)) if d != dim], load.args[dim].value
        firsts, counts = [], []
        for index, length in ((load.args[d], shape[d]) for d in others):
            first, last = (index.op == "index" and swept(index.value, statement.spans)) or (0, length - 1)
            first = first if is_natural(first, self.outer) else sizes.maximum(first, 0)
            last = last if is_natural(length - 1 - last, self.outer) else sizes.minimum(last, length - 1)
            firsts.append(first)
            counts.append(sizes.plain(last - first + 1))
        extents = (1, *(counts or [1]))  # with a second dimension it is never a scalar
        name = self._arrays.add("row", (1, *([shape[d] for d in others] or [1])), load.dtype).value
        self._dims[name] = 0
        at = [first + axis for first, axis in zip(firsts, places(extents)[1:], strict=False)]
        source = expression.load(load.value, (*at[:dim], row, *at[dim:]), load.dtype)
        copy = Statement(expression.load(name, (0, *(at or [0])), load.dtype), extents, source)
        frame = self._frames[load.value]
        is_framed = sizes.same(frame.length, shape[dim]) or is_inside(load, shape, self.outer)[dim]
        exists = 1 if is_framed else sizes.minimum(row + 1, shape[dim] - row)
        if not any(sizes.is_static(count) and count <= 0 for count in counts):
            self._one_row(Piece(copy, exists), 0, frame, row)
        return expression.load(name, (0, *([load.args[d] for d in others] or [expression.index(0)])), load.dtype)


def _set_range(memlet: dace.Memlet, dim: int, first: Size, last: Size) -> None:
    ranges = list(memlet.subset.ndrange())
    memlet.subset = subsets.Range([*ranges[:dim], (first, last, 1), *ranges[dim + 1 :]])
    memlet.volume = memlet.subset.num_elements()
