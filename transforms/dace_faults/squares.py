"""DaCe prints ``x / N**2`` as ``x/(N) * (N)``, in generated code and in stored graphs, and reads that back as ``x``."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import dace
from dace import symbolic

_dace_product = symbolic.DaceSympyPrinter._print_Mul
_dace_edge = dace.InterstateEdge.from_json
#: Any other product is printed without spaces.
_BARE_DIVISOR = re.compile(r"/((\(.+?\))(?: \* \2)+)")


def _with_parentheses(text: str) -> str:
    return _BARE_DIVISOR.sub(r"/(\1)", text)


def _print_product(printer: Any, product: Any) -> str:
    return _with_parentheses(_dace_product(printer, product))


def _read_edge(stored: dict[str, Any], context: Any = None) -> dace.InterstateEdge:
    attributes = stored.get("attributes", {})
    assignments = {name: _with_parentheses(text) for name, text in attributes.get("assignments", {}).items()}
    return _dace_edge(stored | {"attributes": attributes | {"assignments": assignments}}, context)


@contextlib.contextmanager
def kept_in_divisors() -> Iterator[None]:
    with (
        mock.patch.object(symbolic.DaceSympyPrinter, "_print_Mul", _print_product),
        mock.patch.object(dace.InterstateEdge, "from_json", staticmethod(_read_edge)),
    ):
        symbolic.symstr.cache_clear()
        try:
            yield
        finally:
            symbolic.symstr.cache_clear()
