"""DaCe finds the type of a map's bound by giving each number in it a type.

SymPy then fails to sort two equal ones, as in ``(M + 1) * (rank + 1)``, since DaCe's types have no order.
"""

import contextlib
import threading
from collections.abc import Iterator

import dace

_LOCK = threading.Lock()
_users: list[None] = []


@contextlib.contextmanager
def sortable() -> Iterator[None]:
    """The context in which to transform, store or read a graph, or generate its code. Threads may share it."""
    with _LOCK:
        _users.append(None)
        dace.typeclass.__lt__ = lambda a, b: a.ctype < b.ctype
    try:
        yield
    finally:
        with _LOCK:
            _users.pop()
            if not _users:
                del dace.typeclass.__lt__
