"""The job of an mpiexec or srun: its MPI, and where its ranks are."""

import atexit
import functools
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from libnodes.build.settings import variables_set
from libnodes.collectives import mpi
from libnodes.errors import InputError, MachineError
from shoal import _gpus
from shoal._devices import Device, threads
from shoal._launcher import launched_size


@dataclass(frozen=True)
class Seat:
    """Where a rank runs. ``bus`` is the address of its GPU."""

    host: str
    bus: str | None
    threads: int
    #: Whether it sees the GPUs of all ranks on its host, and whether NVLink joins those.
    sees_peers: bool = True
    has_nvlink: bool = True


def choose_mpi() -> None:
    """In a job, has mpi4py load the MPI that programs are linked to, even if DaCe or the script imports it first."""
    if found := mpi.find():
        os.environ.setdefault("MPI4PY_LIBMPI", str(found.library))


def world() -> Any:
    """A new communicator of all processes, each of which must call this."""
    found = mpi.find()
    library = os.environ.get("MPI4PY_LIBMPI") or (found and str(found.library))
    try:
        with variables_set({"MPI4PY_LIBMPI": library} if library else {}):
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise MachineError(f"Joining the ranks of an mpiexec needs mpi4py ({error}). {mpi.REMEDY}.") from error
    if not MPI.Is_initialized():
        MPI.Init_thread()
        atexit.register(_finalize)
    return MPI.COMM_WORLD.Dup()


def end_all_at_exit() -> None:
    """For a process that has failed, since the others may be waiting for it."""
    import mpi4py.run

    atexit.unregister(_finalize)
    mpi4py.run.set_abort_status(3)


def _finalize() -> None:
    from mpi4py import MPI

    MPI.Finalize()


def seats(devices: Sequence[Device]) -> list[Seat]:
    """Those of the ranks that would run on ``devices``. In a job, each process must call this."""
    return _seats_in_job(tuple(devices)) if len(devices) > 1 and launched_size() > 1 else local_seats(devices)


def local_seats(devices: Sequence[Device]) -> list[Seat]:
    buses = [_bus_of(device) for device in devices]
    count = threads(sum(not device.is_gpu for device in devices), len(os.sched_getaffinity(0)))
    has_nvlink = _gpus.have_nvlink(list(filter(None, buses)))
    return [Seat(socket.gethostname(), bus, count, has_nvlink=has_nvlink) for bus in buses]


@functools.cache
def _seats_in_job(devices: tuple[Device, ...]) -> list[Seat]:
    group = world()
    if group.size != len(devices):
        raise InputError(
            f"`devices` has {len(devices)} entries, but MPI sees {group.size} of the {launched_size()} processes "
            "that were started. List one device for each process, and use the launcher of the MPI that mpicc "
            "names. Give srun that MPI's interface, as in --mpi=pmi2 for MPICH."
        )
    host, bus, cores = socket.gethostname(), _bus_of(devices[group.rank]), sorted(os.sched_getaffinity(0))
    places = group.allgather((host, bus, cores))
    peers = {theirs for there, theirs, _ in places if bus and theirs and there == host}
    count = threads(places.count((host, None, cores)), len(cores))
    own = Seat(host, bus, count, not peers or peers <= set(_gpus.visible_buses()), _gpus.have_nvlink(peers))
    return list(group.allgather(own))


def _bus_of(device: Device) -> str | None:
    return None if device.gpu is None or device.assumed else _gpus.visible_buses()[device.gpu]
