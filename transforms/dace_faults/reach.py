"""Finds the sizes at which a program would leave one of its arrays.

NumPy cuts a slice off at the end of its array, and counts a negative index from there. DaCe does neither unless it
knows the numbers while it parses.
"""

import ast
import contextlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dace
import networkx as nx
from dace import data, symbolic
from dace.sdfg import nodes
from dace.sdfg.state import (
    BreakBlock,
    ConditionalBlock,
    ContinueBlock,
    ControlFlowRegion,
    LoopRegion,
    ReturnBlock,
)

from libnodes import Compute
from libnodes.errors import InputError
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from transforms.base import is_of_dace
from transforms.dace_faults import short_circuits, statements
from transforms.dace_faults.source import items_of
from transforms.flow import assigned_symbols
from transforms.multidevice.accesses import Span, loop_span
from transforms.multidevice.schedule import is_multidevice

#: Of a multi-device map with at most this many iterations, each is looked at, since the first may have no share.
_FEW_RANKS = 8
_FUNCTIONS = {"PyMod": operator.mod, "Mod": operator.mod, "int_floor": operator.floordiv, "Min": min, "Max": max}


class Reach:
    """The accesses of ``sdfg`` that may lie outside their arrays. Each loop and map is tried at its known ends."""

    def __init__(self, sdfg: dace.SDFG) -> None:
        self._steps = _of_sdfg(sdfg)

    def check(self, symbols: Mapping[str, int]) -> None:
        """Raises InputError if the program leaves an array when its symbols have these values."""
        _Moment(symbols, symbols).follow(self._steps)

    def negative_indices(self, symbols: Mapping[str, int]) -> set[tuple["Place | Lookup", int]]:
        """The indices, each with its dimension, that are negative at these sizes if a condition on data holds.

        Among them are those past the end that ``and`` or ``or`` guards, since DaCe reads them all the same.
        """
        _Moment(symbols, symbols, negative=(found := set[tuple[Place | Lookup, int]]())).follow(self._steps)
        return found


@dataclass(frozen=True, eq=False)
class Place:
    """``subset`` is the part of ``array`` that ``edge`` touches."""

    state: dace.SDFGState
    edge: Any
    array: str
    subset: dace.subsets.Range


@dataclass(frozen=True, eq=False)
class Lookup:
    """``subscript`` reads ``array`` in ``value``, which ``edge`` assigns to ``symbol``. DaCe does so for integers."""

    sdfg: dace.SDFG
    edge: dace.InterstateEdge
    array: str
    symbol: str
    value: ast.AST
    subscript: ast.Subscript


@dataclass(frozen=True)
class _Moment:
    """A point in a call, with the values that are known there."""

    values: Mapping[str, Any]
    #: Those of them that follow from the sizes alone.
    steady: Mapping[str, Any]
    #: False under a condition on data, where an index may be guarded by it. A slice is taken not to be.
    is_certain: bool = True
    #: Whether the statement has no elements.
    is_empty: bool = False
    #: If there is one, nothing is refused, and negative indices under conditions on data are noted here.
    negative: set[tuple[Place | Lookup, int]] | None = None

    def follow(self, steps: Sequence[Any]) -> None:
        moment = self
        for step in steps:
            moment = step.check(moment) or moment

    def value(self, size: Size) -> int | None:
        with contextlib.suppress(KeyError, TypeError):
            return int(sizes.evaluate(size, self.values))
        return None

    def range(self, span: Span) -> range | None:
        first, last, step = map(self.value, span)
        return None if first is None or last is None or not step else range(first, last + (1 if step > 0 else -1), step)


@dataclass(frozen=True)
class _Access:
    place: Place | Lookup
    shape: tuple[Size, ...]
    spans: tuple[Span, ...]
    is_slice: bool
    #: Whether an ``and`` or an ``or`` may guard it.
    is_guarded: bool

    def check(self, moment: _Moment) -> None:
        moment = replace(moment, is_certain=False) if self.is_guarded else moment
        if moment.negative is None:
            return self._refuse_outside(moment)
        for dim, (first, last, _) in enumerate(() if moment.is_certain else self.spans):
            is_index = first == last and not any(map(statements.is_parameter, sizes.names(first)))
            index, extent = moment.value(first) or 0, moment.value(self.shape[dim])
            if is_index and (index < 0 or (self.is_guarded and extent is not None and index >= extent)):
                moment.negative.add((self.place, dim))

    def _refuse_outside(self, moment: _Moment) -> None:
        ranges = list(map(moment.range, self.spans)) if moment.is_certain or self.is_slice else []
        is_empty = moment.is_empty or any(found is not None and not found for found in ranges)
        for (first, last, _), found, size in zip(self.spans, ranges, self.shape, strict=False):
            if found is None or (extent := moment.value(size)) is None:
                continue
            is_counted_back = self.is_slice and found.start - extent < found.stop < 0 <= found.start
            is_counted_back &= bool(sizes.names(last)) and not sizes.names(last) & sizes.names(size)
            # Where no element is taken, the length of each slice still gives the result its shape.
            matters = not is_empty or len(found) > 1 or any(map(statements.is_parameter, sizes.names(first)))
            if is_counted_back or (found and matters and not (0 <= found[0] < extent and 0 <= found[-1] < extent)):
                where = f"{found.start}:{found.stop}" if len(found) != 1 else found.start
                raise InputError(
                    f"At these sizes the program takes {where} of a dimension of {self.place.array} that has "
                    f"{max(extent, 0)} elements. DaCe neither cuts a slice off at the end nor counts a computed "
                    "negative index from there. Keep it within the array, as with N - k or (i - 1) % N."
                )


@dataclass(frozen=True)
class _Repeat:
    names: tuple[str, ...]
    spans: tuple[Span, ...]
    body: tuple[Any, ...]
    over_ranks: bool = False

    def check(self, moment: _Moment) -> None:
        ranges = list(map(moment.range, self.spans))
        taken = {name: found for name, found in zip(self.names, ranges, strict=True) if found}
        is_empty = len(taken) < len(ranges)
        if None in ranges or (is_empty and not (taken and all(map(statements.is_parameter, self.names)))):
            return
        others = {name: value for name, value in moment.values.items() if name not in self.names}
        count = len(taken[self.names[0]]) if self.over_ranks else 0
        for end in range(count) if 0 < count <= _FEW_RANKS else (0, -1):
            own = {name: found[end] for name, found in taken.items()}
            replace(moment, values=others | own, is_empty=is_empty).follow(self.body)


@dataclass(frozen=True)
class _Branches:
    """Each of ``conditions`` is Python's. Where one cannot be worked out but ``reads_data``, all bodies are tried."""

    conditions: tuple[str, ...]
    bodies: tuple[tuple[Any, ...], ...]
    reads_data: bool

    def check(self, moment: _Moment) -> None:
        for at, condition in enumerate(self.conditions):
            if (holds := _evaluated(condition, moment.values)) is None:
                values = moment.steady if moment.negative is None else moment.values
                for body in self.bodies[at:] if self.reads_data or moment.negative is not None else ():
                    _Moment(values, moment.steady, is_certain=False, negative=moment.negative).follow(body)
                return
            if holds:
                return moment.follow(self.bodies[at])


@dataclass(frozen=True)
class _Assignments:
    """Gives symbols the values of Python's expressions. With a ``body``, they are all that this knows."""

    texts: tuple[tuple[str, str], ...]
    body: tuple[Any, ...] | None = None

    def check(self, moment: _Moment) -> _Moment | None:
        after = replace(moment, values=self._assigned(moment.values), steady=self._assigned(moment.steady))
        after.follow(self.body or ())
        return after if self.body is None else None

    def _assigned(self, before: Mapping[str, Any]) -> dict[str, Any]:
        found = {**(before if self.body is None else {}), **{n: _evaluated(text, before) for n, text in self.texts}}
        return {name: value for name, value in found.items() if value is not None}


def _evaluated(text: str, values: Mapping[str, Any]) -> Any:
    with contextlib.suppress(Exception):
        return eval(text, dict(_FUNCTIONS), values)
    return None


def _plain(spans: Any) -> tuple[Span, ...]:
    return tuple(tuple(map(sizes.plain, span)) for span in spans)


def _of_sdfg(sdfg: dace.SDFG) -> tuple[Any, ...]:
    return _of_region(sdfg, short_circuits.maybe_unused(sdfg))


def _of_region(region: ControlFlowRegion, guarded: set[str]) -> tuple[Any, ...]:
    """Only a line of blocks is followed."""
    is_line = all(region.out_degree(block) <= 1 for block in region.nodes()) and not region.has_cycles()
    if not is_line or not all(edge.data.is_unconditional() for edge in region.edges()):
        return ()
    return _of_line(list(nx.topological_sort(region.nx)), guarded)


def _of_line(blocks: Sequence[Any], guarded: set[str]) -> tuple[Any, ...]:
    steps: list[Any] = []
    for at, block in enumerate(blocks):
        for edge in block.parent_graph.in_edges(block):
            steps += _of_assignments(block.sdfg, edge.data, guarded)
        if isinstance(block, dace.SDFGState):
            steps += _of_scope(block, None, guarded)
        elif isinstance(block, ControlFlowRegion | ConditionalBlock):
            steps += [*_of_block(block, guarded), _forgetting(block)]
        if _may_jump(block):
            steps.append(_perhaps(*_of_line(blocks[at + 1 :], guarded)))
            break
    return tuple(step for step in steps if step != _Assignments(()))


def _perhaps(*steps: Any) -> _Branches:
    """Steps that a jump may skip. No call is refused for them, but their negative indices are found."""
    return _Branches(("None",), (steps,), False)


def _of_assignments(sdfg: dace.SDFG, edge: dace.InterstateEdge, guarded: set[str]) -> Iterator[Any]:
    for symbol, text in edge.assignments.items():
        for node in ast.walk(value := ast.parse(text)):
            if not isinstance(node, ast.Subscript):
                continue
            desc, items = sdfg.arrays.get(array := ast.unparse(node.value)), items_of(node)
            if isinstance(desc, data.Array) and not any(desc.offset) and len(items) == len(desc.shape):
                spans = _plain((index, index, 1) for index in map(symbolic.pystr_to_symbolic, map(ast.unparse, items)))
                is_guarded = symbol in guarded or any(isinstance(n, ast.BoolOp | ast.IfExp) for n in ast.walk(value))
                yield _Access(Lookup(sdfg, edge, array, symbol, value, node), desc.shape, spans, False, is_guarded)
    yield _Assignments(tuple(edge.assignments.items()))


def _may_jump(block: Any) -> bool:
    inside = block.all_control_flow_blocks() if isinstance(block, ControlFlowRegion | ConditionalBlock) else [block]
    jumps = ReturnBlock if isinstance(block, LoopRegion) else ReturnBlock | BreakBlock | ContinueBlock
    return any(isinstance(found, jumps) for found in inside)


def _forgetting(block: Any) -> _Assignments:
    """Makes unknown whatever ``block`` assigns."""
    names = {name for edge in block.all_interstate_edges() for name in edge.data.assignments}
    names |= {block.loop_variable} if isinstance(block, LoopRegion) and block.loop_variable else set()
    return _Assignments(tuple((name, "None") for name in sorted(names)))


def _of_block(block: Any, guarded: set[str]) -> Iterator[Any]:
    sdfg = block.sdfg
    if isinstance(block, ConditionalBlock):
        conditions = tuple(condition.as_string if condition else "True" for condition, _ in block.branches)
        names = {name for condition, _ in block.branches if condition for name in condition.get_free_symbols()}
        bodies = tuple(_of_region(body, guarded) for _, body in block.branches)
        yield _Branches(conditions, bodies, _read_data(sdfg, names))
    elif not isinstance(block, LoopRegion):
        yield from _of_region(block, guarded)
    elif block.loop_variable and (span := loop_span(block)) and not any(map(_may_jump, block.nodes())):
        yield _forgetting(block)
        yield _Repeat((block.loop_variable,), _plain([span]), _of_region(block, guarded))
    else:  # Its first round is known, and any later one may depend on data.
        if block.loop_variable and block.init_statement:
            yield _Assignments(((block.loop_variable, block.init_statement.as_string.partition("=")[2].strip()),))
        yield _Branches((block.loop_condition.as_string,), (body := _of_region(block, guarded),), False)
        yield _forgetting(block)
        yield _Branches(("None",), (body,), True)
        if block.loop_variable and (span := loop_span(block)):
            yield _perhaps(_Repeat((block.loop_variable,), _plain([span]), body))


def _read_data(sdfg: dace.SDFG, names: set[str]) -> bool:
    """Whether the symbols and scalars ``names`` are computed from an array's elements."""
    assigned, seen = assigned_symbols(sdfg), set(names)
    for name in (waiting := list(names)):
        if isinstance(sdfg.arrays.get(name), data.Array):
            return True
        found = {
            n for text in assigned.get(name, ()) if text for n in dace.properties.CodeBlock(text).get_free_symbols()
        }
        for state in sdfg.states() if name in sdfg.arrays else ():
            for node in (node for node in state.data_nodes() if node.data == name):
                for one in nx.ancestors(state.nx, node):
                    found |= {one.data} if isinstance(one, nodes.AccessNode) else set(one.free_symbols)
        waiting += found - seen
        seen |= found
    return False


def _of_scope(state: dace.SDFGState, scope: nodes.MapEntry | None, guarded: set[str]) -> tuple[Any, ...]:
    steps: list[Any] = []
    for node in state.scope_children()[scope]:
        # A library node of the parser that was split is a Compute. Its slices are those on the outside of the map.
        if is_multidevice(node) and any(isinstance(inner, Compute) for inner in state.scope_children()[node]):
            end = state.exit_node(node)
            steps += (access for edge in state.in_edges(node) for access in _of_edge(state, edge, node, guarded))
            steps += (access for edge in state.out_edges(end) for access in _of_edge(state, edge, end, guarded))
        if isinstance(node, nodes.MapEntry) and (body := _of_scope(state, node, guarded)):
            steps.append(_Repeat(tuple(node.map.params), _plain(node.map.range), body, is_multidevice(node)))
        elif isinstance(node, nodes.NestedSDFG):
            mapping = tuple((name, str(value)) for name, value in node.symbol_mapping.items())
            steps.append(_Assignments(mapping, _of_sdfg(node.sdfg)))
        # A tasklet that the user wrote may be given an element outside an array, and not use it.
        elif isinstance(node, nodes.AccessNode) or _is_parsed(node):
            steps += (access for edge in state.all_edges(node) for access in _of_edge(state, edge, node, guarded))
    return tuple(steps)


def _is_parsed(node: nodes.Node) -> bool:
    is_dace = is_of_dace(node)
    return is_dace or (isinstance(node, nodes.Tasklet) and "__out" in node.out_connectors)


def _of_edge(state: dace.SDFGState, edge: Any, user: nodes.Node, guarded: set[str]) -> Iterator[_Access]:
    """The access at the end of ``edge`` that is away from ``user``, if that is an array."""
    memlet, reads, path = edge.data, edge.dst is user, state.memlet_path(edge)
    node = path[0].src if reads else path[-1].dst
    is_outer = isinstance(edge.src if reads else edge.dst, nodes.ExitNode if reads else nodes.EntryNode)
    if memlet.is_empty() or memlet.allow_oob or is_outer or not isinstance(node, nodes.AccessNode):
        return
    is_statement = isinstance(user, nodes.Tasklet) and statements.map_around(state, user) is not None
    subset, desc = memlet.subset, node.desc(state.sdfg)
    if isinstance(user, nodes.AccessNode):
        subset = memlet.get_src_subset(edge, state) if reads else memlet.get_dst_subset(edge, state)
    if subset is None or not isinstance(desc, data.Array) or any(desc.offset) or len(subset) != len(desc.shape):
        return
    spans = _plain(subset.ndrange())
    is_whole = all(a == 0 and sizes.same(b + 1, n) for (a, b, _), n in zip(spans, desc.shape, strict=True))
    if not is_whole and (is_statement or not memlet.dynamic):
        is_slice = is_statement or any(a != b for a, b, _ in spans)
        results = [user] if isinstance(user, nodes.AccessNode) else state.successors(user)
        is_guarded = reads and any(isinstance(one, nodes.AccessNode) and one.data in guarded for one in results)
        yield _Access(Place(state, edge, node.data, subset), tuple(desc.shape), spans, is_slice, is_guarded)
