"""Sentences of the manual, page by page, that no test of a feature covers."""

import io
import json
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import dace
import numpy as np
import onnx
import pytest

import shoal
from libnodes import Compute, Gemm
from libnodes.build import cache, toolchain
from libnodes.collectives import RANKS
from libnodes.expression import index
from sdfg_frontend import import_onnx, lowering
from sdfg_frontend.importing import registry
from shoal import backend
from shoal._compiler.saved import Saved
from shoal._devices import Device
from shoal._runtime import loaded_model
from shoal._tools import inputs as given_inputs
from shoal._tools import tolerance, tuning
from shoal._training.trainer import _check_arguments
from tests.models import assert_close, parse, randoms
from tests.releases import interface
from tests.shoal.runtime.test_program import MODEL, WEIGHTS, expected, inputs
from tests.shoal.runtime.test_ranks import ROOT, mpiexec, talk
from tests.shoal.training.networks import linear
from transforms.placement.choices import ScheduleMaps

N = dace.symbol("N")


def nodes_of(sdfg, kind):
    return [node for node, _ in sdfg.all_nodes_recursive() if isinstance(node, kind)]


# README.md and docs/commands.md


def test_without_onednn_matmuls_use_openblas_or_shoal_s_kernel(monkeypatch):
    search = toolchain._search
    monkeypatch.setattr(toolchain, "_search", lambda header, *rest: None if "dnnl" in header else search(header, *rest))
    x, w = np.float32([[1, 2], [3, 4]]), np.float32([[1, 0, 2], [5, 1, 0]])
    model = parse("(float[2, 2] x) => (float[2, 3] y) { square = MatMul(x, x)  y = MatMul(square, w) }", w=w)
    with shoal.compile(model, devices="cpu") as program:
        assert {node.implementation for node in nodes_of(program.sdfg, Gemm)} == {"OpenBLAS", "tiled"}
        assert_close(program.run({"x": x})["y"], x @ x @ w)


@pytest.mark.parametrize("element", ["float8e4m3fn", "int4", "complex64", "string"])
def test_other_types_are_refused_by_name(element):
    with pytest.raises(shoal.Error, match=f"'x' has the type {element}"):
        import_onnx(parse(f"({element}[2] x) => ({element}[2] y) {{ y = Identity(x) }}"))


def test_commands_share_their_options():
    for name, arguments in interface.commands().items():
        flags = {argument.split()[0].partition("=")[0] for argument in arguments}
        if arguments[0] != "*":
            assert flags >= {"--devices", "--parallel", "--precision", "--shape"}, name
        assert "--json" in flags or name in ("shoal compile", "shoal demo"), name


@pytest.mark.parametrize(
    ("is_terminal", "progress", "is_shown"), [(1, None, 1), (1, False, 0), (0, None, 0), (0, True, 1)]
)
def test_progress_shows_only_on_a_terminal_unless_asked(is_terminal, progress, is_shown, monkeypatch):
    class Stream(io.StringIO):
        def isatty(self):
            return bool(is_terminal)

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    monkeypatch.setenv("TERM", "xterm")
    shoal.compile(MODEL, devices="cpu", progress=progress).close()
    assert bool(stream.getvalue()) == is_shown


def test_random_inputs_are_normal_or_zero_and_one_with_open_sizes_of_one():
    ports = import_onnx(parse("(float[n, 9999] x, int64[99, m] i) => (y, z) { y = Neg(x)  z = Neg(i) }")).inputs
    x, i = given_inputs.completed({}, ports, None, 0).values()
    assert (x.shape, i.shape, set(i.ravel())) == ((1, 9999), (99, 1), {0, 1})
    assert abs(x.mean()) < 0.05 and abs(x.std() - 1) < 0.05


def test_integers_convert_unless_a_value_does_not_fit():
    with shoal.compile(parse("(int8[n] x) => (int8[n] y) { y = Identity(x) }"), devices="cpu") as program:
        for dtype in (">i8", "i2", "u8"):
            assert program.run({"x": np.array([0, 127], dtype)})["y"].tolist() == [0, 127]
            with pytest.raises(shoal.Error, match="do not fit"):
                program.run({"x": np.array([0, 128], dtype)})


def test_a_stream_takes_any_strides_and_cuts_only_open_first_dimensions(command):
    onnx.save(parse("(float[n, 4] x, float[4, 3] w) => (float[n, 3] y) { y = MatMul(x, w) }"), "m.onnx")
    x, w = np.asfortranarray(inputs(9)["x"]), np.asfortranarray(WEIGHTS["w"])
    np.savez_compressed("in.npz", x=x, w=w), np.save("x", x), np.save("w", w)
    for given in (["-i", "in.npz"], ["-i", "x=x.npy", "-i", "w=w.npy"]):
        assert command("run", "m.onnx", *given, "-o", "out.npz", "--batch", "4", "--devices", "cpu")[0] == 0
        assert_close(np.load("out.npz")["y"], x @ w)


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs x86")
def test_a_program_for_an_older_processor_needs_no_newer_instruction(command):
    onnx.save(parse("(float[n] x) => (float[n] y) { y = Neg(x) }"), "m.onnx")
    assert command("compile", "m.onnx", "-o", "m.shoal", "--cpu", "x86-64-v2", "--devices", "cpu")[0] == 0
    features = Saved.open(Path("m.shoal")).needs["features"]
    assert "sse4_2" in features and not [name for name in features if "avx" in name]


def test_the_default_tolerances_are_those_of_the_table():
    rows = {("float64", None): 1e-9, ("float32", None): 1e-4, ("int64", "fp16"): 0}
    rows |= {("float32", "tf32"): 1e-2, ("float32", "fp16"): 1e-2, ("float32", "bf16"): 5e-2}
    assert {row: tolerance.default(*row) for row in rows} == rows


def test_a_full_cache_keeps_what_was_used_in_the_last_ten_minutes(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("SHOAL_CACHE_GB", "0")
    for name, minutes in {"old": 11, "recent": 9, "new": 0}.items():
        folder = cache.entry("models", name, lambda folder: (folder / "file").write_text("a program"))
        os.utime(folder, (time.time() - 60 * minutes,) * 2)
    assert sorted(path.name for path in (tmp_path / "models").glob("[!.]*")) == ["new", "recent"]


# docs/tuning.md and docs/parallel.md


def test_a_recipe_names_the_strategy_and_block_sizes(tmp_path):
    model = parse("(float[n, 4] x) => (float[n, 3] y) { p = MatMul(x, w)  [last] y = Softsign(p) }", **WEIGHTS)
    (path := tmp_path / "r.json").write_text('{"version": 1, "parallel": "tensor", "block_sizes": {"last": 64}}')
    with shoal.compile(model, devices=["cpu"] * 2, recipe=path) as program:
        assert program.plan.strategy == "tensor"
        assert {node.block_size for node in nodes_of(program.sdfg, Compute) if node.origin == "last"} == {64}


def test_a_recipe_fuses_schedules_and_tiles_maps(tmp_path):
    @dace.program
    def twice(a: dace.float64[N, N], b: dace.float64[N, N]):
        b[:] = (a + 1) * 2

    ScheduleMaps({}, fuse=True).apply_pass(fused := twice.to_sdfg(), {})
    (entry,) = nodes_of(fused, dace.nodes.MapEntry)
    choices = {"version": 1, "fuse_maps": True, "maps": {entry.label: {"schedule": "Sequential", "tile": [2, 3]}}}
    (path := tmp_path / "r.json").write_text(json.dumps(choices))
    a, b = np.arange(25.0).reshape(5, 5), np.zeros((5, 5))
    with shoal.compile(twice, devices="cpu", recipe=path) as program:
        program(a, b)
        maps = nodes_of(program.sdfg, dace.nodes.MapEntry)
    assert {(entry.schedule.name, *entry.range.strides()) for entry in maps} == {
        ("Sequential", 2, 3),
        ("Sequential", 1, 1),
    }
    np.testing.assert_array_equal(b, (a + 1) * 2)


@pytest.mark.parametrize(("speedup", "outcome"), [(1.02, "not faster"), (1.04, "kept")])
def test_tune_keeps_a_change_that_is_three_percent_faster(speedup, outcome, monkeypatch):
    monkeypatch.setattr(tuning, "_race", lambda *_: [[speedup] * 5, [1.0] * 5])
    new, best = (SimpleNamespace(sdfg=dace.SDFG(name), results=dict) for name in ("new", "best"))
    new.sdfg.add_array("x", [1], dace.float32)
    assert tuning._judge(new, best, {}, None)["outcome"] == outcome


def test_sizes_that_depend_on_data_run_on_one_device_only():
    with pytest.raises(shoal.Error, match=r"depend on its data.*Use one device"):
        shoal.compile(parse("(float[n] x) => (y) { y = NonZero(x) }"), devices=["cpu"] * 2)


def test_a_plan_assumes_sizes_and_lists_what_runs_whole():
    graph = "(float[n, t, 4] x) => (y, z) { [dense] y = MatMul(x, w)  [across] z = CumSum(x, zero) }"
    plan = shoal.plan(parse(graph, **WEIGHTS, zero=0), devices=shoal.Hardware.cpus(3), parallel="data")
    assert plan.assumed == {"n_n": 4 * 3, "n_t": 128}
    assert "dense" not in plan.whole and "across" in plan.whole and "Run whole on every rank: across" in str(plan)
    assert shoal.Plan.from_json(json.loads(json.dumps(plan.to_json()))) == plan


def unfused(passes):
    return [step for step in passes if not type(step).__name__.startswith(("Fold", "Fuse"))]


@pytest.mark.parametrize("other", [{"precision": "bf16"}, {"shapes": {"x": [2, 4]}}, {"passes": unfused}])
def test_a_plan_fits_one_graph(other):
    plan = shoal.plan(MODEL, devices=["cpu"] * 2)
    with pytest.raises(shoal.Error, match="made for another graph"):
        shoal.compile(MODEL, devices=["cpu"] * 2, parallel=plan, **other)


def test_the_commands_take_a_plan(command):
    shoal.plan(MODEL, devices=["cpu"] * 2, parallel="tensor").save("plan.json")
    status, printed, _ = command("inspect", "my model.onnx", "--devices", "cpu,cpu", "--parallel", "plan.json")
    assert status == 0 and "tensor on 1 x 2 ranks" in printed


# docs/multi-device.md


@pytest.mark.slow
def test_the_threads_of_ranks_can_be_lowered(monkeypatch):
    @dace.program
    def threads(count: dace.int64[RANKS]):
        for g in dace.map[0:RANKS] @ dace.ScheduleType.GPU_Multidevice:
            with dace.tasklet(dace.Language.CPP):
                out >> count[g]  # noqa: F821
                "out = omp_get_max_threads();"

    (sdfg := threads.to_sdfg()).append_global_code("#include <omp.h>")
    own = sorted(os.sched_getaffinity(0))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: (own * 8)[:8])
    for asked, given in (("3", 3), ("9", 4)):
        monkeypatch.setenv("OMP_NUM_THREADS", asked)
        with shoal.compile(sdfg, devices=["cpu"] * 2) as program:
            program(count := np.zeros(2, np.int64))
        assert count.tolist() == [given] * 2


@pytest.mark.slow
@pytest.mark.parametrize("started_by_mpi4py", ["0", "1"])
def test_a_rank_that_fails_under_mpiexec_raises_and_ends_the_job(started_by_mpi4py, monkeypatch):
    monkeypatch.setenv("MPI4PY_RC_INITIALIZE", started_by_mpi4py)
    script = f"""
import numpy, shoal
from {talk.f.__module__} import talk
shoal.compile(talk, devices=["cpu"] * 2)(numpy.ones((2, 3)), ABSENT=-1, SOURCE=9)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    command = [*mpiexec(2), sys.executable, "-c", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode != 0 and "Rank 1 (cpu) failed" in done.stderr and "recv names rank 9" in done.stderr


# docs/training.md


def test_devices_of_two_kinds_cannot_train_together():
    for devices in ([Device(), Device(0, "90")], [Device(0, "80"), Device(1, "90")]):
        with pytest.raises(shoal.Error, match="different kinds"):
            _check_arguments(linear(), shoal.SGD(), devices, None, None, 0)


LOOP = """y = Loop(, yes, w) <body = body (int64 i, bool go, float[2, 2] a) => (bool more, float[2, 2] b) {
    b = Add(a, a)  top = ReduceMax <keepdims = 0> (b)  more = Less(top, limit)
}>"""


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("y = CumProd(w, zero)", 26, r"\(CumProd\) has no gradient"),
        ("y = LogCumSumExp <axis = 0> (w)", 29, r"\(LogCumSumExp\) has no gradient"),
        ('y = ScatterElements <reduction = "mul"> (w, places, w)', 21, r"\(ScatterElements\) has no gradient"),
        ('y = ScatterElements <reduction = "max"> (w, places, w)', 21, r"\(ScatterElements\) has no gradient"),
        (LOOP, 21, r"\(Loop\) has no gradient"),
        ("at = NonZero(m)  y = Gather(w, at)", 21, "sizes depend on its data"),
    ],
)
def test_what_cannot_be_trained_is_named(body, opset, message):
    constants = {"zero": 0, "places": [[0, 1], [0, 0]], "yes": True, "limit": np.float32(9), **randoms(0, w=(2, 2))}
    with pytest.raises(shoal.Error, match=message):
        shoal.Trainer(parse(f"(bool[1, n] m) => (float[] y) {{ {body} }}", opset, **constants), loss="y", devices="cpu")


def test_the_marks_of_pytorch_decide_what_is_trained():
    model = parse(
        "(float[n, 2] x) => (float[n, 2] y) { a = Mul(x, gain)  y = Add(a, table) }",
        **{"gain": np.float32(2), "table": np.float32([1, 2])},
    )
    for name, kind in {"gain": "PARAMETER", "table": "BUFFER"}.items():
        value = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        value.metadata_props.add(key="pkg.torch.export.graph_signature.InputSpec.kind", value=kind)
        model.graph.value_info.append(value)
    with shoal.Trainer(model, loss="y", optimizer=shoal.SGD(1), devices="cpu") as trainer:
        trainer.step({"x": [[1.0, 2.0]]})
        assert {name: value.tolist() for name, value in trainer.weights().items()} == {"gain": 0.5}


def test_dropout_draws_from_the_seed_and_the_step_and_a_checkpoint_has_no_pickle(tmp_path):
    model = parse("() => (float[99] y) { y = Dropout(w, half, on) }", half=np.float32(0.5), on=True, **randoms(0, w=99))

    def losses(seed):
        with shoal.Trainer(model, loss="y", optimizer=shoal.SGD(0), seed=seed, devices="cpu") as trainer:
            trainer.save(tmp_path / "run")
            return [trainer.step({}) for _ in range(3)]

    assert losses(1) == losses(1) and len({*losses(1), *losses(2)}) == 6
    with zipfile.ZipFile(tmp_path / "run") as archive:
        assert json.loads(archive.read("checkpoint.json"))["version"] == 1
        assert_close(np.load(archive.open("weights/0.npy"), allow_pickle=False), randoms(0, w=99)["w"], 0)


# docs/operators.md


def test_a_program_keeps_its_last_eight_builds(monkeypatch):
    model, loaded = parse("(float[n, 1] x) => (y) { y = Squeeze(x) }"), []
    with shoal.compile(parse("(float[n, 1] x) => (y) { y = Neg(x) }"), devices="cpu") as any_program:
        build = any_program._latest().build
    with shoal.compile(model, devices="cpu") as program:
        monkeypatch.setattr(
            program,
            "_build",
            lambda values, _: loaded.append(int(values["n_n"])) or loaded_model.LoadedModel(build, [Device()], 1),
        )
        for n in [*range(1, 9), 1, 9, 1, 3, 2]:
            program.run({"x": np.zeros((n, 1), np.float32)})
    assert loaded == [*range(1, 10), 2]


@pytest.mark.parametrize("op_type", ["Relu", "Clip", "HannWindow", "own.Call"])
def test_a_lowering_takes_the_place_of_a_built_in_operator_or_a_function(op_type, monkeypatch):
    monkeypatch.setattr(registry, "LOWERINGS", {key: dict(found) for key, found in registry.LOWERINGS.items()})
    domain, _, name = op_type.rpartition(".")
    lowering(name, domain=domain)(lambda g, x: g.constant([7], "int64"))
    element = "int64" if name == "HannWindow" else "float"
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21, "own" : 1]> model ({element}[1] x) => (y) {{ y = {op_type}(x) }}
        <domain: "own", opset_import: ["" : 21]> Call (x) => (y) {{ y = Neg(x) }}""")
    assert import_onnx(model).outputs["y"].dtype == "int64"


def test_a_lowering_checks_sizes_and_data(monkeypatch):
    monkeypatch.setattr(registry, "LOWERINGS", dict(registry.LOWERINGS))

    @lowering("Total", domain="example")
    def total(g, x):
        g.require(index(x.shape[0]) < 3, "it takes two terms at most")
        return g.compute([], lambda: g.reduce("add", x.shape, lambda k: g.check(x[k] > 0, x[k], "a term is too small")))

    model = parse("(float[n] x) => (float y) { [mine] y = example.Total(x) }")
    model.opset_import.add(domain="example", version=1)
    with shoal.compile(model, devices="cpu") as program:
        for x, message in (([1.0] * 3, "it takes two terms at most"), ([1.0, 0.0], "a term is too small")):
            with pytest.raises(shoal.Error, match=f"'mine'.*{message}"):
                program.run({"x": x})
        assert program.run({"x": [1.0, 2.0]})["y"] == 3


def test_the_backend_hands_its_keywords_to_compile():
    (y,) = backend.run_model(MODEL, inputs(2), "CPU", shapes={"x": [2, 4]})
    assert_close(y, expected(inputs(2)))
    with pytest.raises(shoal.Error, match=r"must have the shape \[2, 4\]"):
        backend.run_model(MODEL, inputs(3), "CPU", shapes={"x": [2, 4]})


# docs/architecture.md


def test_new_plans_are_printed_on_request(monkeypatch, capfd):
    monkeypatch.setenv("SHOAL_VERBOSE", "1")
    monkeypatch.setattr(Gemm, "default_implementation", "oneDNN")
    with shoal.compile(MODEL, devices="cpu") as program:
        for n in (2, 2, 5):
            program.run(inputs(n))
    assert [line.split()[2] for line in capfd.readouterr().err.splitlines()] == ["1x2x4", "1x5x4"]


def test_a_variable_names_a_library_in_place_of_the_wheel(tmp_path, monkeypatch):
    for path in (tmp_path / "include" / toolchain.ONEDNN.header, library := tmp_path / "lib" / "libdnnl.so.3"):
        path.parent.mkdir(parents=True)
        path.touch()
    monkeypatch.setenv("DNNLROOT", str(tmp_path))
    assert toolchain.ONEDNN.find().library == library
