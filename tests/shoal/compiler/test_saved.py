import json
import os
import random
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import shoal
from libnodes.build import toolchain
from tests.models import assert_close, parse
from tests.releases import FIXTURES
from tests.shoal.runtime.test_program import MODEL, expected, inputs


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "my model.shoal"
    with shoal.compile(MODEL, devices="cpu") as program:
        program.save(path)
    return path


def run_elsewhere(path, folder):
    """Runs a saved program in a process with an empty cache and no compiler."""
    np.savez(folder / "in.npz", **inputs(7))
    environment = os.environ | {"SHOAL_CACHE_DIR": str(folder / "cache"), "CXX": "none", "CUDACXX": "none"}
    command = [sys.executable, "-m", "shoal", "run", path, "-i", folder / "in.npz", "-o", folder / "out.npz"]
    subprocess.run(command, env=environment, check=True)
    assert_close(np.load(folder / "out.npz")["y"], expected(inputs(7)))
    assert [entry.name[:6] for entry in (folder / "cache").glob("*/[!.]*")] == ["saved-"]


def with_manifest(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            content = old.read(name)
            if name == "shoal.json":
                change(manifest := json.loads(content))
                content = json.dumps(manifest)
            new.writestr(name, content)
    return target


def test_a_saved_program_needs_no_compiler_and_no_cache(saved, tmp_path):
    run_elsewhere(saved, tmp_path)


@pytest.mark.slow
def test_a_saved_program_of_two_ranks_needs_none_either(tmp_path):
    with shoal.compile(MODEL, devices=["cpu"] * 2, parallel="data") as program:
        program.save(tmp_path / "m.shoal")
        with shoal.load(tmp_path / "m.shoal") as loaded:
            assert str(loaded.plan) == str(program.plan)
    other = {"MPICH": "Open MPI", "Open MPI": "MPICH"}
    with_manifest(
        tmp_path / "m.shoal", tmp_path / "other.shoal", lambda m: m["needs"].update(mpi=other[m["needs"]["mpi"]])
    )
    with pytest.raises(shoal.Error, match=r"built for .*MPI.*, and this machine has .*MPI.*MPICC"):
        shoal.load(tmp_path / "other.shoal")
    run_elsewhere(tmp_path / "m.shoal", tmp_path)


def test_save_and_load_on_each_device(device, tmp_path):
    with shoal.compile(MODEL, devices=device) as program:
        program.save(tmp_path / "first.shoal")
    with shoal.load(tmp_path / "first.shoal") as program:
        program.save(tmp_path / "second.shoal")
    with shoal.load(tmp_path / "second.shoal", devices=device) as program:
        assert_close(program.run(inputs(3))["y"], expected(inputs(3)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=3), "format 3.*Upgrade Shoal"),
        (lambda m: m["needs"].update(machine="riscv64"), "built for riscv64"),
        (lambda m: m["needs"]["features"].append("avx4096"), "this processor lacks: avx4096"),
        (lambda m: m["needs"]["libraries"].update(oneDNN=[3, 99]), r"needs oneDNN 3\.99.*this machine has 3\."),
        (lambda m: m.update(devices=[["cpu", "90"]]), "built for a GPU of the architecture sm_90, but cpu is a CPU"),
        (lambda m: m["files"].update({"../outside": [0, ""]}), "damaged.*outside"),
        (lambda m: m["files"]["build.json"].__setitem__(1, "0"), "build.json has changed"),
    ],
)
def test_a_file_that_cannot_run_here_is_refused_with_the_reason(saved, tmp_path, change, message):
    with pytest.raises(shoal.Error, match=message):
        shoal.load(with_manifest(saved, tmp_path / "changed.shoal", change))


def test_a_damaged_file_gives_an_error_or_the_right_result(saved, tmp_path, monkeypatch):
    original, rng, refused = saved.read_bytes(), random.Random(0), 0
    for n in range(150):
        content = bytearray(original[: rng.randrange(len(original))] if n % 10 == 0 else original)
        near_an_end = [rng.randrange(1500), -1 - rng.randrange(1500)]  # the manifest, and the archive's directory
        content[rng.choice([*near_an_end, rng.randrange(1 << 30)]) % len(content)] ^= 1 << rng.randrange(8)
        (tmp_path / "damaged.shoal").write_bytes(content)
        monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path / str(n)))
        try:
            with shoal.load(tmp_path / "damaged.shoal") as program:
                assert_close(program.run(inputs(2))["y"], expected(inputs(2)))
        except shoal.Error:
            refused += 1
    assert refused > 75


def test_a_failed_save_keeps_the_earlier_file(saved, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "kept.shoal").write_text("earlier")
    with shoal.load(saved) as program:
        monkeypatch.setattr(zipfile.ZipFile, "write", full)
        with pytest.raises(shoal.Error, match="No space left"):
            program.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


def test_a_program_that_is_built_for_each_value_cannot_be_saved(tmp_path):
    model = parse("(float[2, 3] x, int64[1] axes) => (float y) { y = ReduceSum(x, axes) }")
    with shoal.compile(model, devices="cpu") as program, pytest.raises(shoal.Error, match="'axes'"):
        program.save(tmp_path / "m.shoal")


@pytest.mark.skipif(not toolchain.ONEDNN.find(), reason="the kept file calls oneDNN")
def test_the_kept_file_of_format_1_runs(tmp_path):
    run_elsewhere(FIXTURES / "format-1.shoal", tmp_path)
