"""The parser computes both sides of ``i > 0 and a[i - 1] > 0``, so it reads elements that Python would not."""

import ast
from collections.abc import Iterator

import dace
from dace import data
from dace.sdfg import nodes

from transforms import flow
from transforms.dace_faults import statements


def maybe_unused(sdfg: dace.SDFG) -> set[str]:
    """The scalars and symbols from which a later operand of ``and`` or ``or`` is computed."""
    sources: dict[str, set[str]] = {}
    found: set[str] = set()
    for name, texts in flow.assigned_symbols(sdfg).items():
        for tree in map(ast.parse, filter(None, texts)):
            sources.setdefault(name, set()).update(statements.names_in(tree))
            found.update(_in_later_operands(tree))
    for region in sdfg.all_control_flow_regions():
        for code in region.get_meta_codeblocks():
            found.update(_in_later_operands(ast.parse(code.as_string)))
    for state in sdfg.states():
        for edge in state.edges():
            if isinstance(edge.dst, nodes.AccessNode) and isinstance(edge.dst.desc(sdfg), data.Scalar):
                inputs = state.in_edges(edge.src) if isinstance(edge.src, nodes.Tasklet) else [edge]
                sources.setdefault(edge.dst.data, set()).update(one.data.data for one in inputs)
        for tasklet in state.nodes():
            if isinstance(tasklet, nodes.Tasklet) and tasklet.language is dace.Language.Python:
                later = {name for line in tasklet.code.code for name in _in_later_operands(line)}
                found |= later | {edge.data.data for edge in state.in_edges(tasklet) if edge.dst_conn in later}
    for name in (waiting := list(found)):
        waiting += (more := sources.get(name, set()) - found)
        found |= more
    return {name for name in found if not isinstance(sdfg.arrays.get(name), data.Array)}


def _in_later_operands(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        for operand in node.values[1:] if isinstance(node, ast.BoolOp) else ():
            yield from statements.names_in(operand)
