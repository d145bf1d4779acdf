"""Compares what a DaCe program writes and returns with a reference."""

import inspect
import runpy
from collections.abc import Callable, Mapping
from typing import Any

import dace
import numpy as np
from dace.frontend.python.parser import DaceProgram

import shoal
from libnodes.errors import InputError
from shoal._runtime.arrays import on_host, shared
from shoal._tools import inputs, tolerance
from shoal._tools.checking import Comparison, Verdict

Arrays = Mapping[str, np.ndarray]


def check(source: Any, given: Mapping[str, Any], reference: Any, limit: float | None, options: Mapping) -> Verdict:
    if isinstance(reference, str):
        if reference != "numpy" or not isinstance(source, DaceProgram):
            kind = "An SDFG" if isinstance(source, dace.SDFG) else "A DaCe program"
            raise InputError(f"{kind} has no reference {reference!r}. Give a NumPy function, or the expected results.")
        reference = source.f
    arguments = {name: x if np.isscalar(x) else on_host(shared(name, x)) for name, x in given.items()}
    with shoal.compile(source, progress=False, **options) as program:
        found = results(program, arguments)
    if callable(reference):
        return against_function(found, reference, arguments, limit)
    return compared(found, reference, arguments, limit)


def results(program: shoal.SdfgProgram, arguments: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The arrays that one call on copies of ``arguments`` writes, and what it returns."""
    arrays = inputs.on_device(_arrays(arguments), program._devices[0])
    returned = _named(program(**{**arguments, **arrays}))
    written = {name: array for name, array in arrays.items() if name in program._parameters.written}
    return {name: on_host(array) for name, array in (written | returned).items()}


def function_in(reference: str) -> Callable | None:
    """The function that ``FILE.py:NAME`` names, after running that file. None for any other text."""
    path, _, name = reference.rpartition(":")
    if not path.endswith(".py"):
        return None
    try:
        found = runpy.run_path(path, run_name="reference").get(name)
    except Exception as error:
        raise InputError(f"Cannot run '{path}': {error!r}. Correct it, or name another file.") from error
    if not callable(found):
        raise InputError(f"'{path}' has no function {name!r}. Name one as in {path}:solve.")
    return found.f if isinstance(found, DaceProgram) else found


def against_function(found: Arrays, function: Callable, arguments: Mapping[str, Any], limit: float | None) -> Verdict:
    """``function`` gets copies of those arguments that it names."""
    arrays = {name: np.array(array) for name, array in _arrays(arguments).items()}
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    try:
        returned = _named(
            function(**{n: x for n, x in {**arguments, **arrays}.items() if takes_all or n in parameters})
        )
    except Exception as error:
        raise InputError(
            f"The reference failed: {error!r}. Give a NumPy function whose parameters are among {list(arguments)}."
        ) from error
    changed = {name for name, array in arrays.items() if not np.array_equal(array, arguments[name], equal_nan=True)}
    expected = {name: array for name, array in arrays.items() if name in found or name in changed} | returned
    if missing := sorted(found.keys() - expected.keys()):
        raise InputError(f"The reference gives no {missing[0]}. Let it return what the program does.")
    return compared({**_arrays(arguments), **found}, expected, arguments, limit)


def compared(found: Arrays, expected: Mapping[str, Any], arguments: Mapping[str, Any], limit: float | None) -> Verdict:
    if (unknown := sorted(expected.keys() - found.keys())) or not expected:
        raise InputError(f"The expected results {unknown} are not among the program's: {list(found)}.")
    comparisons = []
    for name, value in expected.items():
        # DaCe returns a scalar as an array of one element.
        error = tolerance.error(np.atleast_1d(found[name]), np.atleast_1d(value))
        allowed = tolerance.default(found[name].dtype.name, None) if limit is None else limit
        comparisons.append(Comparison(name, error, allowed, error <= allowed))
    return Verdict(comparisons, inputs=inputs.forms(_arrays(arguments)))


def _arrays(arguments: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}


def _named(returned: Any) -> dict[str, Any]:
    parts = () if returned is None else returned if isinstance(returned, tuple) else (returned,)
    return {f"result_{n}": part for n, part in enumerate(parts)}
