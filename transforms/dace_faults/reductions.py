"""Corrects how DaCe reduces.

Its ``all`` starts from False. Its ``max`` and ``min`` drop NaN, and start from the largest finite number.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import dace
import numpy as np
from dace.frontend.operations import detect_reduction_type
from dace.libraries.standard import Reduce
from dace.properties import CodeBlock
from dace.sdfg import nodes

from transforms.dace_faults import statements, views
from transforms.multidevice.conflicts import KEEPING_NAN, literal

_EXTREMES = {dace.ReductionType.Max: "max", dace.ReductionType.Min: "min"}


@dataclass(frozen=True)
class Reduction:
    """A ``Reduce`` node, or the tasklet that its expansion accumulates with."""

    node: Reduce | nodes.Tasklet
    state: dace.SDFGState

    @property
    def operand(self) -> nodes.AccessNode:
        return self.state.memlet_path(next(e for e in self.state.in_edges(self.node) if e.data.data))[0].src

    @property
    def result(self) -> nodes.AccessNode:
        return self._path[-1].dst

    @property
    def types(self) -> list[dace.typeclass]:
        """Those of the operand and of the result."""
        return [node.desc(self.state.sdfg).dtype for node in (self.operand, self.result)]

    @property
    def _path(self) -> list[Any]:
        return list(self.state.memlet_path(self.state.out_edges(self.node)[0]))

    @property
    def kind(self) -> dace.ReductionType:
        return detect_reduction_type(self.node.wcr if isinstance(self.node, Reduce) else self._path[0].data.wcr)

    def _starts(self) -> list[nodes.Tasklet]:
        found = statements.tasklets(self.state.sdfg, "reduce_init")
        ends = ((node, state, state.memlet_path(state.out_edges(node)[0])[-1].dst) for node, state in found)
        array = views.root(self.state, self.result)
        return [node for node, state, end in ends if views.root(state, end) == array]

    def replace_start(self, wrong: float, right: str) -> None:
        def is_wrong(text: Any) -> bool:
            try:
                value = ast.literal_eval(str(text))
            except ValueError:
                return False
            return value is not None and bool(np.isclose(value, wrong, 1e-3, 0))

        if isinstance(self.node, Reduce):
            self.node.identity = right if is_wrong(self.node.identity) else self.node.identity
        for start in self._starts() if isinstance(self.node, nodes.Tasklet) else ():
            if is_wrong(start.code.as_string.partition("= ")[2]):
                start.code = CodeBlock(f"__out = {right}")

    def resolve_with(self, wcr: str) -> None:
        if isinstance(self.node, Reduce):
            self.node.wcr = wcr
        for edge in self._path if isinstance(self.node, nodes.Tasklet) else ():
            edge.data.wcr = wcr


def reductions_of(sdfg: dace.SDFG) -> Iterator[Reduction]:
    found = [Reduction(node, state) for node, state in sdfg.all_nodes_recursive() if isinstance(node, Reduce)]
    expanded = statements.tasklets(sdfg, "identity")
    found += [Reduction(node, state) for node, state in expanded if [e for e in state.out_edges(node) if e.data.wcr]]
    return (one for one in found if all(isinstance(end, nodes.AccessNode) for end in (one.operand, one.result)))


def correct(sdfg: dace.SDFG) -> None:
    for reduction in reductions_of(sdfg):
        kind, dtype = reduction.kind, reduction.types[0]
        if kind == dace.ReductionType.Logical_And:
            reduction.replace_start(0, "1")
        # An expansion that the user chose may know only DaCe's own resolutions.
        is_chosen = isinstance(reduction.node, Reduce) and reduction.node.implementation not in (None, "auto", "pure")
        if kind in _EXTREMES and dtype in (dace.float32, dace.float64) and not is_chosen:
            sign = 1 if kind == dace.ReductionType.Min else -1
            reduction.replace_start(sign * float(np.finfo(dtype.type).max), literal(sign * np.inf))
            reduction.resolve_with(KEEPING_NAN[_EXTREMES[kind]])


def expand_conversions(sdfg: dace.SDFG) -> None:
    """Has each reduction whose result has another type than its operand accumulate in that type.

    DaCe's sequential expansion does not. Over axes of length 1 the other gives a copy, which must become a map.
    """
    for reduction in reductions_of(sdfg):
        node, state = reduction.node, reduction.state
        if isinstance(node, Reduce) and node.implementation in (None, "auto", "pure") and len({*reduction.types}) > 1:
            node.implementation = "pure"
            lengths = next(edge for edge in state.in_edges(node) if edge.data.data).data.subset.size()
            if all(lengths[axis] == 1 for axis in node.axes or range(len(lengths))):
                node.expand(state)
