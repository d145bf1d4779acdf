"""Refuses programs that rely on a view where DaCe copies, as for ``a.T``, or on a copy where it does not."""

import ast
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import dace

from transforms.dace_faults.source import Function, Source, is_new_axis, items_of

_PARTS = ("real", "imag")
_SPLITS = ("split", "hsplit", "vsplit", "dsplit", "array_split")
#: NumPy gives a view and DaCe a copy. For ``flatten`` it is the other way around.
_UNLIKE = ("T", "transpose", "flip", "rot90", "flatten", *_PARTS, *_SPLITS)


class _View(NamedTuple):
    base: str
    #: Infinite if it is not known, as for a variable that DaCe has simplified away. It may then be a number.
    dims: float
    #: The expression from which on it shares memory with ``base`` in only one of NumPy and DaCe.
    fork: ast.expr | None = None


def refuse_changes(sdfg: dace.SDFG, source: Source) -> None:
    dims = {
        name: len(desc.shape) * isinstance(desc, dace.data.Array)
        for _, name, desc in reversed(list(sdfg.arrays_recursive()))
    }
    for function in source.functions:
        if found := next(_conflicts(function, dims), None):
            raise function.refusal(
                found.fork,
                f"shares memory with `{found.base}` in only one of NumPy and DaCe, and one of the two arrays is "
                f"changed. Index `{found.base}` itself, or start from `np.copy({found.base})`.",
            )


def _conflicts(function: Function, dims: Mapping[str, int]) -> Iterator[_View]:
    """The views with a fork across which a change would be seen."""
    parts = sorted((n for n in ast.walk(function.tree) if isinstance(n, ast.stmt | ast.expr)), key=_end)
    named = {name: _View(name, dims.get(name, math.inf)) for name in function.variables}
    reads, writes = list[tuple[int, _View]](), list[tuple[int, _View]]()
    for node in parts:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in named:
            reads.append((node.lineno, named[node.id]))
        writes += ((_end(node)[0], view) for part in changed_by(node) if (view := _view(part, named, dims)))
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name | ast.Tuple):
            view = _view(node.value, named, dims)
            for name in named.keys() & map(ast.unparse, target.elts if isinstance(target, ast.Tuple) else [target]):
                named[name] = view if view and view.base != name else _View(name, dims.get(name, math.inf))
    arguments = {argument.arg for argument in function.tree.args.args}
    loops = [range(n.lineno, _end(n)[0] + 1) for n in parts if isinstance(n, ast.For | ast.While)]
    for at, changed in writes:
        if changed.fork and changed.base in arguments:
            yield changed
        for line, seen in reads:
            if seen.base == changed.base and seen.fork is not changed.fork:
                made = seen.fork.lineno if seen.fork else 0
                is_repeated = any(at in loop and line in loop and made not in loop for loop in loops)
                if (changed.fork or made < at) and (line > at or is_repeated):
                    yield changed if changed.fork else seen


def _end(node: ast.AST) -> tuple[int, int, bool]:
    """Sorts a statement after its parts."""
    return node.end_lineno, node.end_col_offset, isinstance(node, ast.stmt)  # type: ignore[attr-defined]


def changed_by(node: ast.AST) -> list[ast.expr]:
    """The arrays that it changes in place."""
    if isinstance(node, ast.Call):
        return [keyword.value for keyword in node.keywords if keyword.arg == "out"]
    if isinstance(node, ast.AugAssign):
        return [node.target.value if isinstance(node.target, ast.Subscript) else node.target]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    parts = (part for target in targets for part in ast.walk(target))  # a target may be a tuple
    return [part.value for part in parts if isinstance(part, ast.Subscript) and isinstance(part.ctx, ast.Store)]


def _view(value: ast.expr, named: Mapping[str, _View], dims: Mapping[str, int]) -> _View | None:
    """None if ``value`` is a number, or a new array."""
    found, called = None, value.func if isinstance(value, ast.Call) else value
    if isinstance(value, ast.Name):
        found = named.get(value.id)
    elif isinstance(value, ast.Subscript) and (whole := _view(value.value, named, dims)):
        indices = [item for item in items_of(value) if not isinstance(item, ast.Slice) and not is_new_axis(item)]
        if not any(isinstance(i, ast.List | ast.Compare) or dims.get(ast.unparse(i)) for i in indices):
            may_be_number = math.isinf(whole.dims) and len(indices) == len(items_of(value))
            found = None if may_be_number else whole._replace(dims=whole.dims - len(indices))
    elif isinstance(called, ast.Attribute) and (step := called.attr) in (*_UNLIKE, "reshape", "ravel"):
        operand = called.value
        if isinstance(value, ast.Call) and value.args and isinstance(operand, ast.Name) and operand.id not in named:
            operand = value.args[0]  # of a module's function
        if (whole := _view(operand, named, dims)) and not (math.isinf(whole.dims) and step in _PARTS):
            count = {"flatten": 1, "ravel": 1, "reshape": math.inf}.get(step, whole.dims + (step in _SPLITS))
            found = _View(whole.base, count, value if step in _UNLIKE else whole.fork)
    return found if found and found.dims > 0 else None
