"""Replaces DaCe's ``argmax`` and ``argmin``, which reduce pairs of a value and its index.

They give any one of equal elements, pass over NaN, and give -1 if all elements are the lowest. The pairs also have
another size in C++ than DaCe counts, and no atomics on a GPU.
"""

import re

import dace
from dace import Memlet
from dace.properties import CodeBlock
from dace.sdfg import nodes

from libnodes.formulas import sizes
from transforms.dace_faults import statements

_INDEX = re.compile(r"\.idx\b")
_SEARCH = """
__best = dace.int64(0)
__next = dace.int64(1)
while __next < {count}:
    if __in[__next] {beats} __in[__best] or (__in[__next] != __in[__next] and __in[__best] == __in[__best]):
        __best = __next
    __next += 1
__out = __best
"""


def search_in_order(sdfg: dace.SDFG) -> None:
    """Each result gets one iteration, and each array of pairs keeps only the indices."""
    searches = [(t, s) for t, s in statements.tasklets(sdfg, "_arg(max|min)_reduce_") if "_val_and" in t.code.as_string]
    if not searches or any(statements.tasklets(sdfg, "_arg(max|min)_extract_")):
        return
    for tasklet, state in searches:
        _search(state, tasklet)
    for tasklet, _ in statements.tasklets(sdfg):
        if re.fullmatch("_arg(max|min)_convert_", tasklet.label):
            tasklet.code = CodeBlock("__init = 0")
        elif tasklet.out_connectors.keys() == {"__out"} and _INDEX.search(tasklet.code.as_string):
            tasklet.code = CodeBlock(_INDEX.sub("", tasklet.code.as_string))
    for nested in sdfg.all_sdfgs_recursive():
        for desc in nested.arrays.values():
            desc.dtype = index_type(desc.dtype)
        for node in (node for state in nested.states() for node in state.nodes()):
            for connectors in (node.in_connectors, node.out_connectors):
                connectors.update({name: index_type(dtype) for name, dtype in connectors.items()})
        for edge in nested.all_interstate_edges():
            edge.data.assignments = {name: _INDEX.sub("", str(text)) for name, text in edge.data.assignments.items()}
        for code in (code for region in nested.all_control_flow_regions() for code in region.get_meta_codeblocks()):
            code.as_string = _INDEX.sub("", code.as_string)


def index_type(dtype: dace.typeclass) -> dace.typeclass:
    """The type that takes the place of ``dtype``."""
    return dtype.fields["idx"] if isinstance(dtype, dace.struct) and dtype.name == "_val_and_idx" else dtype


def _search(state: dace.SDFGState, tasklet: nodes.Tasklet) -> None:
    entry, read, written = (
        state.entry_node(tasklet),
        *(statements.edge_on(state, tasklet, c) for c in ("__in", "__out")),
    )
    (axis,) = re.findall(r"idx=(\w+)", tasklet.code.as_string)
    dim = entry.map.params.index(axis)
    count = sizes.with_integer_divisions(dace.symbolic.pystr_to_symbolic(entry.map.range[dim][1] + 1))
    spans = []
    for index, _, _ in read.data.subset:
        first, second, last = (sizes.substitute(sizes.plain(index), {axis: at}) for at in (0, 1, count - 1))
        spans.append((first, last, sizes.plain(second - first) or 1))
    read.data = Memlet(data=read.data.data, subset=dace.subsets.Range(spans), dynamic=True)  # as in indices.py
    entry.map.range[dim] = (0, 0, 1)
    for edge in state.memlet_path(written):
        edge.data.wcr = None
    search = _SEARCH.format(count=dace.symbolic.symstr(count), beats=">" if "max" in tasklet.label else "<")
    tasklet.code = CodeBlock("__out = 0" if count == 1 else search)
    tasklet.in_connectors = {"__in": dace.typeclass(None)}
