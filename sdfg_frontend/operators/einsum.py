"""Einsum, as matmuls of one pair of operands at a time."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Sequence

from libnodes.errors import InputError
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from sdfg_frontend.importing.builder import Builder, repeated
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.importing.tensor import Tensor
from sdfg_frontend.operators.matmuls import matmul

#: A tensor and the label of each of its dimensions. Those under an ellipsis are numbered from the back.
Term = tuple[Tensor, list[str]]


def _labels(text: str, rank: int) -> list[str]:
    if not re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", text):
        raise InputError(f"{text!r} is not a term of an equation")
    before, dots, after = text.partition("...")
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not dots):
        raise InputError(f"the term {text!r} does not suit {rank} dimensions")
    return [*before, *map(str, range(-hidden, 0)), *after]


@lowering("Einsum", since=12)
def einsum(g: Builder, *operands: Tensor, equation: str) -> Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    g.require(len(texts) == len(operands), f"its equation has {len(texts)} terms for {len(operands)} inputs")
    terms = [(x, _labels(text, x.rank)) for x, text in zip(operands, texts, strict=True)]
    counts = Counter(label for _, labels in terms for label in labels)
    hidden = sum(not label.isalpha() for label in counts)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    kept = _labels(right, len(right.replace("...", "")) + hidden * ("..." in right))
    g.require(len(set(kept)) == len(kept) and set(kept) <= counts.keys(), f"the result {right!r} cannot be formed")
    extents = {
        label: g.broadcast(*([n] for x, own in terms for n, name in zip(x.shape, own, strict=True) if name == label))[0]
        for label in counts
    }

    def arranged(term: Term, wanted: Sequence[str]) -> Tensor:
        """The term with the dimensions ``wanted``, summed over its others."""
        x, labels = term
        summed = [label for label in dict.fromkeys(labels) if label not in wanted]

        def element(*at: Expr) -> Expr:
            def value(*inner: Expr) -> Expr:
                places = dict(zip([*wanted, *summed], [*at, *inner], strict=True))
                return repeated(x, shape(labels), [places[label] for label in labels])

            return g.reduce("add", shape(summed), value)

        return g.compute(shape(wanted), element, x.dtype)

    def shape(labels: Sequence[str]) -> list[Size]:
        return [extents[label] for label in labels]

    def multiplied(a: Term, b: Term, needed: Collection[str]) -> Term:
        shared = [label for label in dict.fromkeys(a[1]) if label in b[1]]
        batch, inner = ([label for label in shared if (label in needed) == is_kept] for is_kept in (True, False))
        rows, columns = ([n for n in dict.fromkeys(own) if n in needed and n not in shared] for _, own in (a, b))
        result = [*batch, *rows, *columns]
        if not inner:
            x, y = arranged(a, [*batch, *rows]), arranged(b, [*batch, *columns])
            product = g.compute(
                shape(result), lambda *at: x[at[: x.rank]] * y[at[: len(batch)] + at[x.rank :]], x.dtype
            )
            return product, result

        def matrices(term: Term, first: list[str], second: list[str]) -> Tensor:
            flat = [*shape(batch), sizes.product(shape(first)), sizes.product(shape(second))]
            return g.reshape(arranged(term, [*batch, *first, *second]), flat)

        return g.reshape(matmul(g, matrices(a, rows, inner), matrices(b, inner, columns)), shape(result)), result

    def taken_in(total: Term, position: int) -> Term:
        return multiplied(total, terms[position], {*kept, *(n for _, own in terms[position + 1 :] for n in own)})

    return arranged(functools.reduce(taken_in, range(1, len(terms)), terms[0]), kept)
