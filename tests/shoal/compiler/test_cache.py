"""The cache among many processes, kills and a full disk, and memory over many calls."""

import ctypes
import gc
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import shoal
from libnodes.build import cache
from libnodes.errors import MachineError
from tests.models import assert_close, parse
from tests.shoal.runtime.test_program import MODEL, expected, inputs

NEGATE = parse("(float[n] x) => (float[n] y) { y = Neg(x) }")


@pytest.fixture
def start(tmp_path):
    """Starts ``shoal compile`` with an empty cache of its own, apart from DaCe's precompiled header."""
    onnx.save(NEGATE, tmp_path / "m.onnx")
    environment = os.environ | {
        "SHOAL_CACHE_DIR": str(tmp_path / "cache"),
        "DACE_BUILD_CACHE_DIR": str(cache.root() / "dace"),
        "PYTHONDONTWRITEBYTECODE": "1",  # on a full disk, Python would leave files cut short for all later tests
    }

    def run(output, **options):
        command = [sys.executable, "-m", "shoal", "compile", tmp_path / "m.onnx", "-o", output, "--devices", "cpu"]
        return subprocess.Popen(command, env=environment, start_new_session=True, stderr=subprocess.PIPE, **options)

    return run


def assert_negates(path):
    with shoal.load(path) as program:
        assert program.run({"x": [1.0, -2.0]})["y"].tolist() == [-1, 2]


@pytest.mark.slow
def test_eight_processes_compile_into_one_cache(start, tmp_path):
    processes = [start(tmp_path / f"{n}.shoal") for n in range(8)]
    assert [process.communicate()[1] for process in processes] == [b""] * 8
    assert len(list((tmp_path / "cache" / "models").glob("[!.]*"))) == 1
    for n in range(8):
        assert_negates(tmp_path / f"{n}.shoal")


@pytest.mark.slow
@pytest.mark.parametrize(
    "sign",
    ["cache/models/.*.partial", "cache/code/.*.partial/work", "cache/code/[!.]*", "cache/models/[!.]*", ".m.shoal*"],
)
def test_a_kill_loses_nothing(start, tmp_path, sign):
    """The process is killed as soon as a file that matches ``sign`` appears."""
    (output := tmp_path / "m.shoal").write_text("earlier")
    with start(output) as process:
        while process.poll() is None and not any(tmp_path.glob(sign)):
            time.sleep(0.0005)
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        else:  # only the last of the signs is too brief to be sure to see
            assert sign == ".m.shoal*" or any(tmp_path.glob(sign))
    if output.read_bytes() != b"earlier":
        assert_negates(output)
    assert start(output).communicate()[1] == b""
    assert_negates(output)
    assert not list(tmp_path.rglob("*.partial"))


def test_a_full_disk_is_an_error_that_loses_nothing(start, tmp_path):
    (output := tmp_path / "m.shoal").write_text("earlier")
    error = start(output, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))).communicate()[1]
    assert b"Free some space" in error and output.read_text() == "earlier"
    assert not list(tmp_path.glob("cache/*/[!.]*"))


def with_small_folder(folder, size, *command):
    """What ``command`` prints to standard error, when it alone sees a file system of ``size`` bytes in ``folder``."""
    mounted = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=$0 none "$1" && shift && "$@"',
    ]
    if (
        not shutil.which("unshare")
        or subprocess.run([*mounted, "4096", folder, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs a mount namespace")
    return subprocess.run([*mounted, str(size), folder, *command], capture_output=True, text=True, timeout=200).stderr


@pytest.mark.slow
def test_a_disk_that_fills_while_compilers_run_is_named(tmp_path, monkeypatch):
    onnx.save(MODEL, tmp_path / "m.onnx")
    (folder := tmp_path / "cache").mkdir()
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(folder))
    command = [sys.executable, "-m", "shoal", "run", tmp_path / "m.onnx", "--random", "--devices", "cpu"]
    assert f"cache in {folder}: No space left" in with_small_folder(folder, 400_000, *command)


@pytest.mark.slow
def test_too_little_shared_memory_is_named(tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    command = [sys.executable, "-m", "shoal", "run", tmp_path / "m.onnx", "--random", "--devices", "cpu,cpu"]
    assert re.search(r"/dev/shm has only .* MB free.*shm-size", with_small_folder("/dev/shm", 1 << 20, *command))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (FileNotFoundError(2, "No such file or directory", "/weights/w.bin"), r"^(?!.*cache).*/weights/w\.bin"),
        (OSError(24, "Too many open files"), "^(?!.*cache).*Too many open files"),
        (OSError(122, "Disk quota exceeded"), "cache in .*Free some space"),
        (MachineError("g++ said: fatal error: No space left on device"), "^Cannot write to the cache.*Free some"),
        (MachineError("g++ said: expected ';'"), r"^g\+\+ said"),
    ],
)
def test_only_a_fault_of_the_cache_is_laid_to_it(error, message, tmp_path, monkeypatch):
    def fill(_):
        raise error

    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path))
    with pytest.raises(shoal.Error, match=message):
        cache.entry("models", "outer", lambda _: cache.entry("code", "inner", fill))
    assert not list(tmp_path.glob("*/[!.]*")) + list(tmp_path.glob("*/*.partial"))


def test_a_cache_that_cannot_be_made_is_not_called_full(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(shoal.Error, match=r"Not a directory\. Set SHOAL_CACHE_DIR"):
        shoal.compile(NEGATE, devices="cpu")


def test_a_changed_byte_in_an_entry_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path))

    def entry():
        return cache.entry("code", "a", lambda folder: (folder / "file").write_text("right")) / "file"

    entry().write_text("wrong")
    assert entry().read_text() == "right"


def test_the_entries_used_longest_ago_go_when_the_cache_is_full(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("SHOAL_CACHE_GB", "3.5e-6")

    def entry(name):
        return cache.entry("models", name, lambda folder: (folder / "file").write_bytes(bytes(1000)))

    for age, name in enumerate("abc"):
        os.utime(entry(name), (age, age))
    entry("a"), entry("d")
    assert sorted(path.name for path in (tmp_path / "models").glob("[!.]*")) == ["a", "c", "d"]


def used_bytes(device):
    """What the process holds. The free holes in malloc's heap, of 20 MB or so, depend on what ran before."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    host = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    if device == "cpu":
        return np.array([host])
    import cupy

    # In a container the driver may know this process by another number. Then the GPU must be otherwise idle.
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    own = re.search(rf"^{os.getpid()}, (\d+)$", subprocess.check_output(query, text=True), re.MULTILINE)
    free, total = cupy.cuda.runtime.memGetInfo()
    return np.array([host, int(own[1]) << 20 if own else total - free])


@pytest.mark.slow
def test_many_calls_and_shapes_leave_memory_flat(device, monkeypatch):
    monkeypatch.setenv("SHOAL_CANDIDATE", "0")
    given, sizes = inputs(3), random.Random(0).sample(range(1, 2500), 2100)
    with shoal.compile(MODEL, devices=device) as program:

        def work(calls, shapes):
            for _ in range(calls):
                program.run(given)
            for n in shapes:
                program.run(inputs(n))

        work(1000, [2500, *sizes[1000:]])  # fills the caches, which are bounded
        before = used_bytes(device)
        work(100_000, sizes[:1000])
        assert (used_bytes(device) - before < 16 << 20).all()


@pytest.mark.gpu
def test_running_out_of_gpu_memory_leaves_the_process_usable():
    model = parse("(float[n, 1] x) => (float[n, 1] y) { t = Transpose(x) square = MatMul(x, t) y = MatMul(square, x) }")
    with shoal.compile(model, devices="cuda") as large, shoal.compile(MODEL, devices="cuda") as small:
        with pytest.raises(shoal.Error, match="out of memory"):
            large.run({"x": np.ones((1 << 19, 1), np.float32)})
        assert large.run({"x": np.ones((2, 1), np.float32)})["y"].tolist() == [[2], [2]]
        assert_close(small.run(inputs(2))["y"], expected(inputs(2)))
