"""How ranks start, fail and end."""

import contextlib
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import dace
import numpy as np
import pytest

import libnodes
import shoal
from libnodes.collectives import mpi
from shoal._compiler.progress import silent
from shoal._compiler.recipe import Recipe
from shoal._devices import Device
from shoal._runtime.ranks.environment import YIELDING_MPI
from tests.models import assert_close
from tests.ranks import on
from tests.shoal.runtime.test_program import MODEL, expected, inputs
from transforms import GPUMultiTransformMap

ROOT = Path(__file__).parents[3]
N, P = dace.symbol("N"), libnodes.RANKS
ABSENT, SOURCE = dace.symbol("ABSENT"), dace.symbol("SOURCE")


@dace.program
def talk(x: dace.float64[P, N]):
    """Rank ABSENT does not take part. Rank 1 fails if SOURCE is no rank."""
    for g in dace.map[0:P] @ dace.ScheduleType.GPU_Multidevice:
        if g == 1 and SOURCE > 0:
            x[g] = libnodes.recv(x[g], SOURCE)
        if g != ABSENT:
            x[g] = libnodes.allreduce(x[g])


def works(program, ranks, n=3):
    x = np.ones((ranks, n))
    program(x, ABSENT=-1, SOURCE=0)
    return (x == ranks).all()


def descendants(pid):
    children = [int(n) for task in Path(f"/proc/{pid}/task").glob("*/children") for n in task.read_text().split()]
    return {*children, *(further for child in children for further in descendants(child))}


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def named_memory(pids):
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
    return {Path(line.split()[5]) for line in lines if " /dev/shm/" in line}


@contextlib.contextmanager
def leaving_nothing(pids, folder, seconds=0):
    """Afterwards, the processes are gone, with the shared memory that they had and their temporary files."""
    assert pids
    memory = named_memory(pids)
    yield
    deadline = time.monotonic() + seconds
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not list(filter(is_running, pids))
    assert not [path for path in memory if path.exists()]
    assert not list(folder.iterdir())


@pytest.fixture
def temporary(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture(params=on("cpu cpu cpu", "cuda cuda cuda"))
def started(request, temporary):
    """A program, and the processes that it started."""
    timeout = 300 if "times_out" not in request.node.name else 4 if "cpu" in request.param else 12
    before = descendants(os.getpid())
    with shoal.compile(talk, devices=request.param, timeout=timeout) as program:
        assert works(program, 3)
        yield program, descendants(os.getpid()) - before


def pid_of(program, rank):
    return program._executor.processes.pids[rank]


def test_ranks_stay_between_calls_and_end_with_close(started, temporary):
    program, pids = started
    # Every new size makes the ranks allocate, and some do so while others are in the collective.
    assert all(works(program, 3, n) for n in (1, 1_000_000, 0, 17, 2_000_000))
    assert all(map(is_running, pids))
    with leaving_nothing(pids, temporary):
        program.close()
    with pytest.raises(shoal.Error, match="closed"):
        works(program, 3)


def test_a_killed_rank_is_named_and_the_next_call_starts_anew(started, temporary):
    program, pids = started
    # A rank that left out the collective would go on to a barrier, and NCCL does not say what such a mismatch does.
    os.kill(pid_of(program, 2), signal.SIGSTOP)
    threading.Timer(0.5, os.kill, (pid_of(program, 2), signal.SIGKILL)).start()
    start = time.monotonic()
    with leaving_nothing(pids, temporary), pytest.raises(shoal.Error, match=r"^Rank 2 .*(was killed|has ended)"):
        works(program, 3)
    assert time.monotonic() - start < 10
    assert works(program, 3)


def test_a_failing_rank_is_named(started, temporary):
    program, pids = started
    with leaving_nothing(pids, temporary), pytest.raises(shoal.Error, match=r"^Rank 1 .*recv names rank 9"):
        program(np.ones((3, 3)), ABSENT=-1, SOURCE=9)


def test_a_stuck_collective_times_out(started, temporary):
    program, pids = started
    os.kill(pid_of(program, 1), signal.SIGSTOP)
    message = r"timed out after \d+ s in allreduce\. Rank 1 did not come"
    with leaving_nothing(pids, temporary), pytest.raises(shoal.Error, match=message):
        works(program, 3)


@pytest.mark.parametrize("devices", on("cpu cpu", "cuda cuda"))
@pytest.mark.slow
def test_a_rank_that_is_stopped_between_calls_times_out(devices):
    with shoal.compile(MODEL, devices=devices, parallel="data", timeout=1) as program:
        for rows in (4, 5):  # ranks that send nothing, and then a shape that they must first be told
            assert_close(program.run(inputs(4))["y"], expected(inputs(4)))
            os.kill(pid := program._latest().ranks.processes.pids[1], signal.SIGSTOP)
            with pytest.raises(shoal.Error, match=rf"timed out after 1 s, waiting for rank 1 .*{pid}.*stopped"):
                program.run(inputs(rows))
            assert not is_running(pid)


@pytest.mark.slow
def test_a_trainer_times_out_on_stopped_ranks_and_goes_on():
    before = descendants(os.getpid())
    with shoal.Trainer(MODEL, loss="y", devices=["cpu"] * 2, timeout=1) as trainer:
        trainer.step(inputs(4))
        for pid in descendants(os.getpid()) - before:  # the ranks and their parent
            os.kill(pid, signal.SIGSTOP)
        with pytest.raises(shoal.Error, match="timed out after 1 s, waiting for rank"):
            trainer.step(inputs(4))
        trainer.step(inputs(4))
        assert trainer.steps == 2


@pytest.mark.slow
def test_a_call_may_take_longer_than_the_timeout():
    @dace.program
    def idle(x: dace.float64[P]):
        for g in dace.map[0:P] @ dace.ScheduleType.GPU_Multidevice:
            with dace.tasklet(dace.Language.CPP):
                out >> x[g]  # noqa: F821
                "out = 1 + sleep(3 * g);"

    (sdfg := idle.to_sdfg()).append_global_code("#include <unistd.h>")
    with shoal.compile(sdfg, devices=["cpu"] * 2, timeout=0.5) as program:
        program(x := np.zeros(2))
    assert x.tolist() == [1, 1]


def test_cpu_ranks_divide_the_cores_and_open_no_port():
    with shoal.compile(talk, devices=["cpu"] * 2) as program:
        assert works(program, 2)
        pids = [pid_of(program, rank) for rank in range(2)]
        first, second = map(os.sched_getaffinity, pids)
        opened = {os.readlink(file) for pid in pids for file in Path(f"/proc/{pid}/fd").iterdir()}
        tables = (path.read_text() for name in ("tcp", "tcp6") if (path := Path("/proc/net", name)).exists())
        listening = {f"socket:[{row[9]}]" for t in tables for row in map(str.split, t.splitlines()) if row[3] == "0A"}
    assert len(os.sched_getaffinity(0)) == 1 or not first & second
    assert not opened & listening


SCRIPT = """
import signal, numpy as np, shoal
from tests.shoal.runtime.test_ranks import talk, works
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit its being ignored
program = shoal.compile(talk, devices=["cpu"] * 2, timeout={timeout})
print(works(program, 2), flush=True)
program(np.ones((2, 3)), ABSENT=1, SOURCE=0)
"""


def start_script(folder, *launcher, timeout=300):
    """The script has no guard for __main__, and its last call never ends by itself."""
    (path := folder / "script.py").write_text(SCRIPT.format(timeout=timeout))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*launcher, sys.executable, path], env=environment, **pipes)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_nothing_outlives_the_parent(number, tmp_path, temporary):
    with start_script(tmp_path) as parent:
        try:
            assert parent.stdout.readline() == "True\n"
            time.sleep(0.3)
            with leaving_nothing(descendants(parent.pid), temporary, seconds=10):
                parent.send_signal(number)
                parent.wait(10)
        finally:
            parent.kill()


def run_python(code, launcher=(), **variables):
    environment = os.environ | YIELDING_MPI | variables
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    command = [*launcher, sys.executable, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)


def mpiexec(count):
    found = mpi.require()
    return [found.mpiexec, *["--allow-run-as-root", "--oversubscribe"] * found.is_open_mpi, "-n", str(count)]


@pytest.mark.parametrize("devices", on("cpu cpu", "cuda cuda"))
def test_a_script_joins_the_ranks_of_mpiexec(devices):
    command = [*mpiexec(2), sys.executable, ROOT / "examples" / "multidevice" / "jacobi.py", *devices]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert (done.returncode, done.stdout.count("matches NumPy")) == (0, 2), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("count", "message"), [(2, "timed out after 2 s"), (3, "`devices` has 2 entries")])
def test_faults_under_mpiexec_end_the_job(count, message, tmp_path):
    with start_script(tmp_path, *mpiexec(count), timeout=2) as job:
        try:
            assert message in job.communicate(timeout=200)[1]
        finally:
            job.terminate()
    assert job.returncode != 0


@pytest.mark.parametrize("devices", on("cpu cpu cpu cpu", "cuda cuda"))
def test_only_halo_rows_move_in_a_time_step(devices):
    sdfg = runpy.run_path(str(ROOT / "examples" / "multidevice" / "jacobi.py"), run_name="example")["jacobi"].to_sdfg()
    sdfg.apply_transformations_repeated(GPUMultiTransformMap)
    sent = {}
    with shoal.compile(sdfg, devices=devices) as program:
        for steps in (0, 10, 11):
            program(a=np.ones((400, 52)), b=np.ones((400, 52)), STEPS=steps)
            sent[steps] = np.array(program.bytes_sent)
    # A step has two sweeps. Each sends the 50 inner values of one row to each neighbour.
    neighbours = np.array([1, *[2] * (len(devices) - 2), 1])
    assert not sent[0].any()
    assert (sent[11] - sent[10] == 2 * neighbours * 50 * 8).all()
    assert (sent[10] <= 10 * (sent[11] - sent[10])).all()


@pytest.mark.slow
def test_a_message_may_outlast_its_map_on_cpus_but_not_with_nccl():
    @dace.program
    def late(x: dace.float64[2, 3]):
        for g in dace.map[0:2] @ dace.ScheduleType.GPU_Multidevice:
            libnodes.send(x[g], 1 - g)
            x[g] = 0
        for g in dace.map[0:2] @ dace.ScheduleType.GPU_Multidevice:
            x[g] = libnodes.recv(x[g], 1 - g)

    with shoal.compile(late, devices=["cpu", "cpu"], timeout=30) as program:
        program(x=(x := np.arange(6.0).reshape(2, 3).copy()))
    assert x[:, 0].tolist() == [3, 0]
    with pytest.raises(shoal.Error, match="sends messages but receives none"):
        shoal.SdfgProgram(late, [Device(0, "90"), Device(1, "90")], 1.0, silent, Recipe())
