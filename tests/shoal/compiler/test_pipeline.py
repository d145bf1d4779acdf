"""Models, DaCe programs and training steps take one list of passes, one cache and one kind of saved file."""

import json

import dace
import numpy as np
import pytest

import shoal
import transforms
from libnodes import Gemm
from shoal._compiler import builder, pipeline
from tests.models import parse, randoms
from tests.ranks import on
from transforms.base import Pass
from transforms.multidevice.schedule import multidevice_maps

N = dace.symbol("N")
SCALE = np.full(3, 2.0)
MODEL = parse("(float[n, 4] x) => (float[n, 4] y) { y = MatMul(x, w) }", **randoms(0, w=(4, 4)))
BATCH = randoms(1, x=(3, 4))


@dace.program
def smooth(a: dace.float64[N], weight: dace.float64 = 0.5):
    return weight * (a[1:] + a[:-1])


@dace.program
def scale(a: dace.float64[3]):
    a *= SCALE


SOURCES = {
    "model": lambda **options: shoal.compile(MODEL, devices="cpu", **options),
    "program": lambda **options: shoal.compile(smooth, devices="cpu", **options),
    "training step": lambda **options: shoal.Trainer(MODEL, loss="mse", devices="cpu", **options),
}
each_source = pytest.mark.parametrize("start", SOURCES.values(), ids=list(SOURCES))


class Note(Pass):
    """Notes whether each graph that it meets is sharded."""

    def __init__(self, requires=()):
        self.requires, self.seen = requires, []

    def transform(self, sdfg):
        self.seen.append(bool(multidevice_maps(sdfg)))
        return 0


def names(passes):
    return [type(step).__name__ for step in passes]


def moved(name, before):
    def change(passes):
        step = passes.pop(names(passes).index(name))
        passes.insert(names(passes).index(before) if before else len(passes), step)
        return passes

    return change


@each_source
def test_a_pass_in_the_one_list_reaches_each_source(start, monkeypatch):
    note, default = Note(), pipeline.default_passes
    monkeypatch.setattr(pipeline, "default_passes", lambda *arguments: [note, *default(*arguments)])
    start(passes=list).close()
    assert note.seen == [False]


@each_source
def test_a_cached_source_runs_no_pass_and_generates_no_code(start, monkeypatch):
    start().close()
    monkeypatch.setattr(Pass, "apply_pass", lambda *_: pytest.fail("a pass ran"))
    monkeypatch.setattr(builder, "compile_sdfg", lambda *_: pytest.fail("code was generated"))
    start().close()


@each_source
def test_a_recipe_skips_passes_of_each_source(start, tmp_path):
    (recipe := tmp_path / "recipe.json").write_text(json.dumps({"version": 1, "skip": ["MergeProducts", "FoldScales"]}))
    given = []
    start(recipe=recipe, passes=lambda passes: given.extend(names(passes)) or passes).close()
    assert "FoldScales" not in given and {"FuseEpilogues", "Shard", "LowerMultidevice"} & set(given)


def test_a_recipe_chooses_the_expansions_of_a_training_step(tmp_path):
    (recipe := tmp_path / "recipe.json").write_text(json.dumps({"version": 1, "expansions": {"Gemm": "pure"}}))
    with SOURCES["training step"](recipe=recipe) as trainer:
        chosen = {node.implementation for node, _ in trainer.sdfg.all_nodes_recursive() if isinstance(node, Gemm)}
    assert chosen == {"pure"}


@pytest.mark.parametrize(
    ("source", "passes", "message"),
    [
        ("model", moved("FuseElementwise", None), "FuseElementwise cannot .* sequenced. Put it before Sequence"),
        ("program", moved("Sequence", "FoldScales"), "FoldScales cannot .* sequenced. Put it before Sequence"),
        ("model", moved("Shard", "MakeViews"), "Shard cannot .* lowered. Put it before LowerMultidevice"),
        ("training step", moved("AddUpdate", "AddBackwardPass"), "differentiated. Put it after AddBackwardPass"),
        ("model", lambda passes: [*passes, transforms.Offload()], "Put it before SelectExpansions"),
        ("model", lambda passes: [*passes, Note(["blessed"])], "Note needs a graph that is blessed. Keep the pass"),
        ("program", lambda passes: [transforms.Sequence], "no DaCe pass"),
    ],
)
def test_a_list_in_a_wrong_order_is_refused_before_any_pass(source, passes, message, monkeypatch):
    monkeypatch.setattr(Pass, "apply_pass", lambda *_: pytest.fail("a pass ran"))
    with pytest.raises(shoal.Error, match=message):
        SOURCES[source](passes=passes)


@pytest.mark.parametrize("keeps_shard", [True, False])
def test_a_pass_before_the_lowering_sees_the_graph_sharded_only_if_it_requires_that(keeps_shard):
    before, after = Note(), Note(["sharded"])

    def passes(default):
        kept = [step for step in default if keeps_shard or not isinstance(step, transforms.Shard)]
        at = names(kept).index("LowerMultidevice")
        return [*kept[:at], before, after, transforms.LowerMultidevice(), *kept[at + 1 :]]

    with shoal.compile(MODEL, devices=["cpu"] * 2, parallel="data", passes=passes) as program:
        assert program.plan.strategy == "data"
    assert (before.seen, after.seen) == ([False], [True])


@pytest.mark.parametrize("devices", on("cpu", "cpu cpu", "cuda", "cuda cuda"))
def test_a_saved_program_runs_with_its_defaults_and_its_checks(devices, tmp_path):
    split = dace.transformation.passes.PatternMatchAndApplyRepeated(transforms.GPUMultiTransformMap())
    with shoal.compile(smooth, devices=devices, passes=lambda passes: [split, *passes]) as program:
        program.save(tmp_path / "smooth.shoal")
    with shoal.load(tmp_path / "smooth.shoal") as program:
        assert program(np.arange(4.0)).tolist() == [0.5, 1.5, 2.5]
        assert program(np.arange(3.0), weight=2).tolist() == [2, 6]
        with pytest.raises(shoal.Error, match="must be of type float64"):
            program(np.arange(4))


def test_a_program_with_an_array_from_around_it_is_not_saved(tmp_path):
    with shoal.compile(scale, devices="cpu") as program, pytest.raises(shoal.Error, match="'SCALE' from around it"):
        program.save(tmp_path / "scale.shoal")
    assert not list(tmp_path.iterdir())


def test_a_saved_training_step_learns_the_same_without_the_compiler(tmp_path, monkeypatch):
    start, path = SOURCES["training step"], tmp_path / "step.shoal"
    with start() as trainer:
        trainer.save_compiled(path)
        losses = [trainer.step(BATCH, BATCH["x"]) for _ in range(3)]
    monkeypatch.setattr(builder.Builder, "build", lambda *_: pytest.fail("it was built"))
    with start(compiled=path) as trainer:
        assert [trainer.step(BATCH, BATCH["x"]) for _ in range(3)] == losses
    for options, message in (({"optimizer": shoal.SGD()}, "no training step for"), ({"precision": "bf16"}, "already")):
        with pytest.raises(shoal.Error, match=message):
            start(compiled=path, **options)
    with pytest.raises(shoal.Error, match=r"shoal\.Trainer"):
        shoal.load(path)
