"""Checks a batch, and hands each rank its share."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from libnodes.errors import InputError
from libnodes.formulas import dtypes, sizes
from sdfg_frontend.model import Port, Signature
from shoal._compiler.build import Build
from shoal._devices import Device
from shoal._runtime import shapes
from shoal._runtime.arrays import as_array, on_host
from shoal._runtime.call import Call, Layout, assign
from shoal._runtime.loaded_model import one_input
from shoal._runtime.ranks.executor import Executor, Held, Resident
from shoal._runtime.sharded import boxes
from shoal._runtime.sharded.array import Array
from shoal._runtime.sharded.boxes import Box
from shoal._runtime.sharded.distribution import Distribution
from shoal._runtime.sharded.placer import filled
from shoal._runtime.sharded.sources import Source
from shoal._training.state import State
from transforms.multidevice.parts import share
from transforms.placement.plan_memory import aligned
from transforms.training.update import REPORT

_BLOCK = "batch"


class Batches:
    def __init__(self, ranks: Executor, build: Build, devices: Sequence[Device]) -> None:
        self._gpus = [device.gpu for device in devices]
        self._ranks, self._build, self._batch = ranks, build, build.interface["batch"]
        self.signature = Signature.from_json(build.interface["signature"] | {"defaults": ()})
        self._labels = build.interface["labels"] and Port.from_json(build.interface["labels"])
        self._blocks: list[Any] = []
        self._capacity = 0

    def put(self, name: str, source: Source) -> Array:
        if name == "labels" and self._labels and name not in self.signature.inputs:
            if source.shape is None:
                raise InputError("Give `shape` with a function for the labels.")
            port, shape, symbols = self._labels, source.shape, dict[str, int]()
            if len(shape) != len(port.shape):
                raise InputError(f"The labels must have the shape {list(port.shape)}, but have {list(shape)}.")
            layout = Layout.row_major(dtypes.to_numpy(port.dtype), shape, is_output=False)
        else:
            port, layout, symbols = one_input(self.signature.inputs, name, source)
        symbols |= {str(n): found for n, found in zip(port.shape, layout.shape, strict=True) if str(n) == self._batch}
        is_known = sizes.names(*port.shape) <= symbols.keys()
        found = self._distribution(port, layout, symbols) if is_known else Distribution.even(layout, self._gpus)
        return filled(found, self._ranks, source)

    def _distribution(self, port: Port, whole: Layout, symbols: Mapping[str, int]) -> Distribution:
        parts = [self._share(port, whole.shape, symbols, rank) for rank in range(len(self._gpus))]
        found = Distribution.of_boxes(whole, self._gpus, parts)
        return dataclasses.replace(found, room=max(found.sizes))

    def checked(self, inputs: Any, labels: Any) -> tuple[dict[str, int], dict[Port, Any]]:
        """The sizes of the whole batch, and its arrays."""
        ports, wanted = self.signature.inputs, self._labels
        shapes.checked_names(self.signature, inputs)
        if (labels is None) != (wanted is None):
            raise InputError(
                "This loss needs labels. Give them after the inputs."
                if wanted
                else "The loss is an output of the model, which takes no labels. Put them among its inputs."
            )
        arrays = {port: as_array(name, inputs[name], port.dtype) for name, port in ports.items()}
        symbols, _ = shapes.solve(self.signature, {name: arrays[port].shape for name, port in ports.items()})
        if wanted is not None:
            array = arrays[wanted] = as_array("labels", labels, wanted.dtype)
            if array.shape != (shape := shapes.shape_of(wanted, symbols)):
                raise InputError(
                    f"For these inputs the labels must have the shape {list(shape)}, but have {list(array.shape)}. "
                    "Cross entropy takes one class number for each row of logits, and mse an array like the output."
                )
        return symbols, arrays

    def run(
        self,
        symbols: dict[str, int],
        arrays: Mapping[Port, Any],
        extras: Mapping[str, np.ndarray],
        state: State,
    ) -> list[float]:
        """Runs a step, in which every rank gets all of ``extras``. Gives its report."""
        layouts = {REPORT: Layout.row_major(np.dtype(np.float64), (2,), is_output=True)}
        layouts |= {name: Layout.row_major(x.dtype, x.shape, is_output=False) for name, x in extras.items()}
        shares, held = [dict(extras) for _ in self._ranks.ranks], {}
        for port, array in arrays.items():
            parts = [self._share(port, array.shape, symbols, rank) for rank in range(len(self._gpus))]
            layouts[port.array] = Layout.row_major(array.dtype, max(map(boxes.shape_of, parts)), is_output=False)
            if isinstance(array, Array) and len(set(parts)) == len(parts):
                wanted = self._distribution(port, Layout.row_major(array.dtype, array.shape, False), symbols)
                storage, version = array._take(wanted, self._ranks.peers, None, writes=False)
                held[port.array] = Held(storage.blocks, (), version)
                continue
            whole: Any = np.asarray(array) if isinstance(array, Array) else array
            for own, rank in zip(shares, self._ranks.ranks, strict=True):
                own[port.array] = whole[(*boxes.slices(parts[rank]), ...)]
        places, end = {}, 0
        for name in (name for name in layouts if name not in held):
            places[name] = Resident(_BLOCK, end)
            end += aligned(layouts[name].size)
        if end > self._capacity:
            self._blocks, self._capacity = self._ranks.allocate(_BLOCK, end), end
        for block, own in zip(self._blocks, shares, strict=True):
            for name, array in own.items():
                if array.size:
                    assign(Layout.row_major(array.dtype, array.shape, False).on(block, places[name].offset), array)
        self._ranks.run(Call.of(self._build, symbols, layouts | state.layouts), places | held | state.arrays(), {})
        return list(on_host(layouts[REPORT].on(self._blocks[0])).tolist())

    def _share(self, port: Port, shape: Sequence[int], symbols: Mapping[str, int], rank: int) -> Box:
        parts = list(boxes.whole(shape))
        for dim, extent in enumerate(port.shape):
            if (batch := self._batch) in sizes.names(extent):
                each = int(sizes.evaluate(extent, {**symbols, batch: 1}))
                parts[dim] = range(*(int(end) * each for end in share(symbols[batch], rank, len(self._gpus))))
        return tuple(parts)
