"""Checks the shapes of a call's inputs, and works out the open sizes and the outputs' shapes from them."""

import re
from collections.abc import Mapping
from typing import Any

from libnodes import expression
from libnodes.errors import InputError
from libnodes.formulas import sizes
from libnodes.formulas.evaluate import number
from sdfg_frontend.model import Port, Signature

Shapes = Mapping[str, tuple[int, ...]]


class DisagreementError(InputError):
    """Dimensions of one name have different sizes."""

    def __init__(self, problem: str, reason: str = "") -> None:
        super().__init__(f"{problem}. {reason}Give them the same size.")
        self.problem = problem


class RequirementError(InputError):
    """An operator cannot take the sizes that it would get. ``reason`` gives them as numbers."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


class EmptySizeError(RequirementError):
    """As above, where one of them is zero. That may be valid, since open sizes are broadcast by taking the larger."""


def checked_names(signature: Signature, inputs: Any) -> frozenset[str]:
    """Gives the names of the initializers that ``inputs`` overrides. Raises InputError if it has others, or too few."""
    required = signature.inputs
    if type(inputs) is not dict and not isinstance(inputs, Mapping):
        raise InputError(f"The inputs must be a dict with the keys {list(required)}, not a {type(inputs).__name__}.")
    if inputs.keys() == required.keys():
        return frozenset()
    if unknown := [name for name in inputs if name not in required and name not in signature.defaults]:
        raise InputError(f"The model has no input {unknown[0]!r}. Its inputs are {list(required)}.")
    if missing := [name for name in required if name not in inputs]:
        raise InputError(f"The input {missing[0]!r} is missing. Give all of {list(required)}.")
    return frozenset(inputs).difference(required)


def solve(signature: Signature, shapes: Shapes) -> tuple[dict[str, int], dict[str, tuple[int, ...]]]:
    """The value of each symbol and the shape of each output, as far as they do not depend on data.

    Raises InputError if the model cannot take ``shapes``.
    """
    symbols: dict[str, int] = {}
    sources: dict[str, str] = {}
    seen = set()  # a decoder's layers all have the same shapes
    for name, port in signature.inputs.items():
        if (pair := (port.shape, shape := tuple(shapes[name]))) in seen:
            continue
        seen.add(pair)
        if len(shape) != len(port.shape):
            raise _wrong_shape(name, port, shape, "Add or remove dimensions, such as the batch")
        for declared, extent in zip(port.shape, shape, strict=True):
            if sizes.is_static(declared):
                if declared != extent:
                    raise _wrong_shape(
                        name, port, shape, "Resize or transpose it, or build the model with that size left open"
                    )
            elif symbols.setdefault(declared.name, extent) != extent:
                raise DisagreementError(
                    f"The dimension {signature.dimensions.get(declared.name, declared.name)!r} is "
                    f"{symbols[declared.name]} in {sources[declared.name]!r}, but {extent} in {name!r}"
                )
            else:
                sources.setdefault(declared.name, name)
    given, symbols = symbols, with_derived(signature, symbols)
    for requirement in signature.requirements:
        if not number(requirement.condition, symbols):
            names = expression.symbols(requirement.condition)
            used = ", ".join(
                f"{name} = {symbols[name]}" for name in sorted(names if names <= given.keys() else symbols)
            )
            reason = re.sub(r"\w+", lambda word: str(symbols.get(word[0], word[0])), requirement.message)
            message = f"The model cannot take inputs with {used}. {requirement.message}."
            compared = (part.value for part in expression.walk(requirement.condition) if part.op == "index")
            if any(not sizes.is_static(size) and sizes.evaluate(size, symbols) == 0 for size in compared):
                raise EmptySizeError(f"{message} If a size of zero is meant, compile for it with `shapes`.", reason)
            raise RequirementError(message, reason)
    outputs = {name: port for name, port in signature.outputs.items() if not port.capacity}
    found = {form: shape_of(port, symbols) for form, port in {port.shape: port for port in outputs.values()}.items()}
    return symbols, {name: found[port.shape] for name, port in outputs.items()}


def with_derived(signature: Signature, values: Mapping[str, int]) -> dict[str, int]:
    """The open sizes ``values``, and the symbols that follow from them."""
    symbols = dict(values)
    for name, value in signature.derived.items():
        symbols[name] = int(number(value, symbols))
    return symbols


def _wrong_shape(name: str, port: Port, shape: tuple[int, ...], remedy: str) -> InputError:
    return InputError(f"The input {name!r} must have the shape {list(port.shape)}, but has {list(shape)}. {remedy}.")


def shape_of(port: Port, symbols: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(int(sizes.evaluate(extent, symbols)) for extent in port.shape)


def open_sizes(signature: Signature, shapes: Shapes) -> dict[str, int]:
    """The value of each symbol in the inputs' shapes."""
    return solve(Signature(signature.inputs, {}, dimensions=signature.dimensions), shapes)[0]


def disagreeing(signature: Signature, shapes: Shapes) -> frozenset[tuple[str, int]]:
    """The input and the place of each dimension whose symbol has several sizes in ``shapes``."""
    found = [
        (name, dim, declared, extent)
        for name, port in signature.inputs.items()
        for dim, (declared, extent) in enumerate(zip(port.shape, shapes[name], strict=False))
        if not sizes.is_static(declared)
    ]
    any_size = {declared: extent for *_, declared, extent in found}
    several = {declared for *_, declared, extent in found if extent != any_size[declared]}
    return frozenset((name, dim) for name, dim, declared, _ in found if declared in several)
