"""Runs one built program on a list of devices: in this process, in processes that it starts, or under an mpiexec."""

from collections.abc import Sequence

from shoal._runtime.devices import Device
from shoal._runtime.ranks import joined
from shoal._runtime.ranks.call import Executor
from shoal._runtime.ranks.in_process import InProcess
from shoal._runtime.ranks.job import Job
from shoal._runtime.ranks.local import LocalRanks
from shoal._runtime.ranks.rank import Rank


def launch(job: Job, devices: Sequence[Device], timeout: float) -> Executor:
    """Gives ranks that are ready for their first call."""
    if len(devices) == 1:
        rank = Rank(job, 0, devices[0])
        rank.connect()
        return InProcess(rank)
    if joined.launched_size() > 1:
        return joined.JoinedRanks(job, devices, timeout)
    return LocalRanks(job, devices, timeout)
