"""Pairs the outputs of a model with the inputs that they become in its next call."""

from collections.abc import Mapping
from typing import Any

from libnodes.errors import InputError
from sdfg_frontend.model import Signature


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
