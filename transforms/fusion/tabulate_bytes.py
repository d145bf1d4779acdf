"""Looks up what is a long function of one byte, such as an activation between two quantizations."""

from libnodes import Compute, expression
from libnodes.expression import Expr, cast
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.space import output_axes
from transforms.base import GraphPass
from transforms.graph import Access, Graph

_VALUES = 256
#: A function of no more operations, and no slow one, is as fast as a lookup. Each quantization has about ten.
_MOST_OPERATIONS = 20
_SLOW = ("exp", "log", "pow", "tanh", "erf", "sigmoid", "swish", "gelu", "gelu_tanh")
_FEWEST_RESULTS, _TYPICAL_SIZE = 8 * _VALUES, 64
#: The type of a table for each type of value. Processors gather nothing narrower.
_STORED = {"float32": "float32", **dict.fromkeys(("int8", "uint8", "int16", "uint16", "int32"), "int32")}


class TabulateBytes(GraphPass):
    """Works out such a function for all 256 values first. Run it after :class:`FuseElementwise`, for CPUs."""

    def rewrite(self, graph: Graph) -> int:
        count = 0
        for node in graph.operators():
            size = sizes.guess(sizes.product(graph.shape(graph.result(node))), _TYPICAL_SIZE)
            if isinstance(node, Compute) and size >= _FEWEST_RESULTS and _bytes(node.body):
                count += _tabulate(graph, node)
        return count


def _tabulate(graph: Graph, node: Compute) -> bool:
    body, result, tables = _inside_pads(graph.body_over_arrays(node)), graph.result(node), list[Access]()
    while found := next(((key, root) for key in _bytes(body) for root in _long_functions(body, key)), None):
        key, root = found
        first, stored = int(dtypes.lowest(key.dtype)), _STORED[root.dtype]
        entry = expression.replaced(root, {key: cast(expression.index(output_axes(1)[0] + first), key.dtype)})
        table = graph.new_array(result, [_VALUES], stored)
        tables.append(graph.add_compute(cast(entry, stored), [], table, node.origin))
        place = cast(key, "int32") - first if first else cast(key, "int32")
        value = cast(expression.load(table.data, [cast(place, "int64")], stored), root.dtype)
        body = expression.replaced(body, {root: value})
    if tables:
        graph.add_compute(body, [*graph.inputs(node).values(), *tables], result, node.origin)
        graph.remove(node)
    return bool(tables)


def _bytes(body: Expr) -> list[Expr]:
    return [part for part in expression.walk(body) if part.dtype in ("int8", "uint8") and not part.is_constant]


def _long_functions(body: Expr, key: Expr) -> list[Expr]:
    """The largest parts of ``body`` that depend on ``key`` alone, if they are worth a table."""
    parts, below = expression.walk(body), {key: frozenset[Expr]()}
    for part in parts:
        varying = [arg for arg in part.args if not arg.is_constant]
        if varying and part.op not in ("load", "reduce", "check") and all(arg in below for arg in varying):
            below[part] = frozenset([part]).union(*(below[arg] for arg in varying))
    used = {body}.union(*(part.args for part in parts if part not in below))
    return [
        root
        for root, steps in below.items()
        if root in used
        and root.dtype in _STORED
        and (len(steps) > _MOST_OPERATIONS or any(s.op in _SLOW for s in steps))
    ]


def _inside_pads(body: Expr) -> Expr:
    """Turns ``f(x if inside else 0)`` into ``f(x) if inside else f(0)``, so that a pad ends no function."""
    done: dict[Expr, Expr] = {}
    for part in expression.walk(body):
        args = tuple(done[arg] for arg in part.args)
        done[part] = Expr(part.op, args, part.dtype, part.value)
        varying = {arg for arg in args if not arg.is_constant}
        if len(varying) != 1 or part.op in ("load", "reduce", "check", "select"):
            continue
        if (pad := varying.pop()).op == "select" and pad.args[2].is_constant and not expression.loads(pad.args[0]):
            sides = ([side if arg is pad else arg for arg in args] for side in pad.args[1:])
            found = (cast(x[0], part.value) if part.op == "cast" else expression.call(part.op, *x) for x in sides)
            done[part] = expression.select(pad.args[0], *found)
    return done[body]
