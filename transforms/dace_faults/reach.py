"""Finds the sizes at which a program would leave one of its arrays.

NumPy cuts a slice off at the end of its array, and counts a negative index from there. DaCe does neither unless it
knows the numbers while it parses.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import dace
import networkx as nx
from dace import data
from dace.sdfg import nodes
from dace.sdfg.state import (
    BreakBlock,
    ConditionalBlock,
    ContinueBlock,
    ControlFlowRegion,
    LoopRegion,
    ReturnBlock,
)

from libnodes import sizes
from libnodes.errors import InputError
from libnodes.sizes import Size
from transforms.dace_faults import statements
from transforms.multidevice.accesses import Span, assigned_symbols, loop_span
from transforms.multidevice.schedule import is_multidevice

Values = dict[str, int]
#: Of a multi-device map with at most this many iterations, each is looked at, since the first may have no share.
_FEW_RANKS = 8
#: Among the values inside a statement that has no elements.
_EMPTY = "no elements"


class Reach:
    """The accesses of ``sdfg`` that may lie outside their arrays. Each loop and map is tried at both of its ends."""

    def __init__(self, sdfg: dace.SDFG) -> None:
        self._steps = _of_region(sdfg)

    def check(self, symbols: Mapping[str, int]) -> None:
        """Raises InputError if the program leaves an array when its symbols have these values."""
        _check(self._steps, dict(symbols), is_certain=True)


@dataclass(frozen=True)
class _Access:
    array: str
    shape: tuple[Size, ...]
    spans: tuple[Span, ...]
    is_slice: bool

    def check(self, values: Values, is_certain: bool) -> None:
        ranges = [_range(span, values) for span in self.spans] if is_certain or self.is_slice else []
        # Where no element is taken, the length of each slice still gives the result its shape.
        is_empty = any(found is not None and not found for found in ranges) or _EMPTY in values
        for span, found, size in zip(self.spans, ranges, self.shape, strict=False):
            if found is None or (extent := _value(size, values)) is None:
                continue
            is_counted_back = found.start - extent < found.stop < 0 <= found.start and self.is_slice
            is_counted_back &= not sizes.is_static(span[1]) and not sizes.names(span[1]) & sizes.names(size)
            is_sliced = len(found) > 1 or any(map(statements.is_parameter, sizes.names(span[0])))
            is_taken = found and (is_sliced or not is_empty)
            if is_counted_back or (is_taken and not (0 <= found[0] < extent and 0 <= found[-1] < extent)):
                where = f"{found.start}:{found.stop}" if len(found) != 1 else found.start
                raise InputError(
                    f"At these sizes the program takes {where} of a dimension of {self.array} that has "
                    f"{max(extent, 0)} elements. DaCe neither cuts a slice off at the end nor counts a computed "
                    "negative index from there. Keep it within the array, as with N - k or (i - 1) % N."
                )


@dataclass(frozen=True)
class _Repeat:
    names: tuple[str, ...]
    spans: tuple[Span, ...]
    body: tuple[Any, ...]
    over_ranks: bool = False

    def check(self, values: Values, is_certain: bool) -> None:
        for name in self.names:
            values.pop(name, None)
        ranges = [_range(span, values) for span in self.spans]
        taken = {name: found for name, found in zip(self.names, ranges, strict=True) if found}
        is_empty = len(taken) < len(ranges)
        if None in ranges or (is_empty and not (taken and all(map(statements.is_parameter, self.names)))):
            return
        count = len(taken[self.names[0]]) if self.over_ranks else 0
        for end in range(count) if 0 < count <= _FEW_RANKS else (0, -1):
            own = {name: found[end] for name, found in taken.items()}
            _check(self.body, values | own | ({_EMPTY: 1} if is_empty else {}), is_certain)


@dataclass(frozen=True)
class _Branches:
    """``conditions`` are Python's expressions, or None for the last. One that reads an array may or may not hold."""

    conditions: tuple[str | None, ...]
    bodies: tuple[tuple[Any, ...], ...]
    reads_data: bool
    #: The symbols that loops and maps give values, which such a condition may be there to keep in bounds.
    running: frozenset[str]

    def check(self, values: Values, is_certain: bool) -> None:
        for at, (condition, body) in enumerate(zip(self.conditions, self.bodies, strict=True)):
            holds = True if condition is None else _evaluated(condition, values)
            if holds is None:
                steady = {name: value for name, value in values.items() if name not in self.running}
                for other in self.bodies[at:] if self.reads_data else ():
                    _check(other, dict(steady), is_certain=False)
            elif holds:
                _check(body, dict(values), is_certain)
            if holds is None or holds:
                return


@dataclass(frozen=True)
class _Assignments:
    """Gives symbols the values of Python's expressions. With a ``body``, it holds for that alone."""

    values: tuple[tuple[str, str], ...]
    body: tuple[Any, ...] | None = None

    def check(self, values: Values, is_certain: bool) -> None:
        found = {name: _evaluated(text, values) for name, text in self.values}
        inner = values if self.body is None else {}
        for name, value in found.items():
            inner.pop(name, None) if value is None else inner.__setitem__(name, value)
        _check(self.body or (), inner, is_certain)


def _check(steps: tuple[Any, ...], values: Values, is_certain: bool) -> None:
    for step in steps:
        step.check(values, is_certain)


def _value(size: Size, values: Values) -> int | None:
    with contextlib.suppress(KeyError, TypeError):
        return int(sizes.evaluate(size, values))
    return None


def _evaluated(text: str, values: Values) -> Any:
    with contextlib.suppress(Exception):
        return eval(
            text, {"PyMod": lambda a, b: a % b, "int_floor": lambda a, b: a // b, "Min": min, "Max": max}, values
        )
    return None


def _range(span: Span, values: Values) -> range | None:
    first, last, step = (_value(end, values) for end in span)
    return None if first is None or last is None or not step else range(first, last + (1 if step > 0 else -1), step)


def _plain(spans: Any) -> tuple[Span, ...]:
    return tuple(tuple(map(sizes.plain, span)) for span in spans)  # type: ignore[misc]


def _of_region(region: ControlFlowRegion) -> tuple[Any, ...]:
    """Only a line of blocks is followed. What comes after a jump may not be reached."""
    is_line = all(region.out_degree(block) <= 1 for block in region.nodes()) and not region.has_cycles()
    if not is_line or not all(edge.data.is_unconditional() for edge in region.edges()):
        return ()
    steps: list[Any] = []
    blocks = list(nx.topological_sort(region.nx))
    for block in blocks:
        steps += [_Assignments(tuple(edge.data.assignments.items())) for edge in region.in_edges(block)]
        if isinstance(block, dace.SDFGState):
            steps += _of_scope(block, None)
        elif isinstance(block, ControlFlowRegion | ConditionalBlock):
            forgetting = _Assignments(tuple((name, "None") for name in _assigned_in(block)))
            steps += [forgetting] * isinstance(block, LoopRegion) + [*_of_block(block), forgetting]
        if _may_jump(block):
            break
    return tuple(step for step in steps if step != _Assignments(()))


def _may_jump(block: Any) -> bool:
    inside = block.all_control_flow_blocks() if isinstance(block, ControlFlowRegion | ConditionalBlock) else [block]
    jumps = ReturnBlock if isinstance(block, LoopRegion) else ReturnBlock | BreakBlock | ContinueBlock
    return any(isinstance(found, jumps) for found in inside)


def _assigned_in(block: Any) -> list[str]:
    return sorted({name for edge in block.all_interstate_edges() for name in edge.data.assignments})


def _of_block(block: Any) -> Iterator[Any]:
    sdfg = block.sdfg
    running = frozenset(assigned_symbols(sdfg))
    if isinstance(block, ConditionalBlock):
        conditions = tuple(condition and condition.as_string for condition, _ in block.branches)
        names = {name for condition, _ in block.branches if condition for name in condition.get_free_symbols()}
        bodies = tuple(_of_region(body) for _, body in block.branches)
        yield _Branches(conditions, bodies, _read_data(sdfg, names), running)
    elif not isinstance(block, LoopRegion):
        yield from _of_region(block)
    elif block.loop_variable and (span := loop_span(block)) and not any(map(_may_jump, block.nodes())):
        yield _Repeat((block.loop_variable,), _plain([span]), _of_region(block))
    else:
        yield _Branches(("None",), (_of_region(block),), True, running)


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
                found |= {one.data for one in nx.ancestors(state.nx, node) if isinstance(one, nodes.AccessNode)}
        waiting += found - seen
        seen |= found
    return False


def _of_scope(state: dace.SDFGState, scope: nodes.MapEntry | None) -> tuple[Any, ...]:
    steps: list[Any] = []
    for node in state.scope_children()[scope]:
        if isinstance(node, nodes.MapEntry) and (body := _of_scope(state, node)):
            steps.append(_Repeat(tuple(node.map.params), _plain(node.map.range), body, is_multidevice(node)))
        elif isinstance(node, nodes.NestedSDFG):
            mapping = tuple((name, str(value)) for name, value in node.symbol_mapping.items())
            steps.append(_Assignments(mapping, _of_region(node.sdfg)))
        elif isinstance(node, nodes.CodeNode | nodes.AccessNode):
            steps += (access for edge in state.all_edges(node) for access in _of_edge(state, edge, node))
    return tuple(dict.fromkeys(steps))


def _of_edge(state: dace.SDFGState, edge: Any, user: nodes.Node) -> Iterator[_Access]:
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
        yield _Access(node.data, tuple(desc.shape), spans, is_statement or any(a != b for a, b, _ in spans))
