"""``shoal doctor --ranks`` and ``shoal bench --rehearse``."""

import json
import os

import numpy as np
import pytest

import shoal
from shoal._runtime.ranks import rehearsal
from shoal._tools import self_test
from tests.ranks import on
from tests.shoal.runtime.test_arrays import relax
from tests.shoal.runtime.test_ranks import mpiexec, run_python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("devices", on("cpu cpu", "cuda cuda", "cpu cuda"))
def test_the_doctor_tests_ranks(command, devices, monkeypatch):
    status, printed, _ = command("doctor", "--ranks", "--devices", ",".join(devices), "--json")
    found = json.loads(printed)
    assert status == 0 and len(found["checks"]) == 10 and all(found["checks"].values())
    assert found["ranks"][0]["transport"] == ("MPI" if "cpu" in devices else "NCCL")
    assert found["latency_microseconds"] > 0 and found["gigabytes_per_second"] > 0

    monkeypatch.setattr(self_test, "_stencil", lambda devices: False)
    status, printed, _ = command("doctor", "--ranks", "--devices", ",".join(devices))
    assert status == 1 and printed.count("WRONG") == 1


def test_the_doctor_tests_the_ranks_of_mpiexec():
    done = run_python("from shoal._cli import application; application()(['doctor', '--ranks', '--json'])", mpiexec(2))
    assert done.returncode == 0, done.stderr
    assert [rank["rank"] for rank in json.loads(done.stdout)["ranks"]] == [0, 1]


@pytest.mark.checking("0")
def test_a_stencil_is_rehearsed_with_its_halos_alone(command, device, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    relax.to_sdfg().save("relax.sdfg")
    given = ("--symbol", "N=300", "--symbol", "steps=5", "--devices", device, "--seconds", "0.1")
    status, printed, error = command("bench", "relax.sdfg", "--rehearse", "3", *given, "--json")
    assert status == 0, error
    found = json.loads(printed)
    neighbours = 1 + (found["busiest_rank"] == 1)
    assert found["link_rounds"] in (10, 11) and found["link_bytes"] == pytest.approx(10 * neighbours * 298 * 8, 0.11)
    assert found["ranks_at_once"] == (min(len(os.sched_getaffinity(0)), 3) if device == "cpu" else 1)
    assert (found["measured_among_others"] == found["measured"]) == (found["ranks_at_once"] == 1)
    whole = 3 * (found["measured_among_others"] + found["predicted_on_links"])
    assert found["predicted_efficiency"] == pytest.approx(found["measured_on_one_device"] / whole)


@pytest.mark.checking("0")
def test_a_rehearsal_computes_what_its_rank_would(device):
    u, v, f = np.random.default_rng(0).random((3, 30, 30))
    with rehearsal.of_rank(1), shoal.compile(relax, devices=[device] * 3) as program:
        kept = {name: program.put(name, x) for name, x in zip("uvf", (u, v, f), strict=True)}
        program(**kept, steps=1)
        assert {shard.rank for shard in kept["u"].shards} == {1}
        relax.f(u, v, f, 1)
        np.testing.assert_allclose(kept["u"][13:17, 3:-3], u[13:17, 3:-3], 1e-13)  # away from the halos


@pytest.mark.checking("0")
@pytest.mark.parametrize("parallel", ["data", "tensor"])
def test_a_model_is_rehearsed(command, device, parallel, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    count = 2 + (device == "cpu" and len(os.sched_getaffinity(0)) > 1)
    given = ("--parallel", parallel, "--shape", "x=8,4", "--shape", "b=8,3", "--devices", device, "--seconds", "0.1")
    status, printed, error = command("bench", "my model.onnx", "--rehearse", "2", *given)
    assert (status, printed.count("measured"), printed.count("predicted")) == (0, count, 2), error
    assert parallel != "data" or " 0 bytes in 0 rounds" in printed
    status, _, error = command("bench", "my model.onnx", "--rehearse", "2", "--devices", "cpu,cpu")
    assert status == 2 and "one device" in error
