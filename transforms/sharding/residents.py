"""A graph in which nothing moves between ranks but sums: each rank holds its own samples of a batch, and no others.

Every value stays what it is on one device. So the batch's size and a sample's number, where they are used as values,
are those of the whole batch.
"""

from collections.abc import Mapping
from typing import Any

import dace
import sympy

from libnodes import Compute, Operator, expression
from libnodes.errors import NodeRefusedError
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT
from libnodes.postponed import replace_node
from transforms.multidevice.schedule import make_resident, mark
from transforms.sharding.network import Operation, block_size

#: The number of this rank's first sample, and how many it has. The launcher gives them their values.
FIRST, COUNT = sizes.symbol("batch_first"), sizes.symbol("batch_count")
_BATCH = "batch"
_MIXES = "mixes the samples of a batch in a way that ranks cannot share. Train on one device."


def declare(sdfg: dace.SDFG, batch: str) -> None:
    """Makes every array resident, and sharded in the dimension that grows with the symbol ``batch``, if it has one."""
    for symbol in (FIRST, COUNT):
        sdfg.add_symbol(symbol.name, symbol.dtype)
    for desc in sdfg.arrays.values():
        make_resident(desc)
        mark(desc, _BATCH, batch)


class Residents:
    """The arrays that :func:`declare` has sharded. In any other graph there are none, and this changes nothing."""

    def __init__(self, sdfg: dace.SDFG) -> None:
        self._sdfg, self._origin = sdfg, ""
        self._batch = next((desc.location[_BATCH] for desc in sdfg.arrays.values() if _BATCH in desc.location), "")
        self.share = (FIRST, FIRST + COUNT) if self._batch else None
        #: The sharded dimension of each array.
        self.dims = {
            name: dim
            for name, desc in sdfg.arrays.items()
            for dim, extent in enumerate(desc.shape)
            if self._batch in sizes.names(extent)
        }
        #: How many neighbouring indices of that dimension belong to one sample. After a reshape of (tokens, batch)
        #: into one dimension, that is only one: a shard is then no box of the whole array, but has the same size.
        self._runs: dict[str, Size] = {}

    def _require(self, condition: Any) -> None:
        if not condition:
            raise NodeRefusedError(self._origin, _MIXES)

    def _quotient(self, a: Size, b: Size) -> Size:
        self._require((found := block_size(a, b)) is not None and self._batch not in sizes.names(found))
        return found

    def localize(self, op: Operation, node: Operator) -> Operator:
        """Has ``node``, the part of ``op`` that a rank runs, address its shards. Raises NodeRefusedError."""
        if not (dims := {connector: self.dims[array] for connector, array in op.arrays.items() if array in self.dims}):
            return node
        self._origin, batch, edges = node.origin, sizes.symbol(self._batch), node.edges(op.state)
        shapes = {connector: op.operands[connector].shape for connector in dims}
        each = {c: self._quotient(shapes[c][dim], batch) for c, dim in dims.items()}
        self._require(all(self._batch not in sizes.names(*shapes[c][:dim]) for c, dim in dims.items()))
        # How often each operand passes through the batch.
        turns = {c: self._quotient(each[c], self._runs.get(op.arrays[c], each[c])) for c in dims if c != RESULT}

        if is_resized := node.resize(self._batch, COUNT):
            self._require(RESULT in dims)
            followed = {c: sizes.product(shapes[c][:dim]) for c, dim in dims.items()}
        else:
            operands = Operator.operands(node, op.state)
            followed = {c: 1 for c, dim in dims.items() if sizes.same(operands[c].shape[dim], each[c] * COUNT)}
            others = {c: (dim, each[c]) for c, dim in dims.items() if c not in followed}
            self._require(followed and all(turns.get(c) == 1 and operands[c] == op.operands[c] for c in others))
            node = replace_node(op.state, node, self._confined(node.define(operands), others)) if others else node
        first, *rest = [turns[c] * lead for c, lead in followed.items() if c != RESULT] or [followed[RESULT]]
        self._require(all(sizes.same(first, other) for other in rest))
        self._require(is_resized or first == 1 or FIRST.name not in node.own_symbols())
        if RESULT in dims:
            run = self._quotient(each[RESULT], self._quotient(first, followed[RESULT]))
            self._require(sizes.same(self._runs.setdefault(op.result, run), run))

        for connector, dim in dims.items():
            memlet, local = edges[connector].data, {FIRST.name: 0, self._batch: COUNT}
            start = sizes.substitute(sizes.plain(memlet.subset[dim][0]), {FIRST.name: 0})
            self._require(block_size(start, batch * self._runs.get(memlet.data, each[connector])) is not None)
            start = sizes.substitute(start, local)
            memlet.subset[dim] = (start, start + each[connector] * COUNT - 1, 1)
        return node

    def _confined(self, formula: Expr, reads: Mapping[str, tuple[int, Size]]) -> Operator:
        """A node that computes ``formula`` if it only picks samples of its own rank, and fails otherwise."""

        def local(load: Expr) -> Expr:
            if load.value not in reads:
                return load
            dim, each = reads[load.value]
            if (row := load.args[dim] - FIRST * each).op == "index":
                row = expression.index(sympy.expand(row.value))
                self._require(FIRST.name not in sizes.names(row.value))
            value = expression.load(load.value, [*load.args[:dim], row, *load.args[dim + 1 :]], load.dtype)
            message = f"Node {self._origin!r} reads a sample that another rank holds"
            return expression.check(expression.within(row, 0, COUNT * each), value, message)

        return Compute(expression.rewrite(formula, on_load=local), self._origin)

    def shrink(self) -> None:
        """Cuts each array down to the rank's shard."""
        for desc in map(self._sdfg.arrays.get, self.dims):
            shape = [sizes.substitute(extent, {self._batch: COUNT}) for extent in desc.shape]
            desc.set_shape(shape, sizes.dense_strides(shape, sizes.memory_order(desc.strides)), sizes.product(shape))
