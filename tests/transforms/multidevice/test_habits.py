"""The ways in which people write multi-device maps."""

import dace
import numpy as np
import pytest

import libnodes
import shoal
from libnodes import RANKS
from tests.ranks import on, one_after_another

N = dace.symbol("N")
MULTIDEVICE = dace.ScheduleType.GPU_Multidevice


@dace.program
def first(x: dace.float64[RANKS, N], y: dace.float64[N]):
    for g in dace.map[0:RANKS] @ MULTIDEVICE:
        total = libnodes.allreduce(x[g])
        if g == 0:
            y[:] = total


@dace.program
def ends(x: dace.float64[RANKS, N], y: dace.float64[2, N]):
    for g in dace.map[0:RANKS] @ MULTIDEVICE:
        if g < 1:
            y[0] = x[g]
        elif not g + 1 < RANKS:
            y[1] = x[g]


@dace.program
def roots(x: dace.float64[RANKS, N], y: dace.float64[RANKS, RANKS, N]):
    for root in dace.map[0:RANKS] @ dace.ScheduleType.Sequential:
        for g in dace.map[0:RANKS] @ MULTIDEVICE:
            y[g, root] = libnodes.broadcast(x[g], root=root)


@dace.program
def pairs(x: dace.float64[RANKS, N], y: dace.float64[RANKS, RANKS, 2, N]):
    for root, k in dace.map[0:RANKS, 0:2] @ dace.ScheduleType.Sequential:
        for g in dace.map[0:RANKS] @ MULTIDEVICE:
            y[g, root, k] = libnodes.broadcast(x[g], root=root) + k


@dace.program
def inner(x: dace.float64[RANKS, N], y: dace.float64[RANKS, RANKS, N]):
    for g in dace.map[0:RANKS] @ MULTIDEVICE:
        for root in dace.map[0:RANKS] @ dace.ScheduleType.Sequential:
            y[g, root] = libnodes.broadcast(x[g], root=root)


@dace.program
def variables(x: dace.float64[RANKS, N], y: dace.float64[RANKS, N]):
    for g in dace.map[0:RANKS] @ MULTIDEVICE:
        right = (g + 1) % RANKS
        left = (g + RANKS - 1) % RANKS
        libnodes.send(x[g], right)
        y[g] = libnodes.recv(x[g], left)


@dace.program
def shifted(a, dest, source):
    libnodes.send(a, dest)
    return libnodes.recv(a, source)


@dace.program
def subroutine(x: dace.float64[RANKS, N], y: dace.float64[RANKS, N]):
    for g in dace.map[0:RANKS] @ MULTIDEVICE:
        y[g] = shifted(x[g], (g + 1) % RANKS, (g + RANKS - 1) % RANKS)


@dace.program
def blocks(x: dace.float64[RANKS * N], y: dace.float64[RANKS, N]):
    for g in dace.map[0:RANKS] @ MULTIDEVICE:
        y[g] = libnodes.allreduce(x[g * N : (g + 1) * N])


@dace.program
def until(x: dace.float64[RANKS, N], y: dace.float64[RANKS, N]):
    for g in dace.map[0:RANKS] @ MULTIDEVICE:
        y[g] = x[g]
        size = np.sum(y[g])
        while libnodes.allreduce(size) > 1.0:
            y[g] = y[g] / 2
            size = np.sum(y[g])


def halved(x):
    return x / 2 ** np.ceil(np.log2(x.sum()))


EXPECTED = {
    first: lambda x: x.sum(0),
    ends: lambda x: x[[0, -1]],
    roots: lambda x: np.array([x] * len(x)),
    pairs: lambda x: np.array([np.stack([x, x + 1], 1)] * len(x)),
    inner: lambda x: np.array([x] * len(x)),
    variables: lambda x: np.roll(x, 1, 0),
    blocks: lambda x: np.array([x.sum(0)] * len(x)),
    until: halved,
}


@pytest.mark.parametrize("devices", on("cpu cpu cpu", "cuda cuda"))
def test_they_equal_numpy_and_one_rank_writes_without_traffic(devices):
    x = np.arange(len(devices) * 50.0).reshape(-1, 50)
    graphs = [program.to_sdfg() for program in EXPECTED]
    arguments = {}
    for graph, (program, expected) in zip(graphs, EXPECTED.items(), strict=True):
        graph.name = program.f.__name__
        arguments[f"{graph.name}_x"] = x.ravel() if program is blocks else x
        arguments[f"{graph.name}_y"] = np.zeros_like(expected(x))
    with shoal.compile(one_after_another("habits", graphs), devices=devices, timeout=60) as compiled:
        compiled(**arguments)
        arrays = compiled.plan.arrays
    for graph, expected in zip(graphs, EXPECTED.values(), strict=True):
        np.testing.assert_array_equal(arguments[f"{graph.name}_y"], expected(x), graph.name)
    assert not any(arrays["first_y"].bytes_sent + arrays["ends_y"].bytes_sent)


@pytest.mark.parametrize("devices", on("~cpu cpu cpu", "cuda cuda"))
def test_peers_can_be_passed_to_a_subroutine(devices):
    x = np.arange(len(devices) * 5.0).reshape(-1, 5)
    with shoal.compile(subroutine, devices=devices, timeout=60) as compiled:
        compiled(x, y := np.zeros_like(x))
    np.testing.assert_array_equal(y, np.roll(x, 1, 0))


def test_dace_s_own_compiler_points_to_shoal_s(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(shoal.Error, match=r"shoal\.compile\(sdfg, devices="):
        first.to_sdfg().compile()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_timer_gives_a_report_for_each_rank(ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = "elsewhere" if ranks > 1 else ".dacecache"
    if ranks > 1:
        monkeypatch.setenv("DACE_default_build_folder", folder)
    sdfg = first.to_sdfg()
    sdfg.instrument = dace.InstrumentationType.Timer
    with shoal.compile(sdfg, devices=["cpu"] * ranks) as compiled:
        compiled(np.ones((ranks, 4)), np.zeros(4))
    with dace.config.set_temporary("default_build_folder", value=folder):  # DaCe reads the variable only at its import
        reports = sdfg.get_instrumentation_reports()
    assert sorted(report.filepath.rpartition("-")[2] for report in reports) == [f"rank{g}.json" for g in range(ranks)]
    assert all(report.events and folder in report.filepath for report in reports)
