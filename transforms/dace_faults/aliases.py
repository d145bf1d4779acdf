"""Refuses programs in which the parser would let two variables change together.

After ``old = x`` for a local ``x``, both names stand for one piece of memory, which each later assignment overwrites.
The parser also takes ``a[indices] = a`` to assign a variable to itself.
"""

import ast
from collections.abc import Iterator

import dace

from transforms.dace_faults.source import Function, Source, items_of


def refuse_shared_variables(sdfg: dace.SDFG, source: Source) -> None:
    for function, node in source.walk():
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Subscript):
            is_slice = all(isinstance(item, ast.Slice | ast.Constant) for item in items_of(target))
            if ast.unparse(target.value) == ast.unparse(node.value) and not is_slice:
                raise function.refusal(node, "is left out by DaCe's parser. Assign a copy, made with np.copy.")
    for function in source.functions:
        uses = sorted(
            (node for node in ast.walk(function.tree) if isinstance(node, ast.Name)),
            key=lambda node: (node.lineno, node.col_offset),
        )
        for statement, names in _second_names(function, uses):
            is_array = any(isinstance(sdfg.arrays.get(name), dace.data.Array) for name in names)
            if any(_is_changed_under(function, statement, uses, *pair, is_array) for pair in (names, names[::-1])):
                raise function.refusal(
                    statement,
                    "makes DaCe keep both variables in one place, so that assigning to one changes the other. "
                    f"Write `{names[0]} = {names[1]} * 1`.",
                )


def _second_names(function: Function, uses: list[ast.Name]) -> Iterator[tuple[ast.Assign, tuple[str, str]]]:
    """The statements that give a local variable a new name."""
    assignments = [node for node in ast.walk(function.tree) if isinstance(node, ast.Assign)]
    arguments = {argument.arg for argument in function.tree.args.args}
    local = {t.id for node in assignments for t in node.targets if isinstance(t, ast.Name)} - arguments
    for node in assignments:
        target, value = node.targets[0], node.value
        names = ast.unparse(target), ast.unparse(value)
        if local.issuperset(names) and next(use for use in uses if use.id == names[0]) is target:
            yield node, names


def _is_changed_under(
    function: Function, alias: ast.Assign, uses: list[ast.Name], changed: str, kept: str, is_array: bool
) -> bool:
    """Whether ``kept`` is read after ``changed`` has been given another value. An array is updated in place."""
    parts = list(ast.walk(function.tree))
    is_array |= any(isinstance(node, ast.Subscript) and ast.unparse(node.value) in (changed, kept) for node in parts)
    stores: list[ast.stmt] = [n for n in parts if isinstance(n, ast.Assign) and changed in map(ast.unparse, n.targets)]
    stores += [n for n in parts if isinstance(n, ast.AugAssign) and ast.unparse(n.target) == changed and not is_array]
    reads = [use.lineno for use in uses if use.id == kept and isinstance(use.ctx, ast.Load)]
    loops = [range(n.lineno, (n.end_lineno or 0) + 1) for n in parts if isinstance(n, ast.For | ast.While)]
    for store in (store for store in stores if store.lineno > alias.lineno):
        again = [loop for loop in loops if store.lineno in loop and alias.lineno not in loop]
        if any(line > (store.end_lineno or 0) or any(line in loop for loop in again) for line in reads):
            return True
    return False
