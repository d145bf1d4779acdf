"""Reads formulas across operators, so that a pattern matches however it was cut into nodes."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import ml_dtypes

from libnodes import Compute, Operator, Reshape, expression
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import output_axes, places
from transforms.graph import Access, Graph


class Reader:
    """Gives formulas whose loads name arrays, and replaces such loads by the formulas that made them."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.arrays = {access.data: access for access in graph.state.data_nodes()}

    def axes(self, access: Access) -> list[Size]:
        shape = self.graph.shape(access)
        return list(places(shape))

    def element(self, access: Access, at: Sequence[Size] | None = None) -> Expr:
        self.arrays[access.data] = access
        return expression.load(access.data, self.axes(access) if at is None else at, self.graph.dtype(access))

    def dtype(self, load: Expr) -> str:
        """The type in which the element is stored."""
        return self.graph.dtype(self.arrays[load.value])

    def writer(self, value: Expr) -> Operator | None:
        return self.graph.writer(self.arrays[value.value]) if value.op == "load" else None

    def step(self, value: Expr) -> Expr | None:
        """The formula behind a load, if a general operator or a reshape wrote that element."""
        node = self.writer(value)
        if not isinstance(node, Compute | Reshape) or any(position.op != "index" for position in value.args):
            return None
        formula, inputs = node.formula(self.graph.state), self.graph.inputs(node)
        bound = {axis for part in expression.walk(formula) if part.op == "reduce" for axis in part.value[1]}
        if bound & expression.symbols(value):
            return None
        self.arrays.update({access.data: access for access in inputs.values()})
        positions = {str(axis): i.value for axis, i in zip(output_axes(len(value.args)), value.args, strict=True)}
        return expression.rewrite(formula, positions, lambda x: expression.load(inputs[x.value].data, x.args, x.dtype))

    def copies(self, value: Expr) -> Iterator[Expr]:
        """``value``, and then whatever it is a copy of, down to the operation that computes it."""
        found: Expr | None = value
        while found is not None:
            yield found
            is_rounding = found.op == "cast" and found.dtype == found.args[0].dtype
            found = found.args[0] if is_rounding else self.step(found)

    def opened(self, value: Expr) -> Expr:
        """The operation that computes ``value``, or failing that the load that it is a copy of."""
        *_, last = self.copies(value)
        return last

    def source(self, value: Expr) -> Expr:
        """The earliest load that ``value`` is a copy of."""
        return next((found for found in reversed(list(self.copies(value))) if found.op == "load"), value)

    def split_constant(self, value: Expr, op: str) -> tuple[Expr, float] | None:
        """``(x, c)`` if ``value`` is the commutative ``op`` of x and a number c. Dividing counts as multiplying."""
        value = self.opened(value)
        if value.op == "div" and op == "mul" and (divisor := self.opened(value.args[1])).is_constant and divisor.value:
            return value.args[0], 1 / divisor.value
        if value.op == op:
            for x, other in (value.args, value.args[::-1]):
                if (constant := self.opened(other)).is_constant:
                    return x, constant.value
        return None

    def reduction(self, value: Expr, op: str) -> tuple[Expr, dict[Size, Size]] | None:
        """The term and the axes of ``value``, if it is a reduction with ``op``."""
        value = self.opened(value)
        if value.op != "reduce" or value.value[0] != op:
            return None
        return value.args[0], dict(zip(map(sizes.symbol, value.value[1]), value.value[2], strict=True))

    def is_same(self, a: Expr, b: Expr) -> bool:
        return self.source(a) is self.source(b)

    def whole(self, value: Expr, like: Access) -> Access | None:
        """The array of the shape of ``like`` that ``value`` reads element for element."""
        for found in self.copies(value):
            if found.op == "load":
                access = self.arrays[found.value]
                if sizes.same_shape(self.graph.shape(access), self.graph.shape(like)) and found is self.element(access):
                    return access
        return None

    def as_array(self, value: Expr, shape: Sequence[Size], dtype: str, like: Access, origin: str) -> Access:
        """An array whose elements are ``value``: the one that it reads, if that will do, else a new one."""
        graph = self.graph
        if value.op == "load":
            access = self.arrays[value.value]
            is_alike = sizes.same_shape(graph.shape(access), shape) and graph.dtype(access) == dtype
            if is_alike and value is self.element(access):
                return access
        made = graph.new_array(like, shape, dtype)
        self.arrays[made.data] = made
        return graph.add_compute(value, {self.arrays[load.value] for load in expression.loads(value)}, made, origin)

    def replace(self, old: Operator, new: Operator, inputs: dict[str, Access]) -> None:
        """Has ``new`` write the result of ``old``, and removes what only ``old`` needed."""
        graph = self.graph
        graph.add(new, inputs, graph.result(old))
        unused = [old]
        while unused:
            if (node := unused.pop()) not in graph:
                continue
            producers = {access: graph.writer(access) for access in graph.inputs(node).values()}
            graph.remove(node)
            unused += [p for a, p in producers.items() if p and graph.is_private(a) and not graph.readers(a)]

    def replace_by_formula(self, old: Operator, body: Expr) -> None:
        """As :meth:`replace`, with a node for ``body``, whose loads name arrays."""
        new, names = Compute.over_arrays(body, old.origin)
        self.replace(old, new, {connector: self.arrays[name] for connector, name in names.items()})


class BoundedReader(Reader):
    """Shortens the indices that reshapes and broadcasts leave, since each axis is below its entry in ``extents``."""

    def __init__(self, reader: Reader, extents: Mapping[Size, Size]) -> None:
        self.graph, self.arrays, self.extents = reader.graph, reader.arrays, extents

    def step(self, value: Expr) -> Expr | None:
        return None if (found := super().step(value)) is None else self.shortened(found)

    def shortened(self, value: Expr) -> Expr:
        indices = (part for part in expression.walk(value) if part.op == "index")
        return expression.replaced(
            value, {i: expression.index(sizes.within_extents(i.value, self.extents)) for i in indices}
        )

    def is_inside(self, load: Expr) -> bool:
        """Whether each index is plainly inside the array."""
        pairs = zip(load.args, self.graph.shape(self.arrays[load.value]), strict=True)
        return all(i.op == "index" and (i.value == 0 or sizes.same(self.extents.get(i.value, -1), n)) for i, n in pairs)

    def uncopied(self, value: Expr, suits: Callable[[Expr], bool]) -> Expr:
        """The earliest load that ``suits`` and that ``value`` is a copy of, with no rounding between them."""
        if value.op != "load":
            return value
        earliest, dtype = value, self.dtype(value)
        for found in (found for found in self.copies(value) if found.op == "load"):
            if dtype not in (own := self.dtype(found), dtypes.widened(own)):
                break
            dtype = own
            if all(i.op == "index" for i in found.args) and suits(found):
                earliest = found
        return earliest


def is_near(found: float, wanted: float, dtype: str) -> bool:
    """Whether ``found`` is ``wanted``, as far as a few roundings to ``dtype`` let one tell."""
    return abs(found - wanted) <= 2 * float(ml_dtypes.finfo(dtypes.to_numpy(dtype)).eps) * abs(wanted)
