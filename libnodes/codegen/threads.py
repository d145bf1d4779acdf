"""Shares a formula out among a GPU's threads, and writes what each of them runs.

A thread computes a few neighbouring elements, its *lanes*, so that it moves 16 bytes at a time. It takes them in
several rows if those share most of what it reads, or fill no 16 bytes. A long reduction is shared by a *team*,
which is a warp, a block or a part of either. For an open length, the kernel may choose as it runs.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from libnodes import expression
from libnodes.codegen.alignment import LEAD, with_lead
from libnodes.codegen.lanes import LaneEmitter, Team, digits
from libnodes.codegen.merging import merge_loops
from libnodes.codegen.shares import (
    ROWS,
    WARP,
    block_team,
    is_gapless_sum,
    is_short_and_scattered,
    lanes_of,
    own_rows,
    reductions_in,
    side_by_side,
    team_of,
    transposed_axis,
)
from libnodes.codegen.short_sums import FEW, written_out
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operands, axes_in

#: The name and the threads in a block of a kernel that runs a whole loop.
PERSISTENT_KERNEL, PERSISTENT_BLOCK = "shoal_persistent", 512
#: Starts the code of a kernel that may be launched while the one before it still runs.
OVERLAPS = "// overlaps the kernel before it"

_MOST_BLOCKS = 1 << 11
#: In a transpose, this many neighbouring threads write side by side, and the next ones read beside them.
_TILE_WIDTH = 4
#: The axes that stand for a thread's rows.
_OWN_ROWS = [sizes.symbol(f"_i{100 + n}") for n in range(ROWS)]


@dataclass(frozen=True)
class Kernel:
    """``code`` runs once for each ``_thread`` of each ``_block``."""

    blocks: Size
    block_size: int
    code: list[str]
    #: Whether a thread takes several rows. To save registers, the compiler would load one row after the other.
    takes_rows: bool = False


def kernel(
    formulas: Mapping[str, Expr],
    at: Sequence[Size],
    loops: dict[Size, Size],
    operands: Operands,
    block_size: int,
    is_own: bool = True,
    alignments: Mapping[str, int] | None = None,
) -> Kernel:
    """Writes each formula to its connector at ``at``, for all of ``loops``, which are given outermost first.

    A formula may load there what those before it write. Unless the kernel ``is_own``, the code is right for any number
    of blocks of any size.
    """
    parts = {expression.load(name, at, operands[name].dtype): written_out(body) for name, body in formulas.items()}
    formula, loops = _as_one(parts), dict(loops)
    early = [load for load in expression.loads(formula) if _is_in_range(load, loops, operands) and load not in parts]
    #: What the thread's results differ by.
    places: list[dict[str, Size]] = [{}]
    if (stack := _stacked_axis(formula, loops)) is not None:
        places = [{str(stack): n} for n in range(loops.pop(stack))]
    whole, extents = formula, dict(loops)
    gone = merge_loops(formula, next(iter(parts)), loops, operands)
    parts = {expression.rewrite(target, gone): expression.rewrite(body, gone) for target, body in parts.items()}
    target, early = next(iter(parts)), [expression.rewrite(load, gone) for load in early]
    axis, lanes = lanes_of(_as_one(parts), target, loops, operands, is_own)
    counts = {own: sizes.ceil_div(sizes.natural(extent), lanes if own == axis else 1) for own, extent in loops.items()}
    parts = {own: with_lead(body, axis, lanes) if lanes > 1 else body for own, body in parts.items()}
    formula, takes_rows = _as_one(parts), is_own and lanes > 1 and axis != list(loops)[-1]
    reductions, steps, guard, named = reductions_in(formula), {axis: lanes}, [], []
    if not reductions and (across := transposed_axis(formula, target, axis, loops, operands)) is not None:
        tile, within = sizes.symbol("_tile"), sizes.symbol("_within")
        tiles, rows = sizes.ceil_div(counts.pop(axis), _TILE_WIDTH), counts.pop(across)
        counts |= {tile: tiles, across: rows, within: _TILE_WIDTH}
        steps = {tile: _TILE_WIDTH * lanes, within: lanes}
        guard = [f"if (const int64_t {axis} = {tile} + {within}; {axis} < {sizes.to_cpp(loops[axis])}) {{"]
    elif is_own and not reductions and not takes_rows and is_short_and_scattered(formula, axis, lanes, loops, operands):
        del counts[axis]
        guard = [f'_Pragma("unroll") for (int64_t {axis} = 0; {axis} < {loops[axis]}; {axis} += {lanes}) {{']
    elif is_own and not reductions and not takes_rows and (found := own_rows(formula, target, lanes, loops, operands)):
        row, rows = found
        counts[row], places = sizes.ceil_div(counts[row], rows), [{str(row): own} for own in _OWN_ROWS[:rows]]
        for n, own in enumerate(_OWN_ROWS[:rows]):  # one past the end repeats the thread's first
            place = f"{row} + {n} * {sizes.to_cpp(counts[row])}"
            named.append(f"const int64_t {own} = {place} < {sizes.to_cpp(loops[row])} ? {place} : {row};")
    total = sizes.product(counts.values())
    is_planned = is_own and sizes.is_static(*(extent for node in reductions for extent in node.value[2]))
    if is_own and lanes == 1 and (team := block_team(formula, loops, operands)):
        is_planned = True
    elif is_planned:
        team = team_of(formula, axis, total, operands, block_size)
        if reductions and loops and axis == list(loops)[-1]:
            each = (expression.rewrite(formula, place) for place in places)
            team = side_by_side(team, each, axis, counts[axis], operands)
    else:
        team = Team("_team" if reductions else 1)

    spreads = lanes > 1 and _is_alike_along({str(axis), *gone}, whole, extents, operands)

    def written(count: int, extent: Size) -> list[str]:
        emitter = LaneEmitter(operands, axis if count > 1 else None, extent, count, team, alignments or {}, spreads)
        emitter.load_early(expression.rewrite(load, place) for place in places for load in early)
        emitter.store_all(
            [(expression.rewrite(x, place), expression.rewrite(y, place)) for place in places for x, y in parts.items()]
        )
        return emitter.lines

    if takes_rows:
        lines = _all_or_each(axis, loops[axis], lanes, written(lanes, lanes), written(1, 1))
    else:
        lines = written(lanes, loops.get(axis, 1))
    body = [*digits(counts, "_rest", steps), *named, *guard, *lines, *["}"] * (1 + len(guard))]
    if isinstance(team.size, int) and is_planned:
        block_size = team.size * team.spacing if team.size * team.spacing > WARP else block_size
        own = f"(uint64_t(_block) * {block_size} + _thread) / {team.size * team.spacing}"
        code = [f"uint64_t _rest = {own} * {team.spacing} + threadIdx.x % {team.spacing};"]
        code.append(f"if (int64_t(_rest) < {sizes.to_cpp(total)}) {{")
        return Kernel(sizes.ceil_div(total * team.size, block_size), block_size, code + body, takes_rows)

    # A length that differs from result to result is taken at the middle one.
    middle = {str(own): sizes.floor_div(extent, 2) for own, extent in loops.items()}
    spans = (sizes.substitute(sizes.product(map(sizes.natural, node.value[2])), middle) for node in reductions)
    length = functools.reduce(sizes.maximum, (span for span in spans if not axes_in(span)), 1)
    is_gapless = str(any(is_gapless_sum(node, operands) for node in reductions)).lower()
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


def _as_one(parts: Mapping[Expr, Expr]) -> Expr:
    """A formula that has all the accesses and reductions of ``parts``, but for the first target. It is never run."""
    first, *others = [*parts.values(), *list(parts)[1:]]
    return functools.reduce(lambda a, b: expression.cast(a, b.dtype) + b, others, first)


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


def _is_in_range(load: Expr, loops: dict[Size, Size], operands: Operands) -> bool:
    return all(
        i.op == "index" and ((i.value == 0 and n == 1) or (i.value in loops and sizes.same(loops[i.value], n)))
        for i, n in zip(load.args, operands[load.value].shape, strict=True)
    )


def _is_alike_along(axes: set[str], formula: Expr, loops: dict[Size, Size], operands: Operands) -> bool:
    """Whether all that may be evaluated at one place along ``axes`` may be evaluated at the others."""
    places = (pair for x in expression.loads(formula) for pair in zip(x.args, operands[x.value].shape, strict=True))
    spans = (extent for node in reductions_in(formula) for extent in node.value[2])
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
