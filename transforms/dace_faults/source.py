"""Finds the Python statements that a graph was parsed from. The parser drops some of what they say."""

import ast
import contextlib
import functools
import linecache
import numbers
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import dace
from dace.sdfg import nodes

from libnodes.errors import InputError
from transforms.dace_faults import statements


@dataclass(frozen=True)
class Function:
    file: str
    tree: ast.FunctionDef

    @functools.cached_property
    def assignments(self) -> Counter[str]:
        """In how many places it assigns each name."""
        names = (node for node in ast.walk(self.tree) if isinstance(node, ast.Name))
        return Counter(name.id for name in names if isinstance(name.ctx, ast.Store))

    @functools.cached_property
    def variables(self) -> set[str]:
        """Its arguments, and the names that it assigns."""
        return {*self.assignments, *(node.arg for node in ast.walk(self.tree) if isinstance(node, ast.arg))}

    @property
    def compile_time_arguments(self) -> set[str]:
        annotated = (node for node in ast.walk(self.tree.args) if isinstance(node, ast.arg) and node.annotation)
        return {node.arg for node in annotated if ast.unparse(node.annotation or node).endswith("compiletime")}

    def refusal(self, node: Any, reason: str) -> InputError:
        """``reason`` continues a sentence about ``node``, and gives the remedy."""
        return InputError(f"In {self.file}, line {node.lineno}: `{ast.unparse(node).splitlines()[0]}` {reason}")


class Source:
    """The functions that ``sdfg`` was parsed from, as far as their files can be read.

    ``constants`` are the values around the program. Without them, those of its module are taken.
    """

    def __init__(self, sdfg: dace.SDFG, constants: Mapping[str, Any] | None = None) -> None:
        self._constants, self._globals_of = constants or {}, functools.cache(_globals_of)
        #: The program itself, if the graph is the outcome of one.
        self.program = _function_at(sdfg.debuginfo) if sdfg.arg_names else None
        places = (place_of(node) for node, _ in sdfg.all_nodes_recursive())
        found = [self.program, *map(_function_at, {(p.filename, p.start_line): p for p in places if p}.values())]
        self.functions = list(dict.fromkeys(filter(None, found)))

    def walk(self) -> Iterator[tuple[Function, ast.AST]]:
        """All that the bodies of the functions hold."""
        for function in self.functions:
            yield from ((function, node) for statement in function.tree.body for node in ast.walk(statement))

    def updates_at(self, node: nodes.Node) -> list[tuple[Function, ast.AugAssign]]:
        """The augmented assignments on the line that ``node`` came from. If that was not kept, all of the program's."""
        place = place_of(node)
        if (function := self.program if place is None else _function_at(place)) is None:
            return []
        updates = [found for found in ast.walk(function.tree) if isinstance(found, ast.AugAssign)]
        return [(function, u) for u in updates if not place or u.lineno <= place.start_line <= (u.end_lineno or 0)]

    def around(self, function: Function, name: str) -> Any:
        """What ``name`` stands for around the program, or None."""
        return self._constants.get(name, self._globals_of(function.file).get(name))

    def is_scalar(self, function: Function, name: str) -> bool:
        """Whether ``name`` stands for a number or a symbol around the program."""
        return isinstance(self.around(function, name), numbers.Number | dace.symbol)

    def number(self, function: Function, node: ast.expr | None) -> int | None:
        """The value of ``node``, if it is arithmetic on integers that the parser knew."""
        if node is None or any(isinstance(part, ast.Call | ast.Subscript | ast.Attribute) for part in ast.walk(node)):
            return None
        names = statements.names_in(node)
        around = {**self._globals_of(function.file), **self._constants} if names else {}
        if names & function.variables or not all(type(around.get(name)) is int for name in names):
            return None
        with contextlib.suppress(ArithmeticError, TypeError):
            value = eval(ast.unparse(node), {name: around[name] for name in names})
            return value if type(value) is int else None
        return None


def place_of(node: Any) -> dace.dtypes.DebugInfo | None:
    """Where the parser was when it made ``node``. A node that a call of DaCe's API made has no column."""
    has_place = isinstance(node, nodes.AccessNode | nodes.Tasklet | nodes.LibraryNode | nodes.NestedSDFG)
    return node.debuginfo if has_place and node.debuginfo and node.debuginfo.start_column else None


def items_of(subscript: ast.Subscript) -> list[ast.expr]:
    """What stands between the brackets."""
    return list(subscript.slice.elts) if isinstance(subscript.slice, ast.Tuple) else [subscript.slice]


def is_constant(node: ast.AST, value: Any) -> bool:
    return isinstance(node, ast.Constant) and node.value is value


def is_new_axis(node: ast.AST) -> bool:
    return is_constant(node, None) or (isinstance(node, ast.Attribute) and node.attr == "newaxis")


def _function_at(place: dace.dtypes.DebugInfo | None) -> Function | None:
    if place is None or not place.filename:
        return None
    found = None
    for first, tree in _definitions("".join(linecache.getlines(place.filename))):
        if first <= place.start_line <= (tree.end_lineno or first):
            found = Function(place.filename, tree)
    return found


@functools.lru_cache(32)
def _definitions(text: str) -> list[tuple[int, ast.FunctionDef]]:
    """The functions of a file with their first lines, each before those inside it."""
    try:
        trees = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef)]
    except SyntaxError:
        return []
    return [(min([tree.lineno, *(node.lineno for node in tree.decorator_list)]), tree) for tree in trees]


def _globals_of(file: str) -> Mapping[str, Any]:
    scopes = (vars(module) for module in list(sys.modules.values()) if type(module) is type(sys))
    return next((scope for scope in scopes if scope.get("__file__") == file), {})
