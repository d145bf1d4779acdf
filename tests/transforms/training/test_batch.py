"""A batch is sharded by the mechanism that shards models, on the graph alone."""

import pytest

from libnodes.collectives import Collective, Synchronize
from libnodes.errors import NodeRefusedError
from libnodes.formulas import sizes
from sdfg_frontend import import_onnx
from tests.models import parse, randoms
from transforms import LowerMultidevice, Shard
from transforms.training.batch import plan_batch

CONSTANTS = {"zero": 0, "one": 1, "first": [0], "two": [2], "rows": [-1, 4], "by_time": [3, -1, 4], "half": 0.5}
CONSTANTS |= {"last": [3], "long": 2000}
TIME_MAJOR = "t = Transpose<perm = [1, 0, 2]>(x) r = Reshape(t, rows)"


def sharded(body):
    model = parse(f"(float[N, 3, 4] x) => (y) {{ {body} }}", **randoms(0, w=(4, 4)), **CONSTANTS, on=True)
    model.graph.output[0].type.tensor_type.elem_type = 1
    sdfg = import_onnx(model).sdfg
    Shard(plan_batch(sdfg, "n_N", 3)).apply_pass(sdfg, {})
    LowerMultidevice(3).apply_pass(sdfg, {})
    return sdfg


@pytest.mark.parametrize(
    ("body", "sums"),
    [
        ("p = MatMul(x, w) m = ReduceMean(p, first) y = Sub(p, m)", 1),
        (f"{TIME_MAJOR} p = MatMul(r, w) q = Add(p, r) y = Reshape(q, by_time)", 0),
        (f"{TIME_MAJOR} y = ReduceSum(r, first)", 1),
        ("y = CumSum(x, one)", 0),
        ("u = Unsqueeze(x, last) y = DFT(u, long)", 0),
        ("y, i = TopK(x, two)", 0),
    ],
)
def test_a_rank_holds_only_its_samples_and_sends_only_sums(body, sums):
    sdfg = sharded(body)
    sdfg.validate()
    assert sdfg.number_of_nodes() == 1  # or passes could not fuse across it
    assert sizes.names(*(n for desc in sdfg.arrays.values() for n in desc.shape)) == {"batch_count"}
    talkers = [type(node) for node, _ in sdfg.all_nodes_recursive() if isinstance(node, Collective | Synchronize)]
    assert talkers == [Collective] * sums


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceProd(x, first)",
        "y = Concat<axis = 0>(x, x)",
        f"{TIME_MAJOR} s = Reshape(x, rows) y = Add(r, s)",
        f"{TIME_MAJOR} y = Dropout(r, half, on)",
        "i = ArgMax<axis = 2>(x) u = Cast<to = 1>(i) y = ScatterElements<axis = 2>(x, i, u)",
    ],
)
def test_what_needs_the_samples_of_other_ranks_or_their_order_is_refused(body):
    with pytest.raises(NodeRefusedError, match=r"'y.*' mixes the samples"):
        sharded(body)
