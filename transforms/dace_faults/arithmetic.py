"""Gives the operations of Python tasklets the results that they have in NumPy, where DaCe gives C's."""

import ast
import re
from typing import Any

import dace
from dace import symbolic
from dace.properties import CodeBlock
from dace.sdfg import nodes

from libnodes import environments
from libnodes.formulas import sizes
from transforms.dace_faults import statements
from transforms.dace_faults.operators import spelled_out

_FUNCTIONS = {"PyMod": "remainder", "Mod": "remainder", "py_floor": "floor_divide", "round": "rint"}
_CANDIDATES = re.compile(r"//|\b(PyMod|Mod|py_floor|round|max|min|ceiling|numpy_\w+)\(")


@dace.library.environment
class NumpyArithmetic(environments.Environment):
    """Defines the functions ``math.numpy_*`` for tasklets."""

    headers = environments.headers("numpy.h")


def follow_numpy(sdfg: dace.SDFG) -> None:
    """Must come last, since DaCe can no longer turn the tasklets that this changes into symbols."""
    for tasklet, state in statements.tasklets(sdfg):
        types = [state.sdfg.arrays[edge.data.data].dtype for edge in state.all_edges(tasklet) if edge.data.data]
        types += [dtype for dtype in tasklet.in_connectors.values() if isinstance(dtype, dace.vector)]
        if _CANDIDATES.search(tasklet.code.as_string) and all(type(dtype) is dace.typeclass for dtype in types):
            types += [dtype for name, dtype in state.sdfg.symbols.items() if name in tasklet.free_symbols]
            has_floats = any(dtype.as_numpy_dtype().kind not in "biu" for dtype in types)
            code = ast.unparse(_Operations(tasklet, has_floats).visit(ast.parse(tasklet.code.as_string)))
            tasklet.code = CodeBlock(code)
            if "math.numpy_" in code:
                tasklet.environments = tasklet.environments | {NumpyArithmetic.full_class_path()}


def call(function: str, *arguments: ast.expr) -> ast.Call:
    """DaCe infers the type of a function of ``math`` from its arguments, and knows no other's."""
    return ast.Call(ast.Attribute(ast.Name("math"), f"numpy_{function}"), list(arguments), [])


class _Operations(ast.NodeTransformer):
    def __init__(self, tasklet: nodes.Tasklet, has_floats: bool) -> None:
        self._has_floats, self._is_numpy = has_floats, tasklet.label.startswith("_numpy_")

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return node  # DaCe treats an index as a size

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        return self.generic_visit(spelled_out(node) if isinstance(node.op, ast.FloorDiv) else node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return call("floor_divide", node.left, node.right) if isinstance(node.op, ast.FloorDiv) else node

    def visit_Call(self, node: Any) -> ast.AST:
        name = ast.unparse(node.func)
        if name == "ceiling":  # a length with a step, whose fraction C would truncate
            size = sizes.with_integer_divisions(symbolic.pystr_to_symbolic(ast.unparse(node)))
            return ast.parse(symbolic.symstr(size), mode="eval").body
        self.generic_visit(node)
        if name in ("max", "min") and self._has_floats and len(node.args) > 1:
            result, *others = node.args
            for other in others:
                result = call(f"{name}imum" if self._is_numpy else f"builtin_{name}", result, other)
            return result
        return call(_FUNCTIONS[name], *node.args) if name in _FUNCTIONS else node
