"""DaCe gives a slice such as ``a[1:-1]`` of one element a negative length, and allocates that many."""

import functools

import dace
import sympy
from dace import data

from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size


@functools.lru_cache(1 << 10)
def may_be_negative(extent: Size) -> bool:
    """Whether ``extent`` may be negative though no symbol is."""
    counted = sizes.substitute(sizes.plain(extent), {name: sizes.symbol(name) for name in sizes.names(extent)})
    return not sympy.sympify(counted).is_nonnegative


def allocate_nothing(sdfg: dace.SDFG) -> None:
    for _, _, desc in sdfg.arrays_recursive():
        is_gapless = type(desc) is data.Array and sizes.same(desc.total_size, sizes.product(desc.shape))
        if is_gapless and desc.transient and any(map(may_be_negative, desc.shape)):
            desc.total_size = sizes.product(sizes.maximum(n, 0) if may_be_negative(n) else n for n in desc.shape)
