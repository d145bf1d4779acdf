"""Tells the GPU's attention which tiles of its mask it can skip, and which it need not read."""

from collections import defaultdict

import dace

from libnodes import Attention, Compute, dataflow, expression
from libnodes.expression import Expr, equal, index, select
from libnodes.formulas import sizes
from libnodes.formulas.space import output_axes, reduction_axes
from transforms.base import Pass

#: The queries and the keys of a tile, as in ``support/cuda/attention.cu``.
_TILE = 64
#: A summary reads the mask twice, which pays if the heads of all layers read it this often.
_FEWEST_READS = 4


class SummarizeMasks(Pass):
    """Gives each fused :class:`Attention` with a mask its ``_tiles``. Layers that share a mask share them too.

    Run it after :class:`Offload`.
    """

    forbids = ("sequenced",)

    def transform(self, sdfg: dace.SDFG) -> int:
        count = 0
        for state in sdfg.states():
            sharing = defaultdict(list)
            for node in filter(lambda node: isinstance(node, Attention), state.scope_children()[None]):
                edges = node.edges(state)
                if "_mask" in edges and "_tiles" not in edges and node.choose_expansion(state) == "fused":
                    mask, lengths = edges["_mask"], [node.operands(state)[name].shape[2] for name in ("_q", "_k")]
                    sharing[mask.src, str(mask.data.subset), node.causal, *lengths].append(node)
            count += sum(_summarize(state, nodes) for nodes in sharing.values())
        return count


def _summarize(state: dace.SDFGState, nodes: list[Attention]) -> bool:
    node = nodes[0]
    operands, edge = node.operands(state), node.edges(state)["_mask"]
    mask, (_, heads, queries, _), keys = operands["_mask"], operands["_q"].shape, operands["_k"].shape[2]
    reads = len(nodes) * (sizes.guess(heads, _FEWEST_READS) if mask.shape[1] == 1 else 1)
    if reads < _FEWEST_READS or sizes.guess(keys, 2 * _TILE) <= _TILE:
        return False
    (b, h, row, column), (i, j) = output_axes(4), reduction_axes(2)
    rows = queries if node.causal else mask.shape[2]

    def added(*at: sizes.Size) -> Expr:
        return mask[tuple(0 if n == 1 else place for place, n in zip(at, mask.shape, strict=True))]

    def compute(body: Expr, shape: list[sizes.Size], **more: dace.nodes.AccessNode) -> dace.nodes.AccessNode:
        result, step = dataflow.add_array(state, f"{node.label}_tiles", shape, "float32"), Compute(body, node.origin)
        result.desc(state.sdfg).storage, step.schedule = edge.src.desc(state.sdfg).storage, node.schedule
        state.add_node(step)
        for connector, end in {"_mask": dataflow.End(edge.src, edge.src_conn, edge.data), "_y": result, **more}.items():
            dataflow.connect(state, step, connector, end)
        return result

    seen = sizes.minimum(keys, row + 1) if node.causal else keys
    largest = compute(expression.reduce("max", {j: seen}, added(b, h, row, j)), [*mask.shape[:2], rows])

    # Beside a key whose mask is far higher, a hidden one has no weight for any plausible score.
    hiding = -65504.0 if operands["_q"].dtype == "float16" else -1e30
    value = added(b, h, row * _TILE + i, column * _TILE + j)
    is_hidden = (value <= hiding) & (expression.load("_largest", [b, h, row * _TILE + i], "float32") > hiding / 2)
    extents = {i: sizes.minimum(_TILE, rows - row * _TILE), j: sizes.minimum(_TILE, keys - column * _TILE)}
    any_seen, any_added = (
        expression.reduce("max", extents, select(flag, index(0), 1)) for flag in (is_hidden, equal(value, 0))
    )
    shape = [*mask.shape[:2], sizes.ceil_div(rows, _TILE), sizes.ceil_div(keys, _TILE)]
    tiles = compute(expression.cast(any_seen * (1 + any_added), "float32"), shape, _largest=largest)
    for reader in nodes:
        dataflow.connect(state, reader, "_tiles", tiles)
    return True
