"""Refuses the slices that the parser misreads: those that stop at 0, and those with a negative step."""

import ast

from transforms.dace_faults.source import Source, items_of


def refuse_misread(source: Source) -> None:
    for function, node in source.walk():
        # Any other is a slice of one of Python's own sequences, or the range of a map.
        if not isinstance(node, ast.Subscript) or ast.unparse(node.value).partition("[")[0] not in function.variables:
            continue
        for item in (item for item in items_of(node) if isinstance(item, ast.Slice)):
            if (source.number(function, item.step) or 1) < 0:
                raise function.refusal(node, "has a negative step, which DaCe misreads. Use np.flip, or a dace.map.")
            if source.number(function, item.upper) == 0:
                raise function.refusal(node, "stops at 0, which DaCe takes for the end. It is empty, so leave it out.")
