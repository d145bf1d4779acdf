"""Set-ups of clusters, imitated on one machine."""

import ctypes
import errno
import fcntl
import importlib.metadata
import importlib.util
import os
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import shoal
from libnodes.build import cache, toolchain
from libnodes.collectives import mpi
from shoal import _gpus, _job, _launcher
from shoal._compiler import codegen, requirements
from shoal._compiler.builder import Builder
from shoal._compiler.parallel import hardware_of
from shoal._compiler.sources import ModelSource
from shoal._devices import Device, parse_devices
from shoal._job import Seat
from shoal._runtime.arrays import as_array, gpu_of, on_host
from shoal._runtime.call import assign
from shoal._runtime.host import memory_of
from shoal._runtime.ranks import environment
from shoal._tools.inputs import on_device
from tests.shoal.runtime import recording_cuda
from tests.shoal.runtime.test_program import MODEL
from tests.shoal.runtime.test_ranks import run_python


def write(root, *paths, text=""):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
        (root / path).chmod(0o755)


def use_the_third_gpu():
    recording_cuda.install()
    devices = parse_devices([1, 2, 3])
    assert [device.architecture() for device in devices] == ["90"] * 3
    assert len({seat.bus for seat in _job.local_seats(devices)}) == 3
    assert not recording_cuda.contexts

    with memory_of(2).current():
        x = on_device({"x": np.int32([1, 2])}, Device(2))["x"]
    for step in (lambda: assign(x, np.int32([3, 4])), lambda: assign(np.zeros(2, np.int32), x), lambda: on_host(x)):
        recording_cuda._thread.gpu = 0  # as in a new thread
        step()
    recording_cuda._thread.gpu = 0
    assert gpu_of(wide := as_array("x", x, "int64")) == 2 and on_host(wide).tolist() == [3, 4]
    assert recording_cuda.contexts == {2}

    recording_cuda.set_device(1)  # the user's own choice comes back
    assert gpu_of(as_array("x", x, "int64")) == 2 and recording_cuda.get_device() == 1


def test_a_process_touches_only_its_own_gpu():
    done = run_python(f"from {__name__} import use_the_third_gpu; use_the_third_gpu()")
    assert done.returncode == 0, done.stderr


@pytest.fixture
def intel_mpi(tmp_path, monkeypatch):
    said = f'gcc -I"{tmp_path}/include" -L"{tmp_path}/lib" -lmpifort -lmpi -ldl'
    write(tmp_path, "include/mpi.h", "lib/libmpi.so", "lib/libmpifort.so")
    write(tmp_path, "bin/mpicc", text=f"#!/bin/sh\necho '{said}'")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.delenv("MPICC", raising=False)
    return tmp_path


def test_the_cluster_s_mpi_is_linked_and_loaded_rather_than_the_wheel_s(intel_mpi, monkeypatch):
    assert mpi.require().library == intel_mpi / "lib/libmpi.so"
    with codegen._build_environment(uses_cuda=False):
        assert mpi.require().library == intel_mpi / "lib/libmpi.so"
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"], "PMI_SIZE": "2"})
    _job.choose_mpi()
    assert os.environ["MPI4PY_LIBMPI"] == str(intel_mpi / "lib/libmpi.so")


def test_the_launcher_s_mpi_is_found_behind_another(intel_mpi, monkeypatch):
    write(intel_mpi, "open/include/mpi.h", "open/lib/libmpi.so", text="#define OPEN_MPI 1")
    write(intel_mpi, "open/mpicc", text=f"#!/bin/sh\necho gcc -I{intel_mpi}/open/include -L{intel_mpi}/open/lib -lmpi")
    monkeypatch.setenv("PATH", f"{intel_mpi}/bin:{intel_mpi}/open")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    assert mpi.require().is_open_mpi


@pytest.mark.parametrize("has_locks", [False, True], ids=["no locks", "locks of each node"])
def test_builders_that_no_lock_keeps_apart_leave_one_whole_entry(has_locks, tmp_path, monkeypatch):
    def flock(*_):
        if not has_locks:
            raise OSError(errno.ENOLCK, "No locks available")

    def slow_build(folder):
        (folder / "a").write_text("slow")
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(socket, "gethostname", lambda: "another node")
            cache.entry("code", "x", lambda own: (own / "a").write_text("quick"))
        assert (folder / "a").read_text() == "slow"

    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fcntl, "flock", flock)
    assert (cache.entry("code", "x", slow_build) / "a").read_text() == "quick"
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize(("major", "folder"), [("12", "cublas"), ("13", "cu13")])
def test_libraries_are_those_of_the_extra_s_cuda(major, folder, tmp_path, monkeypatch):
    for name in ("cublas", "cu13"):
        write(tmp_path / name, "include/cublasLt.h", "lib/libcublasLt.so.1")
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: SimpleNamespace(submodule_search_locations=[tmp_path]))
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [name] * (name == f"cupy-cuda{major}x"))
    assert toolchain._search.__wrapped__("cublasLt.h", "libcublasLt.so.*", ()).include == tmp_path / folder / "include"


def test_conda_s_toolkit_is_found(tmp_path, monkeypatch):
    write(tmp_path, "bin/nvcc", "targets/x86_64-linux/include/cuda_runtime.h", "targets/x86_64-linux/lib/libcudart.so")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("CUDACXX", raising=False)
    assert toolchain.nvcc() == tmp_path / "bin/nvcc"
    assert toolchain.cuda_library_folders() == [tmp_path / "targets/x86_64-linux/lib"]


def test_nccl_goes_through_the_host_where_slurm_hides_peers(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert not environment.for_nccl_in_job(0, [Seat("a", bus, 1) for bus in "12"])
    with pytest.warns(UserWarning, match="--gpus-per-node"):
        found = environment.for_nccl_in_job(0, [Seat("a", bus, 1, sees_peers=False) for bus in "12"])
    assert found["NCCL_P2P_DISABLE"] == "1"


def test_a_shell_from_srun_is_no_job(monkeypatch):
    for name in ("SLURM_STEP_NUM_TASKS", "PMI_SIZE", "SLURM_PTY_PORT"):
        monkeypatch.setenv(name, "4")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0) as shell:
        monkeypatch.setenv("SLURM_TASK_PID", str(shell.pid))
        assert _launcher.launched_size() == 1
        monkeypatch.setenv("MPI_LOCALRANKID", "0")  # an mpiexec in that shell
        assert _launcher.launched_size() == 4
    monkeypatch.delenv("MPI_LOCALRANKID")
    monkeypatch.setenv("SLURM_TASK_PID", str(os.getpid()))  # an srun in that shell
    assert _launcher.launched_size() == 4


def test_bf16_is_refused_on_gpus_that_lack_it():
    with pytest.raises(shoal.Error, match=r"sm_80 or later, and cuda:0 is sm_75"):
        Builder(parse_devices("cuda", "sm_75"), "bf16").build(ModelSource.of(MODEL, None))


@pytest.mark.parametrize(("hosts", "together"), [("aaaa", 4), ("aabb", 2), ("abab", 1), ("aaab", 1)])
def test_the_planner_knows_the_nodes(hosts, together):
    for device in (Device(), Device(0)):
        assert hardware_of([device] * 4, [Seat(host, None, 1) for host in hosts]).ranks_per_node == together


@pytest.mark.parametrize(("linked", "bandwidth"), [("123", 300e9), ("12", 24e9)])
def test_the_planner_knows_nvlink_from_pcie(linked, bandwidth, monkeypatch):
    def find(bus, handle):
        handle.contents.value = int(bus)

    def ask(a, b, kind, status):
        status.contents.value = not {str(a.value), str(b.value)} <= set(linked)

    nvml = SimpleNamespace(nvmlInit_v2=int, nvmlDeviceGetHandleByPciBusId_v2=find, nvmlDeviceGetP2PStatus=ask)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: nvml)
    monkeypatch.setattr(_gpus, "visible_buses", lambda: list("123"))
    devices = list(map(Device, range(3)))
    assert hardware_of(devices, _job.local_seats(devices)).within_node.bandwidth == bandwidth


def test_the_features_of_an_arm_processor_are_recorded(tmp_path, monkeypatch):
    macros = "".join(f"#define __ARM_FEATURE_{name} 1\n" for name in ("DOTPROD", "SVE", "MATMUL_INT8", "CLZ"))
    write(tmp_path, "c++", text=f"#!/bin/sh\nprintf '{macros}'")
    monkeypatch.setattr(toolchain, "find_cxx", lambda: tmp_path / "c++")
    monkeypatch.setattr(Path, "read_text", lambda _: "Features\t: fp asimd asimddp sve sve2 i8mm\n")
    assert requirements.processor_features() == ["asimddp", "i8mm", "sve"]
