"""Keeps the library nodes inside multi-device maps through ``sdfg.expand_library_nodes()``.

What they expand to depends on the devices, and on the strides of each rank's part of an array. Neither is known until
the program is compiled. DaCe leaves no library node in place, so a tasklet stands in for each until then.
"""

import ast
import json
from typing import Any

import dace
from dace import properties, symbolic
from dace.sdfg import nodes
from dace.sdfg import utils as sdfg_utils

from libnodes import expression
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size

#: In the location of such a tasklet, which holds the node.
_KEY = "communication"


def is_in_multidevice_map(state: dace.SDFGState, node: nodes.Node) -> bool:
    while (scope := state.entry_node(node)) is None and state.sdfg.parent is not None:
        node, state = state.sdfg.parent_nsdfg_node, state.sdfg.parent
    return scope is not None and (scope.schedule.name == "GPU_Multidevice" or is_in_multidevice_map(state, scope))


def postpone(state: dace.SDFGState, node: nodes.LibraryNode) -> None:
    """The tasklet's code names the node's symbols, so that DaCe keeps and replaces them."""
    code = f"{_KEY}({', '.join(sorted(node.free_symbols))})"
    stand_in = nodes.Tasklet(node.label, node.in_connectors, node.out_connectors, code, side_effects=True)
    stand_in.location = {_KEY: json.dumps(node.to_json(state))}
    replace_node(state, node, stand_in)


def resume(sdfg: dace.SDFG) -> None:
    """Puts back each node that was postponed."""
    for stand_in, state in list(sdfg.all_nodes_recursive()):
        if isinstance(stand_in, nodes.Tasklet) and _KEY in stand_in.location:
            context = {"sdfg": state.sdfg, "sdfg_state": state, "version": dace.__version__}
            node = nodes.LibraryNode.from_json(json.loads(stand_in.location[_KEY]), context)
            call = stand_in.code.code[0].value
            pairs = zip(sorted(node.free_symbols), call.args, strict=False)
            _substitute(node, {name: _value(arg) for name, arg in pairs if ast.unparse(arg) != name})
            for keyword in call.keywords:  # the first release named properties
                setattr(node, keyword.arg, _value(keyword.value))
            replace_node(state, stand_in, node)


def _substitute(node: nodes.Node, values: dict[str, Size]) -> None:
    for prop, value in list(node.properties()) if values else ():
        if isinstance(value, Expr):
            setattr(node, prop.attr_name, expression.rewrite(value, values))
        elif isinstance(prop, properties.ShapeProperty):
            setattr(node, prop.attr_name, tuple(sizes.substitute(size, values) for size in value))
        elif isinstance(prop, properties.SymbolicProperty):
            setattr(node, prop.attr_name, sizes.substitute(value, values))


def _value(node: ast.expr) -> object:
    return (
        tuple(map(_value, node.elts)) if isinstance(node, ast.List) else symbolic.pystr_to_symbolic(ast.unparse(node))
    )


def replace_node(state: dace.SDFGState, old: nodes.Node, new: Any) -> Any:
    """Gives ``new``, which takes over the inputs and the edges of ``old``."""
    new.in_connectors = dict(old.in_connectors)
    state.add_node(new)
    sdfg_utils.change_edge_dest(state, old, new)
    sdfg_utils.change_edge_src(state, old, new)
    state.remove_node(old)
    return new
