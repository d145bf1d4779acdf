"""Shares a formula out among a GPU's threads, and writes what each of them runs.

A thread computes a few neighbouring elements, its *lanes*, so that it moves 16 bytes at a time. It takes them in
several rows if those share most of what it reads, or fill no 16 bytes. A long reduction is shared by a *team*,
which is a warp, a part of one or a block. For an open length, the kernel chooses as it runs.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from libnodes import expression
from libnodes.codegen.alignment import LEAD, WORD, with_lead
from libnodes.codegen.lanes import LaneEmitter, Team, digits, stride_along
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operand, Operands, axes_in, is_axis
from libnodes.operator import GPU_BLOCK

#: The name and the threads in a block of a kernel that runs a whole loop.
PERSISTENT_KERNEL, PERSISTENT_BLOCK = "shoal_persistent", 512
#: Starts the code of a kernel that may be launched while the one before it still runs.
OVERLAPS = "// overlaps the kernel before it"

_WARP, _LARGEST_BLOCK, _MOST_LANES, _ROWS, _MOST_BLOCKS = 32, 1024, 8, 4, 1 << 11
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
#: In a transpose, this many neighbouring threads write side by side, and the next ones read beside them.
_TILE_WIDTH = 4
#: Reductions of no more terms are written out, and no more results of one thread are reduced side by side.
FEW = 4
#: The axes that stand for a thread's rows.
_OWN_ROWS = [sizes.symbol(f"_i{100 + n}") for n in range(_ROWS)]


@dataclass(frozen=True)
class Kernel:
    """``code`` runs once for each ``_thread`` of each ``_block``."""

    blocks: Size
    block_size: int
    code: list[str]
    #: Whether a thread takes several rows. To save registers, the compiler would load one row after the other.
    takes_rows: bool = False


def kernel(
    formula: Expr,
    at: Sequence[Size],
    loops: dict[Size, Size],
    operands: Operands,
    block_size: int,
    is_own: bool = True,
    alignments: Mapping[str, int] | None = None,
) -> Kernel:
    """Writes ``formula`` to the result at ``at``, for all of ``loops``, which are given outermost first.

    Unless the kernel ``is_own``, the code is right for any number of blocks of any size.
    """
    target, formula, loops = expression.load(RESULT, at, operands[RESULT].dtype), _written_out(formula), dict(loops)
    early = [load for load in expression.loads(formula) if _is_in_range(load, loops, operands)]
    #: What the thread's results differ by.
    places: list[dict[str, Size]] = [{}]
    if (stack := _stacked_axis(formula, loops)) is not None:
        places = [{str(stack): n} for n in range(loops.pop(stack))]
    whole, extents = formula, dict(loops)
    gone = _merge(formula, target, loops, operands)
    formula, target, *early = (expression.rewrite(part, gone) for part in (formula, target, *early))
    axis, lanes = _lanes(formula, target, loops, operands, is_own)
    counts = {own: sizes.ceil_div(sizes.natural(extent), lanes if own == axis else 1) for own, extent in loops.items()}
    formula = with_lead(formula, axis, lanes) if lanes > 1 else formula
    takes_rows = is_own and lanes > 1 and axis != list(loops)[-1]
    reductions, steps, guard, named = _reductions(formula), {axis: lanes}, [], []
    if not reductions and (across := _transposed_axis(formula, target, axis, loops, operands)) is not None:
        tile, within = sizes.symbol("_tile"), sizes.symbol("_within")
        tiles, rows = sizes.ceil_div(counts.pop(axis), _TILE_WIDTH), counts.pop(across)
        counts |= {tile: tiles, across: rows, within: _TILE_WIDTH}
        steps = {tile: _TILE_WIDTH * lanes, within: lanes}
        guard = [f"if (const int64_t {axis} = {tile} + {within}; {axis} < {sizes.to_cpp(loops[axis])}) {{"]
    elif is_own and not reductions and not takes_rows and (found := _own_rows(formula, target, lanes, loops, operands)):
        row, rows = found
        counts[row], places = sizes.ceil_div(counts[row], rows), [{str(row): own} for own in _OWN_ROWS[:rows]]
        for n, own in enumerate(_OWN_ROWS[:rows]):  # one past the end repeats the thread's first
            place = f"{row} + {n} * {sizes.to_cpp(counts[row])}"
            named.append(f"const int64_t {own} = {place} < {sizes.to_cpp(loops[row])} ? {place} : {row};")
    total = sizes.product(counts.values())
    is_planned = is_own and sizes.is_static(*(extent for node in reductions for extent in node.value[2]))
    team = _team(formula, axis, total, operands, block_size) if is_planned else Team("_team" if reductions else 1)

    spreads = lanes > 1 and _is_alike_along({str(axis), *gone}, whole, extents, operands)

    def written(count: int, extent: Size) -> list[str]:
        emitter = LaneEmitter(operands, axis if count > 1 else None, extent, count, team, alignments or {}, spreads)
        emitter.load_early(expression.rewrite(load, place) for place in places for load in early)
        emitter.store_all([(expression.rewrite(target, place), expression.rewrite(formula, place)) for place in places])
        return emitter.lines

    if takes_rows:
        lines = _all_or_each(axis, loops[axis], lanes, written(lanes, lanes), written(1, 1))
    else:
        lines = written(lanes, loops.get(axis, 1))
    body = [*digits(counts, "_rest", steps), *named, *guard, *lines, *["}"] * (1 + len(guard))]
    if isinstance(team.size, int) and is_planned:
        block_size = team.size if team.size > _WARP else block_size
        own = f"(uint64_t(_block) * {block_size} + _thread) / {team.size * team.spacing}"
        code = [f"uint64_t _rest = {own} * {team.spacing} + threadIdx.x % {team.spacing};"]
        code.append(f"if (int64_t(_rest) < {sizes.to_cpp(total)}) {{")
        return Kernel(sizes.ceil_div(total * team.size, block_size), block_size, code + body, takes_rows)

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
    emitter = LaneEmitter(operands, None, 1, 1, Team("int(blockDim.x)"), {})
    emitter.store_all([(expression.load(RESULT, at, operands[RESULT].dtype), formula)], by_all=True)
    return emitter.lines


def _all_or_each(axis: Size, extent: Size, rows: int, together: list[str], alone: list[str]) -> list[str]:
    """Rows that are known to exist share their loads and addresses. So the last few are taken one by one."""
    end = sizes.to_cpp(extent)
    each = [f"for (int64_t {LEAD} = {axis}; {LEAD} < {end}; ++{LEAD}) {{", f"const int64_t {axis} = {LEAD};", *alone]
    return [f"if ({axis} + {rows} <= {end}) {{", *together, "} else {", "#pragma unroll 1", *each, "}", "}"]


def _written_out(formula: Expr) -> Expr:
    """``formula`` with its shortest reductions, such as an interpolation's, as plain arithmetic."""
    for node in _reductions(formula):
        op, axes, extents = node.value
        if sizes.is_static(*extents) and sizes.product(extents) <= FEW and _reductions(node) == [node]:
            points = (dict(zip(axes, point, strict=True)) for point in itertools.product(*map(range, extents)))
            terms = (expression.rewrite(node.args[0], point) for point in points)
            total = functools.reduce(functools.partial(expression.call, op), terms, expression.identity(op, node.dtype))
            formula = expression.replaced(formula, {node: total})
    return formula


def _is_in_range(load: Expr, loops: dict[Size, Size], operands: Operands) -> bool:
    return all(
        i.op == "index" and ((i.value == 0 and n == 1) or (i.value in loops and sizes.same(loops[i.value], n)))
        for i, n in zip(load.args, operands[load.value].shape, strict=True)
    )


def _is_alike_along(axes: set[str], formula: Expr, loops: dict[Size, Size], operands: Operands) -> bool:
    """Whether all that may be evaluated at one place along ``axes`` may be evaluated at the others."""
    places = (pair for x in expression.loads(formula) for pair in zip(x.args, operands[x.value].shape, strict=True))
    spans = (extent for node in _reductions(formula) for extent in node.value[2])
    return (
        all(
            i.op == "index" and i.value in loops and sizes.same(loops[i.value], n)
            for i, n in places
            if axes & expression.symbols(i)
        )
        and not axes & sizes.names(*spans)
        and not any(part.op == "check" for part in expression.walk(formula))
    )


def _stacked_axis(formula: Expr, loops: dict[Size, Size]) -> Size | None:
    """The outermost axis, if it only chooses between a few reductions. One thread then works them all out."""
    axis, extent = next(iter(loops.items()), (None, 0))
    if formula.op != "select" or not sizes.is_static(extent) or extent > FEW:
        return None
    parts = [expression.rewrite(formula, {str(axis): n}) for n in range(extent)]
    return axis if parts and all(part.op == "reduce" for part in parts) else None


def _merge(formula: Expr, target: Expr, loops: dict[Size, Size], operands: Operands) -> dict[str, Size]:
    """Makes one loop of neighbours that only walk through memory without gaps. Gives the values of those that go."""
    plain = [load for load in (*expression.loads(formula), target) if all(i.op == "index" for i in load.args)]
    stand_ins = {load: expression.load(str(n), (), load.dtype) for n, load in enumerate(plain)}
    used = expression.symbols(expression.rewrite(formula, on_load=lambda load: stand_ins.get(load, load)))
    gone: dict[str, Size] = {}
    inner = next(reversed(loops), None)
    for outer in list(loops)[-2::-1]:
        pairs = [(stride_along(load, outer, operands), stride_along(load, inner, operands)) for load in plain]
        if {str(outer), str(inner)} & used or not all(
            a is not None and b is not None and sizes.same(a, b * loops[inner]) for a, b in pairs
        ):
            inner = outer
        else:
            loops[inner] = sizes.plain(sizes.natural(loops.pop(outer)) * sizes.natural(loops[inner]))
            gone[str(outer)] = 0
    return gone


def _own_rows(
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
        if sizes.guess(loops[axis], _ROWS) >= 2 * _ROWS
    }
    best = max(gains, key=gains.__getitem__, default=None)
    if best is None or (gains[best] <= 0 and lanes * max(size for _, size in moved) >= WORD):
        return None
    return best, _ROWS if elements >= 2 * _ROWS * _FEWEST_FOR_ROWS else 2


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


def _team(formula: Expr, lane_axis: Size, threads: Size, operands: Operands, block_size: int) -> Team:
    """For reductions of known lengths."""
    team, longest, are_columns = 1, 0, lane_axis is not None and block_size % _WARP == 0
    for node in _reductions(formula):
        length, axes = sizes.product(node.value[2]), map(sizes.symbol, node.value[1])
        is_gapless = any(stride_along(load, axis, operands) == 1 for axis in axes for load in expression.loads(node))
        are_columns = (
            are_columns
            and not is_gapless
            and any(stride_along(x, lane_axis, operands) == 1 for x in expression.loads(node))
        )
        longest = max(longest, length)
        if sizes.guess(threads, _TYPICAL_SIZE) * _WARP < _ENOUGH_THREADS and length >= 4 * _LARGEST_BLOCK:
            team = _LARGEST_BLOCK if sizes.guess(threads, _TYPICAL_SIZE) <= _WARP else max(team, GPU_BLOCK)
        elif length >= _WARP if is_gapless else length >= 4 * _WARP and sizes.guess(threads, 1) < _ENOUGH_THREADS:
            team = max(team, _WARP)
    if not are_columns or team > _WARP or longest < _WARP // 2:
        return Team(team)
    # Neighbouring threads read neighbouring columns, and each at least four terms.
    team = 1
    while team < _WARP and 8 * team <= longest and sizes.guess(threads, _TYPICAL_BATCH) * team < 4 * _ENOUGH_THREADS:
        team *= 2
    return Team(team, _WARP // team if team > 1 else 1)
