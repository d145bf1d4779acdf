"""Makes library nodes callable as functions in the body of a ``@dace.program``."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import dace
import sympy
from dace.frontend.common import op_repository
from dace.frontend.python.common import StringLiteral
from dace.sdfg import nodes

from libnodes import dace_internals, dataflow
from libnodes.errors import InputError
from libnodes.formulas.sizes import Shape
from libnodes.operator import Operator

#: The parameters that name a rank. Only these may be variables, since no shape depends on them.
_RANKS = ("root", "dest", "source")


class Call(NamedTuple):
    """A node, the parameter that each of its inputs takes, and the shape and type of its result if it has one."""

    node: nodes.LibraryNode
    inputs: dict[str, str]
    shape: Shape
    dtype: dace.typeclass


def in_programs(*arrays: str) -> Callable[[Callable[..., Call]], Callable[..., Any]]:
    """Has DaCe's parser replace calls of the decorated function by the node that it gives.

    The parameters named in ``arrays`` get data descriptors, and the others text, integers or symbolic expressions.
    """
    return functools.partial(_register, arrays)


def _register(arrays: tuple[str, ...], make: Callable[..., Call]) -> Callable[..., Any]:
    name, signature = make.__name__, inspect.signature(make)

    @functools.wraps(make)
    def outside_a_program(*args: Any, **kwargs: Any) -> Any:
        raise InputError(f"libnodes.{name} can only be called in a @dace.program.")

    def replacement(visitor: Any, sdfg: dace.SDFG, state: dace.SDFGState, /, *args: Any, **kwargs: Any) -> str | None:
        try:
            given = signature.bind(*args, **kwargs).arguments
            for key in (key for key in _RANKS if _is_integer_variable(sdfg, given.get(key))):
                given[key], state = dace_internals.as_symbol(visitor, given[key]), visitor.last_block
            call = make(**{key: _desc(sdfg, key, x) if key in arrays else _value(key, x) for key, x in given.items()})
        except (InputError, TypeError) as error:
            reason = str(error).rstrip(".")
            raise InputError(f"Cannot call libnodes.{name}({', '.join(signature.parameters)}): {reason}.") from None
        node, result = call.node, None
        if isinstance(node, Operator):
            node.origin = given[arrays[0]]
        _declare_symbols(sdfg, node)
        state.add_node(node)
        for connector, parameter in call.inputs.items():
            dataflow.connect(state, node, connector, state.add_read(given[parameter]))
        for connector in node.out_connectors:
            result, _ = sdfg.add_transient(visitor.get_target_name(), call.shape, call.dtype, find_new_name=True)
            dataflow.connect(state, node, connector, state.add_write(result))
        return result

    parts = make.__module__.split(".")
    for depth in range(len(parts)):  # each package above the function may export it
        op_repository.replaces(".".join([*parts[: depth + 1], name]))(replacement)
    return outside_a_program


def _is_integer_variable(sdfg: dace.SDFG, argument: Any) -> bool:
    desc = sdfg.arrays.get(argument) if isinstance(argument, str) else None
    return isinstance(desc, dace.data.Scalar) and desc.dtype.as_numpy_dtype().kind in "iu"


def _desc(sdfg: dace.SDFG, parameter: str, argument: Any) -> dace.data.Data:
    if not isinstance(argument, str) or argument not in sdfg.arrays:
        raise InputError(f"{parameter} must be an array, not {argument}")
    return sdfg.arrays[argument]


def _value(parameter: str, argument: Any) -> Any:
    if isinstance(argument, list | tuple) and len(argument) == 1:
        return _value(parameter, argument[0])
    if isinstance(argument, StringLiteral):
        return str(argument)
    if isinstance(argument, str):
        raise InputError(
            f"{parameter} is the variable {argument}. "
            "Use a number, a dace.symbol, a loop variable or an expression of those"
        )
    return argument if isinstance(argument, sympy.Basic) and not argument.is_Integer else int(argument)


def _declare_symbols(sdfg: dace.SDFG, node: nodes.LibraryNode) -> None:
    for _, value in node.properties():
        for symbol in value.free_symbols if isinstance(value, sympy.Basic) else ():
            if symbol.name not in sdfg.symbols:
                sdfg.add_symbol(symbol.name, getattr(symbol, "dtype", dace.int64))
