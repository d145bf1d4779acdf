"""Loops that only count, and the values that the backward pass needs from each of their iterations."""

import ast
from dataclasses import dataclass

import dace
from dace.sdfg.state import LoopRegion

from libnodes import Compute, dataflow, expression
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import output_axes
from transforms.flow import assigned_symbols
from transforms.training.program import steps_of


@dataclass(frozen=True)
class Counting:
    """A loop in which ``counter`` goes from 0 to before ``count``."""

    counter: Size
    count: Size

    @classmethod
    def of(cls, loop: LoopRegion) -> "Counting | None":
        """None unless ``loop`` has the head ``go != 0 and counter < count``, where only ``counter`` ever changes.

        Its nodes may use no symbol that it assigns, other than counters, since earlier values of those are lost.
        """
        assigned = {name: set(values) for name, values in assigned_symbols(loop.sdfg).items()}
        inner = {name for edge in loop.all_interstate_edges() for name in edge.data.assignments}
        changing = {name for name in inner if assigned[name] != {"0", f"{name} + 1"}}
        if any(changing & node.free_symbols for node, _ in steps_of(loop)):
            return None
        match ast.parse(loop.loop_condition.as_string, mode="eval").body:
            case ast.BoolOp(
                ast.And(),
                [
                    ast.Compare(ast.Name(go), [ast.NotEq()], [ast.Constant(0)]),
                    ast.Compare(ast.Name(name), [ast.Lt()], [end]),
                ],
            ) if assigned.get(go) == {"1"} and assigned.get(name) == {"0", f"{name} + 1"}:
                count = dace.symbolic.pystr_to_symbolic(ast.unparse(end))
                if not (names := sizes.names(count)) & assigned.keys():
                    return cls(sizes.symbol(name), sizes.substitute(count, {n: sizes.symbol(n) for n in names}))
        return None


def record(state: dace.SDFGState, name: str, loops: list[Counting]) -> Expr:
    """Keeps the value that ``state`` gives the array in each iteration of ``loops``. Gives a load of it."""
    x, counters = dataflow.operand(state.sdfg, name), [loop.counter for loop in loops]
    tape = dataflow.add_array(state, f"{name}_tape", [*(loop.count for loop in loops), *x.shape], x.dtype)
    source = next(access for access in state.data_nodes() if access.data == name)
    node = Compute(expression.load("_x", output_axes(len(loops) + len(x.shape))[len(loops) :], x.dtype), name)
    dataflow.add_operator(state, node, {"_x": source}, tape)
    tape.desc(state.sdfg).location = {}
    dataflow.restrict(state.in_edges(tape)[0].data, {dim: (at, at + 1) for dim, at in enumerate(counters)})
    return expression.load(tape.data, [*counters, *output_axes(len(x.shape))], x.dtype)
