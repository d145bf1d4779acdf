"""Runs one built program on a list of devices: in this process, in processes that it starts, or under an mpiexec."""

from collections.abc import Sequence

from libnodes.collectives import RANKS
from shoal import _launcher
from shoal._compiler.build import Build
from shoal._devices import Device
from shoal._runtime.ranks import joined, rehearsal
from shoal._runtime.ranks.executor import Executor
from shoal._runtime.ranks.in_process import InProcess
from shoal._runtime.ranks.lanes import Lanes
from shoal._runtime.ranks.local import LocalRanks
from shoal._runtime.ranks.rank import Rank


def launch(build: Build, devices: Sequence[Device], timeout: float, is_stateless: bool = False) -> Executor:
    """Gives ranks that are ready for their first call. A model ``is_stateless``, so its calls may overlap."""
    build.check_maps({RANKS.name: len(devices)})
    if len(devices) == 1:
        rank = Rank(build, 0, devices[0])
        rank.connect()
        is_plain = not (devices[0].is_gpu or rank.part.library or rank.runner.library.persistent)
        return Lanes(rank) if is_stateless and is_plain else InProcess(rank)
    if (index := rehearsal.CHOSEN.get()) is not None:
        return rehearsal.Rehearsal(build, index, devices[index])
    if _launcher.launched_size() > 1:
        return joined.JoinedRanks(build, devices, timeout)
    return LocalRanks(build, devices, timeout)
