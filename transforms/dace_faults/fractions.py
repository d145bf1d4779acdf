"""Keeps the fraction that ``/=`` or ``**=`` makes of an integer variable.

Simplification makes a symbol of the variable and copies its formula to where it is used, and C computes in integers.
"""

import ast
from collections.abc import Collection
from typing import Any

import dace
from dace import data
from dace.properties import CodeBlock

from transforms.dace_faults import statements
from transforms.dace_faults.operators import is_boolean
from transforms.dace_faults.source import Source
from transforms.dace_faults.temporaries import is_number
from transforms.dace_faults.views import Array


def compute_in_floats(sdfg: dace.SDFG, source: Source, labels: str) -> list[Array]:
    """Gives the symbols and scalars that now get a float. ``labels`` are those of the parser's tasklets."""
    updates = (node for _, node in source.walk() if isinstance(node, ast.AugAssign))
    if not any(isinstance(node.target, ast.Name) and isinstance(node.op, ast.Div | ast.Pow) for node in updates):
        return []
    found = []
    for tasklet, state in statements.tasklets(sdfg, labels):
        if text := _in_floats(tasklet.code.as_string, {*_floats(state.sdfg), *tasklet.in_connectors}):
            tasklet.code = CodeBlock(text)
            results = (edge.data.data for edge in state.out_edges(tasklet) if not _is_test(text))
            found += [(state.sdfg, name) for name in results if isinstance(state.sdfg.arrays.get(name), data.Scalar)]
    for nested in sdfg.all_sdfgs_recursive():
        floats = _floats(nested)
        for edge in nested.all_interstate_edges():
            for name, value in edge.data.assignments.items():
                if text := _in_floats(str(value), floats):
                    edge.data.assignments[name] = text
                    found += [(nested, name)] * (name in nested.symbols and not _is_test(text))
        for code in (code for region in nested.all_control_flow_regions() for code in region.get_meta_codeblocks()):
            if code.language == dace.Language.Python and (text := _in_floats(code.as_string, floats)):
                code.as_string = text
    return found


def _floats(sdfg: dace.SDFG) -> set[str]:
    types = sdfg.symbols | {name: desc.dtype for name, desc in sdfg.arrays.items()}
    return {name for name, dtype in types.items() if not is_number(dtype) or dtype.as_numpy_dtype().kind not in "biu"}


def _is_test(code: str) -> bool:
    last = ast.parse(code).body[-1]
    return is_boolean(getattr(last, "value", last), {})


def _in_floats(code: str, left_alone: Collection[str]) -> str | None:
    """``code`` with its fractions of integers computed in floats, or None if it has none."""
    before = ast.unparse(tree := ast.parse(code))
    after = ast.unparse(_Fractions({*left_alone, "dace", "math"}).visit(tree))
    return None if after == before else after


class _Fractions(ast.NodeTransformer):
    def __init__(self, left_alone: set[str]) -> None:
        self._left_alone = left_alone

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return node if ast.unparse(node.func) in ("ceiling", "floor") else self.generic_visit(node)

    def visit_BinOp(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        is_inverse = isinstance(node.op, ast.Pow) and isinstance(getattr(node.right, "op", None), ast.USub)
        if (is_inverse or isinstance(node.op, ast.Div)) and all(map(self._is_integer, ast.walk(node))):
            node.left = ast.BinOp(ast.Constant(1.0), ast.Mult(), node.left)
        return node

    def _is_integer(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Constant):
            return isinstance(node.value, int)
        return not isinstance(node, ast.Name) or node.id not in self._left_alone
