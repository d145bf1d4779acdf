"""The weights, moments and statistics on each rank."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from libnodes.formulas import dtypes
from shoal._runtime.arrays import on_host
from shoal._runtime.ranks.call import Layout, assign
from shoal._runtime.ranks.replicas import LocalReplicas, OwnReplica, Slot
from shoal._training.step import Step
from transforms.placement.plan_memory import aligned
from transforms.training.update import WEIGHTS

#: For each vector, its parts by the name of their initializer.
Contents = Mapping[str, Mapping[str, np.ndarray]]

_BLOCK = "state"


class State:
    """Each vector is there twice. A step reads one copy and writes the other, so one that fails changes nothing."""

    def __init__(
        self, replicas: OwnReplica | LocalReplicas, step: Step, moments: Sequence[str], values: Mapping[str, np.ndarray]
    ) -> None:
        self._replicas, self._dtype = replicas, dtypes.to_numpy(step.dtype)
        self._offsets = step.offsets | dict.fromkeys(moments, step.offsets[WEIGHTS])
        self.shapes = {vector: {name: values[name].shape for name in parts} for vector, parts in self._offsets.items()}
        self._copies, end = (dict[str, Slot](), dict[str, Slot]()), 0
        for slots in self._copies:
            for vector, parts in self._offsets.items():
                count = sum(values[name].size for name in parts)
                slots[vector] = Slot(_BLOCK, end, Layout.row_major(self._dtype, (count,), is_output=False))
                end += aligned(slots[vector].layout.size)
        self._blocks = replicas.allocate(_BLOCK, end)
        #: The number of steps so far, and the copy that they led to. One assignment moves both.
        self.position = (0, 0)
        self.write({vector: {name: values[name] for name in parts} for vector, parts in step.offsets.items()}, 0)

    def slots(self) -> dict[str, Slot]:
        """The arguments of the next step."""
        old, new = self._copies[self.position[1]], self._copies[1 - self.position[1]]
        written = {vector: replace(slot.layout, is_read=False, is_written=True) for vector, slot in new.items()}
        return old | {f"next_{vector}": replace(slot, layout=written[vector]) for vector, slot in new.items()}

    def advance(self, steps: int) -> None:
        """Makes the copy that was written last the one that counts."""
        self.position = (steps, 1 - self.position[1])

    def read(self, vector: str, rank: int = 0) -> dict[str, np.ndarray]:
        """``rank`` counts among those whose memory this process holds."""
        slot = self._copies[self.position[1]][vector]
        whole = on_host(slot.layout.on(self._blocks[rank], slot.offset))
        return {
            name: whole[start : start + int(np.prod(self.shapes[vector][name]))]
            .reshape(self.shapes[vector][name])
            .copy()
            for name, start in self._offsets[vector].items()
        }

    def write(self, contents: Contents, steps: int) -> None:
        """Gives every rank the ``contents`` of rank 0. A vector that is left out becomes zeros."""
        for vector, slot in self._copies[1 - self.position[1]].items():
            whole = np.zeros(slot.layout.shape, self._dtype)
            for name, part in contents.get(vector, {}).items():
                whole[self._offsets[vector][name] :][: part.size] = part.reshape(-1)
            self._replicas.broadcast(whole)
            for block in self._blocks:
                assign(slot.layout.on(block, slot.offset), whole)
        self.advance(steps)
