"""Adds the backward pass to an SDFG of library nodes. Each node says what its own gradient is."""

import functools
import operator
from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dace
import networkx as nx
from dace.sdfg import nodes
from dace.sdfg.state import ControlFlowBlock, ControlFlowRegion, LoopRegion

from libnodes import Reshape, expression
from libnodes.dataflow import Appender, Part, operand
from libnodes.errors import NoGradientError
from libnodes.expression import Expr, cast
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operand, axes_in, output_axes, places
from libnodes.nodes.staged import Stages
from libnodes.operator import Operator, extents_of
from transforms.flow import loops_around
from transforms.training.loops import Counting, record
from transforms.training.program import blocks_of, reads_of, remove_unused, result_of, steps_of


def differentiate(
    sdfg: dace.SDFG, loss: str, weights: Sequence[str], dtype: str, seed: Expr, fused_dtype: str | None = None
) -> dict[str, str]:
    """Gives the new argument that holds the gradient of each of ``weights``, as a vector of type ``dtype``.

    ``seed`` is the gradient of ``loss``, which has one element. Weights that the loss does not depend on are left out.
    ``fused_dtype`` is :attr:`Backward.fused_dtype`.
    Raises NoGradientError if there is no way back from the loss to one that it does depend on.
    """
    reverse = _Reverse(sdfg, weights)
    reverse.fused_dtype = fused_dtype
    reverse.shares[loss].append(cast(seed, dtypes.widened(operand(sdfg, loss).dtype)))
    reverse.block(sdfg)
    found = {}
    for name in weights:
        if (gradient := reverse.take(name)) is None:
            reverse.refuse_if_used(name, loss)
            continue
        vector = reverse.out.array(f"{name}_gradient", [sizes.product(gradient.shape)], dtype, transient=False)
        reverse.origin = name
        reverse.assign(vector.connector, cast(Reshape().define({"_x": gradient, RESULT: vector}), dtype))
        found[name] = vector.connector
    remove_unused(sdfg)
    sdfg.reset_cfg_list()
    return found


def _shifted(body: Expr, offsets: Mapping[int, Size]) -> Expr:
    axes = output_axes(max(offsets, default=-1) + 1)
    return expression.rewrite(body, {str(axes[dim]): axes[dim] + offset for dim, offset in offsets.items()})


class _Reverse(Stages):
    """An array's gradient is a list of formulas until it is needed. Only across a loop is it a sum in memory."""

    def __init__(self, sdfg: dace.SDFG, weights: Sequence[str]) -> None:
        super().__init__(Appender(blocks_of(sdfg)[-1]), "", "t_backward")
        self.sdfg = sdfg
        self.shares: dict[str, list[Expr]] = defaultdict(list)
        self._sums: dict[str, Operand] = {}
        self._computed: ChainMap[tuple, Operand] = ChainMap()
        self._tapes: dict[str, Expr] = {}
        self._steps = {state: list(steps_of(state)) for state in sdfg.states()}
        self._writers: dict[str, list[dace.SDFGState]] = defaultdict(list)
        self._users: dict[str, set[dace.SDFGState]] = defaultdict(set)
        self._flow = nx.DiGraph()
        self._flow.add_nodes_from(weights)
        for node, state in steps_of(sdfg):
            self._writers[result := result_of(node, state)].append(state)
            self._flow.add_edges_from(((name, result) for name in reads_of(node, state)), node=node)
            for name in (result, *reads_of(node, state)):
                self._users[name].add(state)
        floats = self._flow.subgraph(name for name in self._flow if operand(sdfg, name).dtype in dtypes.FLOATS)
        self._active = {name for layer in nx.bfs_layers(floats, list(weights)) for name in layer}
        self._loops = {r: Counting.of(r) for r in sdfg.all_control_flow_regions() if isinstance(r, LoopRegion)}
        #: The arrays whose writers passed no gradient on to some operand.
        self._dead_ends: set[str] = set()
        self._edges: dict[str, Any] = {}

    def block(self, block: ControlFlowBlock) -> None:
        if isinstance(block, dace.SDFGState):
            for node, state in reversed(self._steps[block]):
                self._node(node, state)
        elif block is self.sdfg:
            self._in_reverse(block)
        elif found := [node for node, state in steps_of(block) if result_of(node, state) in self._active]:
            if (counting := self._loops.get(block)) is None:
                raise NoGradientError(found[-1].origin, " through a branch, or a loop whose course depends on data")
            self._loop(block, counting)

    def _in_reverse(self, region: ControlFlowRegion) -> None:
        for block in reversed(blocks_of(region)):
            self.block(block)

    def _loop(self, loop: LoopRegion, counting: Counting) -> None:
        inside = set(loop.states())
        used = [name for name, users in self._users.items() if name in self._active and users & inside]
        crossing = [name for name in used if self._users[name] - inside or not self.sdfg.arrays[name].transient]
        own = [name for name in crossing if name not in self._sums]
        for name in own:
            x = operand(self.sdfg, name)
            total = self._sums[name] = self.out.array(f"{name}_sum", x.shape, dtypes.widened(x.dtype))
            self.origin = name
            self.assign(total.connector, self._total(name, expression.literal(0, x.dtype)))
        counter = str(counting.counter)
        self.out.next_state({counter: counting.count})
        self._computed = self._computed.new_child()
        back = LoopRegion(f"{loop.label}_back", f"{counter} > 0", sdfg=self.sdfg)
        self.out.next_state(after=back)
        with self.out.at(self.out.start(back)):
            self.out.next_state({counter: f"{counter} - 1"})
            self._in_reverse(loop)
        self._computed = self._computed.parents
        for name in own:
            self.shares[name].append(self.whole(self._sums.pop(name)))

    def _total(self, name: str, otherwise: Any) -> Any:
        return functools.reduce(operator.add, self.shares.pop(name)) if self.shares.get(name) else otherwise

    def take(self, name: str, part: Part | None = None) -> Operand | None:
        """The gradient of what was last written to ``part`` of an array. None if nothing depends on that."""
        x, total = operand(self.sdfg, name), self._sums.get(name)
        if (body := self._total(name, total and self.whole(total))) is None:
            return None
        part = part or {}
        shape = [part[dim][1] - part[dim][0] if dim in part else n for dim, n in enumerate(x.shape)]
        body = _shifted(body, {dim: start for dim, (start, _) in part.items()})
        if total is None:
            same = operand(self.sdfg, body.value) if body.op == "load" else None
            if same and body is self.whole(same) and same.dtype == x.dtype and sizes.same_shape(same.shape, shape):
                return same
            return self.compute(shape, lambda *at: body, x.dtype)
        copy = self.out.array(f"{name}_gradient", shape, x.dtype)
        self.assign(copy.connector, body)
        if len(self._writers[name]) > 1:  # the value before this write has a gradient of its own
            self.assign(total.connector, expression.literal(0, total.dtype), part)
        return copy

    def _node(self, node: Any, state: dace.SDFGState) -> None:
        self._edges = edges = Operator.edges(node, state)
        self.origin, (last,) = getattr(node, "origin", node.label), node.out_connectors
        result = edges[last].data.data
        self.wanted = [c for c, edge in edges.items() if c != last and edge.data.data in self._active]
        if result not in self._active or (dy := self.take(result, self._part(last))) is None or not self.wanted:
            return
        if not hasattr(node, "gradient"):
            raise NoGradientError(self.origin)
        found = node.gradient(Operator.operands(node, state), dy, self)
        if found.keys() != set(self.wanted):
            self._dead_ends.add(result)
        for connector, share in found.items():
            name, part = edges[connector].data.data, self._part(connector)
            share = cast(self._resolved(share), dtypes.widened(operand(self.sdfg, name).dtype))
            axes = output_axes(len(self.sdfg.arrays[name].shape))
            inside = expression.all_of(expression.within(axes[dim], *ends) for dim, ends in part.items())
            share = expression.select(inside, _shifted(share, {dim: -start for dim, (start, _) in part.items()}), 0)
            if name in self._sums:
                self._add_in_place(self._sums[name], share, {} if part else self._rows_read(node, state, connector))
            else:
                self.shares[name].append(share)

    def _part(self, connector: str) -> Part:
        memlet = self._edges[connector].data
        ranges = zip(memlet.subset.ranges, extents_of(memlet.subset), self.sdfg.arrays[memlet.data].shape, strict=True)
        if any(step != 1 for _, _, step in memlet.subset.ranges):
            raise NoGradientError(self.origin, " through a strided memlet")
        return {
            dim: (sizes.plain(first), sizes.plain(first) + extent)
            for dim, ((first, _, _), extent, whole) in enumerate(ranges)
            if not sizes.same(extent, sizes.plain(whole))
        }

    def _rows_read(self, node: Any, state: dace.SDFGState, connector: str) -> dict[int, Size]:
        """The dimensions in which a loop's counter picks one index. Sweeping them all would take quadratic time."""
        counters = {str(counting.counter) for loop in loops_around(state) if (counting := self._loops[loop])}
        indices = node.space(state).indices.get(connector, ()) if isinstance(node, Operator) else ()
        shape = operand(self.sdfg, self._edges[connector].data.data).shape
        return {
            dim: sizes.maximum(sizes.minimum(at, shape[dim] - 1), 0)
            for dim, at in enumerate(indices)
            if at is not None and not axes_in(at) and sizes.names(at) & counters
        }

    def _add_in_place(self, total: Operand, share: Expr, rows: Mapping[int, Size]) -> None:
        body = _shifted(total[tuple(output_axes(len(total.shape)))] + share, rows)
        self.assign(total.connector, body, {dim: (at, at + 1) for dim, at in rows.items()})

    def _resolved(self, body: Expr) -> Expr:
        """``body`` with the values of the forward pass in place of loads from the node's connectors."""

        def value(load: Expr) -> Expr:
            if load.value not in self._edges:
                return load
            name = self._edges[load.value].data.data
            if self._part(load.value) or len(self._writers[name]) > 1:
                raise NoGradientError(self.origin, ", because what it reads is overwritten")
            if not (loops := [self._loops[loop] for state in self._writers[name] for loop in loops_around(state)]):
                return expression.load(name, load.args, load.dtype)
            if name not in self._tapes:
                self._tapes[name] = record(self._writers[name][0], name, [loop for loop in loops if loop])
            tape = self._tapes[name]
            return expression.load(tape.value, [*tape.args[: len(loops)], *load.args], load.dtype)

        return expression.rewrite(body, on_load=value)

    def compute(self, shape: Sequence[Size], element: Callable[..., Expr], dtype: str | None = None) -> Operand:
        body = self._resolved(element(*places(tuple(shape))))
        if (key := (body, tuple(shape), dtype or body.dtype)) not in self._computed:
            self._computed[key] = super().compute(shape, lambda *_: body, dtype)
        return self._computed[key]

    def add(self, node: nodes.LibraryNode, inputs: Mapping[str, Operand], shape: Sequence[Size], dtype: str) -> Operand:
        def stored(x: Operand) -> Operand:
            load = self._resolved(self.whole(x))
            is_whole = len(load.args) == len(x.shape)
            return operand(self.sdfg, load.value) if is_whole else self.compute(x.shape, lambda *_: load, x.dtype)

        return super().add(node, {connector: stored(x) for connector, x in inputs.items()}, shape, dtype)

    def refuse_if_used(self, weight: str, loss: str) -> None:
        """Names the node that stops the gradient, if ``loss`` depends on ``weight`` at all."""
        if loss in self._flow and nx.has_path(self._flow, weight, loss):
            edges = list(nx.utils.pairwise(nx.shortest_path(self._flow, weight, loss)))
            stops = [edge for edge in edges if edge[1] in self._dead_ends or edge[1] not in self._active]
            raise NoGradientError(self._flow.edges[(stops or edges)[0]]["node"].origin)
