"""What a write-conflict resolution means when each rank applies it to a partial result of its own."""

import ast
import itertools
import math
import operator
from dataclasses import dataclass
from typing import Any

import dace
import numpy as np
import sympy
from dace.frontend.operations import detect_reduction_type
from dace.frontend.python.astutils import ASTFindReplace

from libnodes.formulas import dtypes

#: Marks an element of a partial result that nothing was written to, for resolutions with no known identity. Partial
#: results are kept in 64 bits, so narrower values cannot be mistaken for it.
_UNTOUCHED = {"i": -0x4F1D27A93BC65E73, "u": 0x4F1D27A93BC65E73, "f": -1.4173920586713094e307}
_SAMPLES = (-7, -2, 1, 3, 4, 10)
#: The resolutions that give NumPy's ``max`` and ``min``. DaCe's own drop a NaN, as those of MPI and NCCL may.
KEEPING_NAN = {"max": "lambda x, y: y if y > x or y != y else x", "min": "lambda x, y: y if y < x or y != y else x"}


@dataclass(frozen=True)
class Resolution:
    """How partial results are made and combined."""

    #: The collective's operation, or None if the partial results must be gathered and folded.
    op: str | None
    #: The type of a partial result, its first value, and the resolution of writes to it.
    dtype: dace.typeclass
    start: Any
    accumulate: str
    #: The resolution that folds a partial result into the array.
    combine: str


def resolve(wcr: str, dtype: dace.typeclass) -> Resolution | None:
    """None if ``wcr`` is not associative, so that its writes cannot be grouped by rank."""
    if type(dtype) is not dace.typeclass:
        return None
    name, kind = dtypes.from_dace(dtype), detect_reduction_type(wcr)
    is_integer, is_complex = (dtype.as_numpy_dtype().kind in kinds for kinds in ("biu", "c"))
    if kind in (dace.ReductionType.Min, dace.ReductionType.Max):
        is_min = kind == dace.ReductionType.Min
        return Resolution(kind.name.lower(), dtype, dtypes.highest(name) if is_min else dtypes.lowest(name), wcr, wcr)
    old, new = sympy.symbols("old new")
    if isinstance(result := _call(wcr, old, new), sympy.Expr) and not (is_integer and not result.is_polynomial()):
        if is_integer and not all(number.is_Integer for number in result.atoms(sympy.Number)):
            return None
        if not sympy.expand(result - old).has(old):  # as -= is
            return Resolution("sum", dtype, 0, wcr, "lambda a, b: a + b")
        if not sympy.cancel(result / old).has(old):  # as /= is. NCCL cannot multiply complex numbers.
            return Resolution(None if is_complex else "prod", dtype, 1, wcr, "lambda a, b: a * b")
    if not _is_associative(wcr, int if is_integer else float):
        return None
    wide = {"c": dace.complex128, "u": dace.uint64}.get(dtype.as_numpy_dtype().kind)
    wide = wide or (dace.int64 if is_integer else dace.float64)
    if is_integer and dtype.bytes < 8:  # a double holds these exactly
        wide = dace.float64
    start = _UNTOUCHED.get(wide.as_numpy_dtype().kind, _UNTOUCHED["f"])
    return Resolution(None, wide, start, _with_start(wcr, dtype, wide, start), wcr)


def _call(wcr: str, a: Any, b: Any) -> Any:
    """The value of the resolution in Python, or None if Python cannot compute it."""
    try:
        return eval(
            wcr, {**vars(math), "math": math, "pow": pow, "PyMod": operator.mod, "np": np, "numpy": np, "dace": dace}
        )(a, b)
    except (ArithmeticError, AttributeError, NameError, TypeError, ValueError):
        return None


def _is_associative(wcr: str, number: type) -> bool:
    """False if a counterexample is found among a few numbers."""
    for a, b, c in itertools.permutations(map(number, _SAMPLES), 3):
        left, right = _call(wcr, _call(wcr, a, b), c), _call(wcr, a, _call(wcr, b, c))
        if left is not None and right is not None and not np.isclose(float(left), float(right), equal_nan=True):
            return False
    return True


def applied(wcr: str, dtype: dace.typeclass, old: str, new: str) -> str:
    """The body of ``wcr``, on the variables ``old`` and ``new`` converted to ``dtype``."""
    function: Any = ast.parse(wcr, mode="eval").body
    names = dict(zip((argument.arg for argument in function.args.args), (old, new), strict=True))
    return ast.unparse(ASTFindReplace({name: cast(dtype, value) for name, value in names.items()}).visit(function.body))


def literal(number: Any) -> str:
    """``number`` as a tasklet can hold it."""
    if isinstance(number, float) and math.isinf(number):
        return f"({math.copysign(1, number)} / 0.0)"
    if number == -(2**63):  # C++ has no such literal
        return f"({number + 1} - 1)"
    return f"dace.uint64(-{2**64 - number})" if number >= 2**63 else repr(number)


def cast(dtype: dace.typeclass, value: str) -> str:
    if dtype.as_numpy_dtype().kind in "iu" and dtype.bytes < 8:
        value = f"dace.int64({value})"  # so that a double wraps around as an integer would
    return f"dace.{'bool_' if dtype == dace.bool_ else dtype.to_string()}({value})"


def _with_start(wcr: str, dtype: dace.typeclass, wide: dace.typeclass, start: Any) -> str:
    """``wcr`` on values of type ``dtype`` that are stored as ``wide``, with ``start`` as its identity."""
    first, later = (cast(wide, cast(dtype, value)) for value in ("b", applied(wcr, dtype, "a", "b")))
    return f"lambda a, b: {first} if a == {cast(wide, literal(start))} else {later}"
