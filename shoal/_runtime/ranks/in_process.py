"""Runs a rank in the caller's own process, on the caller's arrays where their place and strides allow."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shoal._runtime.arrays import gpu_of
from shoal._runtime.checking import Mode
from shoal._runtime.host import Host
from shoal._runtime.ranks.call import Call, assign
from shoal._runtime.ranks.rank import Rank

_HOST = Host()
#: GPU code may load this many bytes at once.
_GPU_ALIGNMENT = 16


class InProcess:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank

    @property
    def bytes_sent(self) -> list[int]:
        return [0]

    def agreed(self, value: Any) -> Any:
        return value

    def run(self, call: Call, arrays: Mapping[str, Any], values: Mapping[str, np.generic]) -> None:
        rank, staged, places = self.rank, {}, {}
        with rank.memory.current():
            for name, layout in call.layouts.items():
                array, gpu = arrays[name], gpu_of(arrays[name])
                # A rank loads and stores its window of an array from either memory.
                on_gpu = name in rank.build.on_gpu or (name in rank.job.lowered.windowed and gpu is not None)
                on_gpu &= rank.device.is_gpu
                memory = rank.memory if on_gpu else _HOST
                is_there = gpu == (rank.device.gpu if on_gpu else None) and layout.fits(array)
                is_there &= rank.checking is not Mode.GUARDS
                if not is_there or memory.address(array) % (_GPU_ALIGNMENT if on_gpu else layout.dtype.alignment):
                    array = staged[name] = layout.on(rank.arguments[on_gpu].empty(name, (layout.size,), "uint8"))
                    if layout.is_read:
                        assign(array, arrays[name])
                places[name] = (memory.address(array), on_gpu)
            if rank.device.is_gpu:
                import cupy

                cupy.cuda.get_current_stream().synchronize()  # the rank may have a stream of its own
            rank.bind(call.symbols | call.own, places, shared=False)
            rank.run(values)
            for name, array in staged.items():
                if call.layouts[name].is_written:
                    assign(arrays[name], array)

    def close(self) -> None:
        self.rank.close()
