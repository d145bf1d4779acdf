"""DaCe misprints the length of a slice such as ``a[1::3]``, and an expansion by the user has that in its maps."""

import dace
import sympy
from dace import subsets, symbolic

from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from transforms.dace_faults import statements
from transforms.multidevice.schedule import enclosing_scopes

_EXPANDED = r"identity|reduce_init|gemm|_GEMV_|dot|_BatchedMatMult_|(gem[mv]|batched_matmul)_init"


def correct(sdfg: dace.SDFG) -> None:
    for tasklet, state in statements.tasklets(sdfg, _EXPANDED):
        lengths = {
            str(first): extent
            for edge in state.all_edges(tasklet)
            if edge.data.data
            for (first, _, _), extent in zip(edge.data.subset, state.sdfg.arrays[edge.data.data].shape, strict=True)
            if sympy.sympify(extent).has(sympy.ceiling)
        }
        for entry in enclosing_scopes(state, tasklet) if lengths else ():
            spans = zip(entry.map.params, entry.map.range, strict=True)
            ranges = [tuple(_corrected(end, lengths.get(name, 0)) for end in span) for name, span in spans]
            entry.map.range = subsets.Range(ranges)


def _corrected(bound: Size, length: Size) -> Size:
    """``bound`` with each rounding in ``length`` in the place of what DaCe prints for it."""
    bound = sympy.sympify(sizes.plain(bound))
    for rounding in sympy.sympify(length).atoms(sympy.ceiling):
        printed = symbolic.pystr_to_symbolic(symbolic.symstr(rounding))
        right = sizes.with_integer_divisions(rounding)
        for part in printed.atoms(sympy.Function):
            found = [other for other in bound.atoms(sympy.Function) if str(other) == str(part)]
            bound = bound.xreplace(dict.fromkeys(found, right - (printed - part)))
    return bound
