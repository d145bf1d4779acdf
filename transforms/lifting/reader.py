"""Reads the statements of states, maps, nested SDFGs, branches and loops."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import dace
import networkx as nx
from dace import data
from dace.libraries.standard import Reduce
from dace.sdfg import nodes
from dace.sdfg.state import ConditionalBlock, ControlFlowRegion, LoopRegion

from libnodes import Compute, expression
from libnodes.expression import Expr, select
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import output_axes
from libnodes.operator import GPU_BLOCK
from transforms import flow
from transforms.dace_faults import views
from transforms.graph import in_dependency_order
from transforms.lifting import library, loops
from transforms.lifting.fusion import Fusion
from transforms.lifting.scope import Operand, Scope, dtype_of
from transforms.lifting.statement import Arrays, Statement, Temporary, UnliftableError, is_inside, leaves, new_variable
from transforms.lifting.tasklets import Code, Value, resolved
from transforms.multidevice.accesses import loop_span
from transforms.uses import Uses

_SHORT_LIFETIMES = (dace.AllocationLifetime.Scope, dace.AllocationLifetime.State, dace.AllocationLifetime.SDFG)


def is_temporary(desc: data.Data) -> bool:
    """Whether only the program sees the array, and nobody has chosen where it lies."""
    is_plain = desc.storage == dace.StorageType.Default and desc.lifetime in _SHORT_LIFETIMES and not desc.location
    return bool(desc.transient and is_plain and type(desc) in (data.Array, data.Scalar))


class _Known(dict[str, Temporary]):
    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __missing__(self, name: str) -> Temporary:
        desc = self._scope.sdfg.arrays[name]
        return self.setdefault(name, Temporary(self._scope.shape(desc), dtype_of(desc)))


class Reader:
    """Reads parts of ``sdfg`` as it is now. Its methods raise :class:`UnliftableError`."""

    def __init__(self, sdfg: dace.SDFG) -> None:
        self.sdfg, self.uses = sdfg, Uses(sdfg)
        assigned = flow.assigned_symbols(sdfg)
        given = (extent for desc in sdfg.arrays.values() if not desc.transient for extent in desc.shape)
        extents = {str(extent) for extent in given if sdfg.parent is None} - assigned.keys()
        elements = frozenset(name for name, values in assigned.items() if any(values))
        counters = dict.fromkeys(assigned.keys() - elements)
        self._scope = Scope(sdfg, frozenset(extents), elements, counters)
        self.arrays = Arrays(_Known(self._scope))

    def scope_of(self, block: Any) -> Scope:
        """With the spans of the loops around ``block``."""
        spans = dict(self._scope.spans)
        for loop in flow.loops_around(block):
            if span := self.span(loop, self._scope):
                first, step, count = span
                spans.pop(loop.loop_variable, None)
                spans[loop.loop_variable] = (first, first + step * (count - 1))[:: 1 if step > 0 else -1]
        return replace(self._scope, spans=spans)

    def span(self, loop: LoopRegion, scope: Scope) -> tuple[Size, int, Size] | None:
        """The first value, the step and the count of a loop that only counts."""
        span = loop_span(loop) if loop.loop_variable else None
        changed = set().union(*map(self.uses.written, [*loop.nodes(), *(edge.data for edge in loop.edges())]))
        if span is None or changed & {loop.loop_variable, *sizes.names(*span)}:
            return None
        try:
            return scope.span(*span)
        except UnliftableError:
            return None

    def is_temporary(self, name: str) -> bool:
        return name in self.arrays.new or is_temporary(self.sdfg.arrays[name])

    def locals_of(self, counts: Counter[str]) -> Callable[[str], bool]:
        """Tells the temporaries that have no uses but ``counts``."""
        return lambda name: self.is_temporary(name) and counts[name] == self.uses.everywhere[name]

    def whole(self, block: Any) -> list[Statement]:
        """The statements of a state or a loop, of which none writes outside its array."""
        scope = self.scope_of(block)
        found = _Walk(self, self.uses).block(block, scope)
        for statement in found:
            shape, spans = self.arrays[statement.array].shape, {**scope.spans, **statement.spans}
            if statement.is_widened and not all(is_inside(statement.target, shape, spans)):
                raise UnliftableError
            if any(leaves(statement.target, shape, statement.spans)):  # DaCe would refuse it, though it may never run
                raise UnliftableError
        return [replace(statement, is_widened=False) for statement in found]


class _Walk:
    """Goes through one SDFG, which is the reader's or lies inside a map of it."""

    def __init__(self, reader: Reader, uses: Uses) -> None:
        self._reader, self._arrays, self._uses = reader, reader.arrays, uses

    def _locals(self, counts: Counter[str], scope: Scope, before: int) -> Callable[[str], bool]:
        """Tells the temporaries that have no uses but ``counts``, or that were made since there were ``before``."""
        own = {
            scope.arrays.get(name, name)
            for name in counts
            if counts[name] == self._uses.everywhere[name]
            if name in scope.sdfg.arrays and is_temporary(scope.sdfg.arrays[name])
        }
        return {*own, *list(self._arrays.new)[before:]}.__contains__

    def _fused(self, body: list[Statement], scope: Scope, is_local: Callable[[str], bool]) -> Any:
        return Fusion(self._arrays, scope.spans, self._reader.is_temporary, is_local)(body)

    def block(self, block: Any, scope: Scope) -> list[Statement]:
        if isinstance(block, dace.SDFGState):
            _require_plain(block.instrument, block.location)
            return self._nodes(block, None, scope)
        if isinstance(block, ConditionalBlock):
            return self._branches(block.branches, scope)
        if isinstance(block, LoopRegion):
            return self._loop(block, scope)
        if isinstance(block, ControlFlowRegion):
            return self._line(block, scope)
        raise UnliftableError

    def _line(self, region: ControlFlowRegion, scope: Scope) -> list[Statement]:
        if not nx.is_directed_acyclic_graph(region.nx) or len(region.edges()) != max(len(region.nodes()) - 1, 0):
            raise UnliftableError
        found, counts = list[Statement](), self._uses.of(region)
        for block in nx.topological_sort(region.nx):
            found += self.block(block, scope)
            for edge in region.out_edges(block):
                if not edge.data.is_unconditional() or region.out_degree(block) > 1:
                    raise UnliftableError
                values = dict(scope.values)
                for name, text in edge.data.assignments.items():
                    # Were it used elsewhere, or read before this, its value would have to outlast these statements.
                    is_read = any(name in statement.reads for statement in found) or name in scope.values
                    if counts[name] != self._uses.everywhere[name] or is_read or name not in scope.sdfg.symbols:
                        raise UnliftableError
                    value = self._code(scope).value(ast.parse(str(text), mode="eval").body)
                    if value.formula.op == "index" and scope.sdfg.symbols[name] in (dace.int32, dace.int64):
                        values[name] = value.formula.value
                        continue
                    values[name] = self._arrays.add(name, (), scope.value(name).dtype)
                    found.append(Statement(values[name], (1,), value.to(values[name].dtype)))
                scope = replace(scope, values=values)
        assigned = {name for edge in region.edges() for name in edge.data.assignments}
        if scope.sdfg is self._reader.sdfg and any(assigned & statement.reads for statement in found):
            raise UnliftableError
        return found

    def _code(self, scope: Scope) -> Code:
        """For conditions and assignments between states, which name arrays."""

        def value(name: str) -> Value:
            if isinstance(scope.sdfg.arrays.get(name), data.Scalar):
                return Value.of(scope.element(name, [expression.index(0)]))
            return scope.value(name)

        return Code(value, scope.element)

    def _branches(self, branches: Sequence[tuple[Any, ControlFlowRegion]], scope: Scope) -> list[Statement]:
        if not branches:
            return []
        (test, region), before = branches[0], len(self._arrays.new)
        taken = self._line(region, scope)
        taken = self._fused(taken, scope, self._locals(self._uses.of(region), scope, before))
        if test is None:
            return taken
        if test.language != dace.Language.Python:
            raise UnliftableError
        condition = self._code(scope).value(ast.parse(test.as_string, mode="eval").body).to("bool")
        others = self._branches(branches[1:], scope)
        if len(taken) == len(others) == 1 and (taken[0].target, taken[0].extents) == (
            others[0].target,
            others[0].extents,
        ):
            is_widened = taken[0].is_widened or others[0].is_widened
            return [replace(taken[0], body=select(condition, taken[0].body, others[0].body), is_widened=is_widened)]
        kept = self._arrays.add("condition", (), "bool")
        return [
            Statement(kept, (1,), condition),
            *(replace(s, body=select(kept, s.body, s.target), is_widened=True) for s in taken),
            *(replace(s, body=select(kept, s.target, s.body), is_widened=True) for s in others),
        ]

    def _loop(self, loop: LoopRegion, scope: Scope) -> list[Statement]:
        span = self._reader.span(loop, scope)
        if span is None or self._uses.everywhere[loop.loop_variable] or loop.unroll:
            raise UnliftableError
        variable, before = new_variable(), len(self._arrays.new)
        inner = scope.with_variable(loop.loop_variable, variable, *span)
        body = self._line(loop, inner)
        body = self._fused(body, inner, self._locals(self._uses.of(loop), scope, before))
        is_local = self._locals(self._uses.of(loop), scope, before)
        return loops.all_iterations(body, variable, span[2], self._arrays, is_local, scope.spans, is_map=False)

    def _nodes(self, state: dace.SDFGState, entry: nodes.MapEntry | None, scope: Scope) -> list[Statement]:
        found, scopes = list[Statement](), state.scope_dict()
        for node in (node for node in in_dependency_order(state) if scopes[node] is entry):
            if isinstance(node, nodes.AccessNode):
                _require_plain(node.instrument, {})
                copies = [e for e in state.in_edges(node) if isinstance(e.src, nodes.AccessNode | nodes.MapEntry)]
                found += self._copies(state, copies, scope)
            elif isinstance(node, nodes.MapExit):
                found += self._copies(
                    state, [e for e in state.in_edges(node) if isinstance(e.src, nodes.AccessNode)], scope
                )
            elif isinstance(node, nodes.MapEntry):
                found += self._map(state, node, scope)
            elif isinstance(node, nodes.NestedSDFG):
                found += self._nested(state, node, scope)
            elif isinstance(node, nodes.Tasklet):
                found += self._tasklet(state, node, scope)
            else:
                found += self._library_node(state, node, scope)
        return found

    def _safe(self, statement: Statement, wcr: str | None, scope: Scope) -> list[Statement]:
        if wcr:
            op = library.fold_of(wcr, statement.target.dtype)
            statement = replace(statement, body=expression.call(op, statement.target, statement.body))
        is_in_place = any(statement.overwrites(load, scope.spans) for load in statement.loads)
        return self._arrays.through_a_temporary(statement) if is_in_place else [statement]

    def _copies(self, state: dace.SDFGState, edges: list[Any], scope: Scope) -> list[Statement]:
        found = []
        for edge in (edge for edge in edges if not edge.data.is_empty() and not views.is_definition(state, edge)):
            ends = (scope.operand(state, edge, writes) for writes in (False, True))
            found += self._safe(library.copied(*ends), edge.data.wcr, scope)
        return found

    def _ends(self, state: dace.SDFGState, node: nodes.Node, scope: Scope) -> tuple[dict[Any, Operand], list[Any]]:
        """The inputs of ``node`` by their connectors, and the edges that it writes."""
        reads = {e.dst_conn: scope.operand(state, e, False) for e in state.in_edges(node) if not e.data.is_empty()}
        return reads, [edge for edge in state.out_edges(node) if not edge.data.is_empty()]

    def _library_node(self, state: dace.SDFGState, node: Any, scope: Scope) -> list[Statement]:
        inputs, written = self._ends(state, node, scope)
        if type(node) not in library.STATEMENTS or not is_as_parsed(state, node) or len(written) != 1:
            raise UnliftableError
        statement = library.STATEMENTS[type(node)](node, inputs, scope.operand(state, written[0], True))
        return self._safe(statement, written[0].data.wcr, scope)

    def _tasklet(self, state: dace.SDFGState, node: nodes.Tasklet, scope: Scope) -> list[Statement]:
        inputs, written = self._ends(state, node, scope)
        types = (*node.in_connectors.values(), *node.out_connectors.values())
        if node.language != dace.Language.Python or node.side_effects or any(isinstance(t, dace.vector) for t in types):
            raise UnliftableError
        _require_plain(node.instrument, node.location)
        outputs = [scope.operand(state, edge, True) for edge in written]
        if (found := re.match(r"_arg(max|min)_reduce_", node.label)) and "while" in node.code.as_string:
            return library.search(found[1], inputs["__in"], outputs[0], self._arrays)

        def element(name: str, indices: Sequence[Expr]) -> Expr:
            if name not in inputs:
                raise UnliftableError
            x = inputs[name]
            return x.at(indices) if len(indices) == len(x.shape) else x.at_squeezed(indices)

        code = Code(lambda name: Value.of(element(name, [])) if name in inputs else scope.value(name), element)
        if node.label == "copy" and written[0].data.wcr and written[0].data.wcr_nonatomic:  # as of ``a /= row``
            updated = resolved(written[0].data.wcr, outputs[0].at_squeezed([]), element("__inp", []))
            return self._safe(library.assigning(outputs[0], lambda: updated), None, scope)
        olds = {}
        for edge, y in zip(written, outputs, strict=True):
            old, wcr = y.at_squeezed([]), edge.data.wcr
            olds[edge.src_conn] = expression.identity(library.fold_of(wcr, old.dtype), old.dtype) if wcr else old
        values = code.run(node.code.code, olds)
        first, last = list[Statement](), list[Statement]()
        for edge, y in zip(written, outputs, strict=True):
            statement = library.assigning(y, lambda edge=edge: values[edge.src_conn])
            statement = replace(statement, is_widened=edge.data.dynamic and any(map(_is_if, node.code.code)))
            *made, statement = self._arrays.through_a_temporary(statement) if len(written) > 1 else [statement]
            first += made
            last += self._safe(statement, edge.data.wcr, scope)
        return first + last

    def _map(self, state: dace.SDFGState, entry: nodes.MapEntry, scope: Scope) -> list[Statement]:
        own, members = entry.map, state.scope_subgraph(entry, include_entry=False, include_exit=False).nodes()
        if own.schedule != dace.ScheduleType.Default or own.unroll or own.collapse != 1 or own.gpu_block_size:
            raise UnliftableError
        _require_plain(own.instrument, {})
        written = [edge.data.data for edge in state.in_edges(state.exit_node(entry)) if not edge.data.is_empty()]
        read = {edge.data.data for edge in state.out_edges(entry)}
        if dace.sdfg.has_dynamic_map_inputs(state, entry) or (len(written) > 1 and read.intersection(written)):
            raise UnliftableError
        scopes, variables, before = [scope], list[tuple[Size, Size]](), len(self._arrays.new)
        for name, bounds in zip(own.params, own.range.ndrange(), strict=True):
            first, step, count = scopes[-1].span(*bounds)
            variables.append((0 if count == 1 else new_variable(), count))
            scopes.append(
                scopes[-1].with_variable(name, variables[-1][0], first, step, count)
                if count != 1
                else replace(scopes[-1], values={**scopes[-1].values, name: first})
            )
        counts, body = self._uses.of_nodes(state, members), self._nodes(state, entry, scopes[-1])
        body = self._fused(body, scopes[-1], self._locals(counts, scope, before))
        moving = [str(variable) for variable, _ in variables if variable != 0]
        is_accumulating = any(not expression.symbols(statement.target) >= set(moving) for statement in body)
        has_inner_map = any(isinstance(node, nodes.MapEntry) and not _is_of_the_parser(node.map) for node in members)
        is_in_order = (_is_of_the_parser(own) and not has_inner_map) or _follows(body, moving, has_inner_map)
        if (len(body) > 1 and not is_accumulating) or not is_in_order:
            raise UnliftableError
        for (variable, count), outer in zip(reversed(variables), reversed(scopes[:-1]), strict=True):
            if variable != 0:
                is_local = self._locals(counts, scope, before)
                body = loops.all_iterations(body, variable, count, self._arrays, is_local, outer.spans, is_map=True)
        return body

    def _nested(self, state: dace.SDFGState, node: nodes.NestedSDFG, scope: Scope) -> list[Statement]:
        _require_plain(node.instrument, node.location)
        inner, names = node.sdfg, dict[str, str]()
        given: Mapping[str, Any] = {name: scope.index(value) for name, value in node.symbol_mapping.items()}
        values = {name: value.value if value.op == "index" else value for name, value in given.items()}
        assigned = frozenset(name for name, texts in flow.assigned_symbols(inner).items() if any(texts))
        own = Scope(inner, frozenset(), assigned, scope.spans, values, names)
        if any(inner.symbols.get(name) not in (dace.int32, dace.int64) for name in values):
            raise UnliftableError
        for edge in (edge for edge in state.all_edges(node) if not edge.data.is_empty()):
            connector, outer = edge.dst_conn if edge.dst is node else edge.src_conn, scope.sdfg.arrays[edge.data.data]
            desc = inner.arrays[connector]
            is_alike = dtype_of(desc) == dtype_of(outer) and not isinstance(outer, data.View)
            layouts = [[*s.shape(d), *map(s.size, d.strides)] for s, d in ((own, desc), (scope, outer))]
            if not is_alike or not sizes.same_shape(*layouts):
                raise UnliftableError
            names[connector] = scope.arrays.get(edge.data.data, edge.data.data)
        for name, desc in inner.arrays.items():
            if name not in names and not isinstance(desc, data.View):
                if not desc.transient or desc.lifetime not in _SHORT_LIFETIMES:
                    raise UnliftableError
                names[name] = self._arrays.add(name, own.shape(desc), dtypes.widened(dtype_of(desc))).value
        found = _Walk(self._reader, Uses(inner))._line(inner, own)
        if any(statement.reads & assigned - values.keys() for statement in found):
            raise UnliftableError
        return found


def _require_plain(instrument: Any, location: Mapping[str, Any]) -> None:
    if instrument.name != "No_Instrumentation" or location:
        raise UnliftableError


def _is_if(line: ast.stmt) -> bool:
    return isinstance(line, ast.If)


def is_as_parsed(state: dace.SDFGState, node: nodes.LibraryNode) -> bool:
    """Whether the user has chosen nothing about it. A repair chooses the expansion of a reduction that converts."""
    types = {state.sdfg.arrays[edge.data.data].dtype for edge in state.all_edges(node) if not edge.data.is_empty()}
    defaults = (None, "auto", "pure" if isinstance(node, Reduce) and len(types) > 1 else None)
    is_tuned = node.location or (isinstance(node, Compute) and node.block_size != GPU_BLOCK)
    is_timed = node.instrument != dace.InstrumentationType.No_Instrumentation
    return node.implementation in defaults and node.schedule == dace.ScheduleType.Default and not (is_tuned or is_timed)


def _is_of_the_parser(own: nodes.Map) -> bool:
    return all(name.startswith("__") for name in own.params) and own.params == sorted(own.params)


def _follows(body: Sequence[Statement], variables: Sequence[str], has_inner_map: bool) -> bool:
    """Whether the loops come in the order of the dimensions that they write. Another order is someone's choice."""
    for statement in body:
        inner = list(map(str, output_axes(len(statement.extents)))) if has_inner_map else []
        nest = [*variables, *inner]
        order = [name for index in statement.target.args for name in nest if name in sizes.names(index.value)]
        if order != [name for name in nest if name in order]:
            return False
    return True
