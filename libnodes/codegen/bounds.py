"""Maps whose bounds are sizes."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import dace
import sympy
from dace import subsets, symbolic
from dace.sdfg import nodes

from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import Operand


class int_floor(symbolic.int_floor):  # DaCe prints a function by the name of its class
    """A division that is never simplified, and within which numbers are never replaced."""

    @classmethod
    def eval(cls, x: Any, y: Any) -> None:
        return None

    def _xreplace(self, rule: Any) -> tuple[Any, bool]:
        if isinstance(rule, Mapping):  # simplify() gives a function instead
            rule = {old: new for old, new in rule.items() if not isinstance(old, sympy.Integer)}
        return super()._xreplace(rule)


def last_index(extent: Size) -> Size:
    """``extent - 1``, in a form whose type DaCe can infer.

    It does so by giving each number a type, and then fails if SymPy compares two equal ones, as in ``3*m + 3*n``.
    """
    last = sympy.sympify(extent - 1)
    numbers = Counter(part for part in sympy.preorder_traversal(last) if part.is_Integer)
    return int_floor(extent, 1) - 1 if any(count > 1 for count in numbers.values()) else extent - 1


def new_map(label: str, extents: Mapping[Any, Size], schedule: dace.ScheduleType) -> nodes.Map:
    ranges = subsets.Range([(0, last_index(extent), 1) for extent in extents.values()])
    return nodes.Map(label, list(map(str, extents)), ranges, schedule)


def fits_32_bits(operand: Operand) -> bool:
    """DaCe counts through known extents in 32 bits, and so computes that part of a memlet's offset in them."""
    pairs = zip(operand.shape, operand.strides, strict=True)
    return sum(abs(extent * stride) for extent, stride in pairs if sizes.is_static(extent, stride)) < 2**31
