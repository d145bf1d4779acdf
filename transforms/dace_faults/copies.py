"""Turns the copies that DaCe gets wrong into maps.

A copy cannot broadcast, though the parser makes one of ``a -= row``. It also cannot overlap, have a negative length as
``a[1:-1]`` of one element does, convert the type, or have a step that reaches only one element. Its conflict resolution
works in the target's type, where NumPy takes one that holds the operand too, raises integers to powers as floats,
and has C's ``//`` and ``%``.
"""

import ast
import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import dace
import networkx as nx
import numpy as np
from dace import Memlet, data, subsets
from dace.properties import CodeBlock
from dace.sdfg import nodes

from libnodes.errors import InputError
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from transforms.dace_faults import arithmetic, empty_slices, overlaps, views
from transforms.dace_faults.source import Source, is_new_axis
from transforms.dace_faults.unit_slices import Placing


def turn_into_maps(sdfg: dace.SDFG, source: Source, placings: Mapping[ast.AugAssign, Placing | None]) -> None:
    for state in [state for nested in sdfg.all_sdfgs_recursive() for state in nested.states()]:
        for edge in state.edges():
            if _converts_across_a_scope(state, edge):
                _to_map(state, edge, range(sum(n != 1 for n in edge.data.subset.size())))
            if not _is_copy(state, edge):
                continue
            read, written = _subsets(state, edge)
            have, wanted = ([sizes.plain(n) for n in subset.size() if n != 1] for subset in (read, written))
            if edge.data.wcr and edge.data.wcr_nonatomic:
                known = [placings.get(update) for _, update in source.updates_at(edge.dst)]
                places = _placing(state, edge, have, wanted, source, known[0] if len(known) == 1 else None)
                _update_in_the_common_type(state, _to_map(state, edge, places))
            elif not edge.data.wcr and sizes.same_shape(have, wanted) and _is_faulty(state, edge, wanted):
                _to_map(state, edge, range(len(have)))


def of_several_rows(state: dace.SDFGState, edge: Any) -> bool:
    """Whether ``edge`` is a plain copy between two arrays, of more than one index in the first dimension of each."""
    if not _is_copy(state, edge) or edge.data.wcr or views.root(state, edge.src) == views.root(state, edge.dst):
        return False
    shapes = [[sizes.plain(n) for n in subset.size()] for subset in _subsets(state, edge)]
    return all(shape[0] != 1 for shape in shapes) and sizes.same_shape(*([n for n in s if n != 1] for s in shapes))


def as_map(state: dace.SDFGState, edge: Any) -> nodes.MapEntry:
    """Replaces a copy :func:`of_several_rows` by a map."""
    return state.entry_node(_to_map(state, edge, range(sum(n != 1 for n in edge.data.subset.size()))))


def _is_copy(state: dace.SDFGState, edge: Any) -> bool:
    if not views.is_copy(state, edge):
        return False
    descs = [end.desc(state.sdfg) for end in (edge.src, edge.dst)]
    is_plain = all(isinstance(d, data.Array | data.Scalar) and type(d.dtype) is dace.typeclass for d in descs)
    is_local = len({desc.storage == dace.StorageType.GPU_Global for desc in descs}) == 1
    return is_plain and is_local and edge.dst_conn != "set"


def _ends(state: dace.SDFGState, edge: Any) -> tuple[Any, Any]:
    path = state.memlet_path(edge)
    return path[0].src, path[-1].dst


def _converts_across_a_scope(state: dace.SDFGState, edge: Any) -> bool:
    """Whether ``edge`` copies between an array inside a map and one of another type outside."""
    leaves = isinstance(edge.src, nodes.AccessNode) and isinstance(edge.dst, nodes.MapExit)
    enters = isinstance(edge.src, nodes.MapEntry) and isinstance(edge.dst, nodes.AccessNode)
    if not (leaves or enters) or edge.data.is_empty() or views.is_definition(state, edge):
        return False
    types = {end.desc(state.sdfg).dtype for end in _ends(state, edge) if isinstance(end, nodes.AccessNode)}
    if len(types) != 2 or any(type(dtype) is not dace.typeclass for dtype in types):
        return False
    return sizes.same_shape(*([sizes.plain(n) for n in part.size() if n != 1] for part in _subsets(state, edge)))


def _subsets(state: dace.SDFGState, edge: Any) -> tuple[subsets.Range, subsets.Range]:
    """Where the memlet leaves out a side, that is its whole array if this has the length, and else the same part."""
    read, written = edge.data.get_src_subset(edge, state), edge.data.get_dst_subset(edge, state)
    if read is None or written is None:
        known = read or written
        whole = subsets.Range.from_array(_ends(state, edge)[1 if read else 0].desc(state.sdfg))
        fits = len(whole) != len(known) or sizes.same(whole.num_elements(), known.num_elements())
        read, written = (side or (whole if fits else known) for side in (read, written))
    return read, written


def _is_faulty(state: dace.SDFGState, edge: Any, shape: Sequence[Size]) -> bool:
    at = [dace.symbol(f"__i{dim}") for dim in range(len(shape))]
    read, written = (element(subset, at) for subset in _subsets(state, edge))
    converts = edge.src.desc(state.sdfg).dtype != edge.dst.desc(state.sdfg).dtype
    overlap = overlaps.clash(state, (edge.src, read), (edge.dst, written), list(map(str, at)))
    dims = [dim for subset in _subsets(state, edge) for dim in zip(subset.ndrange(), subset.size(), strict=True)]
    skips = any(n == 1 and first != last for (first, last, _), n in dims)  # as 0:2:2, of which it would copy both
    return converts or overlap or skips or any(map(empty_slices.may_be_negative, shape))


def _placing(
    state: dace.SDFGState, edge: Any, have: list[Size], wanted: list[Size], source: Source, known: Placing | None
) -> Sequence[int]:
    """The dimension of the target that each of the operand runs along. Those of length 1 do not count."""

    def fits(places: Sequence[int]) -> bool:
        pairs = zip(have, places, strict=False)
        return len(places) == len(have) and all(0 <= at < len(wanted) and sizes.same(n, wanted[at]) for n, at in pairs)

    if known is not None and known.rank == len(wanted) and fits(known.dims):
        return known.dims
    # An operand that has lost no axis to simplification is aligned at the right, with its axes of length 1.
    shape = edge.src.desc(state.sdfg).shape
    whole = [len(wanted) - len(shape) + dim for dim, extent in enumerate(shape) if extent != 1]
    trailing = range(len(wanted) - len(have), len(wanted))
    may_have_lost = any(map(_may_make_unit_axis, (node for _, node in source.walk()))) or not source.functions
    starts = [start for start in range(len(wanted)) if fits(range(start, start + len(have)))]
    if len(starts) == 1 and (len(have) < 2 or not may_have_lost or len(have) == len(wanted)):
        return range(starts[0], starts[0] + len(have))
    if fits(whole) and (1 in shape or not may_have_lost):
        return whole
    if fits(trailing) and not (may_have_lost and have):
        return trailing
    raise InputError(
        f"It is not clear along which axes of {edge.dst.data} an augmented assignment broadcasts {edge.src.data}, "
        "since DaCe's parser does not record that. Write it as `target = target + value`, with its own operator."
    )


def _update_in_the_common_type(state: dace.SDFGState, tasklet: nodes.Tasklet) -> None:
    """Where that is not the target's, or C's operator differs from NumPy's, ``tasklet`` reads the old value itself."""
    reads, writes = (state.memlet_path(edges[0]) for edges in (state.in_edges(tasklet), state.out_edges(tasklet)))
    target, operand = (end.desc(state.sdfg).dtype.as_numpy_dtype() for end in (writes[-1].dst, reads[0].src))
    function: Any = ast.parse(writes[0].data.wcr, mode="eval").body
    body, common = function.body, np.result_type(target, operand)
    if isinstance(body, ast.BinOp) and isinstance(body.op, ast.Pow) and common.kind in "iu":
        body = arithmetic.call("power", body.left, body.right)
    elif common == target and not re.search(r"//|%|Mod\(", ast.unparse(body)):
        return
    names = dict(zip((parameter.arg for parameter in function.args.args), ("__old", "__inp"), strict=True))
    value = re.sub(rf"\b({'|'.join(names)})\b", lambda n: f"dace.{common}({names[n[0]]})", ast.unparse(body))
    tasklet.code = CodeBlock(f"__out = {value}")
    for edge in writes:
        edge.data.wcr, edge.data.wcr_nonatomic = None, False
    tasklet.add_in_connector("__old")
    old = state.add_access(writes[-1].dst.data)
    state.add_nedge(reads[0].src, old, Memlet())  # so that it stays after the writes that the operand follows
    state.add_memlet_path(old, *(edge.dst for edge in reads), dst_conn="__old", memlet=copy.deepcopy(writes[0].data))


def _may_make_unit_axis(node: ast.AST) -> bool:
    if isinstance(node, ast.Slice):
        return node.upper is not None or node.lower is not None
    return is_new_axis(node) or (isinstance(node, ast.Attribute) and node.attr == "reshape")


def element(subset: subsets.Range, at: Iterable[Size]) -> list[Size]:
    """``at`` has an index for each dimension of ``subset`` whose length is not 1."""
    remaining = iter(at)
    spans = zip(subset.ndrange(), subset.size(), strict=True)
    return [sizes.plain(first) + (0 if n == 1 else step * next(remaining)) for (first, _, step), n in spans]


def _to_map(state: dace.SDFGState, edge: Any, places: Sequence[int]) -> nodes.Tasklet:
    read, written = _subsets(state, edge)
    ranges = {f"__i{dim}": (0, n - 1, 1) for dim, n in enumerate(n for n in written.size() if n != 1)}
    at = list(map(dace.symbol, ranges))

    def memlet(node: nodes.AccessNode, subset: subsets.Range, indices: Sequence[Size]) -> Memlet:
        return Memlet(data=node.data, subset=subsets.Range.from_indices(element(subset, indices)))

    (source, target), waited_for = _ends(state, edge), _earlier_writes(state, edge)
    value, result = memlet(source, read, [at[dim] for dim in places]), memlet(target, written, at)
    result.wcr, result.wcr_nonatomic = edge.data.wcr, edge.data.wcr_nonatomic
    tasklet = state.add_tasklet("copy", {"__inp": None}, {"__out": None}, "__out = __inp", debuginfo=target.debuginfo)
    scope = state.add_map("copy", {name: subsets.Range([span]) for name, span in ranges.items()}) if ranges else ()
    state.add_memlet_path(edge.src, *scope[:1], tasklet, src_conn=edge.src_conn, dst_conn="__inp", memlet=value)
    state.add_memlet_path(tasklet, *scope[1:], edge.dst, src_conn="__out", dst_conn=edge.dst_conn, memlet=result)
    state.remove_edge(edge)
    for earlier in waited_for:
        state.add_nedge(earlier, scope[0] if scope else tasklet, Memlet())
    return tasklet


def _earlier_writes(state: dace.SDFGState, edge: Any) -> list[nodes.AccessNode]:
    """The written values of its target's array that a copy follows only since it is made at that target."""
    if state.in_degree(edge.dst) < 2 or not views.is_copy(state, edge):
        return []
    before = nx.ancestors(state.nx, edge.dst) - nx.ancestors(state.nx, edge.src) - {edge.src}
    return [
        node
        for node in state.scope_children()[state.entry_node(edge.dst)]
        if node in before and isinstance(node, nodes.AccessNode) and state.in_degree(node)
        if views.root(state, node)[1] == views.root(state, edge.dst)[1]
    ]
