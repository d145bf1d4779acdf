import dace
import numpy as np
import pytest

import libnodes
import shoal
from tests.ranks import on, one_after_another
from transforms import GPUMultiTransformMap

N, ROOT, P = dace.symbol("N"), dace.symbol("ROOT"), libnodes.RANKS
MULTIDEVICE = dace.ScheduleType.GPU_Multidevice
Blocks = dace.float32[P, 2 * P, N * P]


@dace.program
def reductions(x: Blocks, y: dace.float32[7, P, 2 * P, N * P]):
    for g in dace.map[0:P] @ MULTIDEVICE:
        y[0, g] = libnodes.allreduce(x[g])
        y[1, g] = libnodes.allreduce(x[g], op="prod")
        y[2, g] = libnodes.allreduce(x[g], "min")
        y[3, g] = libnodes.allreduce(x[g], op="max")
        y[4, g] = libnodes.allreduce(x[g], op="mean")
        y[5, g] = libnodes.reduce(x[g], op="mean", root=ROOT)
        y[6, g] = libnodes.broadcast(x[g], root=ROOT)


@dace.program
def joins(x: dace.float32[P, 2, N], rows: dace.float32[2, P, 2 * P, N], columns: dace.float32[2, P, 2, N * P]):
    for g in dace.map[0:P] @ MULTIDEVICE:
        rows[0, g] = libnodes.allgather(x[g])
        rows[1, g] = libnodes.gather(x[g], root=ROOT)
        columns[0, g] = libnodes.allgather(x[g], axis=-1)
        columns[1, g] = libnodes.gather(x[g], axis=1, root=ROOT)


@dace.program
def cuts(x: Blocks, rows: dace.float32[2, P, 2, N * P], columns: dace.float32[2, P, 2 * P, N]):
    for g in dace.map[0:P] @ MULTIDEVICE:
        rows[0, g] = libnodes.scatter(x[g], root=ROOT)
        rows[1, g] = libnodes.reduce_scatter(x[g])
        columns[0, g] = libnodes.scatter(x[g], axis=1, root=ROOT)
        columns[1, g] = libnodes.reduce_scatter(x[g], op="max", axis=1)


@dace.program
def exchanges(x: Blocks, same: Blocks, turned: dace.float32[P, 2 * P * P, N], neighbours: Blocks):
    for g in dace.map[0:P] @ MULTIDEVICE:
        same[g] = libnodes.alltoall(x[g])
        turned[g] = libnodes.alltoall(x[g], split_axis=1, concat_axis=0)
        libnodes.send(x[g], (g + 1) % P)
        libnodes.send(2 * x[g], (g + P - 1) % P)
        left = libnodes.recv(x[g], (g + P - 1) % P)
        neighbours[g] = left + libnodes.recv(x[g], (g + 1) % P)


@dace.program
def types(x: dace.int16[P, N, 2], h: dace.float16[P, N], total: dace.int16[P, N], mean: dace.float64[P]):
    for g in dace.map[0:P] @ MULTIDEVICE:
        total[g] = libnodes.allreduce(x[g, :, 1])
        mean[g] = libnodes.allreduce(x[g, 0, 0], op="mean")
        h[g] = libnodes.allreduce(h[g], op="max")


def expected_results(p, n, root):
    random = np.random.default_rng(n)
    x = random.integers(1, 5, (p, 2 * p, n * p)).astype(np.float32)
    small, integers = x[:, :2, :n].copy(), random.integers(-99, 99, (p, n, 2), np.int16)
    halves = random.random((p, n)).astype(np.float16)

    def everywhere(value):
        return np.stack([value] * p)

    def at_root(value):
        return np.stack([value * (rank == root) for rank in range(p)])

    def all_to_all(split, concat):
        return np.stack([np.concatenate([np.split(x[r], p, split)[g] for r in range(p)], concat) for g in range(p)])

    alike = [x.sum(0), x.prod(0), x.min(0), x.max(0), x.mean(0)]
    inputs = dict.fromkeys(["reductions_x", "cuts_x", "exchanges_x"], x)
    inputs |= {"joins_x": small, "types_x": integers, "types_h": halves}
    return inputs, {
        "reductions_y": np.stack([*map(everywhere, alike), at_root(x.mean(0)), everywhere(x[root])]),
        "joins_rows": np.stack([f(np.concatenate(small, 0)) for f in (everywhere, at_root)]),
        "joins_columns": np.stack([f(np.concatenate(small, 1)) for f in (everywhere, at_root)]),
        "cuts_rows": np.array([np.split(x[root], p, 0), np.split(x.sum(0), p, 0)]),
        "cuts_columns": np.array([np.split(x[root], p, 1), np.split(x.max(0), p, 1)]),
        "exchanges_same": all_to_all(0, 0),
        "exchanges_turned": all_to_all(1, 0),
        "exchanges_neighbours": np.roll(x, 1, 0) + 2 * np.roll(x, -1, 0),
        "types_total": everywhere(integers[..., 1].sum(0, np.int16)),
        "types_mean": everywhere(integers[:, 0, 0].mean()),
        "types_h": everywhere(halves.max(0)),
    }


@pytest.fixture(scope="module")
def sdfg():
    graphs = []
    for program in (reductions, joins, cuts, exchanges, types):
        graphs.append(program.to_sdfg())
        graphs[-1].name = program.f.__name__
    return one_after_another("collectives", graphs)


@pytest.mark.parametrize("devices", on("~cpu", "cpu cpu cpu", "~cpu cpu", "cuda", "cuda cuda cuda", "cpu cuda cuda"))
def test_collectives_match_numpy(sdfg, devices):
    with shoal.compile(sdfg, devices=devices) as program:
        for n, root in ((3, 0), (1, len(devices) - 1), (20_000, len(devices) // 2)):
            inputs, expected = expected_results(len(devices), n, root)
            results = {name: np.full_like(value, 7) for name, value in expected.items()}
            program(**(results := results | inputs), ROOT=root)
            for name, value in expected.items():
                np.testing.assert_allclose(results[name], value, rtol=2e-7, err_msg=f"{name} with N = {n}")


@dace.program
def shift_and_sum(x: dace.float32[P, N], y: dace.float32[P, N], total: dace.float32[N]):
    for g in dace.map[0:P] @ MULTIDEVICE:
        libnodes.send(x[g], (g + 1) % P)
        y[g] = libnodes.recv(x[g], (g + P - 1) % P) + libnodes.broadcast(x[g], root=ROOT)
    total[:] = np.sum(y[:, :], axis=0)


@pytest.mark.parametrize("devices", on("cpu cpu", "cuda cuda"))
def test_library_nodes_can_be_expanded_before_the_devices_are_known(devices, tmp_path):
    sdfg = shift_and_sum.to_sdfg()
    sdfg.expand_library_nodes()
    sdfg.simplify()
    assert sdfg.apply_transformations_repeated(GPUMultiTransformMap)
    sdfg.save(tmp_path / "expanded.sdfg")
    x, y, total = np.arange(6, dtype=np.float32).reshape(2, 3), np.zeros((2, 3), np.float32), np.zeros(3, np.float32)
    with shoal.compile(dace.SDFG.from_file(tmp_path / "expanded.sdfg"), devices=devices) as program:
        program(x, y, total, ROOT=1)
    np.testing.assert_array_equal(y, x[::-1] + x[1])
    np.testing.assert_array_equal(total, y.sum(0))


def test_collectives_that_were_expanded_for_one_rank_are_refused_on_two():
    sdfg = shift_and_sum.to_sdfg()
    for node, _ in sdfg.all_nodes_recursive():
        if isinstance(node, libnodes.collectives.Collective):
            node.implementation = "pure"
    sdfg.expand_library_nodes()
    with pytest.raises(shoal.Error, match="were expanded for one rank"):
        shoal.compile(sdfg, devices=["cpu"] * 2)


def test_a_collective_outside_a_program_says_where_it_belongs():
    with pytest.raises(shoal.Error, match=r"in a @dace\.program"):
        libnodes.allreduce(np.ones(3))


def outside_the_map(x: dace.float32[4]):
    x[:] = libnodes.allreduce(x)


def unknown_operation(x: dace.float32[P, 4]):
    for g in dace.map[0:P] @ MULTIDEVICE:
        x[g] = libnodes.allreduce(x[g], op="median")


def missing_axis(x: dace.float32[P, 4]):
    for g in dace.map[0:P] @ MULTIDEVICE:
        x[g] = libnodes.alltoall(x[g], split_axis=2)


def own_root(x: dace.float32[P, 4]):
    for g in dace.map[0:P] @ MULTIDEVICE:
        x[g] = libnodes.broadcast(x[g], root=g)


def in_a_kernel(x: dace.float32[P, 4]):
    for g in dace.map[0:P] @ MULTIDEVICE:
        for i in dace.map[0:4]:
            x[g, i] = libnodes.allreduce(x[g, i])


def for_some_ranks(x: dace.float32[2, 4]):
    for g in dace.map[0:2] @ MULTIDEVICE:
        x[g] = libnodes.allreduce(x[g])


@pytest.mark.parametrize(
    ("function", "ranks", "message"),
    [
        (outside_the_map, 1, "outside any multi-device map"),
        (unknown_operation, 2, "no operation 'median'"),
        (missing_axis, 2, "got axis 2"),
        (own_root, 2, "root that differs from rank to rank"),
        (in_a_kernel, 2, "inside the parallel map"),
        (for_some_ranks, 3, "its collectives need all 3"),
        (for_some_ranks, 1, "runs on ranks 0 to 1, but `devices` has 1 entry"),
    ],
)
def test_misuse_is_named(function, ranks, message):
    with pytest.raises(shoal.Error, match=message):
        shoal.compile(dace.program(function), devices=["cpu"] * ranks)
