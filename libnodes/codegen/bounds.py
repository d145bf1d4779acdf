"""Sizes as the bounds of maps."""

from collections import Counter
from typing import Any

import sympy
from dace import symbolic

from libnodes.formulas.sizes import Size


class int_floor(symbolic.int_floor):  # DaCe prints a function by the name of its class
    """A division that is never simplified, and within which numbers are never replaced."""

    @classmethod
    def eval(cls, x: Any, y: Any) -> None:
        return None

    def _xreplace(self, rule: Any) -> tuple[Any, bool]:
        return super()._xreplace({old: new for old, new in rule.items() if not isinstance(old, sympy.Integer)})


def last_index(extent: Size) -> Size:
    """``extent - 1``, in a form whose type DaCe can infer.

    It does so by giving each number a type, and then fails if SymPy compares two equal ones, as in ``3*m + 3*n``.
    """
    last = sympy.sympify(extent - 1)
    numbers = Counter(part for part in sympy.preorder_traversal(last) if part.is_Integer)
    return int_floor(extent, 1) - 1 if any(count > 1 for count in numbers.values()) else extent - 1
