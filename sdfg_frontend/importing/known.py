"""The values of the operands that decide shapes: axes, sizes, pads and the like."""

from typing import Any

import numpy as np

from libnodes import expression
from libnodes.errors import InputError
from libnodes.expression import Expr, call, cast, index
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.model import ValuesNeededError

_MOST_ELEMENTS = 1 << 16
#: Arithmetic on integers within these bounds gives the same result in that type as in int64.
_EXACT_UP_TO = {"int32": 2**31 - 1, "float32": 2**24, "float64": 2**53}
_EXACT_OPERATIONS = ("add", "sub", "mul", "neg", "max", "min", "abs")


def elements(g: Builder, tensor: Tensor) -> list[Expr]:
    """The elements in row-major order. Raises ValuesNeededError if small inputs decide them.

    Others may be loads, which :meth:`Builder.size` reads during the run.
    """
    together(tensor)
    shape = [static(g, extent) for extent in tensor.shape]
    if sizes.product(shape) > _MOST_ELEMENTS:
        raise InputError(f"an operand of shape {shape} is too large to decide a shape")
    return [as_size(g, tensor[at]) for at in np.ndindex(*shape)]


def together(*tensors: Tensor | None) -> None:
    """Asks for the values of several operands at once, which saves importing the model again for each."""
    if names := frozenset().union(*(tensor.needs for tensor in tensors if tensor and tensor.needs)):
        raise ValuesNeededError(names)


def integers(g: Builder, tensor: Tensor) -> list[Size]:
    """The elements as integers, which may be symbolic and of either sign."""
    return [signed(g, element) for element in elements(g, tensor)]


def extents(g: Builder, tensor: Tensor) -> list[Size]:
    """The elements as the sizes of dimensions."""
    return [g.size(as_size(g, cast(element, "int64"))) for element in elements(g, tensor)]


def signed(g: Builder, value: Expr) -> Size:
    value = as_size(g, cast(value, "int64"))
    if value.op == "index":
        return value.value
    return g.size(call("max", value, 0)) - g.size(call("max", -value, 0))


def numbers(g: Builder, tensor: Tensor) -> list[Any]:
    """The elements as Python numbers. The program is specialized on the inputs and open sizes that they depend on."""
    return [number(g, element) for element in elements(g, tensor)]


def number(g: Builder, value: Expr) -> Any:
    if value.is_constant:
        return value.value
    names = expression.symbols(value)
    while derived := names & g.derived.keys():
        names = (names - derived).union(*(expression.symbols(g.derived[name]) for name in derived))
    if expression.loads(value) or names & g.running:
        raise InputError(
            "one of its operands must be known before the run, but is computed in it. Make it a constant or an input"
        )
    raise ValuesNeededError(frozenset(names))


def static(g: Builder, size: Size) -> int:
    return int(number(g, index(size)))


def as_size(g: Builder, value: Expr) -> Expr:
    """``value``, as a SymPy size if it is one that merely went through other types."""
    if value.op == "index" or value.dtype not in ("int32", "int64", "bool"):
        return value
    bounds: list[Expr] = []
    found = _condition(g, value, bounds) if value.dtype == "bool" else _exact(g, value, bounds)
    if found is None:
        return cast(value, "int64") if value.dtype == "int32" else value
    g.require(expression.all_of(bounds), "a size is too large for the type in which the model computes it")
    return found


def _exact(g: Builder, value: Expr, bounds: list[Expr]) -> Expr | None:
    """``value`` as an index, provided that the conditions added to ``bounds`` hold."""
    if value.op == "index":
        return value
    if value.dtype != "int64" and value.dtype not in _EXACT_UP_TO:
        return None
    if value.op == "literal":
        return index(int(value.value)) if float(value.value).is_integer() and abs(value.value) < 2**63 else None
    if value.op == "select":
        condition = _condition(g, value.args[0], bounds)
        if condition is None or not condition.is_constant:
            return None
        return _exact(g, value.args[1 if condition.value else 2], bounds)
    if value.op == "cast" and value.value in dtypes.HALVES:
        return None
    op, args = value.op, value.args
    rounded = args[0] if op in ("floor", "ceil") or (op == "cast" and value.dtype in dtypes.INTEGERS) else None
    if rounded is not None and rounded.dtype in dtypes.FLOATS and rounded.op == "div":
        op, args = ("ceil_div" if op == "ceil" else "div"), rounded.args
    elif op == "div" and value.dtype in dtypes.FLOATS:
        return None
    if op not in (*_EXACT_OPERATIONS, "cast", "floor", "ceil", "div", "ceil_div", "floor_mod", "trunc_mod"):
        return None
    found = []
    for arg in args:
        if (part := _exact(g, arg, bounds)) is None:
            return None
        found.append(part.value)
    if op in ("div", "ceil_div", "floor_mod", "trunc_mod"):
        if not (g.is_natural(found[0]) and sizes.is_static(found[1]) and found[1] > 0):
            return None
        quotient = (sizes.ceil_div if op == "ceil_div" else sizes.floor_div)(*found)
        g.note_natural(quotient)
        result = index(quotient if op.endswith("div") else found[0] - found[1] * quotient)
    else:
        result = call(op, *found) if op in _EXACT_OPERATIONS else index(found[0])
    if value.dtype != "int64":
        bounds.append(expression.within(result, -_EXACT_UP_TO[value.dtype], _EXACT_UP_TO[value.dtype] + 1))
    return result if result.op == "index" else None


def _condition(g: Builder, value: Expr, bounds: list[Expr]) -> Expr | None:
    if value.op not in ("equal", "less", "less_equal") or value.args[0].dtype == "bool":
        return None
    a, b = (_exact(g, arg, bounds) for arg in value.args)
    if a is None or b is None:
        return None
    if b.is_constant and b.value < (value.op == "less") and g.is_natural(a.value):
        return expression.FALSE
    return call(value.op, a, b)
