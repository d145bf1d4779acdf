"""Splits one axis of an operator's iteration space over the ranks. The parts are nodes of the same kind."""

import copy

import dace
from dace import Memlet, subsets
from dace.sdfg import nodes

from libnodes import dataflow, expression
from libnodes.collectives.synchronize import PEER
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.space import RESULT, Axis, Operands, output_axes
from libnodes.nodes.compute import Compute
from libnodes.operator import Operator, is_constant
from transforms.multidevice import conflicts, local_copies, steps
from transforms.multidevice.tiles import Tiling

#: DaCe's own min and max drop a NaN, and so do MPI's and NCCL's.
_RESOLUTIONS = {
    "add": "lambda a, b: a + b",
    "mul": "lambda a, b: a * b",
    "max": "lambda a, b: a if a > b or a != a else b",
    "min": "lambda a, b: a if a < b or a != a else b",
}


def obstacle(state: dace.SDFGState, node: Operator, tiling: Tiling) -> str | None:
    """Why ``node`` cannot be tiled, or None if it can."""
    if is_constant(state.sdfg.arrays[node.edges(state)[RESULT].data.data]):
        return "its result is a constant, which is computed once"
    if (axis := _axis(state, node, tiling)) is None:
        return tiling.why_none(len(node.space(state).axes))
    if not _can_split(state, node, axis, tiling):
        return f"it cannot be split on its axis {axis.symbol} of extent {axis.extent}. Choose another with dim_idx"
    return None


def _axis(state: dace.SDFGState, node: Operator, tiling: Tiling) -> Axis | None:
    axes = node.space(state).axes
    if tiling.dim is None:
        return next((a for a in axes if a.extent != 1 and not a.reduces and _can_split(state, node, a, tiling)), None)
    dim = tiling.choose([True] * len(axes))
    return None if dim is None else axes[dim]


def _can_split(state: dace.SDFGState, node: Operator, axis: Axis, tiling: Tiling) -> bool:
    share = tiling.share(axis.extent, PEER)
    if not axis.reduces:
        return node.restrict(state, axis, *share) is not None
    if (found := reduction(state, node, axis)) is None:
        return False
    _, core, operands = found
    return core.cut(operands, axis, *share) is not None


def reduction(state: dace.SDFGState, node: Operator, axis: Axis) -> tuple[Expr, Operator, Operands] | None:
    """The one reduction over ``axis`` in the formula of ``node``, a node that computes just that, and its operands."""
    operands = node.operands(state)
    reductions = [part for part in expression.walk(node.define(operands)) if part.op == "reduce"]
    over_axis = [part for part in reductions if str(axis.symbol) in part.value[1]]
    if len(over_axis) != 1 or any(over_axis[0] in expression.walk(other.args[0]) for other in reductions):
        return None
    used = {RESULT} | {load.value for load in expression.loads(over_axis[0])}
    core = node.without_epilogue() or Compute(over_axis[0], node.origin)
    return over_axis[0], core, {connector: operand for connector, operand in operands.items() if connector in used}


def tile(state: dace.SDFGState, node: Operator, tiling: Tiling) -> nodes.MapEntry:
    """Tiles ``node``, and gives the entry of the multi-device map around its part."""
    axis = _axis(state, node, tiling)
    assert axis is not None
    if axis.reduces:
        node, _ = peel_epilogue(state, node, axis)
    outer, rank = tiling.new_map(state, node.label, str(axis.symbol))
    restricted = node.restrict(state, axis, *tiling.share(axis.extent, rank))
    assert restricted is not None
    part, ranges = restricted
    state.add_node(part)
    dace.sdfg.utils.change_edge_dest(state, node, part)
    dace.sdfg.utils.change_edge_src(state, node, part)
    state.remove_node(node)

    entry = local_copies.wrap(state, part, part, outer)
    for connector, edge in part.edges(state).items():
        edge.data.subset = ranges[connector]
        edge.data.volume = ranges[connector].num_elements()
        box = [(sizes.plain(first), sizes.plain(last)) for first, last, _ in ranges[connector]]
        if axis.reduces and connector == RESULT:
            _accumulate(state, part, entry, axis.reduces, tiling)
        else:
            is_dense = all(step == 1 for _, _, step in ranges[connector])
            tiling.place(state, edge, connector == RESULT, box if is_dense else None)
    return entry


def peel_epilogue(state: dace.SDFGState, node: Operator, axis: Axis) -> tuple[Operator, Operator]:
    """Replaces ``node`` by its bare reduction and a node for the rest, such as a bias, and gives the two.

    Otherwise each rank would add the bias, and apply the activation to a partial sum.
    """
    found = reduction(state, node, axis)
    assert found is not None
    folded, core, operands = found
    shape, edges = operands[RESULT].shape, node.edges(state)
    order = sizes.memory_order(operands[RESULT].strides)
    total = dataflow.add_array(state, f"{edges[RESULT].data.data}_total", shape, dtypes.widened(folded.dtype), order)
    loaded = expression.load("_total", output_axes(len(shape)), dtypes.widened(folded.dtype))
    epilogue = Compute(_replaced(node.formula(state), folded, expression.cast(loaded, folded.dtype)), node.origin)

    core.in_connectors = {}
    for target, used in ((core, operands), (epilogue, {load.value for load in expression.loads(epilogue.body)})):
        state.add_node(target)
        for edge in state.in_edges(node):
            if edge.dst_conn in used:
                target.add_in_connector(edge.dst_conn)
            if edge.dst_conn in used or edge.dst_conn is None:
                state.add_edge(edge.src, edge.src_conn, target, edge.dst_conn, copy.deepcopy(edge.data))
    dace.sdfg.utils.change_edge_src(state, node, epilogue)
    state.remove_node(node)
    dataflow.connect(state, core, RESULT, total)
    dataflow.connect(state, epilogue, "_total", total)
    return core, epilogue


def partial_type(node: Operator, operands: Operands) -> str:
    """The type for a rank's part of the total in ``operands``. Vendors want one type for all operands."""
    total, types = operands[RESULT].dtype, {operand.dtype for c, operand in operands.items() if c != RESULT}
    is_narrower = len(types) == 1 and dtypes.widened(min(types)) == total
    return min(types) if is_narrower and len(node.implementations) > 1 else total


def _replaced(root: Expr, old: Expr, new: Expr) -> Expr:
    done = {old: new}
    for part in expression.walk(root):
        done.setdefault(part, Expr(part.op, tuple(done[arg] for arg in part.args), part.dtype, part.value))
    return done[root]


def _accumulate(state: dace.SDFGState, part: Operator, entry: nodes.MapEntry, op: str, tiling: Tiling) -> None:
    """Gives ``part`` a result of its own, which is folded into the total with a conflict resolution."""
    sdfg, edge, exit_node = state.sdfg, part.edges(state)[RESULT], state.exit_node(entry)
    total = edge.data.data
    desc, dtype = sdfg.arrays[total], dtypes.from_dace(sdfg.arrays[total].dtype)
    local = local_copies.add_local_array(sdfg, total, desc.shape, tiling.transient_prefix)
    sdfg.arrays[local].dtype = dtypes.to_dace(partial_type(part, part.operands(state)))
    partial = state.add_access(local)
    dataflow.connect(state, part, RESULT, partial)

    ranges, at = steps.every_index(desc.shape)
    inner_entry, inner_exit = state.add_map("accumulate", ranges)
    tasklet = state.add_tasklet("accumulate", {"_x": None}, {"_y": None}, f"_y = {conflicts.cast(desc.dtype, '_x')}")
    element, wcr = subsets.Range.from_indices(at), _RESOLUTIONS[op]
    for scope in (inner_entry, inner_exit):
        scope.add_scope_connectors("x")
    state.add_edge(partial, None, inner_entry, "IN_x", Memlet.from_array(local, sdfg.arrays[local]))
    state.add_edge(inner_entry, "OUT_x", tasklet, "_x", Memlet(data=local, subset=element))
    state.add_edge(tasklet, "_y", inner_exit, "IN_x", Memlet(data=total, subset=copy.deepcopy(element), wcr=wcr))
    state.add_edge(inner_exit, "OUT_x", exit_node, edge.dst_conn, Memlet.from_array(total, desc, wcr))
    for outer in state.out_edges(exit_node):
        outer.data.wcr = wcr

    start, cleared = Compute(expression.identity(op, dtype), part.origin), state.add_access(total)
    state.add_node(start)
    dataflow.connect(state, start, RESULT, cleared)
    state.add_nedge(cleared, entry, Memlet())
