"""The cores and the environment variables of each rank."""

import os
from collections.abc import Hashable, Sequence
from pathlib import Path

from shoal._devices import Device

#: These would make ranks try to join the MPI job of their launcher.
_OF_AN_MPI_JOB = (
    "PMI_",
    "PMIX_",
    "HYDRA_",
    "MPI_LOCAL",
    "OMPI_COMM_",
    "OMPI_MCA_orte",
    "OMPI_MCA_ess",
    "OMPI_MCA_pmix",
)
#: Ranks on one machine talk through shared memory or the loopback interface, so no library need listen outside.
_ONE_MACHINE = {
    "MPIR_CVAR_CH4_NETMOD": "ucx",
    "UCX_TLS": "self,sm",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^tcp,openib,ofi,uct",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_RAS_ENABLE": "0",
}
#: With these, a rank that waits gives up its core.
YIELDING_MPI = {
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "64",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}


def of_local_ranks(count: int) -> dict[str, str]:
    """What ``count`` ranks on this machine start with. The user's own settings win."""
    defaults = dict(_ONE_MACHINE)
    if count > len(os.sched_getaffinity(0)):  # a rank that spins would keep the one that it waits for from running
        defaults |= YIELDING_MPI
    return defaults | {name: value for name, value in os.environ.items() if not name.startswith(_OF_AN_MPI_JOB)}


def for_nccl(rank: int, gpus: Sequence[Hashable]) -> dict[str, str]:
    """NCCL refuses two ranks on one GPU, unless each seems to be on a host of its own."""
    if len(set(gpus)) == len(gpus):
        return {}
    return {"NCCL_HOSTID": f"shoal-rank-{rank}", "NCCL_IB_DISABLE": "1"}


def share_cores(devices: Sequence[Device]) -> list[list[int]]:
    """The cores of each rank: equal shares for the CPU ranks, and all for a GPU rank, which hardly uses them."""
    cores = sorted(os.sched_getaffinity(0), key=_place_of)
    count = sum(not device.is_gpu for device in devices)
    if not 0 < count <= len(cores):
        return [cores] * len(devices)
    width = len(cores) // count
    shares = (cores[at * width : (at + 1) * width] for at in range(count))
    return [cores if device.is_gpu else next(shares) for device in devices]


def _place_of(core: int) -> tuple[int, ...]:
    """Sorts the hardware threads of a core, and the cores of a socket, next to each other."""
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    try:
        return (*(int((topology / name).read_text()) for name in ("physical_package_id", "core_id")), core)
    except (OSError, ValueError):
        return (0, core, core)
