"""Reads the conditions of branches, such as ``if g == 0``, to tell on which ranks an access can happen."""

import ast
from collections.abc import Collection, Iterator

import dace
from dace.sdfg.state import ConditionalBlock, ControlFlowRegion

from libnodes.formulas.sizes import Size
from transforms.multidevice.intervals import unify

_OPPOSITES = {ast.Lt: ast.GtE, ast.LtE: ast.Gt, ast.Gt: ast.LtE, ast.GtE: ast.Lt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq}
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Add, ast.Sub, ast.Mult, ast.USub, ast.Load)


def positive_in(branch: ControlFlowRegion, choice: ConditionalBlock, integers: Collection[str]) -> Iterator[Size]:
    """Numbers in the symbols ``integers`` that are all positive wherever ``branch`` is taken."""
    for test, region in choice.branches:
        if test is not None and test.language == dace.Language.Python:
            yield from _positive(ast.parse(test.as_string, mode="eval").body, region is branch, integers)
        if region is branch:
            return


def _positive(test: ast.expr, holds: bool, integers: Collection[str]) -> Iterator[Size]:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _positive(test.operand, not holds, integers)
    elif isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == holds:
        yield from (found for part in test.values for found in _positive(part, holds, integers))
    elif isinstance(test, ast.Compare) and len(test.ops) == 1 and type(test.ops[0]) in _OPPOSITES:
        difference = ast.BinOp(test.left, ast.Sub(), test.comparators[0])
        if all(_is_plain(part, integers) for part in ast.walk(difference)):
            x = unify(dace.symbolic.pystr_to_symbolic(ast.unparse(difference)))
            found = {ast.Lt: [-x], ast.LtE: [1 - x], ast.Gt: [x], ast.GtE: [x + 1], ast.Eq: [x + 1, 1 - x]}
            yield from found.get(type(test.ops[0]) if holds else _OPPOSITES[type(test.ops[0])], ())


def _is_plain(part: ast.AST, integers: Collection[str]) -> bool:
    if isinstance(part, ast.Name):
        return part.id in integers
    return type(part.value) is int if isinstance(part, ast.Constant) else isinstance(part, _ARITHMETIC)
