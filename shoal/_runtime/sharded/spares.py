"""Gives a result the memory of an earlier one that was dropped, since new memory costs more than a short call."""

import weakref

from shoal._runtime.sharded.array import Array
from shoal._runtime.sharded.distribution import Distribution
from shoal._runtime.sharded.peers import Peers
from shoal._runtime.sharded.storage import Storage


class Spares:
    """It keeps at most one for each name, and none once it is dropped itself."""

    def __init__(self) -> None:
        self._kept: dict[str, Storage] = {}

    def array(self, name: str, distribution: Distribution, peers: Peers) -> Array:
        storage = self._kept.pop(name, None)
        if storage and storage.distribution == distribution:
            storage.start_anew()
        else:
            storage = None  # so that both are never held
            storage = Storage(distribution, peers)
        array = Array(storage)
        if not peers.are_apart:  # those must allocate together, and need not collect their garbage so
            array._recycling = weakref.finalize(array, _keep, weakref.ref(self), name, storage)
        return array


def _keep(owner: "weakref.ref[Spares]", name: str, storage: Storage) -> None:
    if spares := owner():
        spares._kept[name] = storage
