"""Checks the arguments of a call to an SDFG, and works out its symbols from them. DaCe itself checks neither."""

import functools
import itertools
import numbers
from collections.abc import Collection, Mapping, Set
from typing import Any

import dace
import numpy as np
import sympy
from dace import data

from libnodes.collectives import RANKS
from libnodes.errors import InputError
from libnodes.formulas import dtypes, sizes
from shoal._gpus import selected
from shoal._runtime.arrays import OnRanks, gpu_of, shared
from shoal._runtime.call import Call, Layout
from transforms.dace_faults.stray_symbols import stray_symbols

_NUMBERS = {"b": (bool, np.bool_), "i": numbers.Integral, "u": numbers.Integral, "c": numbers.Complex}


class Parameters:
    """What ``sdfg`` takes and returns, before it is lowered."""

    def __init__(self, sdfg: dace.SDFG, ranks: int) -> None:
        self._ranks = ranks
        arguments = {name: desc for name, desc in sdfg.arrays.items() if not desc.transient}
        self.written = {n.data for s in sdfg.states() for n in s.data_nodes() if _is_written(s, n)} & arguments.keys()
        for name, desc in arguments.items():
            _check_supported(name, desc, name in self.written)
        self.returned = sorted((name for name in arguments if name.startswith("__return")), key=lambda n: (len(n), n))
        self.arrays = {n: d for n, d in arguments.items() if isinstance(d, data.Array) and n not in self.returned}
        self._results = {name: arguments[name] for name in self.returned}
        self.scalars = {n: d.dtype.as_numpy_dtype() for n, d in arguments.items() if isinstance(d, data.Scalar)}
        self.symbols: dict[str, np.dtype] = {}
        in_arrays = (sizes.names(*desc.shape, *desc.strides) for desc in arguments.values())
        for name in sorted(sdfg.free_symbols.union(*in_arrays) - arguments.keys() - sdfg.constants.keys()):
            if isinstance(dtype := sdfg.symbols.get(name, dace.int64), dace.callback):
                raise InputError(f"The program calls the Python function {name}. Make that a @dace.program too.")
            is_integer = dtype.as_numpy_dtype().kind in "iu"
            (self.symbols if is_integer else self.scalars)[name] = dtype.as_numpy_dtype()
        self._constants = {name: int(v) for name, v in sdfg.constants.items() if isinstance(v, numbers.Integral)}
        self._needed = sdfg.used_symbols(all_symbols=False) - stray_symbols(sdfg)
        self._needed |= sizes.names(*(n for d in self._results.values() for n in d.shape))
        self._dtypes = {name: desc.dtype.as_numpy_dtype() for name, desc in self.arrays.items()}
        self._required = {*self.arrays, *self.scalars}
        self.positional = [name for name in sdfg.arg_names if name in self._required or name in self.symbols]
        self._known = {*self._required, *self.symbols}
        self._pairs = [pair for pair in itertools.combinations(self.arrays, 2) if self.written.intersection(pair)]

    def check(self, given: Mapping[str, Any]) -> tuple[tuple, dict[str, Any], dict[str, np.generic]]:
        """Gives a key for :meth:`call`, the arrays and the scalars."""
        if not self._required <= given.keys() <= self._known:
            if unknown := sorted(given.keys() - self._known):
                raise InputError(f"The program has no argument {unknown[0]!r}. It takes {sorted(self._known)}.")
            raise InputError(f"The argument {min(self._required - given.keys())!r} is missing.")
        arrays = {name: self._array(name, given[name]) for name in self.arrays}
        for a, b in self._pairs:
            if _overlap(arrays[a], arrays[b]):
                raise InputError(f"The arguments {a!r} and {b!r} share memory, and one is written. Pass a copy.")
        values = {name: _number(name, given[name], dtype) for name, dtype in self.scalars.items()}
        stated = [(name, self._symbol(name, given[name])) for name in self.symbols if name in given]
        key = (
            tuple([(x.shape, None if isinstance(x, OnRanks) else x.strides) for x in arrays.values()]),
            tuple(stated),
        )
        return key, arrays, values

    def _symbol(self, name: str, value: Any) -> int:
        """Its range is checked later, once for each set of sizes."""
        return value if type(value) is int else int(_number(name, value, self.symbols[name]))

    def _array(self, name: str, value: Any) -> Any:
        array, dtype = value, self._dtypes[name]
        if type(value) is not np.ndarray and not isinstance(value, OnRanks):
            if not any(hasattr(value, way) for way in ("__dlpack__", "__cuda_array_interface__")):
                raise InputError(f"The argument {name!r} must be an array of {dtype}, not a {type(value).__name__}.")
            array = shared(name, value, name in self.written)
        if array.dtype is not dtype and array.dtype != dtype:
            raise InputError(f"The argument {name!r} must be of type {dtype}, but is {array.dtype}. Convert it first.")
        if name in self.written and isinstance(array, np.ndarray) and not array.flags.writeable:
            raise InputError(f"The program writes to {name!r}, which is read-only. Pass a copy.")
        return array if array.shape else array[None]

    def call(self, key: tuple) -> Call:
        """Raises InputError if the shapes in ``key`` do not agree with the program or with each other."""
        forms = dict(zip(self.arrays, key[0], strict=True))
        solved = self._solve(forms, dict(key[1]), self._needed)
        symbols = {name: solved.get(name, 0) for name in (RANKS.name, *self.symbols)}
        known = symbols | self._constants
        layouts = {name: self._layout(name, forms.get(name), known) for name in (*self.arrays, *self._results)}
        return Call(symbols, layouts, {name: dtype.name for name, dtype in self.scalars.items()})

    def alone(
        self, name: str, shape: tuple[int, ...] | None, given: Mapping[str, Any]
    ) -> tuple[Layout, dict[str, int]]:
        """The layout of one array, and the symbols that its ``shape`` and the ``given`` ones show."""
        if name not in self.arrays:
            raise InputError(f"The program has no array {name!r}. It takes {sorted(self.arrays)}.")
        if unknown := sorted(given.keys() - self.symbols.keys()):
            raise InputError(f"The program has no symbol {unknown[0]!r}. It has {sorted(self.symbols)}.")
        forms, desc = {} if shape is None else {name: (shape, None)}, self.arrays[name]
        stated = {symbol: self._symbol(symbol, value) for symbol, value in given.items()}
        symbols = self._solve(forms, stated, sizes.names(*desc.shape, *desc.strides))
        return self._layout(name, forms.get(name), symbols), symbols

    def _layout(self, name: str, form: tuple | None, known: Mapping[str, int]) -> Layout:
        desc = self.arrays[name] if name in self.arrays else self._results[name]
        dtype = desc.dtype.as_numpy_dtype()
        shape, strides = (tuple(_value(name, n, known) for n in part) for part in (desc.shape, desc.strides))
        if form and form[0] != shape:
            used = ", ".join(f"{s} = {known[s]}" for s in sorted(sizes.names(*desc.shape)))
            raise InputError(
                f"The argument {name!r} must have the shape {list(desc.shape)}, but has {list(form[0])}"
                f"{f', and {used}' if used else ''}. Give arrays and symbols that agree."
            )
        layout = Layout(
            dtype,
            tuple(max(extent, 0) for extent in shape),
            tuple((stride if min(shape) > 0 else abs(stride)) * dtype.itemsize for stride in strides),
            is_read=name in self.arrays,
            is_written=name in self.written,
        )
        self._check_indices(name, desc, layout)
        return layout

    def _solve(self, forms: Mapping[str, tuple], stated: dict[str, int], needed: Set[str]) -> dict[str, int]:
        if stated.setdefault(RANKS.name, self._ranks) != self._ranks:
            raise InputError(f"{RANKS} is the number of devices, {self._ranks}. Leave it out of the call.")
        extents, steps = list[tuple](), list[tuple]()
        for name, (shape, strides) in forms.items():
            desc = self.arrays[name]
            if len(shape) != len(desc.shape):
                raise InputError(f"The argument {name!r} must have the shape {list(desc.shape)}, not {list(shape)}.")
            extents += zip(desc.shape, shape, strict=True)
            steps += zip(desc.strides, (stride // desc.dtype.bytes for stride in strides or ()), strict=False)
        symbols = stated | self._constants
        for equations in (extents, steps):
            while found := _solve_one(equations, symbols):
                symbols |= found
        if missing := sorted(self.symbols.keys() & needed - symbols.keys()):
            raise InputError(f"No array shows the value of the symbol {missing[0]}. Pass it, as {missing[0]}=....")
        for name in self.symbols.keys() & symbols.keys():
            _number(name, symbols[name], self.symbols[name])
        return symbols

    def _check_indices(self, name: str, desc: data.Data, layout: Layout) -> None:
        if any(stride < 0 for stride in layout.strides):
            raise InputError(f"The argument {name!r} runs backwards in memory. Pass a copy.")
        for symbol in sorted(sizes.names(*desc.shape, *desc.strides) & self.symbols.keys()):
            if layout.size // layout.dtype.itemsize > np.iinfo(self.symbols[symbol]).max:
                raise InputError(
                    f"{name!r} has more elements than {symbol}, an {self.symbols[symbol]}, can index. "
                    f"Declare it as dace.symbol({symbol!r}, dace.int64)."
                )


def _is_written(state: dace.SDFGState, node: dace.nodes.AccessNode) -> bool:
    return any(not edge.data.is_empty() for edge in state.in_edges(node))


def _check_supported(name: str, desc: data.Data, is_written: bool) -> None:
    is_number = type(desc.dtype) is dace.typeclass and desc.dtype.type is not None
    if type(desc) not in (data.Array, data.Scalar) or not is_number:
        raise InputError(f"The argument {name!r} is a {desc}. Only arrays and scalars of numbers can be passed.")
    if isinstance(desc, data.Scalar) and is_written:
        raise InputError(f"The program writes to the scalar {name!r}, which is passed by value. Give it the shape [1].")


def _solve_one(equations: Collection[tuple[Any, int]], known: Mapping[str, int]) -> dict[str, int]:
    """The value of one more symbol, from an equation that is linear in it and has no other unknown."""
    for side, value in equations:
        if len(sizes.names(side) - known.keys()) == 1:
            side = sympy.sympify(sizes.substitute(sizes.plain(side), known))
            for symbol in side.free_symbols:
                slope = side.diff(symbol) if side.is_polynomial(symbol) else sympy.S.Zero
                if slope.is_number and slope != 0 and (root := (value - side.subs(symbol, 0)) / slope).is_Integer:
                    return {symbol.name: int(root)}
    return {}


def _value(array: str, size: Any, known: Mapping[str, int]) -> int:
    try:
        return int(sizes.substitute(sizes.plain(size), known))
    except TypeError:
        raise InputError(f"The size {size} of {array!r} depends on a scalar. Use a dace.symbol for it.") from None


@functools.cache
def _limits(dtype: np.dtype) -> tuple[int, int]:
    return int(dtypes.lowest(dtype.name)), int(dtypes.highest(dtype.name))


def _number(name: str, value: Any, dtype: np.dtype) -> np.generic:
    if type(value) is dtype.type:
        return value
    if not isinstance(value, _NUMBERS.get(dtype.kind, numbers.Real)):  # type: ignore[arg-type]
        raise InputError(f"The argument {name!r} must be a number of type {dtype}, not a {type(value).__name__}.")
    if dtype.kind in "iu" and not _limits(dtype)[0] <= value <= _limits(dtype)[1]:
        raise InputError(f"The argument {name!r} is {value}, which does not fit into {dtype}. Declare a wider type.")
    return dtype.type(value)


def _overlap(a: Any, b: Any) -> bool:
    if isinstance(a, OnRanks) or isinstance(b, OnRanks):
        return a is b
    if type(a) is np.ndarray and type(b) is np.ndarray:
        if a.base is None and b.base is None:
            return a is b and a.size > 0
        return np.may_share_memory(a, b) and np.shares_memory(a, b)
    if gpu_of(a) != gpu_of(b):
        return False
    import cupy

    with selected(gpu_of(a)):
        return bool(cupy.may_share_memory(a, b) and cupy.shares_memory(a, b))
