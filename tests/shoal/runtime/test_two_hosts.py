"""Ranks on two hosts, which are namespaces with their own names, shared memory and caches."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import shoal
from libnodes.build import cache
from tests.models import assert_close
from tests.shoal.runtime.test_arrays import assert_equal, grids, placed, relax
from tests.shoal.runtime.test_program import MODEL, expected, inputs
from tests.shoal.runtime.test_ranks import run_python

DEVICES = ["cpu"] * 2
NAMESPACES = ["unshare", "--map-root-user", "--net", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]


def say(what):
    print(f"{socket.gethostname()}: {what}\n", end="", flush=True)


def job():
    with shoal.compile(MODEL, devices=DEVICES, parallel="tensor") as model:
        assert_close(model.run(inputs(5))["y"], expected(inputs(5)))
        assert all(model.bytes_sent) and "on 2 nodes" in str(model.plan)
    say("model")
    labels = (expected(inputs(6)) + 1).astype("float32")
    with shoal.Trainer(MODEL, loss="mse", optimizer=shoal.SGD(0.01), devices=DEVICES) as trainer:
        first, second = (trainer.step(inputs(6), labels) for _ in range(2))
        assert first == pytest.approx(1, 1e-4) and second < first
    say(f"training {second!r}")
    with shoal.compile(relax, devices=DEVICES) as program:
        kept = placed(program, arrays := grids(300))
        program(**kept, steps=3)
        relax.f(**arrays, steps=3)
        assert_equal(kept, arrays)
        say("stencil")
        program(**kept, steps=1)
        if socket.gethostname() == "south":
            os.kill(os.getpid(), signal.SIGKILL)
        program(**kept, steps=1)
        say("went on")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["MPICH", "Open MPI"])
def test_a_model_training_a_stencil_and_the_death_of_a_rank(family, tmp_path):
    wrapper = Path(os.environ.get("OPEN_MPICC", "") if family == "Open MPI" else Path(sys.prefix, "bin", "mpicc"))
    if not wrapper.is_file():
        pytest.skip("needs the extra `mpi`" if family == "MPICH" else "needs OPEN_MPICC, the mpicc of an Open MPI 5")
    hosts = [*NAMESPACES, "sh", Path(__file__).with_name("two_hosts.sh"), tmp_path]
    tried = shutil.which("unshare") and subprocess.run([*hosts, "true"], capture_output=True, text=True)
    if not tried or tried.returncode:
        pytest.skip(f"needs unshare, ip and the right to make namespaces: {tried and tried.stderr}")
    for host in ("north", "south") if (cache.root() / "support").is_dir() else ():  # the others take minutes to build
        shutil.copytree(cache.root() / "support", tmp_path / host / "support", ignore=shutil.ignore_patterns(".*"))

    options = {
        "MPICH": ["-launcher", "ssh", "-launcher-exec", tmp_path / "ssh", "-hosts"],
        "Open MPI": ["--allow-run-as-root", "--prtemca", "plm_ssh_agent", tmp_path / "ssh", "--host"],
    }
    launcher = [*hosts, wrapper.with_name("mpiexec"), *options[family], "north,south", "-n", "2"]
    path = os.pathsep.join([str(wrapper.parent), os.environ["PATH"]])
    variables = {"SHOAL_CACHE_DIR": str(tmp_path / "cache"), "PATH": path, "MPICC": "", "OMP_NUM_THREADS": "1"}
    done = run_python(f"from {__name__} import job; job()", launcher, **variables)

    north, south = ([line[7:] for line in done.stdout.splitlines() if line.startswith(h)] for h in ("north", "south"))
    assert [line.split()[0] for line in north] == ["model", "training", "stencil"], done.stderr[-3000:]
    assert north == south and done.returncode != 0
    assert all(len(list((tmp_path / host).glob("models/[!.]*"))) == 3 for host in ("north", "south"))
