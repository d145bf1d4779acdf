"""The general operator: any formula over any operands."""

import dace.library
from dace import properties

from libnodes import expression
from libnodes.codegen.generated import generated
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import Axis, Operands, output_axes
from libnodes.operator import Cuts, Operator, bare_cuts


@dace.library.node
class Compute(Operator):
    """Gives each element of its result the value of ``body``, which loads from the node's connectors.

    Elementwise operators, broadcasts, transposes, slices, gathers and reductions are all of this one kind, so that
    fusing any two of them is substitution.
    """

    implementations = generated("Compute")

    body = properties.Property(
        dtype=Expr,
        default=expression.index(0),
        to_json=expression.to_json,
        from_json=lambda stored, *args, **kwargs: expression.from_json(stored),
        desc="One element of the result",
    )

    def __init__(self, body: Expr, origin: str = "") -> None:
        super().__init__(origin)
        self.body = body

    @classmethod
    def copy_of(cls, rank: int, dtype: str, origin: str = "") -> "Compute":
        """A node that copies ``_x``. The types and strides of its operands may differ."""
        return cls(expression.load("_x", output_axes(rank), dtype), origin)

    @classmethod
    def over_arrays(cls, body: Expr, origin: str = "") -> tuple["Compute", dict[str, str]]:
        """The node for a ``body`` whose loads name arrays, and the array that each of its connectors needs."""
        connectors: dict[str, str] = {}

        def on_connector(load: Expr) -> Expr:
            return expression.load(connectors.setdefault(load.value, f"_x{len(connectors)}"), load.args, load.dtype)

        node = cls(expression.rewrite(body, on_load=on_connector), origin)
        # Rewriting may fold a load away after it has seen it.
        loaded = {load.value for load in expression.loads(node.body)}
        return node, {connector: array for array, connector in connectors.items() if connector in loaded}

    @property
    def keeps_range(self) -> bool:  # type: ignore[override]
        return self.body.op == "load" or self.only_moves

    @property
    def only_moves(self) -> bool:
        """Whether each element is zero or one of the operands', chosen by its position alone, as in a join or a pad."""
        return _only_moves(self.body)

    def define(self, operands: Operands) -> Expr:
        return self.body

    def cut(self, operands: Operands, axis: Axis, start: Size, stop: Size) -> Cuts:
        cuts, name = bare_cuts(self.body, operands, axis, start, stop), str(axis.symbol)

        def into_cut(load: Expr) -> Expr:
            indices = (arg - start if dim in cuts[load.value] else arg for dim, arg in enumerate(load.args))
            return expression.load(load.value, indices, load.dtype)

        self.body = expression.rewrite(self.body, {name: axis.symbol + start}, into_cut)
        if axis.reduces:
            op, axes, extents = self.body.value
            shortened = dict(zip(axes, extents, strict=True)) | {name: sizes.plain(stop - start)}
            self.body = expression.reduce(op, shortened, self.body.args[0])
        return cuts


def _only_moves(value: Expr) -> bool:
    if value.op == "select":
        return not expression.loads(value.args[0]) and all(map(_only_moves, value.args[1:]))
    return all(i.op == "index" for i in value.args) if value.op == "load" else value.is_constant and value.value == 0
