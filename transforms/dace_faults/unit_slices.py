"""The parser drops the axis of a slice of length 1, as if it were an index. Refuses the programs where that matters.

The graph does not show it, so this follows the axes of each value through the source.
"""

import ast
import builtins
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dace
import networkx as nx
import numpy as np
from dace import data

from libnodes.formulas import sizes
from transforms.dace_faults.lost_views import changed_by
from transforms.dace_faults.source import Function, Source, is_constant, is_new_axis, items_of

#: An axis of length 1 that NumPy has and DaCe has not.
_DROPPED = "dropped"
#: For each axis its length, None if that is open, or ``_DROPPED``. A value that cannot be followed has None.
Axes = tuple[int | str | None, ...] | None

_REDUCTIONS = {"sum", "prod", "mean", "max", "min", "amax", "amin", "any", "all", "argmax", "argmin", "reduce"}
_LIKE_FIRST = {"copy", "astype", "flip", "roll", "zeros_like", "ones_like", "empty_like", "full_like", "real", "imag"}
_ALLOCATIONS = {"zeros", "ones", "empty", "full", "ndarray", "define_local"}
_REASON = (
    "uses a slice of length 1, whose axis DaCe's parser drops. Take that element with an index, and add the axis with "
    "None where it is needed, as in `a[:, 0][:, None]`."
)


@dataclass(frozen=True)
class Placing:
    """Of the ``rank`` axes of a target that are longer than 1, those along which an operand varies."""

    rank: int
    dims: tuple[int, ...]


def follow_axes(sdfg: dace.SDFG, source: Source) -> dict[ast.AugAssign, Placing | None]:
    """Gives how each augmented assignment broadcasts, where that is known."""
    follower = _Follower(source)
    if source.program is not None:
        given = {name: desc for name, desc in sdfg.arrays.items() if name in sdfg.arg_names}
        follower.call(source.program, {name: _axes_of(desc) for name, desc in given.items()})
    for function in source.functions:
        if function not in follower.followed:
            follower.call(function, {})
    return follower.placings


def _axes_of(desc: data.Data) -> Axes:
    return () if isinstance(desc, data.Scalar) else tuple(int(n) if sizes.is_static(n) else None for n in desc.shape)


def _is_long(axis: Any) -> bool:
    return axis not in (1, _DROPPED)


def _at_least_one(axes: tuple) -> Axes:
    """DaCe keeps the last axis where it would drop all."""
    return (*axes[:-1], 1) if set(axes) == {_DROPPED} else axes


def _is_copied(value: ast.expr, axes: Axes) -> bool:
    """Of a part with one element DaCe takes a copy, unless its subscript is a lone slice or has a step."""
    items = items_of(value) if isinstance(value, ast.Subscript) and not isinstance(value.slice, ast.Slice) else []
    is_plain = bool(items) and not any(getattr(item, "step", None) for item in items)
    return is_plain and bool(axes) and not any(map(_is_long, axes or ()))


def _whole_of(part: ast.expr) -> str:
    return _whole_of(part.value) if isinstance(part, ast.Subscript) else ast.unparse(part)


def _changed_in(function: Function) -> set[str]:
    """The variables that it changes in place, and those that may share their memory."""
    shared, changed = nx.Graph(), set[str]()
    for node in ast.walk(function.tree):
        changed.update(map(_whole_of, changed_by(node)))
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            shared.add_edge(node.targets[0].id, _whole_of(node.value))
    return changed.union(*(group for group in nx.connected_components(shared) if group & changed))


class _Follower:
    def __init__(self, source: Source) -> None:
        self.source, self.followed = source, set[Function]()
        self.placings: dict[ast.AugAssign, Placing | None] = {}
        self._stack: list[tuple[Function, dict[str, Axes]]] = []
        self._returned: Axes = None

    def call(self, function: Function, arguments: dict[str, Axes]) -> Axes:
        self.followed.add(function)
        self._stack.append((function, arguments))
        self._returned = None
        self._run(function.tree.body, in_map=False)
        self._stack.pop()
        return self._returned

    def _require(self, holds: bool, node: ast.AST) -> None:
        if not holds:
            raise self._stack[-1][0].refusal(node, _REASON)

    def _run(self, body: Sequence[ast.stmt], in_map: bool) -> None:
        function, variables = self._stack[-1]
        for node in body:
            if isinstance(node, ast.Assign | ast.AugAssign):
                target, value = node.targets[0] if isinstance(node, ast.Assign) else node.target, self._axes(node.value)
                if isinstance(node, ast.Assign) and isinstance(target, ast.Name):
                    self._require(not self._is_stale_view(function, target.id, node.value, value), node)
                    variables[target.id] = value
                else:
                    self._store(node, self._axes(target), value, in_map)
            elif isinstance(node, ast.Return | ast.Expr) and node.value is not None:
                value = self._axes(node.value)
                if isinstance(node, ast.Return):
                    self._require(function != self.source.program or _DROPPED not in (value or ()), node)
                    self._returned = value
                elif isinstance(node.value, ast.Call) and self._was_removed(node.value):
                    self._require(not any(_is_copied(given, self._axes(given)) for given in node.value.args), node)
            elif isinstance(node, ast.For | ast.While | ast.If):
                head = node.iter if isinstance(node, ast.For) else node.test
                if isinstance(node, ast.For):
                    variables |= {name.id: () for name in ast.walk(node.target) if isinstance(name, ast.Name)}
                else:
                    self._axes(head)
                self._run([*node.body, *node.orelse], in_map or "map[" in ast.unparse(head))

    def _was_removed(self, call: ast.Call) -> bool:
        """A subroutine that changes only a copy leaves nothing in a simplified graph, so its source is not found."""
        name = call.func.id if isinstance(call.func, ast.Name) else None
        return name not in (None, *vars(builtins), *(function.tree.name for function in self.source.functions))

    def _is_stale_view(self, function: Function, name: str, value: ast.expr, axes: Axes) -> bool:
        return _is_copied(value, axes) and not _changed_in(function).isdisjoint((name, _whole_of(value)))

    def _store(self, node: ast.Assign | ast.AugAssign, target: Axes, value: Axes, in_map: bool) -> None:
        placing = None
        if target is not None and value is not None:
            aligned = [1] * len(target) + list(value)
            along = [_is_long(b) for a, b in zip(target[::-1], aligned[::-1], strict=False) if _is_long(a)][::-1]
            placing = Placing(len(along), tuple(dim for dim, varies in enumerate(along) if varies))
            # An augmented assignment outside maps is rebuilt from its placing. Any other is aligned by the parser.
            if not all(along) and any(along) and (isinstance(node, ast.Assign) or in_map):
                kept = [_is_long(axis) for axis in value if axis != _DROPPED]
                self._require(([False] * len(along) + kept)[-len(along) :] == along, node)
        if isinstance(node, ast.AugAssign):
            self.placings[node] = placing if self.placings.get(node, placing) == placing else None

    def _axes(self, node: ast.expr) -> Axes:
        function, variables = self._stack[-1]
        if isinstance(node, ast.Name):
            arguments = {argument.arg for argument in function.tree.args.args}
            return variables.get(node.id, None if node.id in arguments else self._of_global(node))
        if isinstance(node, ast.Subscript):
            return self._of_subscript(node)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            return self._of_product(node, self._axes(node.left), self._axes(node.right))
        if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare | ast.BoolOp):
            return self._broadcast(node, [self._axes(n) for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)])
        if isinstance(node, ast.Attribute):
            axes = self._axes(node.value)
            return (axes and axes[::-1]) if node.attr == "T" else axes if node.attr in _LIKE_FIRST else None
        if isinstance(node, ast.Call):
            return self._of_call(node)
        return () if isinstance(node, ast.Constant) else None

    def _of_global(self, node: ast.Name) -> Axes:
        return () if self.source.is_scalar(self._stack[-1][0], node.id) else None

    def _of_subscript(self, node: ast.Subscript) -> Axes:
        axes, items = self._axes(node.value), items_of(node)
        taking = [item for item in items if not is_new_axis(item) and not is_constant(item, ...)]
        if axes is None or len(taking) > len(axes):
            return None
        found: list[Any] = []
        left = list(axes)
        for item in items:
            if is_new_axis(item):
                found.append(1)
            elif is_constant(item, ...):
                found += [left.pop(0) for _ in range(len(axes) - len(taking))]
            else:
                is_shifted = _DROPPED in axes[: len(axes) - len(left) + 1]
                self._require(not is_shifted or ast.unparse(item) in (":", "0:"), node)
                whole = left.pop(0)
                if isinstance(item, ast.Slice):
                    found.append(self._length(item, whole))
                elif (index := self._axes(item)) is None:
                    return None
                else:
                    found += index
        is_stored = isinstance(node.ctx, ast.Store) and not any(map(_is_long, found + left))
        for item, whole in zip(taking, axes, strict=False) if is_stored else ():
            # DaCe prints such a slice as start:step, and reads that back.
            has_step = isinstance(item, ast.Slice) and item.step is not None
            self._require(not has_step or self._length(ast.Slice(item.lower, item.upper), whole) != _DROPPED, node)  # type: ignore[attr-defined]
        sliced = [_DROPPED if axis == 1 else axis for axis in left]
        result = (*found, *sliced)
        return _at_least_one(result)

    def _length(self, item: ast.Slice, whole: Any) -> Any:
        function, parts = self._stack[-1][0], (item.lower, item.upper, item.step)
        values = [self.source.number(function, part) for part in parts]
        if whole == _DROPPED or (
            item.lower and item.upper and ast.unparse(item.upper) == f"{ast.unparse(item.lower)} + 1"
        ):
            return _DROPPED
        if any(part is not None and value is None for part, value in zip(parts, values, strict=True)):
            return None
        lengths = {len(range(n)[slice(*values)]) for n in ((1 << 40, 1 << 41) if whole is None else (whole,))}
        return None if len(lengths) > 1 else _DROPPED if lengths == {1} else lengths.pop()

    def _broadcast(self, node: ast.AST, operands: Sequence[Axes]) -> Axes:
        known = [axes[::-1] for axes in operands if axes is not None]
        columns = itertools.zip_longest(*known, fillvalue=_DROPPED)
        result = [next(filter(_is_long, column), 1 if 1 in column else _DROPPED) for column in columns]
        for axes in known:
            for at in (at for at, axis in enumerate(axes) if _is_long(axis)):
                self._require(axes[:at].count(_DROPPED) == result[:at].count(_DROPPED), node)
        return tuple(result[::-1]) if len(known) == len(operands) else None

    def _of_product(self, node: ast.AST, left: Axes, right: Axes) -> Axes:
        if not left or not right or len(left) > 2 or len(right) > 2:
            return None
        self._require(_DROPPED not in (left[-1], right[0]), node)
        result = (*left[:-1], *right[1:])
        return _at_least_one(result)

    def _of_call(self, node: ast.Call) -> Axes:
        name = ast.unparse(node.func).rpartition(".")[2]
        operands = list(map(self._axes, node.args))
        if isinstance(node.func, ast.Attribute) and (owner := self._axes(node.func.value)) is not None:
            operands.insert(0, owner)
        callee = next((f for f in self.source.functions if f.tree.name == name and f not in dict(self._stack)), None)
        if callee is not None:
            names = [argument.arg for argument in callee.tree.args.args]
            for formal, given, axes in zip(names, node.args, operands, strict=False):
                self._require(not self._is_stale_view(callee, formal, given, axes), node)
            return self.call(callee, dict(zip(names, operands, strict=False)))
        first = operands[0] if operands else None
        if name in _ALLOCATIONS and node.args and isinstance(shape := node.args[0], ast.Tuple | ast.List):
            return tuple(self.source.number(self._stack[-1][0], extent) for extent in shape.elts)
        if name in ("dot", "matmul") and len(operands) == 2:
            return self._of_product(node, *operands)
        if name == "outer" and len(operands) == 2:
            # np.outer flattens its operands, and programs written for DaCe give `np.add.outer` columns as vectors.
            axes = None if first is None or operands[1] is None else first + operands[1]
            return axes and _at_least_one(tuple(axis for axis in axes if axis != _DROPPED) or axes)
        if name in _REDUCTIONS and not (isinstance(node.func, ast.Name) and len(operands) > 1):
            return self._along_axis(node, first, removes=True)
        if name in _LIKE_FIRST:
            return self._along_axis(node, first, removes=False)
        if name == "transpose":
            return first[::-1] if first and len(operands) == 1 and not node.keywords else None
        is_elementwise = name in ("where", "clip", "max", "min", "abs") or isinstance(vars(np).get(name), np.ufunc)
        return self._broadcast(node, operands) if is_elementwise else None

    def _along_axis(self, node: ast.Call, axes: Axes, removes: bool) -> Axes:
        given = [keyword.value for keyword in node.keywords if keyword.arg == "axis"]
        if not given or is_constant(given[0], None):
            is_plain = len(node.args) < 2 and len(node.keywords) == len(given)
            return (() if is_plain else None) if removes else axes
        axis = self.source.number(self._stack[-1][0], given[0])
        if axes is None or axis is None or not -len(axes) <= axis < len(axes) or len(node.keywords) > 1:
            return None
        self._require(_DROPPED not in (axes[: axis + 1] if axis >= 0 else axes[axis:]), node)
        result = tuple(found for at, found in enumerate(axes) if at != axis % len(axes) or not removes)
        return _at_least_one(result)
