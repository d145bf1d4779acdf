"""Two changes that let SymPy cope with DaCe's bounds.

- DaCe finds the type of a map's bound by giving each number in it a type. SymPy then fails to sort two equal ones, as
  in ``(M + 1) * (rank + 1)``, since DaCe's types have no order.
- Each time that a ``Min`` or ``Max`` is rebuilt, SymPy factors the differences of its arguments again. For a split
  program that takes a third of the time of all passes, unless the outcomes are kept.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from unittest import mock

import dace
from sympy.functions.elementary.miscellaneous import MinMaxBase

from transforms.dace_faults import squares

_LOCK = threading.Lock()
_users: list[None] = []
_patches = contextlib.ExitStack()


@contextlib.contextmanager
def adjusted() -> Iterator[None]:
    """The context in which to transform, store or read a graph, or generate its code. Threads may share it."""
    with _LOCK:
        if not _users:
            compare = staticmethod(functools.lru_cache(1 << 16, typed=True)(MinMaxBase._is_connected))
            _patches.enter_context(mock.patch.object(MinMaxBase, "_is_connected", compare))
            _patches.enter_context(mock.patch.object(dace.typeclass, "__lt__", lambda a, b: a.ctype < b.ctype))
            _patches.enter_context(squares.kept_in_divisors())
        _users.append(None)
    try:
        yield
    finally:
        with _LOCK:
            _users.pop()
            if not _users:
                _patches.close()
