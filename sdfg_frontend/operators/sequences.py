"""Sequences and optionals inside a model. They exist only at import, as lists of tensors and as None."""

from libnodes.errors import InputError
from sdfg_frontend.importing import known
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.flow import Subgraph
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor, Value
from sdfg_frontend.operators.shapes import concat, squeeze, unsqueeze
from sdfg_frontend.operators.slices import pieces


@lowering("SequenceEmpty", since=11)
@lowering("SequenceConstruct", since=11)
def construct(g: Builder, *parts: Tensor, dtype: int = 1) -> list[Tensor]:
    return list(parts)


def _place(g: Builder, parts: list[Tensor], position: Tensor | None, last: int) -> int:
    place = last if position is None else known.numbers(g, position)[0]
    g.require(
        -len(parts) <= place <= last and last >= 0, f"the position {place} is out of range for {len(parts)} tensors"
    )
    return place + len(parts) * (place < 0)


@lowering("SequenceAt", since=11)
def at(g: Builder, parts: list[Tensor], position: Tensor) -> Tensor:
    return parts[_place(g, parts, position, len(parts) - 1)]


@lowering("SequenceInsert", since=11)
def insert(g: Builder, parts: list[Tensor], x: Tensor, position: Tensor | None = None) -> list[Tensor]:
    g.require(all(part.dtype == x.dtype for part in parts), "the tensors of a sequence must have one type")
    place = _place(g, parts, position, len(parts))
    return [*parts[:place], x, *parts[place:]]


@lowering("SequenceErase", since=11)
def erase(g: Builder, parts: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    place = _place(g, parts, position, len(parts) - 1)
    return [*parts[:place], *parts[place + 1 :]]


@lowering("SequenceLength", since=11)
def length(g: Builder, parts: list[Tensor]) -> Tensor:
    return g.constant(len(parts), "int64")


@lowering("SequenceMap", since=17)
def sequence_map(g: Builder, first: list[Tensor], *others: Tensor | list[Tensor], body: Subgraph) -> tuple[list, ...]:
    columns = (other if isinstance(other, list) else [other] * len(first) for other in others)
    rows = [body.run(*row) for row in zip(first, *columns, strict=True)]
    return tuple([row[n] for row in rows] for n in range(body.output_count))


@lowering("SplitToSequence", since=11)
def split_to_sequence(g: Builder, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list:
    dim = x.axis(axis)
    if split is not None and split.rank > 0:
        return pieces(g, x, dim, known.extents(g, split))
    total, each = known.static(g, x.shape[dim]), 1 if split is None else known.numbers(g, split)[0]
    g.require(each > 0, f"it cannot make pieces of the size {each}")
    parts = pieces(g, x, dim, [min(each, total - start) for start in range(0, total, each)])
    return parts if keepdims or split is not None else [squeeze(g, part, axes=[dim]) for part in parts]


@lowering("ConcatFromSequence", since=11)
def concat_from_sequence(g: Builder, parts: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    g.require(len(parts) > 0, "its sequence is empty")
    return concat(g, *(unsqueeze(g, part, axes=[axis]) if new_axis else part for part in parts), axis=axis)


@lowering("Optional", since=15)
def optional(g: Builder, x: Value = None, *, type: object = None) -> Value:
    return x


@lowering("OptionalHasElement", since=15)
def has_element(g: Builder, x: Value = None) -> Tensor:
    return g.constant(x is not None)


@lowering("OptionalGetElement", since=15)
def get_element(g: Builder, x: Value) -> Value:
    if x is None:
        raise InputError("its optional is empty")
    return x
