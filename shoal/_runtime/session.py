"""State that a model carries from one call to the next."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from libnodes.errors import InputError
from libnodes.formulas import dtypes, sizes
from sdfg_frontend.model import Port, Signature
from shoal._devices import Device
from shoal._gpus import selected
from shoal._runtime.arrays import as_array, on_host
from shoal._runtime.fork import CallLock, Closing
from shoal._runtime.sharded.array import Array


def by_convention(signature: Signature) -> dict[str, str]:
    """The outputs that are named after an input, as exporters name a cache, each with that input."""
    guesses = (
        (name, name.replace("present", past, 1)) for name in signature.outputs for past in ("past", "past_key_values")
    )
    return {name: guess for name, guess in guesses if guess != name and guess in signature.inputs}


def carried(carry: Any, signature: Signature) -> dict[str, str]:
    """The input that each carried output becomes, for the argument ``carry`` of :func:`shoal.compile`."""
    inputs, outputs = signature.inputs, signature.outputs
    if carry is True and not (carry := by_convention(signature)):
        raise InputError(
            "No output of the model is named after an input, as 'present.0.key' is after 'past_key_values.0.key'. "
            "Give `carry` as {output name: input name}."
        )
    if carry is None or carry is False:
        return {}
    if not isinstance(carry, Mapping) or len(set(carry.values())) != len(carry):
        raise InputError(f"`carry` must be True, or a dict with an input of its own for each output, not {carry!r}.")
    for output, name in carry.items():
        if output not in outputs or name not in inputs:
            raise InputError(
                f"Cannot carry {output!r} to {name!r}. The outputs are {list(outputs)}, and the inputs {list(inputs)}."
            )
        forms = [f"{port.dtype}{list(port.shape)}" for port in (outputs[output], inputs[name])]
        if (outputs[output].dtype, len(outputs[output].shape)) != (inputs[name].dtype, len(inputs[name].shape)):
            raise InputError(f"Cannot carry {output!r} of {forms[0]} to {name!r} of {forms[1]}. Pair it with another.")
    return dict(carry)


class Session(Closing):
    """One sequence of calls, such as a conversation. ``program.session`` makes one.

    It is a context manager that calls :meth:`close`, which frees the state.
    """

    _CLOSED = "The session is closed. Start another with program.session()."

    def __init__(
        self,
        run: Callable[[Mapping[str, Any]], dict[str, Any]],
        put: Callable[[str, Any], Array],
        signature: Signature,
        carry: Mapping[str, str],
        devices: Sequence[Device],
        capacity: int | None,
    ) -> None:
        if capacity is not None and (
            isinstance(capacity, bool) or not isinstance(capacity, numbers.Integral) or capacity < 1
        ):
            raise InputError(f"`capacity` must be a positive whole number, not {capacity!r}.")
        self._run, self._put, self._signature, self._carry = run, put, signature, carry
        self._devices, self._capacity, self._lock = devices, capacity, CallLock(devices)
        self._state: dict[str, Any] = {}
        self._growing = {
            name: _growing(signature, signature.inputs[name], signature.outputs[output], carry)
            for output, name in carry.items()
        }

    @property
    def inputs(self) -> dict[str, Port]:
        """Those that each call must give."""
        return {name: port for name, port in self._signature.inputs.items() if name not in self._growing}

    @property
    def length(self) -> int:
        """The size of the state's growing axis, such as the number of tokens so far."""
        with self._lock:
            return self._length_of(self._state)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """As :meth:`Program.run`, without the carried inputs and outputs. Only the first call may give such inputs.

        :raises shoal.Error: Also if the state would outgrow ``capacity``. After any error it is as it was.
        """
        if not isinstance(inputs, Mapping):
            raise InputError(f"The inputs must be a dict with the keys {list(self.inputs)}.")
        with self._lock:
            if self._state and (again := sorted(inputs.keys() & self._state.keys())):
                raise InputError(f"The session holds {again[0]!r} already. Leave it out, or start another session.")
            ports = self._signature.inputs
            given = {n: as_array(n, x, ports[n].dtype) if n in ports else x for n, x in inputs.items()}
            results = self._run(given | (self._state or self._start(given)))
            state = {name: results.pop(output) for output, name in self._carry.items()}
            if (length := self._length_of(state)) > (self._capacity or length):
                raise InputError(
                    f"The state would grow from {self._length_of(self._state)} to {length}, past the session's "
                    f"capacity of {self._capacity}. Give a shorter input, or start a session with a larger `capacity`."
                )
            self._state = state
            is_plain = all(type(given[name]) is np.ndarray for name in given.keys() & ports.keys())
            return {name: on_host(x) for name, x in results.items()} if is_plain else results

    def _length_of(self, state: Mapping[str, Any]) -> int:
        return max((array.shape[dim] for name, array in state.items() for dim in self._growing[name]), default=0)

    def _start(self, given: Mapping[str, Any]) -> dict[str, Any]:
        ports, known = self._signature.inputs, dict[str, int]()
        if missing := [name for name in self.inputs if name not in given]:
            raise InputError(f"The input {missing[0]!r} is missing. Give all of {list(self.inputs)}.")
        for name in given.keys() & ports.keys():
            known |= dict(zip(map(str, ports[name].shape), given[name].shape, strict=False))
        state = {}
        for output, name in self._carry.items():
            if name not in given:
                shape = _first_shape(name, ports[name], self._signature.outputs[output], self._growing[name], known)
                state[name] = self._placed(name, np.zeros(shape, dtypes.to_numpy(ports[name].dtype)))
            elif type(given[name]) is np.ndarray:
                state[name] = self._placed(name, given[name])
        return state

    def _placed(self, name: str, array: np.ndarray) -> Any:
        """A program's results lie where its inputs do, so the state stays there."""
        if len(self._devices) > 1:
            return self._put(name, array)
        if (gpu := self._devices[0].gpu) is None:
            return array
        import cupy

        with selected(gpu):
            return cupy.asarray(array, blocking=True)

    def _release(self) -> None:
        self._state = {}


def _growing(signature: Signature, before: Port, after: Port, carry: Mapping[str, str]) -> list[int]:
    """The open dimensions that a call changes, unless the other inputs alone decide them."""
    others = sizes.names(
        *(n for name, port in signature.inputs.items() if name not in carry.values() for n in port.shape)
    )
    return [
        dim
        for dim, (old, new) in enumerate(zip(before.shape, after.shape, strict=True))
        if not sizes.names(old) <= others and not sizes.same(old, new) and not sizes.names(new) <= others
    ]


def _first_shape(name: str, before: Port, after: Port, growing: Sequence[int], known: Mapping[str, int]) -> list[int]:
    shape = []
    for dim, pair in enumerate(zip(before.shape, after.shape, strict=True)):
        told = [size for size in pair if sizes.names(size) <= known.keys()]
        if not told and dim not in growing:
            raise InputError(f"No input shows the size {pair[0]} of {name!r}. Give that state in the first call.")
        shape.append(0 if dim in growing else int(sizes.evaluate(told[0], known)))
    return shape
