import dataclasses
import json
import math

import pytest

import shoal
from shoal._compiler.recipe import Recipe
from tests.models import assert_close, onnx_runtime
from tests.sharded import allreduces, tokens, transformer
from tests.shoal.compiler.test_saved import FIXTURES

WIDE = transformer(layers=4, width=256)
SMALL = dict.fromkeys(["ids", "mask"], (4, 8))
KEPT = FIXTURES / "plan-1-tensor.json"
PLACED = {"name": "a", "rows": None, "columns": None, "column": None}


def test_a_plan_is_made_for_hardware_that_is_not_here_and_survives_a_file(tmp_path):
    plan = shoal.plan(transformer(), devices=shoal.Hardware.h100(64, nodes=8))
    assert len(plan.ranks) == plan.mesh[0] * plan.mesh[1] == 64
    assert "Predicted, not measured" in str(plan)
    assert "64 x H100 on 8 nodes" in str(plan)
    plan.save(tmp_path / "plan.json")
    assert shoal.Plan.load(tmp_path / "plan.json") == plan


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "has version 2"),
        ({"format": "x"}, "not a plan"),
        ({"version": "1"}, "'version' must be a whole number from 0, but is \"1\""),
        ({"meshes": 1}, "no field 'meshes'"),
        ({"mesh": [1, math.inf]}, r"'mesh\[1\]' must be a whole number from 0, but is Infinity"),
        ({"mesh": [2]}, "'mesh' must be the numbers of rows and of columns"),
        ({"micro_batches": 1.5}, "'micro_batches' must be a whole number"),
        ({"predicted_seconds": math.nan}, "'predicted_seconds' must be a finite number"),
        ({"assumed": {"n_n": "8"}}, "'assumed.n_n' must be a whole number"),
        ({"ranks": [{"flops": math.inf}]}, r"'ranks\[0\].flops' must be"),
        ({"operators": [{}]}, r"damaged: its field 'operators\[0\].name' is missing"),
        ({"operators": [PLACED | {"width": math.inf}]}, r"'operators\[0\].width' must be"),
        ({"operators": [PLACED | {"column": -1}]}, r"'operators\[0\].column' must be"),
        ({"operators": [PLACED | {"rows": ["_i0", math.inf]}]}, r"'operators\[0\].rows' must be null, or an axis"),
        ({"operators": [PLACED | {"columns": ["_i0", "n +"]}]}, r"'operators\[0\].columns' must be null, or an axis"),
    ],
)
def test_a_bad_file_is_refused(change, message, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(json.loads(KEPT.read_text()) | change))
    with pytest.raises(shoal.Error, match=message):
        shoal.Plan.load(tmp_path / "plan.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_and_a_recipe_load_as_windows_saves_them(encoding, tmp_path):
    for kept, read in ((KEPT, shoal.Plan.load), (FIXTURES / "recipe-1.json", Recipe.read)):
        (tmp_path / "file.json").write_text(kept.read_text(), encoding, newline="\r\n")
        assert read(tmp_path / "file.json") == read(kept)


def test_a_failed_save_keeps_the_earlier_plan(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "plan.json").write_text("earlier")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(shoal.Error, match="No space left"):
        shoal.Plan.load(KEPT).save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


def test_a_placement_is_one_stage_wide_unless_it_says_otherwise():
    plan = shoal.plan(transformer(1), devices="cpu,cpu", parallel="pipeline")
    stored = plan.to_json()
    assert {entry.pop("width") for entry in stored["operators"]} == {1}
    assert shoal.Plan.from_json(stored) == plan
    stored["operators"][-1]["width"] = 2
    with pytest.raises(shoal.Error, match="in a way that it cannot run"):
        shoal.compile(transformer(1), devices="cpu,cpu", parallel=shoal.Plan.from_json(stored))


def test_a_plan_is_refused_for_another_graph_or_other_ranks():
    plan = shoal.plan(transformer(1), devices="cpu,cpu")
    with pytest.raises(shoal.Error, match="made for another graph"):
        shoal.compile(transformer(2), devices="cpu,cpu", parallel=plan)
    with pytest.raises(shoal.Error, match="is for 2 ranks"):
        shoal.compile(transformer(1), devices="cpu,cpu,cpu", parallel=plan)


def test_auto_splits_the_batch_if_it_can_and_the_weights_if_it_must():
    machine = shoal.Hardware.cpus(4)
    assert shoal.plan(WIDE, devices=machine).strategy == "data"
    assert shoal.plan(WIDE, devices=machine, shapes=dict.fromkeys(SMALL, (1, 64))).strategy == "tensor"
    limit = shoal.plan(WIDE, devices="cpu", shapes=SMALL).ranks[0].weight_bytes // 3
    assert (
        max(load.peak_memory for load in shoal.plan(WIDE, devices=machine, shapes=SMALL, memory_limit=limit).ranks)
        <= limit
    )
    with pytest.raises(shoal.Error, match=r"No plan fits.*needs \d+ on one.*on (8|16) devices"):
        shoal.plan(WIDE, devices=machine, shapes=SMALL, memory_limit=limit // 2)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_saved_plan_on_a_mesh_of_two_by_two_runs(device, tmp_path):
    model, shapes = transformer(layers=1, width=512), dict.fromkeys(SMALL, (2, 128))
    # The graph depends on the kind of device. The rates are a CPU's, with which two rows and two columns are best.
    machine = dataclasses.replace(shoal.Hardware.cpus(4), on_gpu=device == "cuda")
    shoal.plan(model, devices=machine, shapes=shapes).save(tmp_path / "plan.json")
    plan = shoal.Plan.load(tmp_path / "plan.json")
    assert (plan.strategy, plan.mesh) == ("data and tensor", (2, 2))
    with shoal.compile(model, devices=[device] * 4, shapes=shapes, parallel=plan) as program:
        assert (program.plan, allreduces(program)) == (plan, 2)
        assert_close(program.run(tokens(2, 128))["h1"], onnx_runtime(model, tokens(2, 128))["h1"])
