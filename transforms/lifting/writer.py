"""Writes statements into a graph, as :class:`Compute` nodes whose memlets are the boxes that they touch."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import dace
from dace import Memlet, data, subsets

from libnodes import Compute, dataflow, expression
from libnodes.codegen.nests import certain_loads
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, axes_in, reduction_axes
from transforms import flow
from transforms.lifting.statement import Arrays, Spans, Statement, is_inside, leaves, linear, reduced_axes, with_axes


class Writer:
    def __init__(self, sdfg: dace.SDFG, arrays: Arrays) -> None:
        self._sdfg, self._arrays = sdfg, arrays
        #: The name in the graph of an array of the statements.
        self.name = functools.cache(self._declared)

    def _declared(self, name: str) -> str:
        if name not in self._arrays.new:
            return name
        made, like = self._arrays.new[name], f"new_{name.partition(':')[0].lstrip('_')}"
        if made.shape == (1,):
            return str(self._sdfg.add_scalar(like, dtypes.to_dace(made.dtype), transient=True, find_new_name=True)[0])
        return dataflow.declare(self._sdfg, like, [sizes.natural(extent) for extent in made.shape], made.dtype)

    def replace(self, block: Any, statements: Sequence[Statement], outer: Spans) -> None:
        """Puts a line of states, one for each statement, in the place of ``block``."""
        state = dace.SDFGState(block.label)
        flow.put_in_place_of(block, state)
        for statement in statements:
            if not any(sizes.is_static(extent) and extent <= 0 for extent in statement.extents):
                self.write(state := flow.state_after(state) if state.nodes() else state, statement, outer)

    def write(self, state: dace.SDFGState, statement: Statement, outer: Spans) -> None:
        old = reduced_axes(statement.body)
        statement = replace(
            statement, body=with_axes(statement.body, dict(zip(old, reduction_axes(len(old)), strict=True)))
        )
        certain, spans = certain_loads(statement.body), {**outer, **statement.spans}
        inputs: dict[tuple[str, tuple], str] = {}
        done: dict[Expr, Expr] = {}
        for part in statement.parts:
            args = tuple(done[arg] for arg in part.args)
            if part.op != "load":
                done[part] = Expr(part.op, args, part.dtype, part.value)
                continue
            shape = self._arrays[part.value].shape
            inside = [True] * len(shape) if part in certain else is_inside(part, shape, spans)
            inside = [fits and not out for fits, out in zip(inside, leaves(part, shape, statement.spans), strict=True)]
            boxes = [_box(i, statement) if fits else None for i, fits in zip(part.args, inside, strict=True)]
            ranges = tuple(box[0] if box else (0, n - 1, 1) for box, n in zip(boxes, shape, strict=True))
            connector = inputs.setdefault((part.value, ranges), f"_x{len(inputs)}")
            done[part] = expression.load(
                connector, (b[1] if b else i for b, i in zip(boxes, args, strict=True)), part.dtype
            )

        node = Compute(done[statement.body], statement.array.partition(":")[0])
        state.add_node(node)
        sources = {name: state.add_read(self.name(name)) for name in dict.fromkeys(name for name, _ in inputs)}
        for (name, ranges), connector in inputs.items():
            dataflow.connect(state, node, connector, self._end(sources[name], ranges))
        written = [box[0] for index in statement.target.args if (box := _box(index, statement))]
        dataflow.connect(state, node, RESULT, self._end(state.add_write(self.name(statement.array)), written))

    def _end(self, access: dace.nodes.AccessNode, ranges: Sequence[tuple]) -> dataflow.End:
        return dataflow.End(access, None, Memlet(data=access.data, subset=subsets.Range(ranges)))


def _box(index: Expr, statement: Statement) -> tuple[tuple[Size, Size, int], Size] | None:
    """The range that ``index`` runs through evenly, if there is one, and the index within that."""
    if index.op != "index" or len(moving := axes_in(index.value)) > 1:
        return None
    if not moving:
        return (index.value, index.value, 1), 0
    found, span = linear(index.value, axis := min(moving)), statement.spans[axis]
    if found is None or span is None or axes_in(span[1]) or not sizes.is_static(found[1]):
        return None
    (first, step), last = found, found[0] + found[1] * span[1]
    return (
        ((first, last, step), sizes.symbol(axis)) if step > 0 else ((last, first, -step), span[1] - sizes.symbol(axis))
    )


def drop_unused(sdfg: dace.SDFG) -> None:
    """Removes empty states, and the temporaries that nothing uses any more."""
    for state in list(sdfg.states()):
        graph = state.parent_graph
        after, before = graph.out_edges(state), graph.in_edges(state)
        if state.nodes() or state.instrument.name != "No_Instrumentation":
            continue
        if len(after) == 1 and _is_bare(after[0].data) and after[0].dst is not state:
            flow.remove(state)
        elif not after and len(before) == 1 and _is_bare(before[0].data) and graph.out_degree(before[0].src) == 1:
            graph.remove_node(state)
    used = {node.data for state in sdfg.states() for node in state.data_nodes()} | flow.read_by_control_flow(sdfg)
    used |= {edge.data.data for state in sdfg.states() for edge in state.edges()}
    used |= {name for desc in sdfg.arrays.values() for name in map(str, desc.free_symbols)}
    for name, desc in list(sdfg.arrays.items()):
        if name not in used and desc.transient and type(desc) in (data.Array, data.Scalar, data.ArrayView):
            sdfg.remove_data(name, validate=False)
    sdfg.reset_cfg_list()


def _is_bare(edge: dace.InterstateEdge) -> bool:
    return bool(edge.is_unconditional() and not edge.assignments)
