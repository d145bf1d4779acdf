"""Finds the box of an array that each rank reads or writes, from the innermost memlets.

DaCe's propagation is not used. A box that is too small would give a wrong answer, and a box with gaps must be told
from one without.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dace
from dace import data, subsets, symbolic
from dace.sdfg import nodes
from dace.sdfg import utils as sdfg_utils
from dace.sdfg.state import ConditionalBlock, LoopRegion
from dace.transformation.passes.analysis import loop_analysis

from libnodes.collectives.node import Communication
from libnodes.collectives.synchronize import PEER
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.operator import Operator
from transforms.dace_faults import views
from transforms.flow import assigned_symbols, read_by_control_flow
from transforms.multidevice import guards, intervals
from transforms.multidevice.intervals import Interval, unify
from transforms.multidevice.schedule import is_multidevice

#: A dimension of a map: first index, last index and step.
Span = tuple[Size, Size, Size]


@dataclass(frozen=True)
class Access:
    """What rank :data:`PEER` touches of ``array``. A dimension of ``box`` is None where it may be any index."""

    array: str
    writes: bool
    box: tuple[Interval | None, ...]
    #: The access happens only if all of these are positive.
    conditions: tuple[Size, ...] = ()
    #: Whether every element of the box is touched.
    exact: bool = False
    wcr: str | None = None
    #: Whether the code depends on the array's strides, as a view or a pointer in C++ does.
    needs_strides: bool = False
    #: Whether the code depends on the array's indices in a way that cannot be shifted.
    needs_indices: bool = False
    #: The edge at the array's access node.
    edge: Any = None

    @property
    def symbols(self) -> set[str]:
        return sizes.names(*(end for interval in self.box for end in interval or ()))

    def substituted(self, values: Mapping[str, Size]) -> "Access":
        def put(items: Sequence[Size]) -> Any:
            return tuple(unify(sizes.substitute(item, values)) for item in items)

        return replace(self, box=tuple(dim and put(dim) for dim in self.box), conditions=put(self.conditions))


Accesses = dict[dace.SDFGState, list[Access]]


def branch(state: dace.SDFGState, edge: Any, writes: bool) -> Iterator[Any]:
    """``edge`` and the edges that continue it through maps, away from the array that it reads or writes."""
    yield edge
    for onward in _onward(state, edge, writes):
        yield from branch(state, onward, writes)


def leaves(state: dace.SDFGState, edge: Any, writes: bool) -> list[Any]:
    """The edges of :func:`branch` that end at code or at another array."""
    return [found for found in branch(state, edge, writes) if not _onward(state, found, writes)]


def _onward(state: dace.SDFGState, edge: Any, writes: bool) -> list[Any]:
    node, connector = (edge.src, edge.src_conn) if writes else (edge.dst, edge.dst_conn)
    if not isinstance(node, nodes.EntryNode | nodes.ExitNode) or not (connector or "").startswith(("IN_", "OUT_")):
        return []
    if writes:
        return list(state.in_edges_by_connector(node, f"IN_{connector[4:]}"))
    return list(state.out_edges_by_connector(node, f"OUT_{connector[3:]}"))


class Footprints:
    """The accesses of the states of ``sdfg``. ``ranges`` stands in for the ranges of some maps."""

    def __init__(self, sdfg: dace.SDFG, ranges: Mapping[nodes.MapEntry, Sequence[Span]] | None = None) -> None:
        self.sdfg, self.ranges = sdfg, ranges or {}
        extents = (sizes.plain(n) for desc in sdfg.arrays.values() for n in desc.shape)
        self.extents = frozenset(n.name for n in extents if getattr(n, "is_Symbol", False))

    def of_state(self, state: dace.SDFGState, arrays: Collection[str]) -> list[Access]:
        """The accesses of ``state`` to ``arrays``. One through a view counts for what is viewed."""
        found: list[Access] = []
        for node in state.data_nodes():
            if node.data in arrays and not isinstance(node.desc(self.sdfg), data.View):
                found += self.of_node(state, node)
        return found

    def of_node(self, state: dace.SDFGState, node: nodes.AccessNode, but: Any = None) -> Iterator[Access]:
        for edge in state.all_edges(node):
            if edge is not but:
                yield from self.of_edge(state, edge, node.data, writes=edge.dst is node)

    def of_edge(self, state: dace.SDFGState, edge: Any, array: str, writes: bool) -> Iterator[Access]:
        """The accesses that ``edge``, at an access node of ``array``, stands for."""
        if edge.data.is_empty():
            return
        for leaf in leaves(state, edge, writes):
            user = leaf.src if writes else leaf.dst
            if isinstance(user, nodes.AccessNode) and user.data == array and leaf is not edge:
                continue  # the same array on both sides of a map's border; each node's other edges count
            yield from (replace(found, array=array, edge=edge) for found in self._of_leaf(state, leaf, array, writes))

    def _of_leaf(self, state: dace.SDFGState, leaf: Any, array: str, writes: bool) -> Iterator[Access]:
        user, desc = leaf.src if writes else leaf.dst, self.sdfg.arrays[array]
        subset = views.subset_on(leaf, array, writes)
        box = (None,) * len(desc.shape) if subset is None else tuple(self._interval(span) for span in subset)
        dense = subset is not None and None not in box and all(step == 1 for _, _, step in subset)
        exact = dense and not leaf.data.dynamic and leaf.data.wcr is None
        access = Access(array, writes, box, wcr=leaf.data.wcr if writes else None)

        if isinstance(user, nodes.NestedSDFG):
            found = self._of_nested(user, leaf.src_conn if writes else leaf.dst_conn, access)
        elif isinstance(user, nodes.AccessNode) and views.defines(state, user, leaf):
            # What is behind a view has already left the scopes around it.
            yield from self._of_view(state, user, leaf, self._out_of_scopes(state, user, access), subset)
            return
        elif _takes_pointer(user, subset):
            found = [replace(access, needs_strides=True)]
        else:
            found = [replace(access, exact=exact, needs_indices=subset is None)]
        yield from (self._out_of_scopes(state, user, access) for access in found)

    def _reads_data(self, *values: Size) -> bool:
        """The array of an element such as ``at[k]`` is not among the names of a formula."""
        has_elements = any(not sizes.is_static(value) and value.has(symbolic.Subscript) for value in values)
        return has_elements or bool(sizes.names(*values) & self.sdfg.arrays.keys())

    def _interval(self, span: Span) -> Interval | None:
        first, last, step = map(unify, span)
        if self._reads_data(first, last, step):
            return None
        if sizes.is_static(step):
            return (first, last) if step > 0 else (last, first)
        return intervals.hull([(first, first), (last, last)])

    def _of_view(
        self, state: dace.SDFGState, view: nodes.AccessNode, edge: Any, whole: Access, subset: subsets.Range | None
    ) -> Iterator[Access]:
        """A slice at the top level is seen through, as the ranks may split it. Other views count in full."""
        desc, viewed = view.desc(self.sdfg), self.sdfg.arrays[whole.array]
        at, element = [sizes.symbol(f"_view{dim}") for dim in range(len(desc.shape))], None
        if state.entry_node(view) is None and subset is not None and all(step == 1 for _, _, step in subset):
            is_slice = sizes.same_shape(*([n for n in shape if n != 1] for shape in (desc.shape, subset.size())))
            element = views.through(desc, viewed, subset, at) if is_slice else None
        for inner in self.of_node(state, view, but=edge):
            outer = replace(whole, writes=inner.writes, wcr=inner.wcr, needs_strides=True)
            if element is None:
                yield outer
                continue
            box = list(whole.box)
            for index, interval in zip(at, inner.box, strict=True):
                for dim, place in enumerate(element):
                    if interval is not None and index.name in sizes.names(place):
                        box[dim] = (unify(place - index + interval[0]), unify(place - index + interval[1]))
            exact = inner.exact and None not in box
            yield replace(outer, box=tuple(box), conditions=inner.conditions, exact=exact, needs_indices=True)

    def _of_nested(self, node: nodes.NestedSDFG, connector: str, outer: Access) -> list[Access]:
        inner, mapping = node.sdfg, {name: sizes.plain(value) for name, value in node.symbol_mapping.items()}
        footprints, assigned = Footprints(inner), assigned_symbols(inner)
        # Shifting the array needs the outer symbols inside, under their own names.
        own = {name for name, value in mapping.items() if str(value) != name} | assigned.keys() | inner.arrays.keys()
        shadows = bool(own & self.sdfg.symbols.keys() - assigned_symbols(self.sdfg).keys())
        everything = replace(outer, box=(None,) * len(outer.box), needs_indices=True)
        if len(inner.arrays[connector].shape) != len(outer.box):
            return [everything]
        found = [everything] if not outer.writes and connector in read_by_control_flow(inner) else []
        is_straight = all(edge.data.is_unconditional() for edge in inner.edges()) and not inner.has_cycles()
        is_straight &= all(isinstance(block, dace.SDFGState) for block in inner.nodes())
        for state in inner.states():
            for access in footprints.of_state(state, [connector]):
                if access.writes != outer.writes:
                    continue
                access = footprints._out_of_control_flow(state, access, assigned, mapping.keys())
                unknown = {name for name, value in mapping.items() if self._reads_data(value)}
                for name in unknown:
                    access = self._sweep(access, name, None)
                needs_indices, exact = access.needs_indices or shadows, access.exact and is_straight
                found.append(replace(access.substituted(mapping), exact=exact, needs_indices=needs_indices))
        return found

    def _out_of_control_flow(
        self, state: dace.SDFGState, access: Access, assigned: Mapping[str, list[str | None]], given: Any
    ) -> Access:
        """Removes the symbols that this SDFG assigns."""
        fixed = {
            name: symbolic.pystr_to_symbolic(values[0])
            for name, values in assigned.items()
            if len(values) == 1 and values[0] is not None and name not in given
        }
        fixed = {name: value for name, value in fixed.items() if not self._reads_data(value)}
        # A value that depends on a symbol that changes could be from another moment than the access.
        for _ in fixed:
            steady = {n: v for n, v in fixed.items() if not sizes.names(v) & assigned.keys()}
            fixed = {name: sizes.substitute(value, steady) for name, value in fixed.items()}
        steady = {name: value for name, value in fixed.items() if not sizes.names(value) & assigned.keys()}

        region, signed = state.parent_graph, (dace.int32, dace.int64)
        integers = {name for name in given if self.sdfg.symbols.get(name) in signed and name not in assigned}
        while region is not self.sdfg:
            if isinstance(choice := region.parent_graph, ConditionalBlock):
                access = replace(access, conditions=(*access.conditions, *guards.positive_in(region, choice, integers)))
            if isinstance(region, LoopRegion) and not any(assigned.get(region.loop_variable, ["no variable"])):
                access = self._sweep(access, region.loop_variable, loop_span(region))
            region = region.parent_graph
        access = access.substituted(steady)
        for name in (access.symbols | sizes.names(*access.conditions)) & (assigned.keys() | self.sdfg.arrays.keys()):
            access = self._sweep(access, name, None)
        return access

    def _out_of_scopes(self, state: dace.SDFGState, node: nodes.Node, access: Access) -> Access:
        scope = state.entry_node(node)
        while scope is not None:
            if is_multidevice(scope):
                access = access.substituted({scope.map.params[0]: PEER})
                access = replace(access, conditions=(*access.conditions, *runs_on(scope, PEER)))
            elif isinstance(scope, nodes.MapEntry):
                spans = self.ranges.get(scope, scope.map.range.ranges)
                for name, span in reversed(list(zip(scope.map.params, spans, strict=True))):
                    access = self._sweep(access, name, span)
            else:
                access = replace(self._sweep(access, scope.consume.pe_index, None), exact=False)
            for edge in sdfg_utils.dynamic_map_inputs(state, scope):
                access = self._sweep(access, edge.dst_conn, None)
            scope = state.entry_node(scope)
        return access

    def _sweep(self, access: Access, name: str, span: Span | None) -> Access:
        """``access`` over all values of the symbol ``name``, which are unknown if there is no ``span``."""
        conditions = [condition for condition in access.conditions if name not in sizes.names(condition)]
        moving = [dim for dim in access.box if dim and name in sizes.names(*dim)]
        exact = access.exact and len(conditions) == len(access.conditions)
        interval = self._interval(span) if span else None
        if span and interval and sizes.is_static(span[2]):
            conditions.append(unify(interval[1] - interval[0] + 1))
            exact &= not moving or (len(moving) == 1 and abs(span[2]) == 1 and _slides_by_one(moving[0], name))
        elif span or moving:
            exact = False
        box = tuple(intervals.sweep(dim, name, interval, self.extents) for dim in access.box)
        conditions = [condition for condition in conditions if not (sizes.is_static(condition) and condition > 0)]
        return replace(access, box=box, conditions=tuple(dict.fromkeys(conditions)), exact=exact and None not in box)


def runs_on(entry: nodes.MapEntry, rank: Size) -> list[Size]:
    """Numbers that are all positive if the multi-device map at ``entry`` has an iteration on ``rank``."""
    first, last, step = map(sizes.plain, entry.map.range[0])
    conditions = [] if first == 0 else [rank - first + 1]
    return [*conditions, unify(last - rank + 1), *([] if step == 1 else [1 - (rank - first) % step])]


def _takes_pointer(user: nodes.Node, subset: subsets.Range | None) -> bool:
    if isinstance(user, nodes.Tasklet):
        return subset is not None and subset.num_elements() != 1
    return isinstance(user, nodes.LibraryNode) and not isinstance(user, Operator | Communication)


def _slides_by_one(interval: Interval, name: str) -> bool:
    steps = {
        intervals.static_difference(sizes.substitute(end, {name: sizes.symbol(name) + 1}), end) for end in interval
    }
    return steps in ({1}, {-1})


def loop_span(loop: LoopRegion) -> Span | None:
    first, last = loop_analysis.get_init_assignment(loop), loop_analysis.get_loop_end(loop)
    step = loop_analysis.get_loop_stride(loop)
    return None if loop.inverted or first is None or last is None or step is None else (first, last, step)
