"""Arrays of indices. The parser takes a target to be as long as its indices, and a negative one to be an offset."""

import ast

import dace
import sympy
from dace import symbolic
from dace.properties import CodeBlock

from libnodes.formulas import sizes
from transforms.dace_faults import statements
from transforms.dace_faults.source import items_of


def widen_and_wrap(sdfg: dace.SDFG) -> None:
    for tasklet, state in statements.tasklets(sdfg, r"(strided_)?(aug)?assign_\d+_\d+|indirection"):
        tree = ast.parse(tasklet.code.as_string)
        extents = {}
        for subscript in (node for node in ast.walk(tree) if isinstance(node, ast.Subscript)):
            names = [ast.unparse(item) for item in items_of(subscript)]
            edge = statements.edge_on(state, tasklet, ast.unparse(subscript.value))
            if edge is None or not tasklet.in_connectors.keys() >= set(names):
                continue
            shape, subset = state.sdfg.arrays[edge.data.data].shape, edge.data.subset
            dims = [dim for dim, extent in enumerate(subset.size()) if extent != 1]
            if len(dims) != len(names):
                continue
            for name, dim in zip(names, dims, strict=True):
                if tasklet.label != "indirection" and subset[dim][0] == 0:
                    subset[dim] = (0, shape[dim] - 1, 1)
                extents[name] = sympy.sympify(subset.size()[dim])
            edge.data.dynamic |= edge.dst is tasklet  # or a kernel's pointer into a view lacks its const
            for item in items_of(subscript):
                item.id = f"{item.id}_wrapped"  # type: ignore[attr-defined]
        if extents:
            lengths = {name: symbolic.symstr(sizes.with_integer_divisions(extent)) for name, extent in extents.items()}
            wraps = [f"{i}_wrapped = dace.int64({i} + ({n}) if {i} < 0 else {i})" for i, n in lengths.items()]
            tasklet.code = CodeBlock("\n".join([*wraps, ast.unparse(tree)]))
            statements.update_outer_memlets(state, tasklet)
