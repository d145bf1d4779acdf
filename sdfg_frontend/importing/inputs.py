"""Turns a graph's declared inputs into tensors, with a symbol for each open dimension."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from libnodes.errors import InputError
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Shape, Size
from libnodes.operator import identifier
from sdfg_frontend.reading.loading import dtype_name

#: What exporters write for a dimension that has no name.
NO_NAME = (None, "", "?", "None")
#: In ``shapes``: the dimension stays open, and need not agree with the others of its name.
UNTIED = "untied"


def declared_types(
    inputs: Sequence[ir.Value], shapes: Mapping[str, Sequence[Any]]
) -> tuple[dict[str, tuple[Shape, str]], dict[str, str]]:
    """The shape and element type of each input, and the model's name for each symbol that has one.

    Dimensions of one name share a symbol, or the size in ``shapes``, unless that gives them different sizes.
    """
    by_name = {str(value.name): value for value in inputs}
    if unknown := [name for name in shapes if name not in by_name]:
        raise InputError(f"`shapes` names {unknown[0]!r}, which is not an input. The inputs are {list(by_name)}.")
    dims = {name: _dimensions(name, value, shapes.get(name)) for name, value in by_name.items()}

    fixed = defaultdict[Any, set](set)
    for name, shape in shapes.items():
        for declared, given in zip(dims[name], shape, strict=True):
            if isinstance(declared, int) and given not in (None, UNTIED, declared):
                raise InputError(
                    f"`shapes` gives {name!r} the shape {list(shape)}, but its dimension {declared} "
                    f"is {declared}. Correct it, or put None there."
                )
            fixed[declared] |= {given} - {None}
    untied = {dim for dim, given in fixed.items() if isinstance(dim, str) and (len(given) > 1 or UNTIED in given)}
    dims = {name: [(name, n) if dim in untied else dim for n, dim in enumerate(dims[name])] for name in dims}

    pairs = (pair for name, shape in shapes.items() for pair in zip(dims[name], shape, strict=True))
    meanings: dict[Any, Size] = {dim: int(given) for dim, given in pairs if given not in (None, UNTIED)}
    taken = set(by_name)  # `values` may name either
    for dim in (dim for shape in dims.values() for dim in shape if not isinstance(dim, int) and dim not in meanings):
        name = "n_" + identifier(dim if isinstance(dim, str) else "_".join(map(str, dim)))
        name += f"_{len(taken)}" * (name in taken)
        while name in taken:
            name += "x"
        taken.add(name)
        meanings[dim] = sizes.symbol(name)

    types = {
        name: (tuple(meanings.get(dim, dim) for dim in dims[name]), dtype_name(value.dtype or 0, f"The input {name!r}"))
        for name, value in by_name.items()
    }
    return types, {
        str(size): dim for dim, size in meanings.items() if isinstance(dim, str) and not sizes.is_static(size)
    }


def _dimensions(name: str, value: ir.Value, given: Sequence[Any] | None) -> list[int | str | tuple[str, int]]:
    """Each dimension as its size, its name, or failing both its place."""
    if not isinstance(value.type, ir.TensorType):
        raise InputError(f"The input {name!r} has the type {value.type}. Shoal takes only tensors.")
    if given is not None and not (
        isinstance(given, Sequence)
        and all(n is None or n is UNTIED or (isinstance(n, int | np.integer) and n >= 0) for n in given)
    ):
        raise InputError(f"`shapes` gives {name!r} the shape {given!r}. Give a list of sizes, with None for open ones.")
    if value.shape is None:
        if given is None:
            raise InputError(f"The model does not say how many dimensions {name!r} has. Give its shape in `shapes`.")
        return [(name, dim) for dim in range(len(given))]
    if given is not None and len(given) != len(value.shape):
        raise InputError(f"`shapes` gives {name!r} the shape {list(given)}, but it has {len(value.shape)} dimensions.")
    found = [dim if isinstance(dim, int) else dim.value for dim in value.shape]
    return [
        (name, n) if dim is None or dim in NO_NAME or str(dim).startswith("-") else dim for n, dim in enumerate(found)
    ]
