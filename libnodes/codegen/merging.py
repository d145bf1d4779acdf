"""Makes one loop of several, where all operands allow it."""

from libnodes import expression
from libnodes.codegen.lanes import stride_along
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import Operands


def merge_loops(formula: Expr, target: Expr, loops: dict[Size, Size], operands: Operands) -> dict[str, Size]:
    """Makes one loop of neighbours that only walk through memory without gaps. Gives the values of those that go."""
    plain = [load for load in (*expression.loads(formula), target) if all(i.op == "index" for i in load.args)]
    stand_ins = {load: expression.load(str(n), (), load.dtype) for n, load in enumerate(plain)}
    used = expression.symbols(expression.rewrite(formula, on_load=lambda load: stand_ins.get(load, load)))
    gone: dict[str, Size] = {}
    inner = next(reversed(loops), None)
    for outer in list(loops)[-2::-1]:
        pairs = [(stride_along(load, outer, operands), stride_along(load, inner, operands)) for load in plain]
        if {str(outer), str(inner)} & used or not all(
            a is not None and b is not None and sizes.same(a, b * loops[inner]) for a, b in pairs
        ):
            inner = outer
        else:
            loops[inner] = sizes.plain(sizes.natural(loops.pop(outer)) * sizes.natural(loops[inner]))
            gone[str(outer)] = 0
    return gone
