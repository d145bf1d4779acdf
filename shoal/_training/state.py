"""The weights, moments and statistics on each rank."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from libnodes.formulas import dtypes
from shoal._runtime.arrays import on_host
from shoal._runtime.call import Layout, assign
from shoal._runtime.ranks.executor import Executor, Resident
from transforms.placement.plan_memory import aligned
from transforms.training.update import WEIGHTS

#: For each vector, its parts by the name of their initializer.
Contents = Mapping[str, Mapping[str, np.ndarray]]

_BLOCK = "state"


class State:
    """Each vector is there twice. A step reads one copy and writes the other, so one that fails changes nothing."""

    def __init__(
        self, ranks: Executor, interface: Mapping[str, Any], moments: Sequence[str], values: Mapping[str, np.ndarray]
    ) -> None:
        self._ranks, self._dtype = ranks, dtypes.to_numpy(interface["dtype"])
        self._offsets = interface["offsets"] | dict.fromkeys(moments, interface["offsets"][WEIGHTS])
        self.shapes = {vector: {name: values[name].shape for name in parts} for vector, parts in self._offsets.items()}
        counts = {vector: sum(values[name].size for name in parts) for vector, parts in self._offsets.items()}
        #: Of the arguments of a step.
        self.layouts = {
            f"{prefix}{vector}": Layout.row_major(self._dtype, (count,), is_output=bool(prefix))
            for prefix in ("", "next_")
            for vector, count in counts.items()
        }
        self._copies, end = (dict[str, Resident](), dict[str, Resident]()), 0
        for places in self._copies:
            for vector in counts:
                places[vector] = Resident(_BLOCK, end)
                end += aligned(self.layouts[vector].size)
        self._blocks = ranks.allocate(_BLOCK, end)
        #: The number of steps so far, and the copy that they led to. One assignment moves both.
        self.position = (0, 0)
        self.write(
            {vector: {name: values[name] for name in parts} for vector, parts in interface["offsets"].items()}, 0
        )

    def arrays(self) -> dict[str, Resident]:
        """The arguments of the next step."""
        old, new = self._copies[self.position[1]], self._copies[1 - self.position[1]]
        return old | {f"next_{vector}": place for vector, place in new.items()}

    def advance(self, steps: int) -> None:
        """Makes the copy that was written last the one that counts."""
        self.position = (steps, 1 - self.position[1])

    def read(self, vector: str, rank: int = 0) -> dict[str, np.ndarray]:
        """``rank`` counts among those whose memory this process holds."""
        whole = on_host(self.layouts[vector].on(self._blocks[rank], self._copies[self.position[1]][vector].offset))
        return {
            name: whole[start : start + int(np.prod(self.shapes[vector][name]))]
            .reshape(self.shapes[vector][name])
            .copy()
            for name, start in self._offsets[vector].items()
        }

    def write(self, contents: Contents, steps: int) -> None:
        """Gives every rank the ``contents`` of rank 0. A vector that is left out becomes zeros."""
        for vector, place in self._copies[1 - self.position[1]].items():
            whole = np.zeros(self.layouts[vector].shape, self._dtype)
            for name, part in contents.get(vector, {}).items():
                whole[self._offsets[vector][name] :][: part.size] = part.reshape(-1)
            self._ranks.broadcast(whole)
            for block in self._blocks:
                assign(self.layouts[vector].on(block, place.offset), whole)
        self.advance(steps)
