"""The cores and the environment variables of each rank."""

import os
import warnings
from collections.abc import Hashable, Sequence
from pathlib import Path

from shoal._devices import Device
from shoal._job import Seat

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
    # Ranks end without MPI_Finalize, which would wait for one that has died. Shoal itself says who failed.
    "OMPI_MCA_orte_execute_quiet": "1",
    "OMPI_MCA_orte_allowed_exit_without_sync": "1",
    "PRTE_MCA_prte_execute_quiet": "1",
    "PRTE_MCA_prte_allowed_exit_without_sync": "1",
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


def for_nccl_in_job(rank: int, seats: Sequence[Seat]) -> dict[str, str]:
    variables = for_nccl(rank, [(seat.host, seat.bus) for seat in seats])
    if variables and len({seat.host for seat in seats}) == 1:
        variables["NCCL_SOCKET_IFNAME"] = "lo"
    is_hidden = "SLURM_STEP_ID" in os.environ and not all(seat.sees_peers for seat in seats)
    if is_hidden and "NCCL_P2P_DISABLE" not in os.environ:  # NCCL would fail to open the memory of a peer
        variables |= {"NCCL_P2P_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}
        if rank == 0:
            warnings.warn(
                "Slurm hides the GPUs of a node's ranks from each other, so their messages pass through host memory. "
                "To use NVLink, give srun --gpus-per-node in place of --gpus-per-task, and list each rank's own GPU.",
                stacklevel=2,
            )
    return variables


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
