"""Checks a batch, and hands each rank its share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from libnodes.errors import InputError
from libnodes.formulas import sizes
from sdfg_frontend.model import Port, Signature
from shoal._compiler.build import Build
from shoal._runtime import shapes
from shoal._runtime.arrays import as_array, on_host
from shoal._runtime.call import Call, Layout, assign
from shoal._runtime.ranks.executor import Executor, Resident
from shoal._training.state import State
from transforms.multidevice.parts import share
from transforms.placement.plan_memory import aligned
from transforms.training.update import REPORT

_BLOCK = "batch"


class Batches:
    def __init__(self, ranks: Executor, build: Build) -> None:
        self._ranks, self._build, self._batch = ranks, build, build.interface["batch"]
        self.signature = Signature.from_json(build.interface["signature"] | {"defaults": ()})
        self._labels = build.interface["labels"] and Port.from_json(build.interface["labels"])
        self._blocks: list[Any] = []
        self._capacity = 0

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
        shares = [
            {port.array: self._cut(port, array, symbols, rank) for port, array in arrays.items()} | dict(extras)
            for rank in self._ranks.ranks
        ]
        layouts = {REPORT: Layout.row_major(np.dtype(np.float64), (2,), is_output=True)}
        for name, first in shares[0].items():
            layouts[name] = Layout.row_major(first.dtype, max(own[name].shape for own in shares), False)
        places, end = {}, 0
        for name, layout in layouts.items():
            places[name] = Resident(_BLOCK, end)
            end += aligned(layout.size)
        if end > self._capacity:
            self._blocks, self._capacity = self._ranks.allocate(_BLOCK, end), end
        for block, own in zip(self._blocks, shares, strict=True):
            for name, array in own.items():
                if array.size:
                    assign(Layout.row_major(array.dtype, array.shape, False).on(block, places[name].offset), array)
        self._ranks.run(Call.of(self._build, symbols, layouts | state.layouts), places | state.arrays(), {})
        return list(on_host(layouts[REPORT].on(self._blocks[0])).tolist())

    def _cut(self, port: Port, array: Any, symbols: Mapping[str, int], rank: int) -> Any:
        parts = [slice(None)] * len(port.shape)
        for dim, extent in enumerate(port.shape):
            if (batch := self._batch) in sizes.names(extent):
                each = int(sizes.evaluate(extent, {**symbols, batch: 1}))
                parts[dim] = slice(*(int(end) * each for end in share(symbols[batch], rank, len(self._build.parts))))
        return array[(*parts, ...)]
