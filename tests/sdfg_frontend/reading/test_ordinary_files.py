"""Models as exporters, hubs and editors leave them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import shoal
from sdfg_frontend import import_onnx
from shoal.testing import assert_matches
from tests.models import assert_close, onnx_runtime, parse, randoms
from tests.sdfg_frontend.importing.test_importer import stored_outside
from tests.shoal.runtime.test_program import MODEL, WEIGHTS, expected, inputs


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("suffix", ["json", "textproto", "onnxtxt"])
def test_text_formats_load(suffix, tmp_path):
    onnx.save(MODEL, path := tmp_path / f"model.{suffix}")
    with shoal.compile(path, devices="cpu") as program:
        assert_close(program.run(inputs(2))["y"], expected(inputs(2)))
    path.write_text(text := path.read_text(), "utf-8-sig", newline="\r\n")
    assert_close(*import_onnx(path).weights.values(), WEIGHTS["w"])
    path.write_text(text[: len(text) // 2])
    with pytest.raises(shoal.Error, match=f"is not a model in ONNX's format {suffix}"):
        import_onnx(path)


def linked(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


@pytest.mark.parametrize("shared", [["data"], ["model"], ["data", "model"]], ids="-".join)
def test_external_data_in_the_cache_of_hugging_face(shared, tmp_path):
    """A file's blob lies in its repository, or is a link into a store that all repositories share."""
    repository, table = tmp_path / "hub" / "models--a--b", randoms(0, table=(3, 2))["table"]
    snapshot, blobs = repository / "snapshots" / "main" / "onnx", {}
    for name in ("model", "data"):
        blobs[name] = (tmp_path / "hub" / "blobs" / name[:2] if name in shared else repository / "blobs") / name
        blobs[name].parent.mkdir(parents=True, exist_ok=True)
        if name in shared:
            linked(repository / "blobs" / name, f"../../blobs/{name[:2]}/{name}")
        linked(snapshot / name, f"../../../blobs/{name}")
    table.tofile(blobs["data"])
    stored_outside(blobs["model"], "data", [3, 2])
    assert_matches(snapshot / "model", {"rows": [2, 0]}, reference={"y": table[[2, 0]]}, devices="cpu")
    assert_matches(snapshot / "model", {"rows": [2, 0]}, devices="cpu")

    secrets = [tmp_path / "hub" / "token", tmp_path / "blobs" / "da" / "data", tmp_path / "hub" / "blobs" / "xx" / "x"]
    for secret in secrets:
        secret.parent.mkdir(parents=True, exist_ok=True)
        table.tofile(secret)
    links = [linked(snapshot / f"link{n}", secret).name for n, secret in enumerate(secrets[:2])]
    for location in (*links, *secrets, "../../../../blobs/xx/x"):
        stored_outside(blobs["model"], location, [3, 2])
        with pytest.raises(shoal.Error, match="outside the model's folder"):
            import_onnx(snapshot / "model")


def test_types_that_are_not_tensors_are_called_unsupported():
    scores = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model = parse("(float[n, 2] x) => (float[n, 2] y) { y = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1]> (x) }")
    model.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(scores))
    with pytest.raises(shoal.Error, match=r"output 'y' has an unsupported type, sequence of map.*zipmap"):
        import_onnx(model)

    values, places = helper.make_tensor("w", TensorProto.FLOAT, [1], [1]), helper.make_tensor("", 7, [1], [0])
    sparse, model = helper.make_sparse_tensor(values, places, [2]), parse("(float[2] x) => (y) { y = Add(x, w) }")
    model.graph.sparse_initializer.append(sparse)
    with pytest.raises(shoal.Error, match="'w' has an unsupported type, sparse tensor"):
        import_onnx(model)
    model.graph.ClearField("sparse_initializer")
    model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    with pytest.raises(shoal.Error, match="unsupported type"):
        import_onnx(model)


def test_a_rank_that_depends_on_data_is_named_with_advice_that_works():
    graph = "(float[n] x) => (y) {{ places = NonZero(x)  y = Squeeze({}) }}"
    with pytest.raises(shoal.Error, match=r"\(Squeeze\).*rank of its result depends on data.*Name the axes"):
        import_onnx(parse(graph.format("places")))
    assert len(import_onnx(parse(graph.format("places, first"), first=[0])).outputs["y"].shape) == 1


def carelessly_named(body):
    model = parse(f"(float[n, n] a, float[n, 2] b) => (y) {{ {body} }}")
    for dim in (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim if dim.dim_param):
        dim.dim_param = "batch size"
    return model


@pytest.mark.parametrize("devices", ["cpu", pytest.param("cpu,cpu", marks=pytest.mark.slow)])
def test_dimensions_of_one_name_may_differ_where_the_graph_allows(devices):
    model = carelessly_named("y = MatMul(a, b)")
    with shoal.compile(model, devices=devices) as program:
        for rows, depth in ((3, 3), (5, 3), (1, 4), (4, 4)):
            given = randoms(0, a=(rows, depth), b=(depth, 2))
            assert_close(program.run(given)["y"], onnx_runtime(model, given)["y"])
        message = r"^The dimension 'batch size' is 3 in 'a', but 4 in 'b'\. .*MatMul.*\[3, 3\] and \[4, 2\] cannot be"
        with pytest.raises(shoal.Error, match=message):
            program.run(randoms(0, a=(3, 3), b=(4, 2)))


def test_shapes_may_give_one_name_different_sizes():
    model = import_onnx(carelessly_named("y = MatMul(a, b)"), shapes={"a": [5, 3]})
    assert model.outputs["y"].shape == (5, 2)


def test_a_saved_program_names_a_dimension_as_the_model_does(tmp_path):
    with shoal.compile(carelessly_named("y = MatMul(a, b)"), devices="cpu") as program:
        program.save(tmp_path / "m.shoal")
    with shoal.load(tmp_path / "m.shoal") as program, pytest.raises(shoal.Error, match="'batch size' is 5 in 'a'"):
        program.run(randoms(0, a=(5, 3), b=(3, 2)))


@pytest.mark.parametrize("devices", ["cpu", pytest.param("cpu,cpu", marks=pytest.mark.slow)])
def test_an_initializer_that_is_also_an_input_may_be_given(devices):
    graph = "(float[n, 2] x, float[2, 2] w, int64[1] axes) => (y) { p = MatMul(x, w)  y = ReduceSum(p, axes) }"
    model, x = parse(graph, w=np.eye(2, dtype=np.float32), axes=[0]), np.float32([[1, 2], [3, 4]])
    with shoal.compile(model, devices=devices) as program:
        assert list(program.inputs) == ["x"]
        for given in ({}, {"w": x}, {"w": -x}, {"axes": np.array([1])}, {}):
            assert_close(program.run({"x": x} | given)["y"], onnx_runtime(model, {"x": x} | given)["y"])
