"""Writes a statement as a multi-device map in which each rank computes the elements that it owns."""

from collections.abc import Callable, Collection, Mapping, Sequence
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
from transforms.multidevice import grids, parts
from transforms.multidevice.intervals import static_difference
from transforms.multidevice.schedule import MULTIDEVICE
from transforms.splitting.blocks import axes_of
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


class Direction:
    """A line of ``count`` ranks, on which this one is at ``place``. They share the dimension ``dims`` of each array."""

    def __init__(self, place: Size, count: int, dims: Mapping[str, int], arrays: Arrays) -> None:
        self.place, self.count, self.dims, self._arrays = place, count, dict(dims), arrays
        self.frames = frames({name: arrays[name].shape[dim] for name, dim in dims.items() if name not in arrays.new})

    def align(self, statement: Statement, names: Collection[str]) -> None:
        if (frame := self.frames.get(statement.array)) is None:
            return
        dim = self.dims[statement.array]
        axis, extent = str(output_axes(dim + 1)[dim]), statement.extents[dim]
        for name in self.frames.keys() & names if (found := rising(statement.target.args[dim], axis)) else ():
            indices = {load.args[self.dims[name]] for load in statement.loads if load.value == name}
            is_whole = sizes.same(extent, self._arrays[name].shape[self.dims[name]])
            if found and is_whole and [rising(index, axis) for index in indices] == [(0, 1)]:
                self.frames[name] = Frame(frame.length, frame.offset + frame.step * found[0], frame.step * found[1])

    def owned(self, frame: Frame, first: Size, step: int, count: Size) -> tuple[Size, Size]:
        """Where a rank's own rows start and stop among ``count`` that lie ``step`` apart. It may stop earlier."""
        first, step = frame.offset + frame.step * first, frame.step * step
        start, stop = (sizes.ceil_div(end - first, step) for end in parts.share(frame.length, self.place, self.count))
        if (first, step) == (0, 1) and sizes.same(count, frame.length):
            return start, stop
        return sizes.maximum(start, 0), sizes.minimum(stop, count)

    def share(self, statement: Statement, axis: str, extent: Size, outer: Spans) -> tuple[Size, Size]:
        """It follows the target, or else the largest array that it surely stays inside."""
        spans, certain = {**outer, **statement.spans}, certain_loads(statement.body)
        for access in (statement.target, *sorted(statement.loads, key=lambda load: -len(expression.symbols(load)))):
            if (frame := self.frames.get(access.value)) is None:
                continue
            dim, shape = self.dims[access.value], self._arrays[access.value].shape
            is_sure = access is statement.target or (access in certain and axis.startswith("_r"))
            if (found := rising(access.args[dim], axis)) and (is_sure or is_inside(access, shape, spans)[dim]):
                return self.owned(frame, *found, extent)
        return parts.share(sizes.natural(extent), self.place, self.count)


#: Leaves one rank's part of a node along one direction, and gives the node that does that part.
_Cut = Callable[[Compute], Compute]
#: Directions, each with the dimension of a statement's target that it shares out.
_Route = Sequence[tuple[Direction, int]]


class Shares:
    """Appends states to :attr:`state`. ``dims`` has the split dimension of each array that has one.

    With a ``grid``, the split arrays that have enough dimensions are cut into blocks along their first ones.
    """

    def __init__(
        self, sdfg: dace.SDFG, arrays: Arrays, ranks: int, dims: Mapping[str, int], grid: Sequence[int] = ()
    ) -> None:
        self._arrays, self._ranks, self._writer = arrays, ranks, Writer(sdfg, arrays)
        self._rank = sizes.symbol(dace.utils.find_new_name("_device", {*sdfg.symbols, *sdfg.arrays}))
        self._line, self._depth = Direction(self._rank, ranks, dims, arrays), len(grid)
        self.blocked = {n: 0 for n in dims if n not in arrays.new and 0 < len(grid) <= len(arrays[n].shape)}
        self._grid = [
            (Direction(place, count, dict.fromkeys(self.blocked, dim), arrays), dim)
            for dim, (place, count) in enumerate(zip(grids.coordinates(self._rank, grid), grid, strict=True))
            if count > 1
        ]
        self._is_copying = False
        self.state: dace.SDFGState
        self.outer: Spans = {}

    def align(self, statement: Statement, names: Collection[str]) -> None:
        """Has the temporaries ``names``, which only ``statement`` reads, lie with the rows that it makes of them."""
        for direction in (self._line, *(own for own, _ in self._grid)):
            direction.align(statement, names)

    def whole(self, statement: Statement) -> None:
        self._write(self._staged(statement, self._line))

    def along(self, statement: Statement, axis: str) -> None:
        route = self._grid if statement.array in self.blocked else [(self._line, int(axis.removeprefix("_i")))]
        self._place(statement, route, [], {})

    def partial(self, statement: Statement, axis: str) -> None:
        """Each rank reduces its share of ``axis``, or its block, into its own row of the target."""
        found = axes_of(statement, True, self.blocked, self._depth)
        route = [(direction, found[dim]) for direction, dim in self._grid] if found else [(self._line, axis)]
        op, axes, extents = statement.body.value
        target = expression.rewrite(statement.target, {"_i0": 0})
        statement = Statement(target, (1, *statement.extents[1:]), statement.body)
        for direction, _ in route:
            statement = self._staged(statement, direction)
        part = self._in_a_map(statement)
        for direction, own in route:
            extent, written = extents[axes.index(own)], sizes.symbol(f"_r{reduced_axes(statement.body).index(own)}")
            part = self._cut(Axis(written, extent, op), direction.share(statement, own, extent, self.outer))(part)
        inner, outer = self.state.memlet_path(part.edges(self.state)[RESULT])
        _set_range(inner.data, 0, self._rank, self._rank)
        _set_range(outer.data, 0, 0, self._ranks - 1)

    def cut(self, state: dace.SDFGState, node: Operator, name: str) -> None:
        """Has each rank compute its share of the axis ``name`` of an operator that is no statement."""
        axis = next(axis for axis in node.space(state).axes if str(axis.symbol) == name)
        self._enclose(state, node)
        parts.cut(state, node, axis, *parts.share(axis.extent, self._rank, self._ranks))

    def _place(self, statement: Statement, route: _Route, cuts: Sequence[_Cut], facts: Spans) -> None:
        """Writes ``statement`` with ``cuts``, and those along ``route``. It happens only where ``facts`` hold."""
        if not route:
            outer, self.outer = self.outer, {**facts, **self.outer}
            node, self.outer = self._in_a_map(statement), outer
            for cut in cuts:
                node = cut(node)
            return
        (direction, dim), *rest = route
        for piece in pieces(statement, dim, direction.dims, self._arrays):
            own = piece.statement
            if own.extents[dim] == 1 and direction.dims.get(own.array) == dim:
                row = direction.frames[own.array], own.target.args[dim].value
                own = self._staged(own, direction, row)
                self._one_row(replace(piece, statement=own), route, row, cuts, facts)
            elif own.extents[dim] == 1 and sizes.is_static(piece.exists):
                if piece.exists > 0:
                    self.whole(own)
            elif own.extents[dim] == 1:
                self._one_row(replace(piece, statement=self._staged(own, direction)), route, (Frame(1), 0), cuts, facts)
            elif not any(sizes.is_static(extent) and extent <= 0 for extent in own.extents):
                own, axis = self._staged(own, direction), Axis(output_axes(dim + 1)[dim], own.extents[dim])
                share = direction.share(own, str(axis.symbol), axis.extent, self.outer)
                self._place(own, rest, [self._cut(axis, share), *cuts], facts)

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

    def _cut(self, axis: Axis, share: tuple[Size, Size]) -> _Cut:
        return lambda node: parts.cut(self.state, node, axis, *share)  # type: ignore[return-value]

    def _one_row(
        self, piece: Piece, route: _Route, row: tuple[Frame, Size], cuts: Sequence[_Cut], facts: Spans
    ) -> None:
        """Along the first of ``route``, the owner of a ``row`` of a frame runs it. The others' memlets are empty."""
        if sizes.is_static(piece.exists) and piece.exists <= 0:
            return
        (direction, dim), *rest = route
        start, stop = direction.owned(*row, 1, sizes.minimum(piece.exists, 1))

        def only_on_its_owner(node: Compute) -> Compute:
            split = {
                self._writer.name(name): at for name, at in direction.dims.items() if name in piece.statement.reads
            }
            for connector, edge in node.edges(self.state).items():
                at = dim if connector == RESULT else split.get(edge.data.data)
                if at is not None and (first := edge.data.subset[at][0]) == edge.data.subset[at][1]:
                    _set_range(edge.data, at, sizes.plain(first) + start, sizes.plain(first) + stop - 1)
            return node

        self._place(piece.statement, rest, [*cuts, only_on_its_owner], {**piece.facts, **facts})

    def _staged(self, statement: Statement, direction: Direction, near: tuple[Frame, Size] | None = None) -> Statement:
        """Has the owner of each single row that ``statement`` reads copy it out, unless it is ``near`` a given one.

        Otherwise the shards of its array would have to reach from each rank's own rows to that one.
        """
        copies: dict[Expr, Expr] = {}
        for load in () if self._is_copying else statement.loads:
            frame = direction.frames.get(load.value)
            if frame is None or not is_fixed(index := load.args[direction.dims[load.value]]):
                continue
            is_alike = near and sizes.same(near[0].length, frame.length) and near[0].step == frame.step == 1
            if not (near and is_alike and is_near(index.value + frame.offset, near[1] + near[0].offset)):
                copies[load] = self._copied(load, statement, direction)
        return replace(statement, body=expression.replaced(statement.body, copies))

    def _copied(self, load: Expr, statement: Statement, direction: Direction) -> Expr:
        """Copies what ``load`` reads into an array of one row, and gives the load from that."""
        dim, shape = direction.dims[load.value], self._arrays[load.value].shape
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
        direction.dims[name], route = 0, [(direction, 0)]
        # In a grid, the row stays with the ranks that hold its parts.
        for other, _ in self._grid if direction is not self._line else ():
            if other is not direction and load.value in other.dims:
                other.dims[name] = 1 + others.index(other.dims[load.value])
                route.append((other, other.dims[name]))
                other.frames[name] = other.frames.get(load.value, Frame(1))
        at = [first + axis for first, axis in zip(firsts, places(extents)[1:], strict=False)]
        source = expression.load(load.value, (*at[:dim], row, *at[dim:]), load.dtype)
        copy = Statement(expression.load(name, (0, *(at or [0])), load.dtype), extents, source)
        frame = direction.frames[load.value]
        is_framed = sizes.same(frame.length, shape[dim]) or is_inside(load, shape, self.outer)[dim]
        exists = 1 if is_framed else sizes.minimum(row + 1, shape[dim] - row)
        if not any(sizes.is_static(count) and count <= 0 for count in counts):
            self._is_copying = True
            self._one_row(Piece(copy, exists), route, (frame, row), [], {})
            self._is_copying = False
        return expression.load(name, (0, *([load.args[d] for d in others] or [expression.index(0)])), load.dtype)


def _set_range(memlet: dace.Memlet, dim: int, first: Size, last: Size) -> None:
    ranges = list(memlet.subset.ndrange())
    memlet.subset = subsets.Range([*ranges[:dim], (first, last, 1), *ranges[dim + 1 :]])
    memlet.volume = memlet.subset.num_elements()
