"""DaCe fuses two states though the second overwrites what the first reads or writes, and leaves the two in no order."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import dace
import networkx as nx
import sympy
from dace import Memlet, data, subsets
from dace.sdfg import nodes
from dace.sdfg import utils as sdfg_utils

from libnodes.errors import InputError
from transforms import flow
from transforms.dace_faults import periodic_indices, views
from transforms.dace_faults.views import subset_on


class _Use(NamedTuple):
    """A read or a write of the value at ``access``. It has happened once ``node`` has run."""

    access: nodes.AccessNode
    node: nodes.Node
    #: None stands for any part.
    part: subsets.Range | None
    #: Whether DaCe took it for a smaller part.
    is_misjudged: bool
    #: The part that DaCe takes it for, also through a view.
    outline: subsets.Range | None
    #: The conflict resolution of a write. Two writes with the same one may come in any order.
    wcr: str | None


def read_before_overwriting(sdfg: dace.SDFG) -> None:
    """Turns each state that has such a pair into a line of states, in which the read comes first."""
    unordered = [state for nested in sdfg.all_sdfgs_recursive() for state in nested.states() if _add_order(state)]
    for state in unordered:
        flow.split(state)
    if unordered:
        sdfg.reset_cfg_list()
        sdfg_utils.set_nested_sdfg_parent_references(sdfg)


def refuse_unordered_writes(sdfg: dace.SDFG, is_parsed: bool) -> None:
    """In a graph that was built by hand, the order of plain writes is its author's business."""
    if name := next(unordered_writes(sdfg, is_parsed), None):
        raise InputError(
            f"DaCe's simplification has lost the order of two writes to {name}, which may overlap. "
            "Pass the program itself, or the graph from to_sdfg(simplify=False)."
        )


def refuse_early_reads(sdfg: dace.SDFG) -> None:
    """A read that seemed to meet nothing of a write may be given the value before it. Only their lines tell."""
    for state in (state for nested in sdfg.all_sdfgs_recursive() for state in nested.states()):
        for read, write in itertools.product(_uses(state, writes=False), _uses(state, writes=True)):
            if not (read.is_misjudged or write.is_misjudged) or not _is_unordered_overwrite(state, write, read):
                continue
            reader = state.entry_node(read.node).map if isinstance(read.node, nodes.MapExit) else read.node
            earlier, later = write.node.debuginfo, reader.debuginfo
            if earlier and later and earlier.filename == later.filename and 0 < earlier.start_line < later.start_line:
                raise InputError(
                    f"DaCe's simplification lets line {later.start_line} read {read.access.data} before the "
                    f"write in line {earlier.start_line}. Pass the program itself, or the graph from "
                    "to_sdfg(simplify=False)."
                )


def unordered_writes(sdfg: dace.SDFG, is_parsed: bool = True) -> Iterator[str]:
    """The arrays with two writes of which nothing tells the first, since simplification took them for disjoint."""
    for state in (state for nested in sdfg.all_sdfgs_recursive() for state in nested.states()):
        for one, other in itertools.permutations(_uses(state, writes=True), 2):
            if one.access.data != other.access.data or not _may_meet(one, other):
                continue
            # A copy is made at its target, which is no sign of an order if another step writes there too.
            is_beside = other.node is one.access
            is_suspect = one.is_misjudged or (is_parsed and _collide(one, other))
            if is_suspect and (is_beside or not _are_ordered(state, one, other)):
                yield one.access.data


def _collide(one: _Use, other: _Use) -> bool:
    if None in (one.outline, other.outline) or (one.wcr and one.wcr == other.wcr):
        return False
    return subsets.intersects(one.outline, other.outline) is not False


def _are_ordered(state: dace.SDFGState, one: _Use, other: _Use) -> bool:
    return bool(nx.has_path(state.nx, one.node, other.node) or nx.has_path(state.nx, other.node, one.node))


def _may_meet(one: _Use, other: _Use) -> bool:
    if one.part is None or other.part is None:
        return True
    return subsets.intersects(_without_gaps(one.part), _without_gaps(other.part)) is not False


def _without_gaps(part: subsets.Range) -> subsets.Range:
    """DaCe compares no ranges that have steps. An order that is not needed could then shut out one that is."""
    spans = ((first, last, 1 if sympy.sympify(step).is_positive else step) for first, last, step in part.ndrange())
    return subsets.Range(list(spans))


def _separate_copies(state: dace.SDFGState) -> None:
    """Gives a copy within one array a target of its own if others write there too, so that it can be ordered."""
    for edge in state.edges():
        if views.is_copy(state, edge) and edge.src.data == edge.dst.data and not state.entry_node(edge.dst):
            writers = [other for other in state.in_edges(edge.dst) if not other.data.is_empty()]
            if len(writers) > 1 and not isinstance(edge.dst.desc(state.sdfg), data.View):
                own = state.add_access(edge.dst.data)
                state.add_nedge(edge.src, own, edge.data)
                state.add_nedge(own, edge.dst, Memlet())
                state.remove_edge_and_connectors(edge)  # DaCe may have left that of a view


def _add_order(state: dace.SDFGState) -> bool:
    _separate_copies(state)
    reads, writes = list(_uses(state, writes=False)), list(_uses(state, writes=True))
    is_changed = False
    for read, write in itertools.product(reads, writes):
        if _is_unordered_overwrite(state, write, read):
            state.add_nedge(read.node, write.node, Memlet())
            is_changed = True
    return is_changed


def _is_unordered_overwrite(state: dace.SDFGState, write: _Use, read: _Use) -> bool:
    """DaCe connects a read to the writes before it that it meets. So any other that it meets comes after it."""
    if write.access is read.access or write.access.data != read.access.data:
        return False
    return _may_meet(read, write) and not _are_ordered(state, read, write)


def _uses(state: dace.SDFGState, writes: bool) -> Iterator[_Use]:
    for access in state.scope_children()[None]:
        if not isinstance(access, nodes.AccessNode) or isinstance(access.desc(state.sdfg), data.Stream):
            continue
        array, shown = access, None
        while found := views.viewed(state, array):
            array, shown = found
        for edge in state.in_edges(access) if writes else state.out_edges(access):
            if edge.data.is_empty() or views.is_definition(state, edge):
                continue
            # A map starts at its entry and ends at its exit. A copy is made at its target.
            if writes:
                node = state.entry_node(edge.src) if isinstance(edge.src, nodes.ExitNode) else edge.src
                node = access if isinstance(node, nodes.AccessNode) else node
            else:
                node = flow.end_of(state, edge.dst)
            part = subset_on(edge, access.data, writes) if array is access else None
            if (spans := periodic_indices.misjudged_spans(state, edge)) and part is not None:
                ranges = list(part.ndrange())
                for dim, span in spans.items():
                    ranges[dim] = (*(span or (0, access.desc(state.sdfg).shape[dim] - 1)), 1)
                part = subsets.Range(ranges)
            yield _Use(array, node, part, bool(spans), shown or part, edge.data.wcr)
