"""Runs a whole loop in one GPU kernel, with barriers in the place of launches."""

import copy
import functools
import re
from collections.abc import Iterator
from typing import Any

import dace
from dace import Memlet, ScheduleType, data, symbolic
from dace.properties import CodeBlock
from dace.sdfg.replace import replace_datadesc_names
from dace.sdfg.state import LoopRegion

from libnodes import dataflow, expression
from libnodes.codegen.bounds import new_map
from libnodes.codegen.threads import PERSISTENT_BLOCK, PERSISTENT_KERNEL
from libnodes.environments import Persistent
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Shape
from transforms import flow
from transforms.lifting.barriers import Barriers
from transforms.lifting.passes import StatementPass
from transforms.lifting.reader import Reader, is_temporary
from transforms.lifting.statement import Statement, UnliftableError, swept
from transforms.lifting.writer import Writer, drop_unused

#: A statement of more points takes longer than a launch, and is faster as a kernel of its own or in a library.
_MOST_POINTS = 1 << 22
#: One block takes this many points, as its barrier costs next to nothing. Beyond that, each gets an eighth of them.
_POINTS_OF_ONE_BLOCK = 1 << 14


class PersistentLoops(StatementPass):
    """Gives each loop of statements a kernel that runs all its iterations, with its branches and its test.

    If the sizes are open, the loop also stays as it is, for calls in which its statements are large.
    """

    def rewrite(self, sdfg: dace.SDFG) -> int:
        reader, kernels = Reader(sdfg), []
        pending: list[tuple[Any, set[Shape] | None]] = [(block, None) for block in sdfg.nodes()]
        for block, too_large in pending:  # one of those boxes is, if control gets here
            if isinstance(block, LoopRegion) and _can_run_in_a_kernel(reader, block):
                boxes = set(_boxes(reader, block, reader.uses.written(block)))
                open_boxes = {box for box in _boxes(reader, block, _all_changing(reader)) if not sizes.is_static(*box)}
                is_large = any(sizes.is_static(*box) and sizes.product(box) > _MOST_POINTS for box in boxes)
                if not is_large and open_boxes != too_large:
                    kernels.append(_Kernel(reader, block, sorted(boxes, key=str)))
                    too_large = open_boxes
                    if all(sizes.is_static(*box) for box in boxes):
                        continue
            pending += [(inner, too_large) for inner in block.nodes() if not isinstance(block, dace.SDFGState)]
        for kernel in kernels:
            kernel.launch()
        return len(kernels)


def _all_changing(reader: Reader) -> set[str]:
    return set(flow.assigned_symbols(reader.sdfg))


def _can_run_in_a_kernel(reader: Reader, loop: LoopRegion) -> bool:
    changing = reader.uses.written(loop)
    for name in reader.uses.of(loop).keys() & reader.sdfg.arrays.keys():
        desc = reader.sdfg.arrays[name]
        is_by_value = type(desc) is data.Scalar and not desc.transient
        if (is_by_value and name in changing) or (sizes.names(*desc.shape) & changing and type(desc) is data.Array):
            return False
    try:
        statements = [statement for state in loop.states() for statement in reader.whole(state)]
    except UnliftableError:
        return False
    return (
        bool(statements) and not flow.is_left_early(loop) and all(s.array not in reader.arrays.new for s in statements)
    )


def _boxes(reader: Reader, loop: LoopRegion, changing: set[str]) -> Iterator[Shape]:
    """The largest extents of each statement, with those of a reduction. One that depends on data is taken as small."""
    for state in loop.states():
        spans = {name: span for name, span in reader.scope_of(state).spans.items() if name in changing}
        for statement in reader.whole(state):
            for lengths in [part.value[2] for part in statement.parts if part.op == "reduce"] or [()]:
                found = (swept(extent, spans | statement.spans) for extent in (*statement.extents, *lengths))
                yield tuple(span[1] for span in found if span and span[1] != 1 and not sizes.names(span[1]) & changing)


class _Kernel:
    """What each thread runs. All take the same branches, and each has its own copy of the loop's own scalars."""

    def __init__(self, reader: Reader, loop: LoopRegion, boxes: list[Shape]) -> None:
        self._outer, self._loop, self._boxes = reader.sdfg, loop, boxes
        outer, uses, self._sdfg = reader.sdfg, reader.uses, dace.SDFG(f"{loop.label}_body")
        for name in sorted(uses.of(loop).keys() & outer.arrays.keys()):
            self._take(name, uses.of(loop)[name] == uses.everywhere[name])
        self._written, inside = uses.written(loop), flow.blocks_in(loop)
        assigned = self._written - outer.arrays.keys()
        before = [
            part for block in outer.all_control_flow_regions() if block not in inside for part in _assigners(block)
        ]
        known = {name for part in before for name in part} | outer.free_symbols
        self._symbols = sorted(
            (uses.of(loop).keys() - outer.arrays.keys() | assigned) & known - _own_counters(inside, uses)
        )
        self._sdfg.symbols.update(
            {name: outer.symbols.get(name, dace.int64) for name in sorted({*self._symbols, *assigned})}
        )
        self._sdfg.add_node(copy.deepcopy(loop), is_start_block=True)
        self._sdfg.reset_cfg_list()

        # The host needs a symbol's last value if it reads that, or may give it to the loop's next run.
        edges = loop.parent_graph.in_edges(loop)
        is_repeated = flow.loops_around(loop) or any(region.has_cycles() for region in outer.all_control_flow_regions())
        self._kept = {}
        for name in sorted(assigned):
            is_carried = (
                is_repeated and name in self._symbols and not (edges and all(name in e.data.assignments for e in edges))
            )
            if is_carried or uses.of(loop)[name] != uses.everywhere[name]:
                self._kept[name], _ = outer.add_scalar(
                    f"last_{name}", self._sdfg.symbols[name], transient=True, find_new_name=True
                )
                self._take(self._kept[name], False)
        self._written |= set(self._kept.values())
        self._lift()

    def _take(self, name: str, is_local: bool) -> None:
        self._sdfg.arrays[name] = desc = copy.deepcopy(self._outer.arrays[name])
        if type(desc) is data.Scalar and is_temporary(desc) and is_local:
            desc.storage = dace.StorageType.Register
        elif not isinstance(desc, data.View):
            desc.transient, desc.lifetime = False, dace.AllocationLifetime.Scope
        if type(desc) is data.Array:
            desc.may_alias = True  # so that no compiler moves an access across a barrier

    def _lift(self) -> None:
        """Also the scalar arithmetic that the host would have done."""
        last, reader = flow.state_after(self._sdfg.start_block), Reader(self._sdfg)
        writer, found = Writer(self._sdfg, reader.arrays), {state: reader.whole(state) for state in self._sdfg.states()}
        for name, scalar in self._kept.items():
            value = reader.scope_of(last).value(name)
            found[last].append(Statement(expression.load(scalar, [0], value.dtype), (1,), value.to(value.dtype)))
        for state, statements, spans in [(state, own, reader.scope_of(state).spans) for state, own in found.items()]:
            writer.replace(state, statements, spans)
        drop_unused(self._sdfg)
        Barriers(self._sdfg).place()
        for name, desc in list(self._sdfg.arrays.items()):
            if type(desc) is data.Scalar and not desc.transient and name in self._written:
                _as_an_array(self._sdfg, name)
        self._sdfg.symbols.update(_block=dace.int64, _thread=dace.int64)

    def launch(self) -> None:
        loop, counts = self._loop, [[sizes.maximum(n, 0) for n in box] for box in self._boxes]
        state = dace.SDFGState(f"{loop.label}_kernel")
        texts = ([f"dace.float64({symbolic.symstr(n)})" for n in box] for box in counts if not sizes.is_static(*box))
        if condition := " and ".join(f"{' * '.join(text)} <= {_MOST_POINTS}" for text in texts):
            flow.choose(loop, condition, state, loop)
        else:
            flow.put_in_place_of(loop, state)
        if self._kept:
            state.parent_graph.add_state_after(state, assignments=self._kept)
        points = functools.reduce(sizes.maximum, map(sizes.product, counts))
        blocks = sizes.maximum(8 * sizes.floor_div(points, _POINTS_OF_ONE_BLOCK), 1)
        grid = new_map(PERSISTENT_KERNEL, {"_block": blocks}, ScheduleType.GPU_Device)
        grid.gpu_block_size = [PERSISTENT_BLOCK, 1, 1]
        block = new_map(f"{loop.label}_block", {"_thread": PERSISTENT_BLOCK}, ScheduleType.GPU_ThreadBlock)
        self._connect(
            state, list(map(dace.nodes.MapEntry, (grid, block))), list(map(dace.nodes.MapExit, (block, grid)))
        )

    def _connect(self, state: dace.SDFGState, entries: list[Any], exits: list[Any]) -> None:
        names = [name for name, desc in self._sdfg.arrays.items() if not desc.transient]
        # DaCe wants the results of an SDFG numbered without gaps.
        own = {
            name: dace.utils.find_new_name(f"result{name}", self._sdfg.arrays)
            for name in names
            if name.startswith("__return")
        }
        replace_datadesc_names(self._sdfg, own)
        own = {name: own.get(name, name) for name in names}
        written = [name for name in names if name in self._written]
        # DaCe gives a kernel no symbol that is assigned inside it.
        given = {name: f"_given_{name}" for name in self._symbols if name in self._written}
        self._sdfg.symbols.update({other: self._sdfg.symbols[name] for name, other in given.items()})
        self._sdfg.add_state_before(self._sdfg.start_block, is_start_block=True, assignments=given)
        mapping = {given.get(name, name): name for name in (*self._symbols, "_block", "_thread")}
        state.add_nodes_from([*entries, *exits])
        node = state.add_nested_sdfg(
            self._sdfg, dict.fromkeys(own.values()), dict.fromkeys(map(own.get, written)), mapping
        )
        node.environments = {Persistent.full_class_path()}
        for name in names:
            (whole := self._outer.make_array_memlet(name)).dynamic = True
            dataflow.add_path(state, [state.add_read(name), *entries, node], None, own[name], whole)
            if name in written:
                dataflow.add_path(state, [node, *exits, state.add_write(name)], own[name], None, whole)
        for path, is_connected in (([*entries, node], names), ([node, *exits], written)):
            if not is_connected:
                dataflow.add_path(state, path, None, None, Memlet())


def _as_an_array(sdfg: dace.SDFG, name: str) -> None:
    """DaCe passes a scalar that is written by its address, and has conditions compare that address."""
    sdfg.arrays[name] = data.Array(sdfg.arrays[name].dtype, [1], may_alias=True)
    indexed = functools.partial(re.compile(rf"(?<![\w.]){name}\b(?!\[)").sub, f"{name}[0]")
    for edge in (edge.data for edge in sdfg.all_interstate_edges()):
        edge.assignments = {symbol: indexed(str(text)) for symbol, text in edge.assignments.items()}
        edge.condition = CodeBlock(indexed(edge.condition.as_string))
    for code in (code for region in sdfg.all_control_flow_regions() for code in region.get_meta_codeblocks()):
        code.as_string = indexed(code.as_string)


def _assigners(region: Any) -> Iterator[Any]:
    """The symbols that ``region`` itself assigns, in groups."""
    yield from (edge.data.assignments for edge in region.edges())
    if isinstance(region, LoopRegion) and region.loop_variable:
        yield [region.loop_variable]


def _own_counters(blocks: list[Any], uses: Any) -> set[str]:
    """The variables of those loops that nothing reads outside a loop over them."""
    return {
        block.loop_variable
        for block in blocks
        if isinstance(block, LoopRegion) and not uses.everywhere[block.loop_variable]
    }
