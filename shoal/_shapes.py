"""Checks the shapes of a call's inputs, and works out the open sizes and the outputs' shapes from them."""

from collections.abc import Mapping

from libnodes import expression, sizes
from libnodes.errors import InputError
from sdfg_frontend.model import Port, Signature

Shapes = Mapping[str, tuple[int, ...]]


def solve(signature: Signature, shapes: Shapes) -> tuple[dict[str, int], dict[str, tuple[int, ...]]]:
    """The value of each symbol and the shape of each output, as far as they do not depend on data.

    Raises InputError if the model cannot take ``shapes``.
    """
    symbols: dict[str, int] = {}
    sources: dict[str, str] = {}
    for name, port in signature.inputs.items():
        shape = shapes[name]
        problem = f"The input {name!r} must have the shape {list(port.shape)}, but has {list(shape)}"
        if len(shape) != len(port.shape):
            raise InputError(f"{problem}. Add or remove dimensions, such as the batch.")
        for declared, extent in zip(port.shape, shape, strict=True):
            if sizes.is_static(declared):
                if declared != extent:
                    raise InputError(f"{problem}. Resize or transpose it, or build the model with that size left open.")
            elif symbols.setdefault(declared.name, extent) != extent:
                known = f"{declared} is {symbols[declared.name]} in {sources[declared.name]!r}"
                raise InputError(f"{problem}, and {known}. Give them the same size.")
            else:
                sources.setdefault(declared.name, name)
    given = dict(symbols)
    for name, value in signature.derived.items():
        symbols[name] = int(expression.rewrite(value, symbols).value)
    for requirement in signature.requirements:
        if expression.rewrite(requirement.condition, symbols) is not expression.TRUE:
            names = expression.symbols(requirement.condition)
            used = ", ".join(
                f"{name} = {symbols[name]}" for name in sorted(names if names <= given.keys() else symbols)
            )
            raise InputError(f"The model cannot take inputs with {used}. {requirement.message}.")
    return symbols, {name: shape_of(port, symbols) for name, port in signature.outputs.items() if not port.capacity}


def shape_of(port: Port, symbols: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(int(sizes.evaluate(extent, symbols)) for extent in port.shape)


def open_sizes(signature: Signature, shapes: Shapes) -> dict[str, int]:
    """The value of each symbol in the inputs' shapes."""
    return solve(Signature(signature.inputs, {}), shapes)[0]
