"""Shares a formula out among a GPU's threads, and writes what each of them runs.

A thread computes a few neighbouring elements, its *lanes*, so that it moves 16 bytes at a time. A long reduction is
shared by a *team*, which is a warp or a block.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from libnodes import expression
from libnodes.codegen.lanes import LaneEmitter, digits, stride_along
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operands
from libnodes.operator import GPU_BLOCK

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
    code += digits(counts, "_rest", {axis: lanes})
    emitter = LaneEmitter(operands, axis if lanes > 1 else None, extent, lanes, team)
    emitter.load_early(formula, loops)
    emitter.store(target, formula)
    return Kernel(sizes.ceil_div(total * team, block_size), block_size, [*code, *emitter.lines, "}"])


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
