"""What the names in a part of a program stand for, in the terms of the SDFG whose statements are being read."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import dace
import sympy
from dace import data, subsets, symbolic
from dace.sdfg import nodes

from libnodes import expression
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Shape, Size
from transforms.dace_faults import views
from transforms.lifting.statement import Spans, UnliftableError
from transforms.lifting.tasklets import TYPES, Value
from transforms.multidevice.shards import can_evaluate

_SIZE_TYPES = (dace.int32, dace.int64)


def dtype_of(desc: data.Data) -> str:
    is_plain = type(desc) in (data.Array, data.Scalar, data.ArrayView) and type(desc.dtype) is dace.typeclass
    if not is_plain or dtypes.from_dace(desc.dtype) not in TYPES or any(desc.offset):
        raise UnliftableError
    return dtypes.from_dace(desc.dtype)


@dataclass(frozen=True)
class Scope:
    sdfg: dace.SDFG
    #: The symbols that are never negative, and those that control flow gives the value of an element.
    extents: frozenset[str]
    assigned: frozenset[str]
    spans: Spans = field(default_factory=dict)
    #: A size or a formula for each symbol that does not stand for itself, and likewise another name for arrays.
    values: Mapping[str, Size | Expr] = field(default_factory=dict)
    arrays: Mapping[str, str] = field(default_factory=dict)

    def symbol(self, name: str) -> Size | Expr:
        if name in self.values:
            return self.values[name]
        if name in self.sdfg.arrays or name in self.sdfg.constants:
            raise UnliftableError
        dtype = self.sdfg.symbols.get(name, dace.int64 if name in self.spans else None)
        if dtype in _SIZE_TYPES:
            return sizes.symbol(name) if name in self.extents else dace.symbol(name, dace.int64)
        if type(dtype) is not dace.typeclass or dtypes.from_dace(dtype) not in TYPES:
            raise UnliftableError
        return expression.variable(name, dtypes.from_dace(dtype))

    def value(self, name: str) -> Value:
        """That of a symbol in a tasklet."""
        if isinstance(found := self.symbol(name), Expr):
            return Value.of(found)
        dtype = dtypes.from_dace(self.sdfg.symbols.get(name, dace.int64))
        return Value(expression.cast(expression.index(found), dtype if name in self.assigned else "int64"), dtype)

    def size(self, size: Size) -> Size:
        if (found := self.index(size)).op != "index":
            raise UnliftableError
        return found.value

    def index(self, size: Size) -> Expr:
        """``size`` as a formula, since some of its symbols may be elements of arrays."""
        if sizes.is_static(size):
            return expression.index(size)
        size = sizes.plain(size)
        # SymPy would expand a power with an open exponent into fractions.
        if not can_evaluate(size) or not all(power.exp.is_Integer and power.exp > 0 for power in size.atoms(sympy.Pow)):
            raise UnliftableError
        found = {name: self.symbol(name) for name in sizes.names(size)}
        if not any(isinstance(value, Expr) for value in found.values()):
            return expression.index(_with_one_division(sizes.substitute(size, found)))
        if size.is_Symbol and found[size.name].dtype in dtypes.INTEGERS:
            return expression.cast(found[size.name], "int64")
        if not (size.is_Add or size.is_Mul):
            raise UnliftableError
        first, *others = map(self.index, size.args)
        for other in others:
            first = first + other if size.is_Add else first * other
        return first

    def shape(self, desc: data.Data) -> Shape:
        return tuple(map(self.size, desc.shape))

    def span(self, first: Size, last: Size, step: Size) -> tuple[Size, Size, Size]:
        """The first index, the step and the number of indices."""
        first, last, step = map(self.size, (first, last, step))
        if not sizes.is_static(step) or step == 0:
            raise UnliftableError
        return first, step, sizes.plain(_divided((last - first + step) * (step // abs(step)), abs(step)))

    def with_variable(self, name: str, variable: Size, first: Size, step: int, count: Size) -> "Scope":
        """Inside a map or a loop, in which ``variable`` counts the iterations."""
        values = {**self.values, name: first + step * variable}
        return replace(self, values=values, spans={**self.spans, variable.name: (0, count - 1)})

    def element(self, name: str, indices: Sequence[Expr]) -> Expr:
        desc = self.sdfg.arrays.get(name)
        if desc is None or isinstance(desc, data.View) or len(indices) != len(desc.shape):
            raise UnliftableError
        return expression.load(self.arrays.get(name, name), indices, dtype_of(desc))

    def operand(self, state: dace.SDFGState, edge: Any, writes: bool) -> "Operand":
        """What ``edge`` reads or writes."""
        path = state.memlet_path(edge)
        end = path[-1].dst if writes else path[0].src
        access = end if isinstance(end, nodes.AccessNode) else None
        if (name := access.data if access else edge.data.data) not in self.sdfg.arrays:
            raise UnliftableError
        subset = views.subset_on(edge, name, writes)
        if subset is None:
            subset = subsets.Range.from_array(self.sdfg.arrays[name])
        if len(subset) != len(self.sdfg.arrays[name].shape) or (access and access.setzero):
            raise UnliftableError
        return Operand(self, state, access, name, subset)


def _with_one_division(size: Size) -> Size:
    """DaCe spells a rounded division in several ways."""
    if sizes.is_static(size):
        return size
    size = sizes.with_integer_divisions(size)
    size = size.replace(symbolic.int_ceil, lambda a, b: _divided(a + b - 1, b) if b.is_positive else -_divided(-a, b))
    return sizes.plain(size.replace(symbolic.int_floor, _divided))


def _divided(a: Size, b: Size) -> Size:
    """``a // b`` with all multiples of a known ``b`` outside, so that equal quotients look the same."""
    if not sizes.is_static(b) or b <= 0:
        return symbolic.int_floor(a, b)
    terms = [term.as_coeff_Mul() for term in sympy.Add.make_args(sympy.expand(a))]
    whole = sum(count // b * factor for count, factor in terms if count.is_Integer and (count % b == 0 or factor == 1))
    return sympy.sympify(whole + sizes.floor_div(sizes.plain(sympy.expand(a - whole * b)), int(b)))


@dataclass(frozen=True)
class Operand:
    """A part of an array or of a view."""

    scope: Scope
    state: dace.SDFGState
    access: nodes.AccessNode | None
    name: str
    subset: subsets.Range

    @functools.cached_property
    def shape(self) -> Shape:
        return tuple(1 if a == b else self.scope.span(a, b, step)[2] for a, b, step in self.subset.ndrange())

    @property
    def squeezed(self) -> Shape:
        return tuple(extent for extent in self.shape if extent != 1)

    def at_squeezed(self, indices: Sequence[Size | Expr]) -> Expr:
        """The element at ``indices``, which leave out the dimensions of length 1."""
        if len(indices) != len(self.squeezed):
            raise UnliftableError
        given = iter(indices)
        return self.at([0 if extent == 1 else next(given) for extent in self.shape])

    def at(self, indices: Sequence[Size | Expr]) -> Expr:
        """The element at ``indices`` of this part, as a load from the array that holds it."""
        stand_ins = {f"_at{dim}": index for dim, index in enumerate(indices)}
        spans = zip(self.subset.ndrange(), map(sizes.symbol, stand_ins), strict=True)
        place = [sizes.plain(first) + sizes.plain(step) * index for (first, _, step), index in spans]
        access, desc = self.access, self.scope.sdfg.arrays[self.name]
        while access and (found := views.viewed(self.state, access)):
            access, subset = found
            view, desc = desc, access.desc(self.scope.sdfg)
            if dtype_of(view) != dtype_of(desc):
                raise UnliftableError
            place = views.through(view, desc, subset, place) or _by_address(view, desc, subset, place)
        plain = {name: i.value if isinstance(i, Expr) and i.op == "index" else i for name, i in stand_ins.items()}
        scope = replace(self.scope, values={**self.scope.values, **plain})
        return scope.element(access.data if access else self.name, list(map(scope.index, place)))


def _by_address(view: data.Data, array: data.Data, subset: subsets.Range, place: Sequence[Size]) -> list[Size]:
    """The element of ``array`` at ``place`` of a view that transposes or reshapes its part ``subset``."""
    found = [sizes.plain(first) for first, _, _ in subset.ndrange()]
    free = {dim: extent for dim, extent in enumerate(subset.size()) if extent != 1}
    rest: Size = 0
    for index, extent, stride in zip(place, view.shape, view.strides, strict=True):
        twins = (dim for dim in free if sizes.same(free[dim], extent) and sizes.same(array.strides[dim], stride))
        if extent != 1 and (dim := next(twins, None)) is not None:
            found[dim] += index
            del free[dim]
        elif extent != 1:
            rest += index * stride
    order = [dim for dim in sizes.memory_order(array.strides) if dim in free]
    is_dense = all(step == 1 for _, _, step in subset.ndrange()) and all(
        sizes.same(array.strides[outer], array.strides[inner] * free[inner])
        for outer, inner in itertools.pairwise(order)
    )
    if not is_dense or (rest != 0 and not order):
        raise UnliftableError
    for dim in order:
        digit = sizes.floor_div(rest, sizes.plain(array.strides[dim]))
        found[dim] += digit
        rest -= digit * array.strides[dim]
    return found
