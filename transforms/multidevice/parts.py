"""Cuts an operator down to one rank's part, and puts parts into a multi-device map.

:class:`transforms.GPUMultiTransformMap` and :class:`transforms.Shard` both write their maps with this.
"""

import copy
from collections.abc import Sequence

import dace
from dace import Memlet
from dace.sdfg import nodes

from libnodes import dataflow, expression
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Axis, Operands, output_axes
from libnodes.nodes.compute import Compute
from libnodes.operator import Cuts, Operator
from libnodes.postponed import replace_node
from transforms.dace_faults.schedules import keep_schedule
from transforms.multidevice.schedule import is_resident, make_resident


def share(count: Size, rank: Size, ranks: Size) -> tuple[Size, Size]:
    """Where the share of ``rank`` in ``count`` starts and stops. Shares differ by at most one."""
    return sizes.floor_div(count * rank, ranks), sizes.floor_div(count * (rank + 1), ranks)


def probe(state: dace.SDFGState, node: Operator, axis: Axis, start: Size, stop: Size) -> Cuts | None:
    """What the part ``start <= axis < stop`` of ``node`` would need of its operands. None if there is no such part."""
    if not axis.reduces:
        return copy.deepcopy(node).cut(node.operands(state), axis, start, stop)
    found: Cuts = {}
    for core, operands in _reductions(state, node, axis).values():
        if (cuts := core.cut(operands, axis, start, stop)) is None:
            return None
        found |= cuts
    return found or None


def cut(state: dace.SDFGState, node: Operator, axis: Axis, start: Size, stop: Size) -> Operator | None:
    """Replaces ``node`` by its part ``start <= axis < stop``, if it has one, and gives that.

    If ``axis`` reduces, ``node`` must come from :func:`peel_epilogue`, and the part gives a partial result.
    """
    if (found := node.restrict(state, axis, start, stop)) is None:
        return None
    part, ranges = found
    for connector, edge in node.edges(state).items():
        edge.data.subset, edge.data.volume = ranges[connector], ranges[connector].num_elements()
    return replace_node(state, node, part)


def _reductions(state: dace.SDFGState, node: Operator, axis: Axis) -> dict[Expr, tuple[Operator, Operands]]:
    """The reductions over ``axis`` if they can be peeled, each with a node that computes just it, and its operands."""
    operands = node.operands(state)
    if (formula := node.define(operands)).op == "opaque":  # what would be left of it cannot be computed
        return {}
    reductions = [part for part in expression.walk(formula) if part.op == "reduce"]
    inner = {part for total in reductions for part in expression.walk(total.args[0]) if part.op == "reduce"}
    totals = [total for total in reductions if str(axis.symbol) in total.value[1]]
    # Several are peeled only if they are alike, and if none needs another reduction, which each would then repeat.
    kinds = {(op, extents[axes.index(str(axis.symbol))]) for op, axes, extents in (total.value for total in totals)}
    if inner.intersection(totals) or len(kinds) > 1 or (len(totals) > 1 and inner):
        return {}
    found: dict[Expr, tuple[Operator, Operands]] = {}
    for total in totals:
        used = {RESULT} | {load.value for load in expression.loads(total)}
        core = (len(totals) == 1 and node.without_epilogue()) or Compute(total, node.origin)
        found[total] = core, {connector: operand for connector, operand in operands.items() if connector in used}
    return found


def peel_epilogue(state: dace.SDFGState, node: Operator, axis: Axis) -> tuple[list[Operator], Operator]:
    """Replaces ``node`` by its bare reductions over ``axis`` and a node for the rest, such as a bias, and gives those.

    Otherwise each rank would add the bias, and apply the activation to a partial sum.
    """

    def add_reader(reader: Operator, connectors: Sequence[str]) -> None:
        reader.in_connectors = dict.fromkeys(connectors)
        state.add_node(reader)
        for edge in state.in_edges(node):
            if edge.dst_conn in (*connectors, None):
                state.add_edge(edge.src, edge.src_conn, reader, edge.dst_conn, copy.deepcopy(edge.data))

    reductions, result = _reductions(state, node, axis), node.edges(state)[RESULT].data.data
    totals, loads = dict[str, nodes.AccessNode](), dict[Expr, Expr]()
    for total, (core, operands) in reductions.items():
        shape, dtype, connector = operands[RESULT].shape, dtypes.widened(total.dtype), f"_total{len(totals) or ''}"
        order = sizes.memory_order(operands[RESULT].strides)
        totals[connector] = dataflow.add_array(state, f"{result}_total", shape, dtype, order)
        if is_resident(state.sdfg.arrays[result]):
            make_resident(totals[connector].desc(state.sdfg))
        loads[total] = expression.cast(expression.load(connector, output_axes(len(shape)), dtype), total.dtype)
        add_reader(core, [connector for connector in operands if connector != RESULT])
        dataflow.connect(state, core, RESULT, totals[connector])
    epilogue = Compute(expression.replaced(node.formula(state), loads), node.origin)
    add_reader(epilogue, [load.value for load in expression.loads(epilogue.body)])
    dace.sdfg.utils.change_edge_src(state, node, epilogue)
    state.remove_node(node)
    for connector, access in totals.items():
        dataflow.connect(state, epilogue, connector, access)
    return [core for core, _ in reductions.values()], epilogue


def add_partial(state: dace.SDFGState, core: Operator, name: str) -> nodes.AccessNode:
    """Has ``core`` write a new array, for one rank's partial result, in place of its total."""
    operands = core.operands(state)
    total, types = operands[RESULT], {operand.dtype for c, operand in operands.items() if c != RESULT}
    # Vendors want one type for all operands.
    is_narrower = len(types) == 1 and dtypes.widened(min(types)) == total.dtype and core.has_library_kernel
    dtype = min(types) if is_narrower else total.dtype
    partial = dataflow.add_array(state, name, total.shape, dtype, sizes.memory_order(total.strides))
    dataflow.connect(state, core, RESULT, partial)
    return partial


def enclose(state: dace.SDFGState, members: Sequence[nodes.Node], outer: nodes.Map) -> nodes.MapEntry:
    """Puts the map ``outer`` around ``members``."""
    entry, exit_node, inside = nodes.MapEntry(outer), nodes.MapExit(outer), set(members)
    state.add_nodes_from([entry, exit_node])
    for node in members:
        for edge in state.all_edges(node):
            if not inside.issuperset((edge.src, edge.dst)):
                state.remove_edge(edge)
                path = [edge.src, entry if edge.dst is node else exit_node, edge.dst]
                dataflow.add_path(state, path, edge.src_conn, edge.dst_conn, edge.data)
        if state.in_degree(node) == 0:
            state.add_nedge(entry, node, Memlet())
        if state.out_degree(node) == 0:
            state.add_nedge(node, exit_node, Memlet())
    for node in (entry, *state.scope_children()[entry]):
        if isinstance(node, nodes.MapEntry):
            keep_schedule(node)
    return entry
