"""DaCe stores the assignment of a symbol as a formula of integers, so ``x / 3`` comes back as ``int_floor(x, 3)``.

It stores ``x // 3`` as it is written, so the two can be told apart.
"""

import ast

import dace

from transforms.dace_faults.operators import has_floats
from transforms.dace_faults.source import Source


def restore_and_protect(sdfg: dace.SDFG) -> None:
    """Gives floats their divisions back, with divisors that DaCe does not take for integers when it stores them."""
    for nested in sdfg.all_sdfgs_recursive():
        divisions = _Divisions(nested.symbols | {name: desc.dtype for name, desc in nested.arrays.items()})
        for edge in nested.all_interstate_edges():
            for name, text in edge.data.assignments.items():
                if "/" in str(text) or "int_floor" in str(text):
                    edge.data.assignments[name] = ast.unparse(divisions.visit(ast.parse(str(text))))


def refuse_rounded(sdfg: dace.SDFG, source: Source) -> None:
    """Refuses a graph in which ``/=`` of an integer variable has become a floor division."""
    rounded = {
        name
        for nested in sdfg.all_sdfgs_recursive()
        for edge in nested.all_interstate_edges()
        for name, text in edge.data.assignments.items()
        if "int_floor" in str(text) and not has_floats(ast.Name(name), nested.symbols)
    }
    for function, node in source.walk():
        if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Div) and ast.unparse(node.target) in rounded:
            raise function.refusal(node, "became a floor division when DaCe stored the graph. Write `x = x / y`.")


class _Divisions(ast.NodeTransformer):
    def __init__(self, types: dict[str, dace.typeclass]) -> None:
        self._types = types

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func) == "int_floor" and has_floats(node, self._types):
            return self.visit_BinOp(ast.BinOp(node.args[0], ast.Div(), node.args[1]))
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Div) and has_floats(node, self._types):
            node.right = _with_float_factors(node.right)
        return node


def _with_float_factors(node: ast.expr) -> ast.expr:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        node.left, node.right = _with_float_factors(node.left), _with_float_factors(node.right)
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        node.operand = _with_float_factors(node.operand)
    return ast.Constant(float(node.value)) if isinstance(node, ast.Constant) and type(node.value) is int else node
