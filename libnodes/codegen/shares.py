"""Chooses the lanes, the rows and the team of a thread in a generated GPU kernel. Any choice is right."""

import math
from collections.abc import Iterable

from libnodes import expression
from libnodes.codegen.alignment import WORD
from libnodes.codegen.lanes import Team, stride_along
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import Operand, Operands, axes_in, is_axis
from libnodes.operator import GPU_BLOCK

WARP, _LARGEST_BLOCK, _MOST_LANES, ROWS = 32, 1024, 8, 4
#: What an open size is taken to be when choosing between layouts of threads. Any size gives the right result.
_TYPICAL_SIZE = 256
#: The same, where too high a guess would leave a small problem with too few threads.
_TYPICAL_BATCH = 8
#: With fewer elements, a kernel only waits for its first loads, and more rows for each thread would make it longer.
_FEWEST_FOR_ROWS = 1 << 18
#: This many threads keep a large GPU busy.
_ENOUGH_THREADS = 1 << 15
#: No more sums than this would leave most of a GPU idle, if each thread took several.
_FEW_SUMS = 1 << 12
#: The columns that a block sums together, which in float32 fill the 32 bytes that a GPU reads at least.
_COLUMNS = 8


def lanes_of(
    formula: Expr, target: Expr, loops: dict[Size, Size], operands: Operands, is_own: bool
) -> tuple[Size, int]:
    """The axis of the lanes, and their number."""
    if not loops:
        return None, 1
    *outer, (axis, extent) = loops.items()
    reduced = [load for node in reductions_in(formula) for load in expression.loads(node)]
    gapless = [load for load in (target, *expression.loads(formula)) if stride_along(load, axis, operands) == 1]
    smallest = min((dtypes.to_numpy(operands[load.value].dtype).itemsize for load in gapless), default=8)
    # Slices, as a stencil has, start anywhere. Threads are neighbours in a row then, and each takes a few rows.
    slices = [x for x in (operands[load.value] for load in gapless) if not _is_dense(x)]
    if outer and not reduced and (smallest >= 8 or (len(slices) > 1 and not sizes.is_static(extent))):
        return outer[-1][0], max(min(ROWS, outer[-1][1]), 1) if sizes.is_static(outer[-1][1]) else ROWS
    if target not in gapless or (reduced and (not is_own or all(load not in gapless for load in reduced))):
        return axis, 1
    # A few sums of partial sums wait for a few threads, and not for memory.
    widest = max((dtypes.to_numpy(operands[x.value].dtype).itemsize for x in reduced if x in gapless), default=0)
    if (
        widest >= 4
        and sizes.guess(extent, 1) > 1
        and sizes.guess(sizes.product(loops.values()), _TYPICAL_BATCH) <= _FEW_SUMS
    ):
        return axis, 1
    lanes = min(_MOST_LANES, WORD // smallest)
    # Rows that do not start on a boundary would be moved element by element anyway.
    return axis, math.gcd(lanes, extent) if sizes.is_static(extent) and outer else lanes


def own_rows(
    formula: Expr, target: Expr, lanes: int, loops: dict[Size, Size], operands: Operands
) -> tuple[Size, int] | None:
    """An outer axis, and how many rows to take along it: if most of a thread's bytes stay the same, or they are few."""
    elements = sizes.guess(sizes.product(loops.values()), _TYPICAL_BATCH)
    if elements < _FEWEST_FOR_ROWS or len(loops) < 2:
        return None
    *outer, inner = loops
    moved = [
        (expression.symbols(x), dtypes.to_numpy(operands[x.value].dtype).itemsize)
        for x in (target, *expression.loads(formula))
    ]
    gains = {
        axis: sum(-size if str(axis) in used else size for used, size in moved if str(inner) in used)
        for axis in reversed(outer)
        if sizes.guess(loops[axis], ROWS) >= 2 * ROWS
    }
    best = max(gains, key=gains.__getitem__, default=None)
    if best is None or (gains[best] <= 0 and lanes * max(size for _, size in moved) >= WORD):
        return None
    return best, ROWS if elements >= 2 * ROWS * _FEWEST_FOR_ROWS else 2


def is_short_and_scattered(formula: Expr, axis: Size, lanes: int, loops: dict[Size, Size], operands: Operands) -> bool:
    """Whether one thread should take all of ``axis``, so that the divisions in its indices become constants."""
    if len(loops) < 2 or not sizes.is_static(loops[axis]) or not 1 < lanes < loops[axis] <= ROWS * lanes:
        return False
    return any(stride_along(load, axis, operands) is None for load in expression.loads(formula))


def transposed_axis(formula: Expr, target: Expr, axis: Size, loops: dict[Size, Size], operands: Operands) -> Size:
    """The axis along which a whole operand is gapless, if that is not ``axis``, along which the result is."""
    if len(loops) < 2 or stride_along(target, axis, operands) != 1 or sizes.guess(loops[axis], _TYPICAL_SIZE) < WARP:
        return None
    for load in expression.loads(formula):
        if set(map(str, loops)) <= expression.symbols(load) and stride_along(load, axis, operands) not in (1, None):
            return next((other for other in loops if stride_along(load, other, operands) == 1), None)
    return None


def team_of(formula: Expr, lane_axis: Size, threads: Size, operands: Operands, block_size: int) -> Team:
    """For reductions of known lengths."""
    team, longest, are_columns = 1, 0, lane_axis is not None and block_size % WARP == 0
    for node in reductions_in(formula):
        length, axes = sizes.product(node.value[2]), map(sizes.symbol, node.value[1])
        is_gapless = any(stride_along(load, axis, operands) == 1 for axis in axes for load in expression.loads(node))
        are_columns = (
            are_columns
            and not is_gapless
            and any(stride_along(x, lane_axis, operands) == 1 for x in expression.loads(node))
        )
        longest = max(longest, length)
        if sizes.guess(threads, _TYPICAL_SIZE) * WARP < _ENOUGH_THREADS and length >= 4 * _LARGEST_BLOCK:
            team = _LARGEST_BLOCK if sizes.guess(threads, _TYPICAL_SIZE) <= WARP else max(team, GPU_BLOCK)
        elif length >= WARP if is_gapless else length >= 4 * WARP and sizes.guess(threads, 1) < _ENOUGH_THREADS:
            team = max(team, WARP)
    if not are_columns or team > WARP or longest < WARP // 2:
        return Team(team)
    # Neighbouring threads read neighbouring columns, and each at least four terms.
    team = 1
    while team < WARP and 8 * team <= longest and sizes.guess(threads, _TYPICAL_BATCH) * team < 4 * _ENOUGH_THREADS:
        team *= 2
    return Team(team, WARP // team if team > 1 else 1)


def side_by_side(team: Team, formulas: Iterable[Expr], lane_axis: Size, width: Size, operands: Operands) -> Team:
    """``team`` spread over a block, if it goes down columns and leaves a warp no room for its neighbours.

    ``width`` threads lie side by side along those columns.
    """
    if team.size not in (WARP // 2, WARP) or not sizes.is_static(width):
        return team
    are_all_columns = all(_are_columns(formula, lane_axis, operands) for formula in formulas)
    return Team(team.size, _COLUMNS) if are_all_columns and width % _COLUMNS == 0 else team


def _are_columns(formula: Expr, axis: Size, operands: Operands) -> bool:
    """Whether all threads meet each reduction, with the same length, and neighbours along ``axis`` read neighbours."""
    return are_flat(formula, reductions := reductions_in(formula)) and all(
        any(stride_along(load, axis, operands) == 1 for load in expression.loads(node))
        and not is_gapless_sum(node, operands)
        and not any(map(axes_in, node.value[2]))
        for node in reductions
    )


def block_team(formula: Expr, loops: dict[Size, Size], operands: Operands) -> Team | None:
    """For a few long reductions down columns, such as the last step of a sum for each channel."""
    count = sizes.product(loops.values())
    if not loops or not sizes.is_static(count) or not 0 < count <= _FEW_SUMS:
        return None
    axis, extent = list(loops.items())[-1]
    if extent % _COLUMNS or not _are_columns(formula, axis, operands):
        return None
    length = max(sizes.guess(sizes.product(node.value[2]), _TYPICAL_SIZE) for node in reductions_in(formula))
    team = min(_LARGEST_BLOCK // _COLUMNS, length // 4, 4 * _ENOUGH_THREADS // count)
    return Team(1 << team.bit_length() - 1, _COLUMNS) if team >= WARP else None


def is_gapless_sum(reduction: Expr, operands: Operands) -> bool:
    """Whether neighbouring terms lie side by side, in the operands that have the most axes."""
    loads = {load: sum(map(is_axis, expression.symbols(load))) for load in expression.loads(reduction)}
    largest = [load for load in loads if loads[load] == max(loads.values())]
    return any(stride_along(load, sizes.symbol(axis), operands) == 1 for axis in reduction.value[1] for load in largest)


def reductions_in(formula: Expr) -> list[Expr]:
    return [node for node in expression.walk(formula) if node.op == "reduce"]


def are_flat(formula: Expr, reductions: list[Expr]) -> bool:
    """Whether there are reductions, and none is inside another or under a condition."""
    lazy = (part for part in expression.walk(formula) if part.op in ("select", "check", "reduce"))
    inner = (found for part in lazy for arg in part.args[part.op != "reduce" :] for found in expression.walk(arg))
    return bool(reductions) and not any(part.op == "reduce" for part in inner)


def _is_dense(x: Operand) -> bool:
    return sizes.has_strides(x.shape, x.strides, sizes.dense_strides(x.shape, sizes.memory_order(x.strides)))
