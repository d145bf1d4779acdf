import json
from xml.etree import ElementTree

import dace
import numpy as np
import onnx
import pytest

import shoal
import transforms
from libnodes import Conv, Gemm
from sdfg_frontend import import_onnx
from sdfg_frontend.sample import residual_network
from shoal._runtime.shapes import shape_of
from shoal._tools import guesses, references, tolerance
from shoal._tools.checking import Check
from shoal.testing import assert_matches
from tests.models import assert_close, onnx_runtime, parse, randoms
from tests.shoal.runtime.test_program import MODEL, expected, inputs

LAYERS = parse(
    """(float[n, 2, 4, 4] x) => (float[n, 3] y) {
        convolved = Conv(x, filters)
        active = Relu(convolved)
        flat = Flatten(active)
        [dense] product = MatMul(flat, w)
        y = Softsign(product)
    }""",
    **randoms(0, filters=(2, 2, 3, 3), w=(8, 3)),
)


@pytest.mark.parametrize("reference", ["numpy", "onnxruntime", "out.npz", "test_data_set_0"])
def test_check_passes_against_each_reference(command, tmp_path, reference):
    np.savez("out.npz", y=expected(inputs(3)))
    (tmp_path / "test_data_set_0").mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(expected(inputs(3))), "test_data_set_0/output_0.pb")
    status, printed, _ = command("check", "my model.onnx", "-i", "in.npz", "--reference", reference, "--junit", "j.xml")
    assert status == 0 and printed.startswith("y: matches")
    assert ElementTree.parse("j.xml").getroot().attrib.items() >= {"tests": "1", "failures": "0"}.items()


def test_a_planted_wrong_expansion_is_found_and_named(command, monkeypatch, tmp_path):
    class Wrong(Gemm.implementations["oneDNN"]):
        @classmethod
        def arguments(cls, node, operands):
            return ["{shoal::Activation::tanh}"]

    monkeypatch.setitem(Gemm.implementations, "planted", Wrong)
    monkeypatch.setattr(Gemm, "default_implementation", "planted")
    onnx.save(LAYERS, "layers.onnx")
    status, printed, _ = command("check", "layers.onnx", "--devices", "cpu", "--junit", "j.xml", "--json")
    report = json.loads(printed)
    assert (status, report["node"]) == (1, "dense (MatMul)")
    assert report["cause"] == "the expansion 'planted' of Gemm, from SelectExpansions"
    assert "dense (MatMul)" in ElementTree.parse("j.xml").find("testcase/failure").text
    assert [node.op_type for node in onnx.load("reproducer.onnx").graph.node] == ["MatMul"]
    assert (
        command("check", "reproducer.onnx", "-i", "reproducer.npz", "--devices", "cpu", "--reproducer", "r.onnx")[0]
        == 1
    )


def test_a_wrong_fusion_is_traced_to_its_pass():
    class Sabotage(transforms.base.Pass):
        def transform(self, sdfg):
            for node, _ in sdfg.all_nodes_recursive():
                if isinstance(node, Conv) and node.activation == "relu":
                    node.activation = "tanh"
            return 1

    def sabotaged(passes):
        at = 1 + [type(step) for step in passes].index(transforms.FuseEpilogues)
        return [*passes[:at], Sabotage(), *passes[at:]]

    with pytest.raises(AssertionError, match=r"(?s)y: DIFFERS.*diverges: active \(Relu\).*the pass Sabotage"):
        assert_matches(LAYERS, devices="cpu", passes=sabotaged)


def test_wrong_expectations_and_bad_references_are_named(command):
    with pytest.raises(AssertionError, match="NumPy reference agrees with Shoal"):
        assert_matches(MODEL, inputs(3), reference={"y": expected(inputs(3)) + 1}, devices="cpu")
    for reference, message in [
        ({"z": 1}, r"\['z'\] are not among"),
        ({}, "not among"),
        ("torch", "no reference 'torch'"),
    ]:
        with pytest.raises(shoal.Error, match=message):
            assert_matches(MODEL, reference=reference, devices="cpu")
    assert command("check", "missing.onnx", "--junit", "j.xml")[0] == 2
    assert "Cannot read" in ElementTree.parse("j.xml").find("testcase/error").text


@pytest.mark.parametrize("precision", [None, "fp16", "bf16"])
def test_tolerances_follow_the_precision(device, precision):
    assert_matches(residual_network()[0], devices=device, precision=precision)


def test_a_mismatch_needs_no_search_if_the_model_is_random_or_the_user_says_so(command, monkeypatch):
    monkeypatch.setattr(Check, "_narrowed", lambda *_: pytest.fail("It searched."))
    onnx.save(parse("(float[n, 9] x) => (float[n, 9] y) { [noise] y = RandomNormalLike(x) }"), "random.onnx")
    status, printed, _ = command("check", "random.onnx", "--devices", "cpu")
    assert status == 1 and "is random" in printed and "noise (RandomNormalLike)" in printed
    assert "x     float32[2, 9]" in printed
    np.savez("out.npz", y=expected(inputs(3)) + 1)
    status, printed, _ = command("check", "my model.onnx", "-i", "in.npz", "--reference", "out.npz", "--no-search")
    assert status == 1 and "Cause" not in printed


def test_only_quantized_activations_widen_the_tolerance():
    graph = "(float[4] x) => (float[4] y) {{ q = QuantizeLinear({}, s)  d = DequantizeLinear(q, s)  y = Add(d, z) }}"
    weights = {"s": np.float32(1), "w": np.float32([0, 0, 0, 99]), "z": np.zeros(4, np.float32)}
    options = {"inputs": {"x": weights["w"]}, "devices": "cpu", "search": False}
    assert_matches(parse(graph.format("x"), **weights), reference={"y": weights["w"] + 1}, **options)
    for name, shift in (("x", 20), ("w", 1)):
        with pytest.raises(AssertionError, match="DIFFERS"):
            assert_matches(parse(graph.format(name), **weights), reference={"y": weights["w"] + shift}, **options)


@dace.program
def scaled(x: dace.float64[3], y: dace.float64[3], factor: dace.float64):
    x *= factor
    return np.sum(x + y)


def test_a_program_is_compared_with_its_own_function_or_another(device):
    def also_writes_y(x, y, factor):
        total, y[0] = scaled.f(x, y, factor), 7
        return total

    given = {"x": np.ones(3), "y": np.ones(3), "factor": 2.0}
    assert_matches(scaled, given, devices=device)
    with pytest.raises(AssertionError, match=r"(?s)x: matches.*y: DIFFERS.*result_0: matches"):
        assert_matches(scaled, given, reference=also_writes_y, devices=device)
    with pytest.raises(shoal.Error, match="gives no result_0"):
        assert_matches(scaled, given, reference=lambda x: None, devices=device)
    assert given["x"].tolist() == given["y"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("graph", "shapes"),
    [
        ("(float[n, 3, h, w] x) => (y) { y = Neg(x) }", [(1, 3, 224, 224)]),
        ("(float[a, b, c, d, e, f] x) => (y) { y = Neg(x) }", [(1, 16, 16, 16, 32, 32)]),
        ("(float[n, s] x) => (y) { y = MatMul(x, w) }", [(1, 77)]),
        (
            "(float[1, s] a, float[1, t] b, float[u, 2] c) => (y) { j = Concat<axis = 1>(a, b)  y = MatMul(j, c) }",
            [(1, 64), (1, 64), (128, 2)],
        ),
        (
            "(int64[n, s] input_ids, int64[n, t] attention_mask, float[n, 2, p, 8] past) => (y) { y = Neg(past) }",
            [(1, 64), (1, 128), (1, 2, 64, 8)],
        ),
    ],
    ids=["image", "huge", "fixed by a weight", "a sum", "decoder"],
)
def test_guessed_sizes_are_useful_and_valid(graph, shapes):
    signature = import_onnx(parse(graph, **randoms(0, w=(77, 2)))).signature
    values = guesses.useful_sizes(signature, {})
    assert [shape_of(port, values) for port in signature.inputs.values()] == shapes


def test_a_guess_that_the_run_refuses_gives_way_to_sizes_of_one():
    graph = """(int64[1, s] attention_mask) => (float[1, s] y) {
        one = Constant<value_int = 1>()  places = CumSum(attention_mask, one)  y = Gather(table, places) }"""
    for rows, length in ((65, 64), (64, 1)):
        with shoal.compile(parse(graph, **randoms(0, table=rows)), devices="cpu") as program:
            assert guesses.useful_inputs(program, {}, None, 0)["attention_mask"].shape == (1, length)


def test_a_decoder_gets_a_cache_of_its_own_making():
    graph = """(int64[n, s] input_ids, int64[n, t] attention_mask, int64[n, s] position_ids, int64[n, p, 1] past)
        => (present) { last = Constant<value_ints = [2]>()  new = Unsqueeze(position_ids, last)
        present = Concat<axis = 1>(past, new) }"""
    with shoal.compile(parse(graph), devices="cpu") as program:
        given = guesses.useful_inputs(program, {}, None, 0, batch=2)
        assert program.run(given)["present"].ravel().tolist() == list(range(128))
    assert given["attention_mask"].tolist() == [[1] * 128]


def test_no_error_hides_behind_nan_a_shape_or_a_large_integer():
    x = np.array([1.0, np.inf, np.nan])
    assert tolerance.error(x, x) == 0 and tolerance.error(np.array([1.5, np.inf, np.nan]), x) == 0.5
    for found, wanted in [
        ([np.nan], [1.0]),
        ([1.0], [np.nan]),
        ([np.inf], [-np.inf]),
        ([[1.0]], [1.0]),
        ([2**60], [2**60 + 1]),
    ]:
        assert tolerance.error(np.array(found), np.array(wanted)) == np.inf


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "y = Softmax <axis = 1> (x)"),
        (11, "y = LogSoftmax(x)"),
        (11, "y = Hardmax <axis = 2> (x)"),
        (9, "y = LRN <size = 3, alpha = 0.5> (x)"),
        (9, "y = BatchNormalization <momentum = 0.5> (x, c, c, c, c)"),
        (7, "y = Clip <min = -0.5, max = 0.25> (x)"),
        (9, "y = Pad <pads = [0, 0, 1, 0, 0, 0, 2, 1], value = 3.0> (x)"),
        (9, "y = Slice <starts = [1], ends = [-1], axes = [2]> (x)"),
        (11, "y = ReduceSum <axes = [1, -1], keepdims = 0> (x)"),
        (9, 'y = Upsample <mode = "nearest"> (x, scales)'),
        (9, 'y = Upsample <mode = "linear"> (x, scales)'),
        (10, 'y = Resize <mode = "linear"> (x, scales)'),
        (10, "y = AveragePool <kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 0], ceil_mode = 1> (x)"),
        (8, "y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [0, 0, 1, 1]> (x)"),
        (8, "y = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (x)"),
        (7, "y = Dropout <ratio = 0.5> (x)"),
    ],
)
def test_the_numpy_reference_is_right_for_old_opsets(opset, body):
    weights = {"c": np.float32([1, 2, 3, 4]), "scales": np.float32([1, 1, 2, 3])}
    model, given = (
        parse(f"(float[2, 4, 6, 5] x) => (float y) {{ {body} }}", opset, **weights),
        randoms(0, x=(2, 4, 6, 5)),
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert_close(references.values("numpy", model, given)["y"], onnx_runtime(model, given)["y"])
