"""The ``maps`` expansion gives each node's values, and keeps them through DaCe's transformations."""

import dace
import numpy as np
import pytest
from dace.sdfg import nodes
from dace.transformation.dataflow import MapTiling

import libnodes
import shoal
import transforms
from libnodes import Operator
from libnodes.nodes.recurrence import Recurrence
from sdfg_frontend import import_onnx
from tests.fuzz.graph_builds import before_lowering
from tests.libnodes.codegen import rewrites
from tests.libnodes.codegen.rewrites import REWRITES
from tests.models import assert_close, parse
from tests.sdfg_frontend.cases import Constant, check, node, normal
from tests.sdfg_frontend.operators import node_suite


def chain():
    """Two elementwise nodes and a reduction, which Shoal's own passes would fuse."""
    case = node("Relu", normal(5, 7))
    case.model = parse(
        "(float[5, 7] x0) => (float[] y0) { a = Relu(x0) b = Tanh(a) y0 = ReduceSum(b, axes) }", axes=[0]
    )
    return case


def few():
    """One of each kind of access. No size is a multiple of a tile or of a vector."""
    with_nan = np.where(normal(5, 7) > 1.5, np.nan, normal(5, 7, seed=1)).astype("f")
    return [
        chain(),
        node("MatMul", normal(5, 7), normal(7, 10)),
        node("Conv", normal(1, 2, 7), normal(4, 2, 3), normal(4), pads=[2, 1]),
        node("ReduceMax", with_nan, Constant([0]), keepdims=0).gives(with_nan.max(0)),
        node("Gather", normal(5, 7), np.array([4, -1, 0, 2, 2])),
        node("Concat", normal(5, 2), normal(5, 5), axis=1),
        node("Slice", normal(5, 14), *map(Constant, ([-1, 1], [-9, 14], [0, 1], [-1, 2]))),
    ]


def many():
    return [
        node("Gemm", normal(7, 5), normal(10, 7), normal(10), transA=1, transB=1, is_open=True),
        node("Conv", normal(2, 4, 7, 8), Constant(normal(6, 2, 3, 2)), pads=[1, 0, 2, 1], strides=[2, 1], group=2),
        node("MaxPool", normal(1, 5, 9), kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1),
        node("AveragePool", normal(1, 2, 11), kernel_shape=[3], pads=[1, 1]),
        node("LRN", normal(1, 7, 2, 5), size=3),
        node("Softmax", normal(5, 7), is_open=True),
        node("ReduceSum", normal(23), keepdims=0),
        node("ReduceProd", np.arange(1, 11).reshape(2, 5), Constant([1])),
        node("Reshape", normal(5, 6), Constant([3, 10])),
        node("GatherND", normal(4, 5, 7), np.array([[3, 0], [1, 4], [2, 2], [0, 1]])),
        node("Less", normal(5, 7), normal(5, 1)),
        node("Add", normal(5, 7, dtype=np.float16), normal(7, dtype=np.float16)),
        node("Trilu", normal(5, 7)),
    ]


def rewriting(name):
    """A value for ``passes`` that expands into maps and transforms them. Only layouts are chosen before."""

    def rewrite(sdfg):
        rewrites.expand(sdfg)
        assert REWRITES[name](sdfg)
        sdfg.validate()

    return lambda default: [p for p in before_lowering(rewrite)(default) if type(p) is not transforms.FuseElementwise]


@pytest.mark.parametrize("cases", [few, pytest.param(many, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n[:3] != "Map")) for n in REWRITES])
def test_a_transformation_applies_and_keeps_the_values(name, cases, device):
    check(cases(), device, passes=rewriting(name))


@pytest.mark.slow
def test_it_serves_as_the_default_for_some_of_onnx_s_own_cases(monkeypatch, device):
    monkeypatch.setattr(libnodes, "default_implementation", "maps")
    passing = [case for case in node_suite.cases() if not (node_suite.refusal(case) or node_suite.is_disputed(case))]
    assert node_suite.failures([case for case in passing if len(case.model.graph.node) == 1][::30], device) == {}


def innermost_memlets(case):
    """Those of the last tasklet that reads all of the node's inputs, with the parameters of the maps around it."""
    sdfg = import_onnx(case.model).sdfg
    rewrites.expand(sdfg)
    (state,) = sdfg.states()
    tasklet = max((found for found in state.nodes() if isinstance(found, nodes.Tasklet)), key=state.in_degree)
    scopes, entry = [], tasklet
    while entry := state.entry_node(entry):
        scopes.insert(0, entry.map.params)
    return scopes, {str(edge.data.subset): edge.data.dynamic for edge in state.all_edges(tasklet)}


def test_a_padded_convolution_has_exact_memlets_and_a_map_over_its_terms():
    scopes, memlets = innermost_memlets(node("Conv", normal(2, 3, 9), normal(4, 3, 3), pads=[1, 1]))
    assert scopes == [["_i0", "_i1", "_i2"], ["_r0", "_r1"]]
    assert memlets == dict.fromkeys(["_i0, _r1, _i2 + _r0", "_i1, _r1, _r0", "_i0, _i1, _i2"], False)


def test_an_index_from_data_has_a_dynamic_memlet_over_its_dimension_alone():
    _, memlets = innermost_memlets(node("Gather", normal(5, 7), np.array([4, 0])))
    assert memlets["0:5, _i1"] and not memlets["_i0"] and not memlets["_i0, _i1"]


def test_a_failed_check_keeps_its_message(device):
    model = import_onnx(node("Gather", normal(5, 7), np.array([4, 0])).model)
    rewrites.expand(model.sdfg)
    model.sdfg = dace.SDFG.from_json(model.sdfg.to_json())
    with shoal.compile(model, devices=device) as program, pytest.raises(shoal.Error, match=r"Gather.* index"):
        program.run({"x0": normal(5, 7), "x1": np.array([5, 0])})


def test_every_operator_has_it_and_none_takes_it_unasked():
    kinds = [Operator]
    for kind in kinds:
        kinds += kind.__subclasses__()
    own = [kind for kind in kinds if hasattr(kind, "implementations") and kind.__module__.startswith("libnodes")]
    assert len(own) > 10 and all(kind.implementations["maps"].drawback() for kind in own if kind is not Recurrence)


@pytest.mark.parametrize("divides_evenly", [True, False])
def test_a_tiled_reduction_can_be_split_over_ranks_and_needs_no_atomics(divides_evenly):
    case = node("MatMul", normal(8, 5), normal(5, 12, seed=1))
    model = import_onnx(case.model)
    rewrites.expand(model.sdfg)
    ((outer, _, state),) = rewrites.nested(model.sdfg)
    assert rewrites.applied(MapTiling, state, {"tile_sizes": (2, 4), "divides_evenly": divides_evenly}, map_entry=outer)
    assert model.sdfg.apply_transformations_repeated(transforms.GPUMultiTransformMap) == 3
    with shoal.compile(model, devices=["cpu"] * 3) as program:
        a, b = normal(8, 5), normal(5, 12, seed=1)
        assert_close(program.run({"x0": a, "x1": b})["y0"], a @ b)
        code = "".join(path.read_text() for path in program._latest().build.folder.rglob("*.cpp"))
    assert "::reduce(" in code and "reduce_atomic" not in code
