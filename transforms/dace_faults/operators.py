"""Gives ``%``, ``//`` and ``~`` Python's meaning in tasklets, conditions and the assignments of symbols.

The parser converts ``%`` but not ``%=``. It leaves ``~`` of a boolean to C, where the result is always true.
"""

import ast
import re
from typing import Any

import dace
from dace.properties import CodeBlock

from transforms.dace_faults import statements


def follow_python(sdfg: dace.SDFG) -> None:
    _rewrite(sdfg, "%|//", _Divisions)
    for tasklet, _ in statements.tasklets(sdfg, "_Invert_"):  # the parser has chosen by its own types
        tasklet.code = CodeBlock(re.sub(r"\bnot ", "~", tasklet.code.as_string))


def negate_booleans(sdfg: dace.SDFG) -> None:
    """Needs NumPy's types. The parser takes ``np.all`` for an integer, and a sum of booleans for a boolean."""
    _rewrite(sdfg, "~", _Inversions)


def _rewrite(sdfg: dace.SDFG, signs: str, rule: "type[_Rule]") -> None:
    def rewritten(code: str, types: dict[str, dace.typeclass], on_symbols: bool = False) -> str:
        return ast.unparse(rule(types, on_symbols).visit(ast.parse(code))) if re.search(signs, code) else code

    for tasklet, state in statements.tasklets(sdfg):
        if re.search(signs, tasklet.code.as_string):
            edges = (edge for edge in state.in_edges(tasklet) if edge.data.data)
            types = {edge.dst_conn: state.sdfg.arrays[edge.data.data].dtype for edge in edges}
            tasklet.code = CodeBlock(rewritten(tasklet.code.as_string, state.sdfg.symbols | types))
    for nested in sdfg.all_sdfgs_recursive():
        types = nested.symbols | {name: desc.dtype for name, desc in nested.arrays.items()}
        for edge in nested.all_interstate_edges():
            assignments = edge.data.assignments.items()
            edge.data.assignments = {name: rewritten(str(text), types, on_symbols=True) for name, text in assignments}
        for code in (code for region in nested.all_control_flow_regions() for code in region.get_meta_codeblocks()):
            if code.language == dace.Language.Python and re.search(signs, code.as_string):
                code.as_string = rewritten(code.as_string, types, on_symbols=True)
        for edge in (edge for state in nested.states() for edge in state.edges() if edge.data.wcr):
            edge.data.wcr = rewritten(edge.data.wcr, {})


def is_boolean(node: ast.AST, types: dict[str, dace.typeclass]) -> bool:
    if isinstance(node, ast.BinOp):
        is_logical = isinstance(node.op, ast.BitAnd | ast.BitOr | ast.BitXor)
        return is_logical and is_boolean(node.left, types) and is_boolean(node.right, types)
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.Not) or (isinstance(node.op, ast.Invert) and is_boolean(node.operand, types))
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) in ("dace.bool_", "dace.bool")
    if isinstance(node, ast.Name | ast.Subscript):
        return types.get(ast.unparse(node).partition("[")[0]) == dace.bool_
    return isinstance(node, ast.Compare | ast.BoolOp) or (isinstance(node, ast.Constant) and type(node.value) is bool)


def has_floats(node: ast.AST, types: dict[str, dace.typeclass]) -> bool:
    """Whether ``node`` names a symbol or an array of floats."""
    return any(types.get(name) in (dace.float32, dace.float64) for name in statements.names_in(node))


def spelled_out(node: ast.AugAssign) -> ast.Assign:
    return ast.copy_location(ast.Assign([node.target], ast.BinOp(node.target, node.op, node.value)), node)


class _Rule(ast.NodeTransformer):
    def __init__(self, types: dict[str, dace.typeclass], on_symbols: bool) -> None:
        self._types = types
        self._functions: dict[Any, str] = {ast.Mod: "PyMod", **({ast.FloorDiv: "int_floor"} if on_symbols else {})}


class _Divisions(_Rule):
    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        name = self._functions.get(type(node.op))
        name = "py_floor" if name == "int_floor" and has_floats(node, self._types) else name
        return ast.Call(ast.Name(name), [node.left, node.right], []) if name else node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        return self.generic_visit(spelled_out(node) if type(node.op) in self._functions else node)


class _Inversions(_Rule):
    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return ast.UnaryOp(ast.Not(), node.operand) if is_boolean(node, self._types) else node
