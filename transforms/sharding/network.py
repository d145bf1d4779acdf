"""A graph seen as a list of operators, and what happens to an operator's operands when one of its axes is split."""

import functools
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass

import dace
from dace.sdfg import nodes
from dace.sdfg.analysis.cfg import blockorder_topological_sort

from libnodes import Routine, expression
from libnodes.build import cache
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Axis, IterationSpace, Operand, is_axis
from libnodes.operator import Operator, is_constant
from transforms import flow
from transforms.flow import assigned_symbols
from transforms.multidevice import parts
from transforms.multidevice.schedule import is_resident
from transforms.sharding.plan import Split

_FIRST, _STOP = sizes.symbol("_first_block"), sizes.symbol("_stop_block")
#: What an open size, and the length of a loop, are taken to be.
TYPICAL_SIZE = 128


@dataclass(frozen=True)
class Cut:
    """A rank needs only part of dimension ``dim``. If ``aligned``, that is exactly its share of the blocks."""

    dim: int
    aligned: bool
    #: The indices that it needs beyond its share.
    halo: Size = 0


@dataclass(eq=False)
class Operation:
    node: Operator
    state: dace.SDFGState
    #: The array on each connector.
    arrays: dict[str, str]
    operands: Mapping[str, Operand]
    formula: Expr
    axes: tuple[Axis, ...]
    repeats: int

    @property
    def result(self) -> str:
        return self.arrays[RESULT]

    @property
    def inputs(self) -> dict[str, str]:
        return {connector: array for connector, array in self.arrays.items() if connector != RESULT}

    @functools.cached_property
    def signature(self) -> tuple:
        """Equal for operators that split alike, as the layers of a transformer do."""
        return type(self.node), self.formula, tuple((c, operand.shape) for c, operand in self.operands.items())

    def axis(self, name: str) -> Axis:
        return next(axis for axis in self.axes if str(axis.symbol) == name)


class Network:
    """The operators of ``sdfg`` that can be placed, in the order in which they run."""

    def __init__(self, sdfg: dace.SDFG) -> None:
        self.sdfg = sdfg
        self.states = [block for block in blockorder_topological_sort(sdfg) if isinstance(block, dace.SDFGState)]
        changing = assigned_symbols(sdfg).keys()
        self.ops = [op for state in self.states for op in _operations_of(state, changing)]
        written = {node.data for state in self.states for node in state.data_nodes() if state.in_degree(node)}
        arguments = (name for name, desc in sdfg.arrays.items() if not desc.transient and not is_constant(desc))
        self.inputs = [name for name in arguments if name not in written]
        self.readers: dict[str, list[Operation]] = {}
        for op in self.ops:
            for array in dict.fromkeys(op.inputs.values()):
                self.readers.setdefault(array, []).append(op)
        #: What open sizes are taken to be, where that is not :data:`TYPICAL_SIZE`. Set it before asking for any value.
        self.assumed: dict[str, int] = {}
        self.value = functools.cache(self._value)
        self._cuts: dict[tuple, dict[str, Cut] | None] = {}

    @functools.cached_property
    def unplaced(self) -> tuple[str, ...]:
        """The names of the model's nodes that are no operators, and so run whole on every rank."""
        placed = {op.node for op in self.ops}
        found = (node for node, _ in self.sdfg.all_nodes_recursive() if isinstance(node, Operator | Routine))
        return tuple(dict.fromkeys(node.origin for node in found if node not in placed))

    @property
    def fingerprint(self) -> str:
        return cache.key([(op.result, type(op.node).__name__, op.operands[RESULT].shape) for op in self.ops])

    def _value(self, size: Size) -> int:
        return max(int(sizes.evaluate(size, dict.fromkeys(sizes.names(size), TYPICAL_SIZE) | self.assumed)), 0)

    def bytes_of(self, operand: Operand) -> int:
        return sizes.product(map(self.value, operand.shape)) * dtypes.to_numpy(operand.dtype).itemsize

    def flops(self, op: Operation) -> int:
        return self.value(count_flops(op.formula, op.operands[RESULT].shape)) * op.repeats

    def cuts(self, op: Operation, axis: Axis, count: Size) -> dict[str, Cut] | None:
        """The operands that are cut if ranks share ``axis`` out in ``count`` blocks. None if they cannot."""
        key = (op.signature, axis.symbol, count)
        if key not in self._cuts:
            self._cuts[key] = _probe(op, axis, count)
        return self._cuts[key]

    def cuts_of(self, op: Operation, split: Split | None) -> dict[str, Cut]:
        return (split and self.cuts(op, op.axis(split.axis), split.count)) or {}


def _operations_of(state: dace.SDFGState, changing: Set[str]) -> Iterator[Operation]:
    sdfg, repeats = state.sdfg, TYPICAL_SIZE ** len(flow.loops_around(state))
    for node in (node for node in flow.outermost(state) if isinstance(node, Operator | Routine)):
        arrays, operands = {c: e.data.data for c, e in node.edges(state).items()}, Operator.operands(node, state)
        stays = is_resident(sdfg.arrays[arrays[RESULT]])
        if isinstance(node, Operator) and _is_plain(state, node, set() if stays else changing):
            formula = node.define(operands)
            axes = IterationSpace.of(formula, operands[RESULT].shape).axes
            yield Operation(node, state, arrays, operands, formula, axes, repeats)
        elif stays:  # it has no axis to split, but must go where its arrays are
            yield Operation(node, state, arrays, operands, expression.TRUE, (), repeats)


def _is_plain(state: dace.SDFGState, node: Operator, changing: Set[str]) -> bool:
    for edge in node.edges(state).values():
        access = edge.src if edge.dst is node else edge.dst
        if not isinstance(access, nodes.AccessNode) or type(access.desc(state.sdfg)) is not dace.data.Array:
            return False
        if edge.data.wcr or edge.data.data != access.data or any(step != 1 for _, _, step in edge.data.subset):
            return False
    # Sizes that are found during the run cannot be shared out beforehand.
    shapes = (state.sdfg.arrays[edge.data.data].shape for edge in node.edges(state).values())
    extents = (extent for operand in node.operands(state).values() for extent in operand.shape)
    return not sizes.names(*extents, *(extent for shape in shapes for extent in shape)) & changing


def block_size(extent: Size, count: Size) -> Size | None:
    """``extent / count``, if that is provably whole."""
    if sizes.same(extent, count):
        return 1
    unit = sizes.floor_div(extent, count)
    return unit if sizes.same(unit * count, extent) else None


def _probe(op: Operation, axis: Axis, count: Size) -> dict[str, Cut] | None:
    if (unit := block_size(axis.extent, count)) is None or axis.extent == 1:
        return None
    if axis.reduces in ("min", "max"):  # MPI and NCCL would drop a NaN
        return None
    if (ranges := parts.probe(op.state, op.node, axis, unit * _FIRST, unit * _STOP)) is None:
        return None
    cuts = {}
    for connector, dims in ranges.items():
        for dim, (low, high) in list(dims.items())[:1]:
            extent = op.operands[connector].shape[dim]
            size = block_size(extent, count)
            if size is not None and sizes.same(low, size * _FIRST) and sizes.same(high, size * _STOP):
                cuts[connector] = Cut(dim, aligned=True)
            else:
                middle = {_FIRST.name: sizes.floor_div(count, 2), _STOP.name: sizes.floor_div(count, 2) + 1}
                halo = sizes.substitute(high - low, middle) - sizes.floor_div(extent, count)
                cuts[connector] = Cut(dim, aligned=False, halo=halo)
    return cuts


@functools.lru_cache(1024)
def count_flops(formula: Expr, shape: sizes.Shape) -> Size:
    """Two for each term of a reduction, and one for each element that is not just copied."""
    extents: Mapping[str, Size] = {str(a.symbol): a.extent for a in IterationSpace.of(formula, shape).axes}
    reductions = set()
    for part in expression.walk(formula):
        if part.op == "reduce":
            bound = {name for inner in expression.walk(part) if inner.op == "reduce" for name in inner.value[1]}
            around = {name for name in expression.symbols(part) if is_axis(name)} - bound
            terms = sizes.product(extents[name] for name in around.union(part.value[1]) if name in extents)
            # A formula may spell out one matmul several times, as attention does with its scores.
            reductions.add((terms, frozenset(load.value for load in expression.loads(part))))
    return 2 * sum(terms for terms, _ in reductions) + (0 if formula.op == "load" else sizes.product(shape))
