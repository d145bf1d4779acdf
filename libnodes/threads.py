"""Shares a formula out among a GPU's threads, and writes what each of them runs.

A thread computes a few neighbouring elements, its *lanes*, so that it moves 16 bytes at a time. A long reduction is
shared by a *team*, which is a warp or a block.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import sympy

from libnodes import dtypes, expression, sizes
from libnodes.emit import Emitter, accumulator
from libnodes.expression import Expr
from libnodes.sizes import Size
from libnodes.space import RESULT, Operands

GPU_BLOCK = 256
_WARP, _LARGEST_BLOCK, _MOST_LANES = 32, 1024, 8
#: What an open size is taken to be when choosing between layouts of threads. Any size gives the right result.
_TYPICAL_SIZE = 256
#: This many threads keep a large GPU busy.
_ENOUGH_THREADS = 1 << 15


@dataclass(frozen=True)
class Kernel:
    """``code`` runs once for each ``_thread`` of each ``_block``."""

    blocks: Size
    block_size: int
    code: list[str]


def kernel(formula: Expr, at: Sequence[Size], loops: dict[Size, Size], operands: Operands, block_size: int) -> Kernel:
    """Writes ``formula`` to the result at ``at``, for all of ``loops``, which are given outermost first."""
    target = expression.load(RESULT, at, operands[RESULT].dtype)
    formula, target, loops = _merged(formula, target, dict(loops), operands)
    axis, extent = next(reversed(loops.items()), (None, 1))
    lanes = _lane_count(formula, target, loops, operands)
    counts = loops | ({axis: sizes.ceil_div(extent, lanes)} if lanes > 1 else {})
    total = sizes.product(counts.values())
    team = _team_size(formula, total, operands)
    block_size = team if team > _WARP else block_size

    code = [f"uint64_t _rest = (uint64_t(_block) * {block_size} + _thread) / {team};"]
    code.append(f"if (_rest < {sizes.to_cpp(total)}) {{")
    code += _digits(counts, "_rest", {axis: lanes})
    emitter = _ThreadEmitter(operands, axis if lanes > 1 else None, extent, lanes, team)
    emitter.load_early(formula, loops)
    emitter.store(target, formula)
    return Kernel(sizes.ceil_div(total * team, block_size), block_size, [*code, *emitter.lines, "}"])


def _digits(extents: dict[Size, Size], flat: str, steps: dict[Size, int]) -> list[str]:
    """Defines each axis from the row-major position ``flat``."""
    return [
        f"const int64_t {axis} = {f'shoal::take({flat}, {sizes.to_cpp(n)})' if depth else flat} * {steps.get(axis, 1)};"
        for depth, (axis, n) in reversed(list(enumerate(extents.items())))
    ]


def stride_along(load: Expr, axis: Size, operands: Operands) -> Size | None:
    """How far ``load`` moves in memory with each step of ``axis``. None if that varies."""
    total: Size = 0
    for position, stride in zip(load.args, operands[load.value].strides, strict=True):
        if str(axis) in expression.symbols(position):
            named = sizes.substitute(position.value, {str(axis): axis}) if position.op == "index" else None
            if named is None or not named.is_polynomial(axis):
                return None
            total += sympy.diff(named, axis) * stride
    return None if any(name.startswith("_") for name in sizes.names(total)) else sizes.plain(total)


def _merged(formula: Expr, target: Expr, loops: dict[Size, Size], operands: Operands) -> tuple[Expr, Expr, dict]:
    """Makes one loop of the innermost ones, so far as they only walk through memory without gaps."""
    plain = [load for load in (*expression.loads(formula), target) if all(i.op == "index" for i in load.args)]
    stand_ins = {load: expression.load(str(n), (), load.dtype) for n, load in enumerate(plain)}
    used = expression.symbols(expression.rewrite(formula, on_load=lambda load: stand_ins.get(load, load)))
    gone: dict[str, Size] = {}
    while len(loops) > 1:
        *_, outer, inner = loops
        pairs = [(stride_along(load, outer, operands), stride_along(load, inner, operands)) for load in plain]
        if {str(outer), str(inner)} & used or not all(
            a is not None and b is not None and sizes.same(a, b * loops[inner]) for a, b in pairs
        ):
            break
        loops[inner] = sizes.plain(loops.pop(outer) * loops[inner])
        gone[str(outer)] = 0
    return expression.rewrite(formula, gone), expression.rewrite(target, gone), loops


def _reductions(formula: Expr) -> list[Expr]:
    return [node for node in expression.walk(formula) if node.op == "reduce"]


def _lane_count(formula: Expr, target: Expr, loops: dict[Size, Size], operands: Operands) -> int:
    if not loops:
        return 1
    axis, extent = next(reversed(loops.items()))
    reduced = [load for node in _reductions(formula) for load in expression.loads(node)]
    if stride_along(target, axis, operands) != 1 or (
        reduced and all(stride_along(x, axis, operands) != 1 for x in reduced)
    ):
        return 1
    gapless = [load for load in (target, *expression.loads(formula)) if stride_along(load, axis, operands) == 1]
    lanes = min(_MOST_LANES, 16 // min(dtypes.to_numpy(operands[load.value].dtype).itemsize for load in gapless))
    # Rows that do not start on a boundary would be moved element by element anyway.
    return math.gcd(lanes, extent) if sizes.is_static(extent) and len(loops) > 1 else lanes


def _team_size(formula: Expr, threads: Size, operands: Operands) -> int:
    team = 1
    for node in _reductions(formula):
        length = sizes.guess(sizes.product(node.value[2]), _TYPICAL_SIZE)
        axes = map(sizes.symbol, node.value[1])
        is_gapless = any(stride_along(load, axis, operands) == 1 for axis in axes for load in expression.loads(node))
        is_open = not sizes.is_static(*node.value[2])
        if sizes.guess(threads, _TYPICAL_SIZE) * _WARP < _ENOUGH_THREADS and (length >= 4 * _LARGEST_BLOCK or is_open):
            team = _LARGEST_BLOCK if sizes.guess(threads, _TYPICAL_SIZE) <= _WARP else max(team, GPU_BLOCK)
        elif length >= _WARP if is_gapless else length >= 4 * _WARP and sizes.guess(threads, 1) < _ENOUGH_THREADS:
            team = max(team, _WARP)
    return team


class _ThreadEmitter(Emitter):
    """An expression that depends on ``axis`` has a value for each lane. Lanes past the end repeat the last one."""

    def __init__(self, operands: Operands, axis: Size | None, extent: Size, lanes: int, team: int) -> None:
        super().__init__(operands)
        self._axis, self._lanes, self._team = axis, lanes, team
        self._is_in_lane = self._is_shared = False
        self._varies = functools.cache(lambda node: axis is not None and str(axis) in expression.symbols(node))
        self._each = f"SHOAL_EACH_LANE({lanes})"
        if axis is not None:
            is_whole = sizes.is_static(extent) and extent % lanes == 0
            valid = lanes if is_whole else f"shoal::op::min<int64_t>({lanes}, {sizes.to_cpp(extent)} - {axis})"
            self.lines.append(f"const int _valid = {valid};")

    def load_early(self, formula: Expr, loops: dict[Size, Size]) -> None:
        """Reads what is in range whichever branch is taken, since a branch would read it lane by lane."""
        for load in expression.loads(formula):
            places = zip(load.args, self._operands[load.value].shape, strict=True)
            if self._varies(load) and all(
                i.op == "index" and ((i.value == 0 and n == 1) or (i.value in loops and sizes.same(loops[i.value], n)))
                for i, n in places
            ):
                self.emit(load)

    def store(self, target: Expr, formula: Expr) -> None:
        ctype = dtypes.to_cpp(self._operands[RESULT].dtype)
        value, first = f"shoal::op::cast<{ctype}>({self.emit(formula)})", self._first(target)
        leader = f"if (_thread % {self._team} == 0) " * (self._team > 1)
        if self._axis is None:
            self.lines.append(f"{leader}{first} = {value};")
        else:
            self.lines += [
                f"shoal::Lanes<{ctype}, {self._lanes}> _result;",
                f"{self._each} _result[_lane] = {value};",
                f"{leader}shoal::store_lanes(&{first}, _result, _valid);",
            ]

    def _first(self, load: Expr) -> str:
        """The element that ``load`` names in the first lane."""
        return self.element(load.value, [self._index(i) if i.op == "index" else self.emit(i) for i in load.args])

    def _index(self, node: Expr) -> str:
        """``node`` in the first lane."""
        return super().emit(node)

    def emit(self, node: Expr) -> str:
        if not self._varies(node):
            return super().emit(node)
        if node.op == "index":
            moved = sizes.to_cpp(sizes.substitute(node.value, {str(self._axis): sizes.symbol("_position")}))
            return f"int64_t({moved.replace('_position', f'({self._axis} + shoal::op::min(_lane, _valid - 1))')})"
        if self._is_in_lane or node in self._known:
            return super().emit(node)
        name, ctype = self.new_name(), dtypes.to_cpp(node.dtype)
        if node.op == "load" and stride_along(node, self._axis, self._operands) == 1:
            first = self._first(node)
            self.lines.append(f"const auto {name} = shoal::load_lanes<{ctype}, {self._lanes}>(&{first}, _valid);")
        elif node.op == "reduce" and str(self._axis) not in sizes.names(*node.value[2]):
            self._loops(node, name)
        elif node.op == "select" and not self._varies(node.args[0]):
            self.lines += [f"{ctype} {name}[{self._lanes}];", f"if ({self.emit(node.args[0])}) {{"]
            for branch, end in zip(node.args[1:], ("} else {", "}"), strict=True):
                self._in_block(branch, f"{self._each} {name}[_lane] = {{}};")
                self.lines.append(end)
        else:
            for arg in node.args[:1] if node.op in ("select", "check") else () if node.op == "reduce" else node.args:
                self.emit(arg)
            self.lines += [f"{ctype} {name}[{self._lanes}];", f"{self._each} {{"]
            self._is_in_lane = True
            self._in_block(node, name + "[_lane] = {};")
            self._is_in_lane = False
            self.lines.append("}")
        self._known[node] = f"{name}[_lane]"
        return self._known[node]

    def _loops(self, node: Expr, name: str) -> None:
        op, axes, extents = node.value
        has_lanes, shares = self._varies(node) and not self._is_in_lane, self._team > 1 and not self._is_shared
        wide, ctype = dtypes.to_cpp(accumulator(node)), dtypes.to_cpp(node.dtype)
        each, size, lane = (self._each, f"[{self._lanes}]", "[_lane]") if has_lanes else ("", "", "")
        total, identity = f"{name}_total{lane}", self.emit(expression.identity(op, accumulator(node)))
        self.lines += [f"{wide} {name}_total{size};", f"{each} {total} = {identity};"]
        if shares:
            loads = expression.loads(node)
            order = sorted(
                zip(map(sizes.symbol, axes), extents, strict=True),
                key=lambda pair: any(stride_along(load, pair[0], self._operands) == 1 for load in loads),
            )
            step, length = f"{name}_step", sizes.to_cpp(sizes.product(sizes.maximum(n, 0) for n in extents))
            self.lines += [
                f"for (int64_t {step} = _thread % {self._team}; {step} < {length}; {step} += {self._team}) {{",
                f"uint64_t {name}_rest = {step};",
                *_digits(dict(order), f"{name}_rest", {}),
            ]
        else:
            self.lines += self.loop_heads(node)
        was_shared, self._is_shared = self._is_shared, True
        self._in_block(node.args[0], f"{each} {total} = shoal::op::{op}<{wide}>({total}, {{}});")
        self._is_shared = was_shared
        self.lines += ["}"] * (1 if shares else len(axes))
        if shares:
            fold = f"[]({wide} a, {wide} b) {{ return shoal::op::{op}(a, b); }}"
            self.lines.append(f"{each} {total} = shoal::fold_team<{self._team}>({total}, {fold});")
        self.lines += [f"{ctype} {name}{size};", f"{each} {name}{lane} = {total};"]
