"""Has DaCe write sizes so that C++ gives them the values that Python does.

DaCe prints a floor division as ``/``, which rounds toward zero, and its ``Min`` and ``Max`` narrow to the type of
their first argument. It derives sizes of its own while it generates code, so no rewrite of the graph would reach all.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import sympy
from dace import symbolic
from dace.codegen import common

from libnodes import sizes
from libnodes.support_library import SOURCES

_LOCK = threading.RLock()
_DACE_HEADER = "#include <dace/dace.h>"
_dace_intdiv_fix = symbolic.sympy_intdiv_fix


class _Printer(symbolic.DaceSympyPrinter):
    def _print_Function(self, expr: Any) -> str:
        if self.cpp_mode and type(expr).__name__ in ("int_floor", "__int_floor"):
            return f"int_floor({self._print(expr.args[0])}, {self._print(expr.args[1])})"
        return str(super()._print_Function(expr))


def _with_integer_divisions(expr: Any) -> Any:
    """DaCe finds the division inside a ``floor`` or a ``ceiling`` by patterns, and takes the others for C's."""
    if not isinstance(expr, sympy.Basic) or not expr.has(sympy.floor, sympy.ceiling):
        return expr
    return _dace_intdiv_fix(sizes.with_integer_divisions(expr))


@contextlib.contextmanager
def exact_sizes() -> Iterator[None]:
    """The context in which to generate code. Give each of its files to :func:`with_size_functions`."""

    def use(printer: type, fix: Any) -> None:
        symbolic.DaceSympyPrinter, symbolic.sympy_intdiv_fix = printer, fix
        symbolic.symstr.cache_clear()
        common._sym2cpp.cache_clear()

    with _LOCK:
        before = symbolic.DaceSympyPrinter, symbolic.sympy_intdiv_fix
        use(_Printer, _with_integer_divisions)
        try:
            yield
        finally:
            use(*before)


def with_size_functions(code: str) -> str:
    """A generated file, in which the names of the functions on sizes stand for Shoal's primitives."""
    assert _DACE_HEADER in code
    return code.replace(_DACE_HEADER, f'{_DACE_HEADER}\n#include "{SOURCES / "shoal" / "sizes.h"}"', 1)
