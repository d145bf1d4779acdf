"""DaCe takes a remainder of symbols for a list, where it is the argument of a call such as ``f((g + 1) % P)``."""

import ast
import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import sympy
from dace.frontend.python.newast import ProgramVisitor

_dace_argument = ProgramVisitor._parse_function_arg


@contextlib.contextmanager
def as_numbers() -> Iterator[None]:
    def argument(visitor: Any, node: ast.AST) -> Any:
        found = _dace_argument(visitor, node)
        is_wrapped = not isinstance(node, ast.List) and isinstance(found, list) and len(found) == 1
        return found[0] if is_wrapped and isinstance(found[0], sympy.Basic) else found

    with mock.patch.object(ProgramVisitor, "_parse_function_arg", argument):
        yield
