"""DaCe divides the sum of a mean as C does, by a count that C computes. That is negative for some empty slices."""

import ast
from typing import Any

import dace
import sympy
from dace import symbolic
from dace.properties import CodeBlock

from libnodes.formulas import sizes
from transforms.dace_faults import statements, views
from transforms.dace_faults.empty_slices import may_be_negative
from transforms.dace_faults.reductions import reductions_of
from transforms.dace_faults.source import Source


def divide_exactly(sdfg: dace.SDFG, source: Source) -> list[tuple[dace.SDFG, str]]:
    """Gives the symbols that simplification made of the means of integers. They need the type of a float."""
    if not any(isinstance(node, ast.Attribute) and node.attr == "mean" for _, node in source.walk()):
        return []
    for tasklet, _ in statements.tasklets(sdfg, "_elementwise_"):
        tree: Any = ast.parse(tasklet.code.as_string)
        if _is_quotient(quotient := tree.body[0].value) and quotient.left.id == "__inp":
            quotient.right = _count(quotient.right)
            tasklet.code = CodeBlock(ast.unparse(tree))
    sums, found = {views.root(one.state, one.result) for one in reductions_of(sdfg)}, []
    edges = [(owner, edge) for owner in sdfg.all_sdfgs_recursive() for edge in owner.all_interstate_edges()]
    for nested, edge in edges:
        for name, text in edge.data.assignments.items():
            tree = ast.parse(str(text), mode="eval")
            quotients: list[Any] = list(filter(_is_quotient, ast.walk(tree)))
            for quotient in (quotient for quotient in quotients if (nested, quotient.left.id) in sums):
                if nested.arrays[quotient.left.id].dtype.as_numpy_dtype().kind in "biu":
                    quotient.left = ast.BinOp(ast.Constant(1.0), ast.Mult(), quotient.left)
                    found += [(nested, name)] * (not isinstance(tree.body, ast.Compare | ast.BoolOp))
                quotient.right = _count(quotient.right)
                edge.data.assignments[name] = ast.unparse(tree)
    return found


def _is_quotient(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div) and isinstance(node.left, ast.Name)


def _count(node: ast.expr) -> ast.expr:
    powers = (factor.as_base_exp() for factor in sympy.Mul.make_args(symbolic.pystr_to_symbolic(ast.unparse(node))))
    count = sizes.product((sizes.maximum(n, 0) if may_be_negative(n) else n) ** times for n, times in powers)
    return ast.parse(symbolic.symstr(sizes.with_integer_divisions(sympy.sympify(count))), mode="eval").body
