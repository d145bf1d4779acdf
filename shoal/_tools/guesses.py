"""Sizes and values for the inputs that a user left out, with which a model does its usual work."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

import shoal
from libnodes import expression
from libnodes.errors import InputError
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.evaluate import number
from sdfg_frontend.model import Signature
from shoal._compiler.carry import by_convention
from shoal._runtime.shapes import shape_of, with_derived
from shoal._tools import inputs

#: The usual length of a sequence and side of an image, and then what else to try.
_LENGTH, _SIDE = 64, 224
_OTHERS = (_LENGTH, _SIDE, 32, 16, 8, 4, 3, 2, 1, 16000)
_MOST_ELEMENTS = 1 << 22


def useful_inputs(
    program: shoal.Program, given: Mapping, shapes: Mapping[str, Sequence[int]] | None, seed: int, batch: int = 1
) -> dict[str, np.ndarray]:
    """As :func:`inputs.completed`, which it falls back on if the model refuses the guess."""
    ports, known = program.inputs, {**(shapes or {}), **{name: np.shape(array) for name, array in given.items()}}
    values = useful_sizes(program._signature, known, batch)
    wanted = {name: shape_of(port, values) for name, port in ports.items()}
    found = inputs.completed(given, ports, {**wanted, **(shapes or {})}, seed)
    past = _past(program._signature)
    for name in (name for name in ports if name not in given and ports[name].shape):
        if "mask" in name.lower() and ports[name].dtype not in dtypes.FLOATS:
            found[name][...] = 1
        elif name == "position_ids":
            found[name][...] = values.get(str(past), 0) + np.arange(found[name].shape[-1])
    if found.keys() <= given.keys():
        return found
    try:
        if past is not None and found.keys().isdisjoint(known):
            found |= _own_cache(program, found, seed)
        program.run(found)
    except InputError:
        return inputs.completed(given, ports, shapes, seed)
    return found


def _own_cache(program: shoal.Program, found: Mapping[str, np.ndarray], seed: int) -> dict[str, np.ndarray]:
    """What the model makes of an earlier text. A random cache would amplify rounding errors a hundred times."""
    past, pairs = _past(program._signature), by_convention(program._signature)
    empty = {
        name: [0 if size == past else n for size, n in zip(program.inputs[name].shape, found[name].shape, strict=True)]
        for name in pairs.values()
    }
    try:
        results = program.run(useful_inputs(program, {}, empty, seed + 1)) if empty else {}
    except InputError:
        return {}
    return {name: results[output] for output, name in pairs.items() if results[output].shape == found[name].shape}


def useful_sizes(signature: Signature, known: Mapping[str, Sequence[int]], batch: int = 1) -> dict[str, int]:
    """A value for each open size. Those in the shapes that are ``known`` stand."""
    values: dict[str, int] = {}
    if (past := _past(signature)) is not None:
        batch = 1  # ONNX Runtime takes no more, with a cache and several new tokens
    for port in sorted(signature.inputs.values(), key=lambda port: len(port.shape)):
        is_image = len(port.shape) == 4 and port.dtype in dtypes.FLOATS
        usual = [batch, 3, _SIDE, _SIDE] if is_image else [batch, *[_LENGTH] * len(port.shape)]
        values = {str(n): usual[dim] for dim, n in enumerate(port.shape) if not sizes.is_static(n)} | values
    if past is not None:
        values[str(past)] = _LENGTH
    fixed = {
        str(size): extent
        for name in known.keys() & signature.inputs.keys()
        for size, extent in zip(signature.inputs[name].shape, known[name], strict=False)
    }
    values |= fixed
    for port in signature.inputs.values():
        free = sorted(sizes.names(*port.shape) - fixed.keys())
        while math.prod(shape_of(port, values)) > _MOST_ELEMENTS and any(values[n] > 1 for n in free):
            values[max(free, key=values.__getitem__)] //= 2
    mask, tokens = (signature.inputs.get(name) for name in ("attention_mask", "input_ids"))
    if past is not None and mask and tokens and mask.shape and tokens.shape:
        total = str(mask.shape[-1])
        if total in values.keys() - fixed.keys() - {str(past), str(tokens.shape[-1])}:
            values[total] = values[str(past)] + int(sizes.evaluate(tokens.shape[-1], values))
    while unmet := _unmet(signature, values):
        better = min(_neighbours(signature, values, fixed), key=lambda other: _unmet(signature, other), default=values)
        if _unmet(signature, better) >= unmet:
            break
        values = better
    return values


def _past(signature: Signature) -> sizes.Size | None:
    """The length of a decoder's cache, by the exporters' convention."""
    caches = (port.shape for name, port in signature.inputs.items() if name.startswith("past") and len(port.shape) > 2)
    return next((shape[-2] for shape in caches if not sizes.is_static(shape[-2])), None)


def _unmet(signature: Signature, values: Mapping[str, int]) -> int:
    symbols = with_derived(signature, values)
    return sum(not number(requirement.condition, symbols) for requirement in signature.requirements)


def _neighbours(signature: Signature, values: dict[str, int], fixed: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """``values`` with one size changed: to a number that a requirement names, another size, or a sum of two."""
    parts = (part for requirement in signature.requirements for part in expression.walk(requirement.condition))
    named = sorted({part.value for part in parts if part.op == "index" and part.is_constant and 1 < part.value <= 4096})
    for name in sorted(values.keys() - fixed.keys(), reverse=True):
        others = [value for other, value in values.items() if other != name]
        for value in dict.fromkeys((*others, *(a + b for a in others for b in others), *_OTHERS, *named)):
            yield values | {name: value}
