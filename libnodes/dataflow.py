"""The one way to put library nodes into a graph. Import, training, passes and expansions all build with it."""

import contextlib
import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import dace
from dace.sdfg import nodes
from dace.sdfg.state import ControlFlowBlock, ControlFlowRegion

from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operand
from libnodes.operator import Operator, is_constant, set_constant

#: The (start, stop) of some dimensions of an array.
Part = Mapping[int, tuple[Size, Size]]


class End(NamedTuple):
    """The far end of a node's edge, and what moves along it."""

    node: nodes.Node
    connector: str | None
    memlet: dace.Memlet


def declare(
    sdfg: dace.SDFG,
    name: str,
    shape: Sequence[Size],
    dtype: str,
    order: Sequence[int] | None = None,
    transient: bool = True,
) -> str:
    """A new gapless array, named after ``name``, with its dimensions laid out in ``order`` (default: row-major)."""
    name = name.replace("__return", "returned")  # DaCe would take it for a result of the program
    unique, number = name, len(sdfg.arrays)
    while unique in sdfg.arrays or unique in sdfg.symbols:
        unique, number = f"{name}_{number}", number + 1
    layout = {"strides": sizes.dense_strides(shape, order), "total_size": sizes.product(shape)}
    return sdfg.add_datadesc(unique, dace.data.Array(dtypes.to_dace(dtype), shape, transient, **layout))


def add_array(state: dace.SDFGState, *args: Any, **kwargs: Any) -> nodes.AccessNode:
    """An access to what :func:`declare` makes of these arguments."""
    return state.add_access(declare(state.sdfg, *args, **kwargs))


def operand(sdfg: dace.SDFG, name: str) -> Operand:
    """The whole array, under its own name."""
    desc = sdfg.arrays[name]
    return Operand(name, dtypes.from_dace(desc.dtype), tuple(map(sizes.plain, desc.shape)), tuple(desc.strides))


def restrict(memlet: dace.Memlet, part: Part) -> None:
    ranges = [(part[d][0], part[d][1] - 1, 1) if d in part else whole for d, whole in enumerate(memlet.subset.ranges)]
    memlet.subset = dace.subsets.Range(ranges)
    memlet.volume = memlet.subset.num_elements()


def connect(state: dace.SDFGState, node: nodes.LibraryNode, connector: str, end: nodes.AccessNode | End) -> None:
    """Puts ``end`` on ``connector``, in place of what was there. An access node stands for its whole array."""
    for old in list(state.edges_by_connector(node, connector)):
        state.remove_edge(old)
    other, port, memlet = end if isinstance(end, End) else (end, None, state.sdfg.make_array_memlet(end.data))
    if connector in node.out_connectors:
        state.add_edge(node, connector, other, port, copy.deepcopy(memlet))
    else:
        node.add_in_connector(connector)
        state.add_edge(other, port, node, connector, copy.deepcopy(memlet))


def add_operator(
    state: dace.SDFGState, node: Operator, inputs: Mapping[str, nodes.AccessNode], result: nodes.AccessNode
) -> nodes.AccessNode:
    """Adds ``node``, reading ``inputs`` by connector and writing ``result``, which it returns."""
    _add(state, node, inputs, result)
    infer_constant(state.sdfg, node, [access.data for access in inputs.values()], result.data)
    return result


def _add(state: dace.SDFGState, node: nodes.LibraryNode, inputs: Mapping[str, Any], result: Any) -> None:
    state.add_node(node)
    for connector, end in {**inputs, **dict.fromkeys(node.out_connectors, result)}.items():
        connect(state, node, connector, end)


def infer_constant(sdfg: dace.SDFG, node: Operator, inputs: Iterable[str], result: str) -> None:
    """Marks a transient ``result`` as a constant if it depends on constants alone."""
    desc = sdfg.arrays[result]
    if desc.transient and sizes.is_static(*desc.shape) and all(is_constant(sdfg.arrays[name]) for name in inputs):
        set_constant(desc, node.folds and not node.own_symbols())


def add_path(
    state: dace.SDFGState, path: Sequence[nodes.Node], first: str | None, last: str | None, memlet: dace.Memlet
) -> None:
    """Takes ``memlet`` as it is from the connector ``first`` to ``last``, through the scopes inside ``path``."""
    ends: list[str | None] = [first]
    for scope in path[1:-1]:
        name = None if memlet.is_empty() else scope.next_connector()
        if name is not None:
            scope.add_scope_connectors(name)
        ends += [name and f"IN_{name}", name and f"OUT_{name}"]
    for (source, target), start, end in zip(itertools.pairwise(path), ends[::2], [*ends[1::2], last], strict=True):
        state.add_edge(source, start, target, end, copy.deepcopy(memlet))


def interpose(state: dace.SDFGState, edge: Any, array: str, before: dace.Memlet, after: dace.Memlet) -> None:
    """Routes ``edge`` through ``array``, with one memlet ``before`` that and one ``after`` it."""
    state.remove_edge(edge)
    state.add_edge(edge.src, edge.src_conn, access := state.add_access(array), None, copy.deepcopy(before))
    state.add_edge(access, None, edge.dst, edge.dst_conn, copy.deepcopy(after))


class Appender:
    """Adds nodes after all that ``state`` holds, and knows arrays by name. New states follow ``state``."""

    def __init__(self, state: dace.SDFGState) -> None:
        self.sdfg = state.sdfg
        self._numbers = itertools.count(len(list(self.sdfg.all_control_flow_blocks())) - 1)
        self._enter(state)

    def _enter(self, state: dace.SDFGState) -> None:
        self.state = state
        #: Where the latest value of each array is.
        self.ends: dict[str, End] = {access.data: self._whole(access) for access in state.data_nodes()}

    def _whole(self, access: nodes.AccessNode) -> End:
        return End(access, None, self.sdfg.make_array_memlet(access.data))

    def label(self, kind: str) -> str:
        return f"{kind}_{next(self._numbers)}"

    def array(self, name: str, shape: Sequence[Size], dtype: str, transient: bool = True) -> Operand:
        return operand(self.sdfg, declare(self.sdfg, name, shape or [1], dtype, transient=transient))

    def end(self, name: str) -> End:
        if name not in self.ends:
            self.ends[name] = self._whole(self.state.add_access(name))
        return self.ends[name]

    def write(self, node: Any, inputs: Mapping[str, str], result: str, part: Part | None = None) -> None:
        """Adds ``node``, which reads the arrays ``inputs`` by connector and writes ``part`` of ``result``."""
        if result in self.ends:  # whatever uses the old value comes first
            self.next_state()
        sources = {connector: self.end(name) for connector, name in inputs.items()}
        self.ends.pop(result, None)
        _add(self.state, node, sources, self.end(result))
        if part:
            restrict(self.state.out_edges(node)[0].data, part)

    def next_state(self, assignments: Mapping[Any, Any] | None = None, after: ControlFlowBlock | None = None) -> None:
        """Goes on in a new state, once the block ``after`` has run and the ``assignments`` are made."""
        region, last = self.state.parent_graph, self.state
        if after is not None:
            region.add_node(after, ensure_unique_name=True)
            region.add_edge(last, after, dace.InterstateEdge())
            last = after
        self._enter(region.add_state(self.label("graph")))
        texts = {str(symbol): str(value) for symbol, value in (assignments or {}).items()}
        region.add_edge(last, self.state, dace.InterstateEdge(assignments=texts))

    def start(self, region: ControlFlowRegion) -> dace.SDFGState:
        return region.add_state(self.label("graph"), is_start_block=True)

    @contextlib.contextmanager
    def at(self, state: dace.SDFGState) -> Iterator[None]:
        """Writes into ``state`` for a while."""
        outer = self.state, self.ends
        self._enter(state)
        try:
            yield
        finally:
            self.state, self.ends = outer


class Replacement(Appender):
    """Adds nodes between the edges of ``node``. Its operands and its result go by the names of its connectors."""

    def __init__(self, state: dace.SDFGState, node: Operator) -> None:
        self.sdfg, self.state, self.node = state.sdfg, state, node
        self.ends = {
            connector: End(e.dst, e.dst_conn, e.data) if e.src is node else End(e.src, e.src_conn, e.data)
            for connector, e in node.edges(state).items()
        }

    def array(self, name: str, shape: Sequence[Size], dtype: str, transient: bool = True) -> Operand:
        made = super().array(name, shape, dtype, transient)
        self.sdfg.arrays[made.connector].storage = self.sdfg.arrays[self.ends[RESULT].memlet.data].storage
        return made

    def write(self, node: Any, inputs: Mapping[str, str], result: str, part: Part | None = None) -> None:
        node.schedule, node.instrument = self.node.schedule, self.node.instrument
        _add(self.state, node, {connector: self.end(name) for connector, name in inputs.items()}, self.end(result))
        self.order(node, node, inputs.values(), result)

    def order(self, first: nodes.Node, last: nodes.Node, inputs: Iterable[str], result: str) -> None:
        """Makes a step, from ``first`` to ``last``, wait for what the node waited for and stay in its scope."""
        before = [edge.src for edge in self.state.in_edges(self.node) if edge.data.is_empty()]
        if not self.state.in_degree(first) and (scope := self.state.entry_node(self.node)) not in (None, *before):
            before.append(scope)
        for source in before if set(inputs) <= set(self.node.in_connectors) else ():
            self.state.add_nedge(source, first, dace.Memlet())
        for edge in self.state.out_edges(self.node) if result == RESULT else ():
            if edge.data.is_empty():
                self.state.add_nedge(last, edge.dst, dace.Memlet())
