"""Names, shape arithmetic, specialization, functions and external data."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper

import shoal
from libnodes import Operator
from sdfg_frontend import import_onnx
from tests.models import parse
from tests.sdfg_frontend.cases import Case, assert_same, check, normal, oracle

NAMES = ["input.1", "input1", "input_1", "int", "N", "_y", "shoal_fault", "0", "数", "a" * 300, "a" * 301, "n_size"]
NAMES += ['"); abort(); //', "*/ abort(); /*", "\n#error\n", "$(touch marker)`touch marker`", "../../marker"]


def operators(model):
    return [node for node, _ in model.sdfg.all_nodes_recursive() if isinstance(node, Operator)]


def test_names_are_not_identifiers(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Names of tensors, nodes and dimensions; Gather puts those of nodes into its message too.
    inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.INT64, [name]) for name in NAMES]
    pairs = list(itertools.pairwise(NAMES))
    nodes = [helper.make_node("Sub", [a, b], [f"{a} "], name=a) for a, b in pairs]
    nodes += [helper.make_node("Gather", [b, NAMES[0]], [f" {b}"], name=b) for _, b in pairs]
    graph = helper.make_graph(
        nodes, NAMES[-2], inputs, [helper.make_empty_tensor_value_info(n.output[0]) for n in nodes]
    )
    feed = {name: np.array([number**2]) for number, name in enumerate(NAMES)}
    outputs = shoal.compile(helper.make_model(graph), devices=device).run(feed)
    for a, b in pairs:
        assert (outputs[f"{a} "], outputs[f" {b}"]) == (feed[a] - feed[b], feed[b])
    assert not list(tmp_path.iterdir())


SHAPE_ARITHMETIC = {
    "gathered": "s = Shape(x)  b = Gather(s, zero)  u = Unsqueeze(b, first)  t = Concat <axis = 0> (u, rest)",
    "multiplied": "s = Shape <end = 2> (x)  p = ReduceProd(s)  t = Concat <axis = 0> (p, rest)",
    "in int32": """s = Shape <end = 1> (x)  i = Cast <to = 6> (s)  d = Add(i, i)  w = Cast <to = 7> (d)
        t = Concat <axis = 0> (w, rest)""",
    "in floats": """s = Shape <start = 2> (x)  f = Cast <to = 1> (s)  h = Div(f, two)  c = Ceil(h)
        w = Cast <to = 7> (c)  t = Concat <axis = 0> (rest, w)""",
    "through Where": """s = Shape(x)  e = Equal(s, rest)  w = Where(e, first, s)  r = Range(two_, stop, stop)
        t = Gather(w, r)""",
}


def reshaping(arithmetic):
    constants = {"zero": 0, "first": [0], "rest": [-1], "two": np.float32(2), "two_": 2, "stop": -1}
    return parse(f"(float[b,n,d] x) => (y) {{ {arithmetic}  y = Reshape(x, t) }}", **constants)


@pytest.mark.parametrize("name", SHAPE_ARITHMETIC)
def test_shape_arithmetic_costs_nothing_at_run_time(name):
    model = import_onnx(reshaping(SHAPE_ARITHMETIC[name]))
    assert [type(node).__name__ for node in operators(model)] == ["Reshape"]
    assert not model.signature.derived


def test_shape_arithmetic_gives_the_right_shapes():
    rooted = "s = Size(x)  f = Cast <to = 1> (s)  r = Sqrt(f)  i = Cast <to = 7> (r)  u = Unsqueeze(i, first)"
    texts = [*SHAPE_ARITHMETIC.values(), rooted + "  t = Concat <axis = 0> (u, rest)"]
    for shape in ((2, 3, 6), (3, 4, 12)):
        check([Case(reshaping(text), {"x": normal(*shape)}) for text in texts], "cpu")


def test_an_input_that_must_be_constant_is_specialized_on():
    model = parse(
        "(float[n,3] x, int64[1] axes, int64[2] shape) => (y) { r = Reshape(x, shape)  y = ReduceSum(r, axes) }"
    )
    with pytest.raises(shoal.Error, match="depends on the value of 'shape'"):
        import_onnx(model)
    program = shoal.compile(model, devices="cpu")
    for rows, axes, shape in ((2, [0], [3, -1]), (4, [0], [3, -1]), (4, [1], [2, 6]), (2, [0], [3, -1])):
        feed = {"x": normal(rows, 3), "axes": np.array(axes), "shape": np.array(shape)}
        assert_same(program.run(feed)["y"], oracle(model, feed)[0])


def test_a_rank_that_depends_on_an_open_size_is_specialized_on():
    program = shoal.compile(parse("(float[n,1,3] x) => (y) { y = Squeeze(x) }"), devices="cpu")
    for rows in (1, 2):
        assert_same(program.run({"x": normal(rows, 1, 3)})["y"], normal(rows, 1, 3).squeeze())


FUNCTIONS = """
    <ir_version: 10, opset_import: ["" : 18, "own" : 1]>
    model (float[2,3,4] x) => (float[2,3,4] y) { a = own.Outer <slope = 0.5> (x)  y = own.Inner(a) }
    <domain: "own", opset_import: ["" : 18, "own" : 1]>
    Outer <slope> (x) => (y) { a = own.Inner <alpha: float = @slope> (x)  y = Sub(a, x) }
    <domain: "own", opset_import: ["" : 18, "own" : 1]>
    Inner <alpha: float = -2.0> (x) => (y) { y = %s (x) }"""


def test_the_functions_of_a_model_are_inlined():
    x = normal(2, 3, 4)
    found = shoal.compile(onnx.parser.parse_model(FUNCTIONS % "LeakyRelu <alpha: float = @alpha>"), devices="cpu")
    assert_same(found.run({"x": x})["y"], np.maximum(-x / 2, 0))


@pytest.mark.parametrize(("call", "message"), [("own.Outer", "call each other without end"), ("own.Lost", "own.Lost")])
def test_bad_functions_are_refused(call, message):
    with pytest.raises(shoal.Error, match=message):
        import_onnx(onnx.parser.parse_model(FUNCTIONS % call))


def test_weights_inside_the_file_are_not_copied():
    weights = {"small": normal(40), "large": normal(40, 40), "other": normal(40, 40, seed=1)}
    data = parse("(float[40] x) => (y) { y = Sum(x, small, large, other) }", **weights).SerializeToString()
    model = import_onnx(data)
    for name, value in weights.items():
        assert_same(model.weights[model.arrays[name]], value)
    assert np.shares_memory(model.weights[model.arrays["large"]], np.frombuffer(data, np.uint8))
    with pytest.raises(shoal.Error, match="damaged or cut short"):
        import_onnx(data[:-2000])


def stored_outside(path, location, shape, offset=0):
    """Saves a model that gathers rows of a table in the file ``location``."""
    model = parse("(int64[n] rows) => (y) { y = Gather(table, rows) }")
    table = model.graph.initializer.add(name="table", dims=shape, data_type=onnx.TensorProto.FLOAT)
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value=str(location))
    table.external_data.add(key="offset", value=str(offset))
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_must_lie_inside_the_folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for path in (tmp_path / "secret", folder / "data"):
        normal(3, 2).tofile(path)
    (folder / "link").symlink_to(tmp_path / "secret")
    for location in ("../secret", tmp_path / "secret", "link"):
        with pytest.raises(shoal.Error, match="outside the model's folder"):
            import_onnx(stored_outside(folder / "model.onnx", location, [3, 2]))
    with pytest.raises(shoal.Error, match="cut short"):
        import_onnx(stored_outside(folder / "model.onnx", "data", [3, 2], offset=4))
    (table,) = import_onnx(stored_outside(folder / "model.onnx", "data", [3, 2])).weights.values()
    assert_same(table, normal(3, 2))


@pytest.mark.slow
def test_more_than_two_gigabytes_of_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path / "cache"))
    rows, last = 600_000, normal(1024)
    with (tmp_path / "data").open("wb") as file:
        file.seek((rows - 1) * last.nbytes)
        file.write(last.tobytes())
    assert os.path.getsize(tmp_path / "data") > 2**31
    with shoal.compile(stored_outside(tmp_path / "model.onnx", "data", [rows, 1024]), devices="cpu") as program:
        assert_same(program.run({"rows": np.array([-1, 0])})["y"], np.stack([last, 0 * last]))
    shutil.rmtree(tmp_path)


def test_the_example_of_a_custom_operator_runs():
    """In a process of its own, since a registered lowering stays."""
    root = Path(__file__).parents[3]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(root), os.environ.get("PYTHONPATH", "")])}
    command = [sys.executable, root / "examples" / "custom_operator.py"]
    assert subprocess.check_output(command, env=environment, text=True) == "Snake matches NumPy.\n"
