"""The short way through a session's call. Checking each array of a decoder's state takes as long as its step."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from libnodes.errors import InputError
from libnodes.formulas import dtypes
from sdfg_frontend.model import Signature
from shoal._runtime.arrays import OnRanks, gpu_of
from shoal._runtime.call import Call, Layout, new_arrays
from shoal._runtime.host import memory_of
from shoal._runtime.shapes import solve


class Steps:
    """Continues after a call that appended all of the state in place, for as long as it fits where it lies.

    :param call: That call. ``appends`` is as :attr:`AppendInPlace.outcome`, and ``wholes`` has each input's memory.
    """

    def __init__(
        self, signature: Signature, call: Call, appends: Mapping[str, list], wholes: Mapping[str, Any], owner: object
    ) -> None:
        self.owner, self._symbols = owner, call.symbols
        inputs = {port.array: name for name, port in signature.inputs.items()}
        outputs = {port.array: name for name, port in signature.outputs.items()}
        #: Layers are alike. One of each kind stands for the others, with its output, its axis and its room.
        self._kinds: dict[str, tuple[str, int, int]] = {}
        #: For each input of the state, its memory, its axis and the input that stands for it.
        self._state: dict[str, tuple[Any, int, str]] = {}
        self._shapes, self._placed, firsts = dict[str, tuple[int, ...]](), dict[str, int](), dict[tuple, str]()
        for after, (before, axis, symbol) in appends.items():
            name, output, whole = inputs[before], outputs[after], wholes[before]
            first = firsts.setdefault((signature.inputs[name].shape, signature.outputs[output].shape, axis), name)
            self._kinds.setdefault(first, (output, axis, call.symbols[symbol]))
            self._state[name], self._shapes[first] = (whole, axis, first), call.layouts[after].shape
            self._placed[before] = self._placed[after] = memory_of(gpu_of(whole)).address(whole)
        self._inputs = {name: port for name, port in signature.inputs.items() if name not in self._state}
        self._outputs = {name: port for name, port in signature.outputs.items() if port.array not in appends}
        self._signature = dataclasses.replace(
            signature,
            inputs=self._inputs | {name: signature.inputs[name] for name in self._kinds},
            outputs=self._outputs | {name: signature.outputs[name] for name, _, _ in self._kinds.values()},
        )

    @property
    def length(self) -> int:
        return max(self._shapes[name][axis] for name, (_, axis, _) in self._kinds.items())

    def state(self) -> dict[str, Any]:
        """Each carried input, as it is now."""
        return {
            name: whole[(slice(None),) * axis + (slice(self._shapes[first][axis]),)]
            for name, (whole, axis, first) in self._state.items()
        }

    def take(
        self, given: Mapping[str, Any], run: Callable[[Call, dict[str, Any], dict], None]
    ) -> dict[str, Any] | None:
        """The results. If it gives None, the state is as it was, and the long way will say what is wrong."""
        if given.keys() != self._inputs.keys() or any(isinstance(x, OnRanks) for x in given.values()):
            return None
        try:
            symbols, shapes = solve(self._signature, {name: x.shape for name, x in given.items()} | self._shapes)
            grown = {name: shapes[output] for name, (output, _, _) in self._kinds.items()}
            if not all(self._fits(name, shape) for name, shape in grown.items()):
                return None
            layouts = {
                port.array: Layout.row_major(
                    dtypes.to_numpy(port.dtype), shapes[name] if is_output else given[name].shape, is_output
                )
                for ports, is_output in ((self._inputs, False), (self._outputs, True))
                for name, port in ports.items()
            }
            call = Call(self._symbols | symbols, layouts, placed=self._placed)
            results = new_arrays(call, [port.array for port in self._outputs.values()], given)
            run(call, {port.array: given[name] for name, port in self._inputs.items()} | results, {})
        except InputError:
            return None
        self._shapes = grown
        return {name: results[port.array] for name, port in self._outputs.items()}

    def _fits(self, name: str, shape: tuple[int, ...]) -> bool:
        (_, axis, room), old = self._kinds[name], self._shapes[name]
        return old[axis] < shape[axis] <= room and shape == (*old[:axis], shape[axis], *old[axis + 1 :])
