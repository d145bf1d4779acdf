"""Chooses a grid of ranks for a program of stencils, where blocks have far shorter halos than slabs."""

import math
from collections.abc import Iterable, Mapping, Sequence

from libnodes.formulas import sizes
from libnodes.formulas.space import axes_in, output_axes
from transforms.lifting.statement import Arrays, Statement
from transforms.multidevice import grids
from transforms.splitting.costs import Machine
from transforms.splitting.indices import is_fixed, rising, unwrapped

#: Blocks take longer to compile, and must save this much.
_LARGEST_SHARE = 0.75
#: A face across the innermost dimension is gathered element by element.
_SCATTERED = 4


def choose_grid(
    statements: Iterable[tuple[Statement, bool]],
    dims: Mapping[str, int],
    arrays: Arrays,
    machine: Machine,
    assumed: Mapping[str, int],
) -> tuple[int, ...]:
    """``statements`` are those that are split, each with whether it gives partial results. No grid means slabs."""
    shapes = [arrays[name].shape for name in dims if name not in arrays.new]
    counts = set(map(len, shapes))
    if len(counts) != 1 or (count := counts.pop()) < 2 or any(dims.values()):
        return ()
    halos = [set[tuple]() for _ in range(count)]
    for statement, is_partial in statements:
        if (axes := axes_of(statement, is_partial, dims, count)) is None:
            return ()
        extents = {name: span[1] + 1 for name, span in statement.spans.items() if span}
        for load in (load for load in statement.loads if load.value in dims and load.value not in arrays.new):
            for index, axis, found in zip(load.args, axes, halos, strict=True):
                if not is_fixed(index) and not rising(unwrapped(index, axis, extents.get(axis, 0))[0], axis):
                    return ()
                found.add((statement, load.value, index))
    has_halo = [len({entry[:2] for entry in found}) < len(found) for found in halos]
    known = (shape for shape in shapes if sizes.names(*shape) <= assumed.keys())
    shape = max(
        ([max(int(sizes.evaluate(n, assumed)), 1) for n in shape] for shape in known), key=math.prod, default=[]
    )
    if not has_halo[0] or not shape:
        return ()

    def cost(grid: Sequence[int]) -> float:
        own, total = math.prod(shape) / machine.ranks, 0.0
        for dim, (ranks, length) in enumerate(zip(grid, shape, strict=True)):
            face = own / (length / ranks) * (_SCATTERED if dim == count - 1 else 1)
            total += min(ranks - 1, 2) * (machine.transfer(face) if has_halo[dim] or dim == count - 1 else 0)
            total += math.inf if ranks > length else 0
        return total

    slabs, *others = grids.all_of(machine.ranks, count)
    best = min(others, key=cost)
    return best if cost(best) < _LARGEST_SHARE * cost(slabs) else ()


def axes_of(statement: Statement, is_partial: bool, dims: Mapping[str, int], count: int) -> list[str] | None:
    """The axis of ``statement`` that follows each of the first ``count`` dimensions of the split arrays."""
    if not is_partial:
        is_blocked = statement.array in dims and len(statement.extents) >= count
        return list(map(str, output_axes(count))) if is_blocked else None
    for load in (load for load in statement.loads if load.value in dims and len(load.args) >= count):
        found = [next((r for r in statement.body.value[1] if rising(i, r)), None) for i in load.args[:count]]
        extents = (n for r, n in zip(*statement.body.value[1:], strict=True) if r in found)
        if None not in found and len(set(found)) == count and not any(map(axes_in, extents)):
            return list(map(str, found))
    return None
