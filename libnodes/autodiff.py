"""DaCe's ``add_backward_pass``, with the gradients of the functions of :mod:`libnodes.nodes.functions` registered.

``libnodes`` does not import it, since ``dace.autodiff`` loads PyTorch, ONNX and ONNX Runtime where they are installed.
"""

import copy
import dataclasses
import importlib.util
import sys

import dace
from dace import Memlet, subsets
from dace.registry import autoregister_params
from dace.sdfg import nodes

from libnodes.dataflow import Appender, End
from libnodes.formulas import sizes
from libnodes.formulas.space import RESULT, output_axes
from libnodes.nodes.staged import DATA, Function, Stages

# With onnx but no PyTorch, importing DaCe's own ONNX frontend crashes. ``dace.autodiff`` can do without it.
_FRONTEND = "dace.frontend.ml.onnx"
_is_hidden = importlib.util.find_spec("torch") is None and sys.modules.setdefault(_FRONTEND, None) is None  # type: ignore[arg-type]
try:
    from dace.autodiff import BackwardContext, BackwardImplementation, BackwardResult, add_backward_pass
finally:
    if _is_hidden:
        del sys.modules[_FRONTEND]

__all__ = ["add_backward_pass"]

_GIVEN, _FOUND = "_y_gradient", "_data_gradient"


@autoregister_params(node_type=Function, name="shoal")
class _Backward(BackwardImplementation):
    """A nested SDFG that runs the node's ``gradient``, and adds its result to what is there."""

    @staticmethod
    def backward(
        forward_node: Function,
        context: BackwardContext,
        given_gradients: list[str],
        required_gradients: list[str],
    ) -> tuple[nodes.Node, BackwardResult]:
        edges = forward_node.edges(context.forward_state)
        outer = {_GIVEN if connector == RESULT else connector: edge.data for connector, edge in edges.items()}
        sdfg = dace.SDFG(f"{forward_node.label}_backward")
        state = sdfg.add_state()

        def connected(name: str, memlet: Memlet) -> Memlet:
            desc = context.forward_sdfg.arrays[memlet.data]
            sdfg.add_array(name, desc.shape, desc.dtype, desc.storage, strides=desc.strides, total_size=desc.total_size)
            return Memlet(data=name, subset=copy.deepcopy(memlet.subset))

        out = Appender(state)
        out.ends = {name: End(state.add_read(name), None, connected(name, memlet)) for name, memlet in outer.items()}
        operands, s = forward_node.operands(context.forward_state), Stages(out, forward_node.origin, "t_backward")
        s.wanted = [DATA]
        found = forward_node.gradient(operands, dataclasses.replace(operands.pop(RESULT), connector=_GIVEN), s)
        term = s.compute(operands[DATA].shape, lambda *at: found[DATA], operands[DATA].dtype)
        _add_to(state, out.end(term.connector).node, connected(_FOUND, outer[DATA]))
        for unread in [node for node in state.data_nodes() if state.degree(node) == 0]:
            state.remove_node(unread)
            sdfg.remove_data(unread.data)
            del outer[unread.data]
        for access in state.data_nodes():
            # Inlining puts these in the place of DaCe's own, which say that a gradient starts as zeros.
            access.setzero = access.data in (_GIVEN, _FOUND)

        nested = context.backward_state.add_nested_sdfg(sdfg, dict.fromkeys(outer), {_FOUND: None})
        return nested, BackwardResult(required_grad_names={DATA: _FOUND}, given_grad_names={RESULT: _GIVEN})


def _add_to(state: dace.SDFGState, term: nodes.AccessNode, total: Memlet) -> None:
    """Other nodes add to the same gradient. Each element gets one term from this map, so it needs no atomics."""
    shape = term.desc(state.sdfg).shape
    at = output_axes(len(shape))
    places = [sizes.plain(first) + i * sizes.plain(step) for i, (first, _, step) in zip(at, total.subset, strict=True)]
    added = Memlet(data=total.data, subset=subsets.Range.from_indices(places), wcr="lambda a, b: a + b")
    added.wcr_nonatomic = True
    state.add_mapped_tasklet(
        "add_gradient",
        {str(i): (0, extent - 1, 1) for i, extent in zip(at, shape, strict=True)},
        {"_term": Memlet(data=term.data, subset=subsets.Range.from_indices(at))},
        "_total = _term",
        {"_total": added},
        external_edges=True,
        input_nodes={term.data: term},
    )
