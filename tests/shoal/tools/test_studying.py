"""The commands inspect, profile and tune."""

import json
import re
from pathlib import Path

import dace
import onnx
import pytest

import shoal
from libnodes import Conv
from sdfg_frontend.sample import residual_network
from shoal._tools import subjects, tuning
from tests.models import assert_close, parse, randoms
from tests.releases import FIXTURES
from tests.transforms.test_passes import run_and_compare

N = dace.symbol("N")


@pytest.fixture
def network(command):
    model = residual_network()[0]
    model.graph.node[0].name = "<script>stem</script>"
    onnx.save(model, "net.onnx")
    return "net.onnx"


def test_inspect_shows_passes_expansions_graphs_and_code(command, network):
    files = ["--html", "net.html", "--sdfg", "net.sdfg", "--after", "FuseEpilogues", "--code", "code"]
    report = json.loads(command("inspect", network, "--devices", "cpu", "--precision", "bf16", *files, "--json")[1])
    assert report["outputs"] == {"logits": "float32[n_batch, 10]"}
    changes = {run["name"]: run["changes"] for run in report["passes"]}
    assert changes["FoldScales"] > 0 and changes["RecognizeAttention"] == 0
    (step,) = (step for step in report["steps"] if step["name"] == "a2_conv")
    assert (step["kind"], step["expansion"]) == ("Conv + bias + residual + relu", "oneDNN")
    assert step["reason"].startswith("not tiled:") and len(step["reads"]) == 2
    early = [node for node, _ in dace.SDFG.from_file("net.sdfg").all_nodes_recursive() if isinstance(node, Conv)]
    assert {node.activation for node in early} == {"relu", "none"} and not any(node.implementation for node in early)
    assert "shoal::onednn::conv" in Path(report["code"][0]).read_text()
    page = Path("net.html").read_text()
    assert page.count("<rect") == len(report["steps"]) and "<script" not in page and "http" not in page
    status, _, error = command("inspect", network, "--sdfg", "net.sdfg", "--after", "Magic")
    assert status == 2 and "FoldScales" in error


def test_inspect_and_profile_show_each_rank(command):
    graph = "(float[3, 64] x) => (float[3, 64] y) { h = MatMul(x, a) y = MatMul(h, b) }"
    onnx.save(parse(graph, **randoms(0, a=(64, 64), b=(64, 64))), "k.onnx")
    ranks = ["k.onnx", "--devices", "cpu,cpu", "--parallel", "tensor"]
    status, printed, _ = command("inspect", *ranks, "--html", "k.html")
    assert status == 0 and "tensor on 1 x 2 ranks" in printed
    assert "Rank 1: cpu" in Path("k.html").read_text() and 'class="transfer"' in Path("k.html").read_text()
    assert (
        f"up to {3 * 64 * 4} bytes" in Path("k.html").read_text()
        and "float32[3, 64]</text>" in Path("k.html").read_text()
    )
    assert command("profile", *ranks, "--trace", "t.json", "--calls", "1")[0] == 0
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events if event["ph"] == "X" and "Gemm" in event["cat"]} == {0, 1}


def test_profile_times_each_node_under_its_name(command, network, device):
    options = ["--shape", "images=4,3,32,32", "--devices", device, "--trace", "t.json", "--calls", "3", "--json"]
    report = json.loads(command("profile", network, *options)[1])
    (node,) = (node for node in report["nodes"] if node["name"] == "a1_conv")
    assert node["gflops"] * node["milliseconds"] * 1e6 == pytest.approx(4 * 16 * 16 * 16 * (2 * 16 * 9 + 1))
    assert report["peak_gflops"] > 0 and report["peak_gigabytes_per_second"] > 0
    events = [event for event in json.loads(Path("t.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert [event["name"] for event in events] == [node["name"] for node in report["nodes"]]
    assert [event["ts"] for event in events] == sorted(event["ts"] for event in events)


def test_profile_counts_the_bytes_of_a_sum_in_blocks_of_unequal_length(command):
    onnx.save(parse("(float[4001, 16] x) => (float[1, 16] y) { y = ReduceSum(x, axes) }", axes=[0]), "k.onnx")
    first, _ = json.loads(command("profile", "k.onnx", "--devices", "cpu", "--calls", "1", "--json")[1])["nodes"]
    assert first["gigabytes_per_second"] * first["milliseconds"] * 1e6 == pytest.approx(4001 * 16 * 4, rel=0.02)


def test_inspect_and_profile_lead_with_the_largest_cost_and_what_missed_a_fast_kernel(command):
    layers = " ".join(f"h{n + 1} = MatMul(h{n}, w)" for n in range(30))
    graph = f"""(float[b, s, 8] h0, int32[128, 128] i) => (float[b, s, 8] h30, int32[128, 128] y) {{
        {layers} [square] y = MatMul(i, i) }}"""
    onnx.save(parse(graph, **randoms(0, w=(8, 8))), "k.onnx")
    for name, largest in {"inspect": "Gemm (pure)", "profile": "Gemm"}.items():
        status, printed, _ = command(name, "k.onnx", "--devices", "cpu")
        assert status == 0 and printed.count("\n") <= 24 and f"The largest cost is {largest}" in printed
        assert re.search(r"Plain loops for square.*not OpenBLAS: OpenBLAS needs all operands", printed)
    assert "float32[1, 64, 8]" in printed
    assert command("inspect", "k.onnx", "--devices", "cpu", "--all")[1].count("float32[n_b, n_s, 8]") > 30


def test_inspect_describes_a_model_that_it_refuses(command):
    onnx.save(parse("(string[n] x) => (string[n] y) { z = StringNormalizer(x)  y = StringNormalizer(z) }"), "k.onnx")
    status, printed, error = command("inspect", "k.onnx")
    assert status == 2 and "StringNormalizer" in error
    assert re.search(r"(?s)input +x +string\[n\].*output +y .*StringNormalizer \(2\)", printed)


@dace.program
def down_the_columns(a: dace.float32[N, N], b: dace.float32[N, N]):
    for j, i in dace.map[0:N, 0:N]:
        b[i, j] = 2 * a[i, j] + b[i, j]


@pytest.mark.slow
def test_tune_mends_a_poor_schedule_and_can_be_resumed(command):
    sdfg = down_the_columns.to_sdfg()
    sdfg.save("poor.sdfg")
    options = ["tune", "poor.sdfg", "-o", "recipe.json", "--symbol", "N=2048", "--devices", "cpu", "--json"]
    started = json.loads(command(*options, "--budget", "0")[1])
    assert started["trials"] == [] and not started["is_complete"]
    finished = json.loads(command(*options, "--budget", "600")[1])
    assert finished["is_complete"] and json.loads(command(*options)[1])["trials"] == finished["trials"]
    (choices,) = json.loads(Path("recipe.json").read_text())["maps"].values()
    assert choices["order"] == ["i", "j"]

    arrays = randoms(0, a=(5, 5), b=(5, 5))
    expected = 2 * arrays["a"] + arrays["b"]
    with shoal.compile(sdfg, devices="cpu", recipe="recipe.json") as program:
        program(**arrays)
        # In the order of its arrays, the map is lifted.
        assert not any(isinstance(n, dace.nodes.MapEntry) for n, _ in program.sdfg.all_nodes_recursive())
    assert_close(arrays["b"], expected)
    status, _, error = command(*options, "--symbol", "N=64")
    assert status == 2 and "tuned for another" in error


def test_tune_keeps_its_record_when_interrupted_and_rejects_a_wrong_candidate(command, network, monkeypatch):
    judge, results, trials = tuning._judge, subjects.on_host, []

    def judge_once(*arguments):
        if trials:
            raise KeyboardInterrupt
        with monkeypatch.context() as patch:
            patch.setattr(subjects, "on_host", lambda array: results(array) + 1)
            trials.append(judge(*arguments))
        return trials[0]

    monkeypatch.setattr(tuning, "_judge", judge_once)
    assert command("tune", network, "-o", "recipe.json", "--devices", "cpu")[0] == 130
    recipe = json.loads(Path("recipe.json").read_text())
    assert recipe["search"]["trials"] == [{"change": "Conv: oneDNN", "outcome": "wrong in 'logits'"}]
    assert "expansions" not in recipe


def test_the_kept_recipe_of_version_1_is_replayed():
    model, given = residual_network()[0], randoms(0, images=(1, 3, 32, 32))
    with shoal.compile(model, devices="cpu", recipe=FIXTURES / "recipe-1.json") as program:
        convs = {n.origin: n for n, _ in program.sdfg.all_nodes_recursive() if isinstance(n, Conv)}
        assert [convs[name].implementation for name in ("a1_conv", "b1_conv")] == ["oneDNN", "pure"]
        assert {node.activation for node in convs.values()} == {"none"}
        with shoal.compile(model, devices="cpu") as default:
            assert_close(program.run(given)["logits"], default.run(given)["logits"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not a JSON file"),
        ('{"version": 2}', "no recipe of version 1"),
        ('{"version": 1, "speed": 11}', "no field 'speed'"),
        ('{"version": 1, "skip": "MakeViews"}', r"must have the form \[\]"),
        ('{"version": 1, "skip": ["Offload"]}', "cannot skip 'Offload'"),
        ('{"version": 1, "expansions": {"nobody": "pure"}}', "'nobody', which is no node"),
        ('{"version": 1, "expansions": {"Conv": "MKL"}}', "no expansion 'MKL'"),
        ('{"version": 1, "expansions": {"a1_conv": "cuDNN"}}', "needs its operands on the GPU"),
        ('{"version": 1, "block_sizes": {"Conv": 100}}', "must be one of"),
        ('{"version": 1, "maps": {"outer": {}}}', r"names the map 'outer'. The maps here are \[\]"),
    ],
)
def test_a_badly_edited_recipe_is_named(tmp_path, text, message):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(shoal.Error, match=message):
        shoal.compile(residual_network()[0], devices="cpu", recipe=tmp_path / "r.json")


@pytest.mark.parametrize("key", ["scores", "mix", "Softmax"])
def test_a_choice_for_a_node_that_was_fused_away_gets_a_warning(tmp_path, key):
    model = parse("(float[2, 4, 4] x) => (y) { [scores] s = MatMul(x, x) p = Softmax(s) [mix] y = MatMul(p, x) }")
    choice = {key: "rows" if key == "Softmax" else "oneDNN"}
    (tmp_path / "r.json").write_text(json.dumps({"version": 1, "expansions": choice}))
    with pytest.warns(UserWarning, match=f"choice for '{key}' has no effect"):
        run_and_compare(model, randoms(0, x=(2, 4, 4)), recipe=tmp_path / "r.json", passes=list)
