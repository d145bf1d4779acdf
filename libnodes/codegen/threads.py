"""Shares a formula out among a GPU's threads, and writes what each of them runs.

A thread computes a few neighbouring elements, its *lanes*, so that it moves 16 bytes at a time. A long reduction is
shared by a *team*, which is a warp, a part of one or a block. For an open length, the kernel chooses as it runs.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from libnodes import expression
from libnodes.codegen.alignment import LEAD, with_lead
from libnodes.codegen.lanes import LaneEmitter, digits, stride_along
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operand, Operands, axes_in, is_axis
from libnodes.operator import GPU_BLOCK

#: The name and the threads in a block of a kernel that runs a whole loop.
PERSISTENT_KERNEL, PERSISTENT_BLOCK = "shoal_persistent", 512

_WARP, _LARGEST_BLOCK, _MOST_LANES, _ROWS, _MOST_BLOCKS = 32, 1024, 8, 4, 1 << 11
#: What an open size is taken to be when choosing between layouts of threads. Any size gives the right result.
_TYPICAL_SIZE = 256
#: This many threads keep a large GPU busy.
_ENOUGH_THREADS = 1 << 15
#: In a transpose, this many neighbouring threads write side by side, and the next ones read beside them.
_TILE_WIDTH = 4


@dataclass(frozen=True)
class Kernel:
    """``code`` runs once for each ``_thread`` of each ``_block``."""

    blocks: Size
    block_size: int
    code: list[str]
    #: Whether a thread takes several rows. To save registers, the compiler would load one row after the other.
    takes_rows: bool = False


def kernel(
    formula: Expr, at: Sequence[Size], loops: dict[Size, Size], operands: Operands, block_size: int, is_own: bool = True
) -> Kernel:
    """Writes ``formula`` to the result at ``at``, for all of ``loops``, which are given outermost first.

    Unless the kernel ``is_own``, the code is right for any number of blocks of any size.
    """
    target = expression.load(RESULT, at, operands[RESULT].dtype)
    formula, target, loops = _merged(formula, target, dict(loops), operands)
    axis, lanes = _lanes(formula, target, loops, operands, is_own)
    counts = {own: sizes.ceil_div(sizes.natural(extent), lanes if own == axis else 1) for own, extent in loops.items()}
    formula = with_lead(formula, axis, lanes) if lanes > 1 else formula
    reductions, steps, guard = _reductions(formula), {axis: lanes}, []
    if not reductions and (across := _transposed_axis(formula, target, axis, loops, operands)) is not None:
        tile, within = sizes.symbol("_tile"), sizes.symbol("_within")
        tiles, rows = sizes.ceil_div(counts.pop(axis), _TILE_WIDTH), counts.pop(across)
        counts |= {tile: tiles, across: rows, within: _TILE_WIDTH}
        steps = {tile: _TILE_WIDTH * lanes, within: lanes}
        guard = [f"if (const int64_t {axis} = {tile} + {within}; {axis} < {sizes.to_cpp(loops[axis])}) {{"]
    total = sizes.product(counts.values())
    lengths = [extent for node in reductions for extent in node.value[2]]
    is_planned = is_own and sizes.is_static(*lengths)
    team = _team_size(formula, total, operands) if is_planned else "_team" if reductions else 1

    def written(count: int, extent: Size) -> list[str]:
        emitter = LaneEmitter(operands, axis if count > 1 else None, extent, count, team)
        emitter.load_early(formula, loops)
        emitter.store(target, formula)
        return emitter.lines

    takes_rows = is_own and lanes > 1 and axis != list(loops)[-1]
    if takes_rows:
        lines = _all_or_each(axis, loops[axis], lanes, written(lanes, lanes), written(1, 1))
    else:
        lines = written(lanes, loops.get(axis, 1))
    body = [*digits(counts, "_rest", steps), *guard, *lines, *["}"] * (1 + len(guard))]
    if isinstance(team, int) and is_planned:
        block_size = team if team > _WARP else block_size
        code = [f"uint64_t _rest = (uint64_t(_block) * {block_size} + _thread) / {team};"]
        code.append(f"if (int64_t(_rest) < {sizes.to_cpp(total)}) {{")
        return Kernel(sizes.ceil_div(total * team, block_size), block_size, code + body, takes_rows)

    # A length that differs from result to result is taken at the middle one.
    middle = {str(own): sizes.floor_div(extent, 2) for own, extent in loops.items()}
    spans = (sizes.substitute(sizes.product(map(sizes.natural, node.value[2])), middle) for node in reductions)
    length = functools.reduce(sizes.maximum, (span for span in spans if not axes_in(span)), 1)
    is_gapless = str(any(_is_gapless(node, operands) for node in reductions)).lower()
    code = [
        f"const int64_t _count = {sizes.to_cpp(total)};",
        f"const int _team = {f'shoal::team_size({sizes.to_cpp(length)}, _count, {is_gapless})' if reductions else 1};",
        "const int _teams = blockDim.x / _team;",
        "const int64_t _start = int64_t(blockIdx.x) * _teams + threadIdx.x / _team;",
        "for (int64_t _at = _start; _at < _count; _at += gridDim.x * _teams) {",
        "uint64_t _rest = _at;",
    ]
    threads = total * sizes.minimum(length, block_size)
    return Kernel(sizes.minimum(sizes.ceil_div(threads, block_size), _MOST_BLOCKS), block_size, code + body)


def in_each_block(formula: Expr, at: Sequence[Size], operands: Operands) -> list[str]:
    """Has the threads of a block work out a single value together, and gives it to each of them."""
    emitter = LaneEmitter(operands, None, 1, 1, "int(blockDim.x)")
    emitter.store(expression.load(RESULT, at, operands[RESULT].dtype), formula, by_all=True)
    return emitter.lines


def _all_or_each(axis: Size, extent: Size, rows: int, together: list[str], alone: list[str]) -> list[str]:
    """Rows that are known to exist share their loads and addresses. So the last few are taken one by one."""
    end = sizes.to_cpp(extent)
    each = [f"for (int64_t {LEAD} = {axis}; {LEAD} < {end}; ++{LEAD}) {{", f"const int64_t {axis} = {LEAD};", *alone]
    return [f"if ({axis} + {rows} <= {end}) {{", *together, "} else {", "#pragma unroll 1", *each, "}", "}"]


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
        loops[inner] = sizes.plain(sizes.natural(loops.pop(outer)) * loops[inner])
        gone[str(outer)] = 0
    return expression.rewrite(formula, gone), expression.rewrite(target, gone), loops


def _reductions(formula: Expr) -> list[Expr]:
    return [node for node in expression.walk(formula) if node.op == "reduce"]


def _lanes(formula: Expr, target: Expr, loops: dict[Size, Size], operands: Operands, is_own: bool) -> tuple[Size, int]:
    """The axis of the lanes, and their number."""
    if not loops:
        return None, 1
    *outer, (axis, extent) = loops.items()
    reduced = [load for node in _reductions(formula) for load in expression.loads(node)]
    gapless = [load for load in (target, *expression.loads(formula)) if stride_along(load, axis, operands) == 1]
    smallest = min((dtypes.to_numpy(operands[load.value].dtype).itemsize for load in gapless), default=8)
    # Slices, as a stencil has, start anywhere. Threads are neighbours in a row then, and each takes a few rows.
    slices = [x for x in (operands[load.value] for load in gapless) if not _is_dense(x)]
    if outer and not reduced and (smallest >= 8 or (len(slices) > 1 and not sizes.is_static(extent))):
        return outer[-1][0], max(min(_ROWS, outer[-1][1]), 1) if sizes.is_static(outer[-1][1]) else _ROWS
    if target not in gapless or (reduced and (not is_own or all(load not in gapless for load in reduced))):
        return axis, 1
    lanes = min(_MOST_LANES, 16 // smallest)
    # Rows that do not start on a boundary would be moved element by element anyway.
    return axis, math.gcd(lanes, extent) if sizes.is_static(extent) and outer else lanes


def _transposed_axis(formula: Expr, target: Expr, axis: Size, loops: dict[Size, Size], operands: Operands) -> Size:
    """The axis along which a whole operand is gapless, if that is not ``axis``, along which the result is."""
    if len(loops) < 2 or stride_along(target, axis, operands) != 1 or sizes.guess(loops[axis], _TYPICAL_SIZE) < _WARP:
        return None
    for load in expression.loads(formula):
        if set(map(str, loops)) <= expression.symbols(load) and stride_along(load, axis, operands) not in (1, None):
            return next((other for other in loops if stride_along(load, other, operands) == 1), None)
    return None


def _is_dense(x: Operand) -> bool:
    return sizes.has_strides(x.shape, x.strides, sizes.dense_strides(x.shape, sizes.memory_order(x.strides)))


def _is_gapless(reduction: Expr, operands: Operands) -> bool:
    """Whether neighbouring terms lie side by side, in the operands that have the most axes."""
    loads = {load: sum(map(is_axis, expression.symbols(load))) for load in expression.loads(reduction)}
    largest = [load for load in loads if loads[load] == max(loads.values())]
    return any(stride_along(load, sizes.symbol(axis), operands) == 1 for axis in reduction.value[1] for load in largest)


def _team_size(formula: Expr, threads: Size, operands: Operands) -> int:
    """For reductions of known lengths."""
    team = 1
    for node in _reductions(formula):
        length, axes = sizes.product(node.value[2]), map(sizes.symbol, node.value[1])
        is_gapless = any(stride_along(load, axis, operands) == 1 for axis in axes for load in expression.loads(node))
        if sizes.guess(threads, _TYPICAL_SIZE) * _WARP < _ENOUGH_THREADS and length >= 4 * _LARGEST_BLOCK:
            team = _LARGEST_BLOCK if sizes.guess(threads, _TYPICAL_SIZE) <= _WARP else max(team, GPU_BLOCK)
        elif length >= _WARP if is_gapless else length >= 4 * _WARP and sizes.guess(threads, 1) < _ENOUGH_THREADS:
            team = max(team, _WARP)
    return team
