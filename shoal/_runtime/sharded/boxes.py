"""Boxes of an array's indices, and how ranks share them out."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

#: The indices in each dimension.
Box = tuple[range, ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def meet(a: Box, b: Box) -> Box:
    return tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True))


def slices(box: Box, origin: Iterable[int] | None = None) -> tuple[slice, ...]:
    """``box`` as an index into an array whose first element is at ``origin``."""
    pairs = zip(box, itertools.repeat(0) if origin is None else origin, strict=False)
    return tuple(
        slice(own.start - first, own.stop - first, None if own.step == 1 else own.step) for own, first in pairs
    )


def without(boxes: Iterable[Box], hole: Box) -> Iterator[Box]:
    for box in boxes:
        if not all(inner := meet(box, hole)):
            yield box
            continue
        for dim, (own, cut) in enumerate(zip(box, inner, strict=True)):
            for side in filter(None, (range(own.start, cut.start), range(cut.stop, own.stop))):
                yield (*inner[:dim], side, *box[dim + 1 :])


def slabs(box: Box, most: int) -> Iterator[Box]:
    """Parts of ``box`` with at most that many elements, in row-major order."""
    if not box or not all(box):
        yield from [box] * (not box)
        return
    rows = max(most // math.prod(shape_of(box[1:])), 1)
    for first in range(0, len(box[0]), rows):
        yield from ((box[0][first : first + rows], *rest) for rest in slabs(box[1:], most))


def share(box: Box, dim: int, number: int, count: int) -> Box:
    """One of ``count`` nearly equal parts."""
    own = box[dim][len(box[dim]) * number // count : len(box[dim]) * (number + 1) // count]
    return (*box[:dim], own, *box[dim + 1 :])


def homes(held: Sequence[Box], shape: Sequence[int]) -> tuple[list[list[Box]], list[Box]]:
    """Gives each element to one of the ranks that hold it. Gives the boxes of each rank, and those that none holds.

    Neighbours meet in the middle of their overlap, which is where a stencil's writers do.
    """
    held = [meet(box, whole(shape)) for box in held]
    trimmed = [_trimmed({box[dim] for box in held if all(box)}) for dim in range(len(shape))]
    alike = defaultdict(list)
    for rank, box in enumerate(held):
        if all(box):
            alike[tuple(own[indices] for own, indices in zip(trimmed, box, strict=True))].append(rank)
    wishes = [
        (rank, share(box, 0, number, len(ranks)) if box else box)
        for box, ranks in alike.items()
        for number, rank in enumerate(ranks)
    ]
    left = [whole(shape)] * all(shape)
    found: list[list[Box]] = [[] for _ in held]
    for rank, wish in (*wishes, *enumerate(held)):
        found[rank] += [box for box in (meet(wish, rest) for rest in left) if all(box)]
        left = list(without(left, wish))
    return found, left


def _trimmed(intervals: set[range]) -> dict[range, range]:
    ordered = sorted(intervals, key=lambda own: (own.start, own.stop))
    found = {own: own for own in ordered}
    for before, after in itertools.pairwise(ordered):
        if after.start < before.stop <= after.stop:
            middle = (after.start + before.stop) // 2
            found[before], found[after] = range(found[before].start, middle), range(middle, after.stop)
    return found
