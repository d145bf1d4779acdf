"""Of ``np.fft``, DaCe's parser knows two functions. It drops their axis, and their time is quadratic in the length."""

import ast
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import dace
import sympy
from dace.frontend.common.op_repository import Replacements
from dace.libraries.fft import nodes as dace_nodes

from libnodes import Compute, dataflow, expression
from libnodes.errors import InputError
from libnodes.expression import Expr, call, cast, index, select
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operand, output_axes
from libnodes.nodes.fft import FFT
from transforms.dace_faults.source import Source

_NORMS = ("backward", "ortho", "forward")


class _Call:
    """Adds the nodes of one call to a state. Arrays go by their names."""

    def __init__(self, state: dace.SDFGState, name: str) -> None:
        self._graph, self._name = dataflow.Appender(state), name

    def refusal(self, reason: str) -> InputError:
        return InputError(f"Cannot call np.fft.{self._name}: {reason}.")

    def array(self, name: Any) -> Operand:
        if not isinstance(name, str) or not isinstance(self._graph.sdfg.arrays.get(name), dace.data.Array):
            raise self.refusal(f"it takes an array, not {name}")
        return dataflow.operand(self._graph.sdfg, name)

    def length(self, given: Any) -> Size:
        if not isinstance(given, int | sympy.Basic) or (sizes.is_static(sizes.plain(given)) and given < 1):
            raise self.refusal(f"{given} is no length. Use a positive number, a dace.symbol or an expression of those")
        for symbol in getattr(given, "free_symbols", ()):
            if symbol.name not in self._graph.sdfg.symbols:
                self._graph.sdfg.add_symbol(symbol.name, symbol.dtype)
        return sizes.plain(given)

    def axes(self, x: Operand, given: Any) -> list[int]:
        rank = len(x.shape)
        listed = range(rank) if given is None else given if isinstance(given, list | tuple) else [given]
        if not all(isinstance(axis, int | sympy.Integer) and -rank <= axis < rank for axis in listed):
            raise self.refusal(f"its array has no axis {given}. Use numbers from 0 to {rank - 1}")
        return [int(axis) % rank for axis in listed]

    def add(self, node: Any, x: Operand | None, shape: Sequence[Size], dtype: str) -> Operand:
        # The parser matches lengths by their spelling, and `N // 2` has another in an annotation than in a statement.
        extents = (sizes.plain(n) for desc in self._graph.sdfg.arrays.values() for n in desc.shape)
        spelled = {n: sizes.with_integer_divisions(n) for n in extents if not sizes.is_static(n)}
        shape = [next((other for other in spelled if sizes.same(spelled[other], n)), n) for n in shape]
        result = self._graph.array(self._name, shape, dtype)
        self._graph.write(node, {"_x": x.connector} if x else {}, result.connector)
        return result

    def compute(self, x: Operand | None, shape: Sequence[Size], dtype: str, element: Callable[..., Expr]) -> Operand:
        body = cast(element(*output_axes(len(shape))), dtypes.widened(dtype))
        body = expression.rewrite(body, on_load=lambda load: expression.load("_x", load.args, load.dtype))
        return self.add(Compute(body, self._name), x, shape, dtype)

    def fitted(self, x: Operand, axis: int, length: Size, dtype: str) -> Operand:
        """``x`` in that type, cut or padded with zeros along ``axis``."""
        if (is_same := sizes.same(length, x.shape[axis])) and x.dtype == dtype:
            return x
        shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
        return self.compute(
            x, shape, dtype, lambda *at: x[at] if is_same else select(index(at[axis]) < x.shape[axis], x[at], 0)
        )

    def transform(self, a: Any, lengths: Any, axes: Any, norm: Any, *, inverse: bool, real: bool) -> Operand:
        x, norm = self.array(a), str(norm or "backward")
        axes = self.axes(x, list(range(-len(lengths), 0)) if axes is None and lengths else axes)
        if norm not in _NORMS:
            raise self.refusal(f"its norm is {norm}. Use one of: {', '.join(_NORMS)}")
        if lengths and len(lengths) != len(axes):
            raise self.refusal("it needs as many lengths as axes")
        if real and not inverse and x.dtype in dtypes.COMPLEX:
            raise self.refusal("its array is complex. Take its real part first")
        is_narrow = x.dtype in (*dtypes.HALVES, "float32", "complex64")
        part, whole = ("float32", "complex64") if is_narrow else ("float64", "complex128")
        steps, points = list(enumerate(zip(axes, lengths or [None] * len(axes), strict=True))), 1
        for number, (axis, given) in steps if inverse else steps[::-1]:
            is_real, own = real and number == len(axes) - 1, x.shape[axis]
            n = self.length(given if given is not None else 2 * own - 2 if is_real and inverse else own)
            sides = [(n, part), (sizes.floor_div(n, 2) + 1, whole)] if is_real else [(n, whole)] * 2
            before, (length, dtype) = sides[::-1] if inverse else sides
            x = self.fitted(x, axis, *before)
            x = self.add(FFT(axis, inverse, self._name), x, (*x.shape[:axis], length, *x.shape[axis + 1 :]), dtype)
            points *= n
        if norm == ("forward" if inverse else "backward"):
            return x
        count = cast(index(points), "float64")
        scale = cast(1 / (call("sqrt", count) if norm == "ortho" else count), x.dtype)
        return self.compute(x, x.shape, x.dtype, lambda *at: x[at] * scale)

    def along_one(self, a: Any, n: Any = None, axis: Any = -1, norm: Any = None, **kind: bool) -> Operand:
        return self.transform(a, [n], [axis], norm, **kind)

    def along_two(self, a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None, **kind: bool) -> Operand:
        return self.transform(a, s, axes, norm, **kind)

    def along_all(self, a: Any, s: Any = None, axes: Any = None, norm: Any = None, **kind: bool) -> Operand:
        return self.transform(a, s, axes, norm, **kind)

    def frequencies(self, n: Any, d: Any = 1.0, *, real: bool) -> Operand:
        n, source = self.length(n), dataflow.operand(self._graph.sdfg, d) if isinstance(d, str) else None
        spacing = cast(source[(0,)], "float64") if source else _value(d)

        def element(k: Size) -> Expr:
            turns = index(k) if real else select(index(2 * k) < n, index(k), index(k - n))
            return cast(turns, "float64") * (1 / (spacing * n))

        return self.compute(source, [sizes.floor_div(n, 2) + 1 if real else n], "float64", element)

    def shifted(self, x: Any, axes: Any = None, *, sign: int) -> Operand:
        x = self.array(x)
        shifts = [-sign * self.axes(x, axes).count(dim) * sizes.floor_div(n, 2) for dim, n in enumerate(x.shape)]

        def element(*at: Size) -> Expr:
            return x[
                tuple(sizes.wrapped(i + s, n) if s != 0 else i for i, s, n in zip(at, shifts, x.shape, strict=True))
            ]

        return self.compute(x, x.shape, x.dtype, element)


def _value(number: Any) -> Expr:
    """A number, or a formula of symbols, in float64."""
    number = sympy.sympify(number)
    if number.is_number:
        return expression.literal(float(number), "float64")
    if number.is_Symbol and getattr(number, "dtype", None) in (dace.float32, dace.float64):
        return cast(expression.variable(number.name, dtypes.from_dace(number.dtype)), "float64")
    op = {sympy.Add: "add", sympy.Mul: "mul", sympy.Pow: "pow"}.get(number.func)
    if op is None:
        return cast(index(number), "float64")
    return functools.reduce(functools.partial(call, op), map(_value, number.args))


_FUNCTIONS: dict[str, Callable[..., Operand]] = {
    "fftfreq": functools.partial(_Call.frequencies, real=False),
    "rfftfreq": functools.partial(_Call.frequencies, real=True),
    "fftshift": functools.partial(_Call.shifted, sign=1),
    "ifftshift": functools.partial(_Call.shifted, sign=-1),
} | {
    f"{prefix}fft{suffix}": functools.partial(method, inverse="i" in prefix, real="r" in prefix)
    for prefix in ("", "i", "r", "ir")
    for suffix, method in (("", _Call.along_one), ("2", _Call.along_two), ("n", _Call.along_all))
}


@contextlib.contextmanager
def known_to_the_parser() -> Iterator[None]:
    def replace(name: str, visitor: Any, sdfg: dace.SDFG, state: dace.SDFGState, *args: Any, **kwargs: Any) -> str:
        return _FUNCTIONS[name](_Call(state, name), *args, **kwargs).connector

    # Functions that are registered meanwhile must stay, so the table itself is not put back.
    known, own = Replacements.get, {f"numpy.fft.{name}": functools.partial(replace, name) for name in _FUNCTIONS}
    with mock.patch.object(Replacements, "get", lambda name: own.get(name) or known(name)):
        yield


def refuse_lost(sdfg: dace.SDFG, source: Source) -> None:
    """DaCe declares the transform of a slice as a view, and its simplification may remove that with its node."""
    calls = [(function, node) for function, node in source.walk() if isinstance(node, ast.Call) and node.args]
    calls = [(function, node) for function, node in calls if ast.unparse(node.func).endswith((".fft", ".ifft"))]
    labels = [node.label for node, _ in sdfg.all_nodes_recursive() if isinstance(node, dace.nodes.CodeNode)]
    is_inlined = any("dft" in function.tree.name for function in source.functions)
    if not is_inlined and sum("fft" in label for label in labels) < len(calls):
        for function, node in calls:
            if isinstance(node.args[0], ast.Subscript | ast.Name):
                raise function.refusal(node, "may have been removed by DaCe's simplification. Pass the program itself.")


def take_over(sdfg: dace.SDFG) -> None:
    """Replaces the nodes that DaCe's own parser made, unless someone chose their expansion."""
    for node, state in list(sdfg.all_nodes_recursive()):
        if not isinstance(node, dace_nodes.FFT | dace_nodes.IFFT) or node.implementation:
            continue
        (source,), (target,) = state.in_edges_by_connector(node, "_inp"), state.out_edges_by_connector(node, "_out")
        lengths = [[dim for dim, n in enumerate(edge.data.subset.size()) if n != 1] for edge in (source, target)]
        if max(map(len, lengths)) > 1:
            raise InputError(
                "DaCe's parser has dropped the axis of np.fft.fft on an array of several dimensions. "
                "Pass the program itself, in place of its graph."
            )
        dtype = dtypes.from_dace(state.sdfg.arrays[target.data.data].dtype)
        if dtype not in dtypes.COMPLEX:
            raise InputError(f"DaCe gives np.fft.fft of {dtype} that same type. Convert it to floats first.")
        n, (i,) = sizes.plain(source.data.subset.num_elements()), output_axes(1)
        own = dtypes.from_dace(state.sdfg.arrays[source.data.data].dtype)
        given = expression.load("_x", [i if dim in lengths[0] else 0 for dim in range(len(source.data.subset))], own)
        at = sum(axis for dim, axis in enumerate(output_axes(len(target.data.subset))) if dim in lengths[1])
        first = Compute(cast(given, dtype), "fft")
        last = Compute(expression.load("_x", [at], dtype) * cast(_value(node.factor), dtype), "fft")
        before, after = (dataflow.add_array(state, "fft", [n], dtype) for _ in range(2))
        state.add_nodes_from([first, last])
        dataflow.connect(state, first, "_x", dataflow.End(source.src, source.src_conn, source.data))
        dataflow.connect(state, last, RESULT, dataflow.End(target.dst, target.dst_conn, target.data))
        for edge in (edge for edge in state.all_edges(node) if edge.data.is_empty()):
            state.add_nedge(*((edge.src, first) if edge.dst is node else (last, edge.dst)), dace.Memlet())
        state.remove_node(node)
        dataflow.connect(state, first, RESULT, before)
        dataflow.add_operator(state, FFT(0, isinstance(node, dace_nodes.IFFT), "fft"), {"_x": before}, after)
        dataflow.connect(state, last, "_x", after)
