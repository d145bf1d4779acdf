"""``shoal doctor --ranks``: whether several ranks work together, and how fast they talk."""

import functools
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import dace
import numpy as np

import libnodes
import shoal
from libnodes.collectives import transport
from libnodes.errors import InputError
from shoal import _job, _launcher
from shoal._compiler.progress import Report
from shoal._devices import Device, gpu_count, parse_devices
from shoal._tools import latency
from transforms import GPUMultiTransformMap

P, N, ROUNDS = libnodes.RANKS, dace.symbol("N"), dace.symbol("ROUNDS")
_RANKS = dace.ScheduleType.GPU_Multidevice
#: The elements of a message, and the rounds of a call.
_SMALL, _LARGE = (1, 50), (1 << 20, 4)


@dace.program
def _talk(x: dace.float64[P, 2 * P], y: dace.float64[9, P, 2 * P], z: dace.float64[P, N]):  # type: ignore
    for g in dace.map[0:P] @ _RANKS:
        y[0, g] = libnodes.allreduce(x[g])
        y[1, g] = libnodes.reduce(x[g], op="max")
        y[2, g] = libnodes.broadcast(x[g], root=P - 1)
        y[3, g] = libnodes.allgather(x[g, 0:2])
        y[4, g] = libnodes.gather(x[g, 0:2])
        y[5, g, 0:2] = libnodes.scatter(x[g])
        y[6, g, 0:2] = libnodes.reduce_scatter(x[g])
        y[7, g] = libnodes.alltoall(x[g])
        libnodes.send(x[g], (g + 1) % P)
        y[8, g] = libnodes.recv(x[g], (g + P - 1) % P)
        for _ in range(ROUNDS):
            z[g] = libnodes.allreduce(z[g])


@dace.program
def _smooth(a: dace.float64[N, N], b: dace.float64[N, N]):  # type: ignore
    for _ in range(3):
        for i, j in dace.map[1 : N - 1, 1 : N - 1]:
            b[i, j] = a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1]
        for i, j in dace.map[1 : N - 1, 1 : N - 1]:
            a[i, j] = b[i, j]


@dataclass(frozen=True)
class RankFinding:
    rank: int
    host: str
    device: str
    pci_address: str | None
    transport: str


@dataclass(frozen=True)
class SelfTest:
    ranks: list[RankFinding]
    #: Whether each gave NumPy's result.
    checks: dict[str, bool]
    #: Of an allreduce of 8 bytes.
    latency_microseconds: float
    #: Through each rank's link, in an allreduce of 8 MiB.
    gigabytes_per_second: float


def self_test(named: str | None, report: Report) -> SelfTest:
    devices = parse_devices(named) if named else _all_devices()
    if len(devices) < 2:
        raise InputError("--ranks needs at least two devices, as in --devices cuda:0,cuda:1.")
    seats, count, names = _job.seats(devices), len(devices), list(map(str, devices))
    gpus = sum(device.is_gpu for device in devices)
    links = (transport.between(device.is_gpu, gpus, count) for device in devices)
    ranks = [
        RankFinding(
            n, seat.host, names[n], seat.bus, f"{link.backend}{' through the host' * (link is transport.STAGED_MPI)}"
        )
        for n, (seat, link) in enumerate(zip(seats, links, strict=True))
    ]
    report("Checking the collectives")
    with shoal.compile(_talk, devices=names, timeout=60, progress=False) as program:
        checks = _collectives(program, count)
        report("Measuring the links")
        small, large = (_seconds_of_allreduce(program, count, *size) for size in (_SMALL, _LARGE))
    report("Checking a stencil")
    checks["stencil"] = _stencil(names)
    if _launcher.launched_size() > 1:  # each process has its own copy of the results
        everyone = _job.world().allgather(checks)
        checks = {name: all(theirs[name] for theirs in everyone) for name in checks}
    return SelfTest(ranks, checks, small * 1e6, 8 * _LARGE[0] * 2 * (count - 1) / count / large / 1e9)


def _all_devices() -> list[Device]:
    """Every GPU here, or two ranks on the one device. In a job, the ranks of a host take its GPUs in turn."""
    first = parse_devices(None)[0]
    if _launcher.launched_size() == 1:
        count = gpu_count() if first.is_gpu else 1
        return list(map(Device, range(count))) if count > 1 else [first] * 2
    world = _job.world()
    before = world.allgather(host := socket.gethostname())[: world.rank].count(host)
    return list(world.allgather(Device(before % gpu_count()) if first.is_gpu else first))


def _collectives(program: Callable, count: int) -> dict[str, bool]:
    x = np.random.default_rng(0).integers(1, 1000, (count, count, 2)).astype(np.float64)
    y, is_root = np.zeros((9, *x.shape)), (np.arange(count) == 0)[:, None, None]
    program(x.reshape(count, -1), y.reshape(9, count, -1), np.zeros((count, 1)), ROUNDS=0)
    first_row = is_root.swapaxes(0, 1)
    expected = {
        "allreduce": x.sum(0),
        "reduce": x.max(0) * is_root,
        "broadcast": x[-1],
        "allgather": x[:, 0],
        "gather": x[:, 0] * is_root,
        "scatter": x[0][:, None] * first_row,
        "reduce_scatter": x.sum(0)[:, None] * first_row,
        "alltoall": x.swapaxes(0, 1),
        "send and recv": np.roll(x, 1, 0),
    }
    return {name: bool((found == right).all()) for (name, right), found in zip(expected.items(), y, strict=True)}


def _seconds_of_allreduce(program: shoal.SdfgProgram, count: int, elements: int, rounds: int) -> float:
    """What further rounds add to a call. Every process makes the same number of calls."""
    z = program.put("z", lambda index: 0.0, N=elements)
    call = functools.partial(program, np.zeros((count, 2 * count)), np.zeros((9, count, 2 * count)), z)
    few, many = (min(latency.samples(functools.partial(call, ROUNDS=n), 0, 5)) for n in (1, 1 + rounds))
    return (many - few if many > few else many) / rounds / 1e3


def _stencil(devices: Sequence[str]) -> bool:
    sdfg = _smooth.to_sdfg()
    sdfg.apply_transformations_repeated(GPUMultiTransformMap)
    a = np.random.default_rng(0).integers(0, 10, (4 * len(devices) + 3,) * 2).astype(np.float64)
    right = a.copy()
    for _ in range(3):
        right[1:-1, 1:-1] = right[:-2, 1:-1] + right[2:, 1:-1] + right[1:-1, :-2] + right[1:-1, 2:]
    with shoal.compile(sdfg, devices=devices, timeout=60, progress=False) as run:
        run(a, np.zeros_like(a))
    return bool((a == right).all())
