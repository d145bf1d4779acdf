"""Writes a formula as loops that a CPU's compiler can vectorize."""

import functools
from collections.abc import Callable, Mapping, Sequence

import dace
import sympy
from dace import symbolic

from libnodes import expression
from libnodes.codegen.emit import Emitter, Pinned, accumulator
from libnodes.codegen.lanes import stride_along
from libnodes.codegen.nests import certain_loads
from libnodes.codegen.pieces import Cut, first_cut
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import Operands

#: The sums that run side by side along a row. They hide the latency of an addition.
_SUMS = 16
#: The most results that :meth:`VectorEmitter.reduced_first` takes at once. Their totals stay in the first-level cache.
COLUMNS = 1024
#: The terms that each of those totals gains between its load and its store.
_TERMS = 4
_ROWS_AT_ONCE = 4
#: The side of the squares in which an operand is transposed.
TILE = 64
#: A periodic index of a shorter period is worked out for each element.
_SHORTEST_RUN = 8
#: The values that are looked up in a table at a time.
_LOOKUPS = 256
#: Each cut of a loop repeats the rest of its formula in the code.
_MOST_CUTS = 48
_INDEPENDENT = "#pragma GCC ivdep"
_BEGIN = sizes.symbol("_begin")

#: An axis, and the C++ for its first index and for the one after its last.
Span = tuple[Size, str, str]


class VectorEmitter(Emitter):
    """``extents`` has those of the result's axes."""

    def __init__(self, operands: Operands, pinned: Pinned, extents: Mapping[Size, Size]) -> None:
        super().__init__(operands, pinned)
        self._extents = {str(axis): extent for axis, extent in extents.items()}
        self._symbols = functools.cache(expression.symbols)
        self._cuts = 0

    def emit(self, node: Expr) -> str:
        """An index that divides gets a name, since no compiler moves a division that might trap out of a loop."""
        if node.op != "index" or sizes.is_static(node.value) or node.value.is_polynomial():
            return super().emit(node)
        if node not in self._known:
            self._known[node] = self.new_name()
            self.lines.append(f"const int64_t {self._known[node]} = {super().emit(node)};")
        return self._known[node]

    def row(self, target: Expr, formula: Expr, axis: Size, first: str, stop: str) -> None:
        """Stores the results from ``first`` to before ``stop`` along ``axis``."""
        self.lines.append(f"if (const int64_t _first = {first}, _stop = {stop}; _first < _stop) {{")
        self._known = self._known.new_child()
        branches = [p for p in reversed(expression.walk(formula)) if p.op == "select" and not self._is_harmless(p)]
        if formula in self._known:
            self._loop(axis, "_first", "_stop", lambda: self.store(target, formula))
        elif self._cuts < _MOST_CUTS and (cut := first_cut(formula, branches, axis)):
            self._cuts += 1
            self._in_pieces(target, cut, axis)
        else:
            self._whole_row(target, formula, axis)
        self._known = self._known.parents
        self.lines.append("}")

    def rows(self, target: Expr, formula: Expr, along: Span, across: Span) -> None:
        self._loop(*across, lambda: self.row(target, formula, *along), "")

    def fill(self, place: str, part: Expr, span: Span) -> None:
        """Writes ``part`` to ``place``, which is C++, all along ``span``."""
        self._loop(*span, functools.partial(self._in_block, part, f"{place} = {{}};"))

    def square(self, target: Expr, formula: Expr, along: Span, across: Span, crossing: Sequence[Expr]) -> None:
        """Stores a square of results. The parts ``crossing``, gapless ``across`` its rows, are computed first."""
        (axis, first, stop), (other, top, bottom) = along, across
        self.lines.append(f"const int64_t _left = {first}, _right = {stop}, _top = {top}, _bottom = {bottom};")
        copies = {}
        for part in crossing:
            self.lines.append(f"{dtypes.to_cpp(part.dtype)} {(name := self.new_name())}[{TILE}][{TILE}];")
            copies[part] = f"{name}[{axis} - _left][{other} - _top]"
            fill = functools.partial(self.fill, copies[part], part, (other, "_top", "_bottom"))
            self._loop(axis, "_left", "_right", fill, "")
        self._known.update(copies)
        self.rows(target, formula, (axis, "_left", "_right"), (other, "_top", "_bottom"))

    def _in_pieces(self, target: Expr, cut: Cut, axis: Size) -> None:
        first, middle, stop = self.new_name(), self.new_name(), self.new_name()
        if cut.place is None:
            place = f"{self.emit(cut.condition)} ? _stop : _first"
        else:
            place = f"shoal::op::clip<int64_t>({sizes.to_cpp(cut.place)}, _first, _stop)"
        self.lines.append(f"const int64_t {first} = _first, {middle} = {place}, {stop} = _stop;")
        self.lines.append("SHOAL_CONDITIONAL_LOAD;")  # once short pieces are unrolled, the loop around has such loads
        self.row(target, cut.holds if cut.starts_true else cut.fails, axis, first, middle)
        self.row(target, cut.fails if cut.starts_true else cut.holds, axis, middle, stop)

    def _whole_row(self, target: Expr, formula: Expr, axis: Size) -> None:
        self._hoist(formula, str(axis))
        plain, wraps = _without_wraps(formula, axis)
        if not wraps and (lookups := {x: at for x, at in lookups_in(formula).items() if x not in self._known}):
            self._with_lookups(target, formula, axis, lookups)
            return
        if not wraps:
            self._loop(axis, "_first", "_stop", lambda: self.store(target, formula))
            return
        self.lines += ["for (int64_t _begin = _first, _end; _begin < _stop; _begin = _end) {", "_end = _stop;"]
        values = []
        for wrap, name in wraps.items():  # within a run, no quotient changes
            start, length = map(sizes.to_cpp, (sizes.substitute(wrap.args[0], {str(axis): _BEGIN}), wrap.args[1]))
            rest, whole = (f"shoal::op::floor_{op}<int64_t>({start}, {length})" for op in ("mod", "div"))
            self.lines.append(f"const int64_t {name}_shift = {rest} - _begin, {name}_quotient = {whole};")
            self.lines.append(f"_end = shoal::op::clip<int64_t>({length} - {name}_shift, _begin + 1, _end);")
            value = f"{axis} + {name}_shift" if isinstance(wrap, sympy.Mod) else f"{name}_quotient"
            values.append(f"const int64_t {name} = {value};")

        def store() -> None:
            self.lines += values
            self.store(target, plain)

        self._loop(axis, "_begin", "_end", store)
        self.lines.append("}")

    def _with_lookups(self, target: Expr, formula: Expr, axis: Size, lookups: Mapping[Expr, Expr]) -> None:
        """Each gets its own loop. A compiler that cannot gather would leave the arithmetic around it scalar."""
        self.lines.append(f"for (int64_t _begin = _first; _begin < _stop; _begin += {_LOOKUPS}) {{")
        self.lines.append(f"const int64_t _end = shoal::op::min<int64_t>(_begin + {_LOOKUPS}, _stop);")
        at = f"[{axis} - _begin]"
        for load, where in lookups.items():
            places, values, ctype = self.new_name(), self.new_name(), dtypes.to_cpp(load.dtype)
            self.lines += [f"int32_t {places}[{_LOOKUPS}];", f"{ctype} {values}[{_LOOKUPS}];"]
            self.fill(places + at, where, (axis, "_begin", "_end"))
            value = f"{values}{at} = {self._value(load, [f'int64_t({places}{at})'])};"
            self._loop(axis, "_begin", "_end", functools.partial(self.lines.append, value))
            self._known[load] = values + at
        self._loop(axis, "_begin", "_end", lambda: self.store(target, formula))
        self.lines.append("}")

    def reduced_first(self, target: Expr, formula: Expr, axis: Size, first: str, stop: str, by_columns: bool) -> None:
        """As :meth:`row`, but all reductions come before the rest. ``by_columns``, each step goes along all results."""
        self.lines.append(f"const int64_t _first = {first}, _stop = {stop};")
        totals = {}
        for reduction in (part for part in expression.walk(formula) if part.op == "reduce"):
            name, dtype = self.new_name(), accumulator(reduction)
            total, start = f"{name}[{axis} - _first]", expression.identity(reduction.value[0], dtype)
            self.lines.append(f"{dtypes.to_cpp(dtype)} {name}[{COLUMNS}];")
            fill = functools.partial(self._in_block, start if by_columns else reduction, f"{total} = {{}};")
            if not by_columns and is_matrix_times_vector(reduction, axis, self._operands):
                self._along_rows(reduction, axis, name)
            else:
                self._loop(axis, "_first", "_stop", fill, _INDEPENDENT * by_columns)
            if by_columns:
                self._down_columns(reduction, axis, total)
            totals[reduction] = f"{dtypes.to_cpp(reduction.dtype)}({total})"
        self._known.update(totals)
        self._loop(axis, "_first", "_stop", lambda: self.store(target, formula))

    def _along_rows(self, reduction: Expr, axis: Size, totals: str) -> None:
        """A few rows at a time share the loads of the vector, and keep more of the memory's requests in flight."""
        self.lines += ["{", f"int64_t {axis} = _first;"]
        for count in (_ROWS_AT_ONCE, 1):
            bodies = {
                self.new_name(): expression.rewrite(reduction.args[0], {str(axis): axis + n}) for n in range(count)
            }
            self.lines.append(f"for (; {axis} + {count} <= _stop; {axis} += {count}) {{")
            self._in_lanes(reduction, bodies, reduction.value[1][0], _SUMS // 2)
            self.lines += [*(f"{totals}[{axis} - _first + {n}] = {name};" for n, name in enumerate(bodies)), "}"]
        self.lines.append("}")

    def _down_columns(self, reduction: Expr, axis: Size, total: str) -> None:
        op, (*_, inner), (*_, length) = reduction.value
        function = f"{op}<{dtypes.to_cpp(accumulator(reduction))}>"
        self.lines += [*self.loop_heads(reduction)[:-1], "{", f"int64_t {inner} = 0;"]
        for count in (_TERMS, 1):
            terms = [expression.rewrite(reduction.args[0], {inner: sizes.symbol(inner) + n}) for n in range(count)]
            self.lines.append(f"for (; {inner} + {count} <= {sizes.to_cpp(length)}; {inner} += {count}) {{")
            self._known = self._known.new_child()
            for term in terms:
                self._hoist(term, str(axis))
            self._loop(axis, "_first", "_stop", functools.partial(self._fold, total, function, terms))
            self._known = self._known.parents
            self.lines.append("}")
        self.lines += ["}"] * len(reduction.value[1])

    def _fold(self, total: str, function: str, terms: list[Expr]) -> None:
        value = functools.reduce(lambda a, b: f"shoal::op::{function}({a}, {b})", map(self.emit, terms), total)
        self.lines.append(f"{total} = {value};")

    def _loop(self, axis: Size, first: str, stop: str, body: Callable[[], None], pragma: str = _INDEPENDENT) -> None:
        self.lines += [pragma, f"for (int64_t {axis} = {first}; {axis} < {stop}; ++{axis}) {{"]
        self._known = self._known.new_child()
        body()
        self._known = self._known.parents
        self.lines.append("}")

    def _hoist(self, formula: Expr, axis: str) -> None:
        """Emits what ``formula`` needs in any case, and does not change along ``axis``."""
        pending = [formula]
        for part in pending:
            if axis not in self._symbols(part):
                self.emit(part)
            elif part.op != "reduce":
                is_lazy = part.op in ("select", "check") and not self._is_harmless(part)
                pending += [arg for arg in part.args[: 1 if is_lazy else None] if arg not in pending]

    def _is_harmless(self, root: Expr) -> bool:
        """Whether it is cheap, and stays inside its arrays at any point."""

        def is_inside(load: Expr) -> bool:
            pairs = zip(load.args, self._operands[load.value].shape, strict=True)
            return load in self._known or all(
                i.op == "index" and ((i.value, n) == (0, 1) or sizes.same(self._extents.get(str(i.value), -1), n))
                for i, n in pairs
            )

        unconditional = certain_loads(root)
        parts = (part for branch in root.args[1:] for part in expression.walk(branch))
        return root.op == "select" and all(
            part.op not in ("check", "reduce") and (part.op != "load" or part in unconditional or is_inside(part))
            for part in parts
        )

    def _branch(self, node: Expr, name: str) -> None:
        if self._is_harmless(node):
            condition, a, b = map(self.emit, node.args)
            self.lines.append(f"const {dtypes.to_cpp(node.dtype)} {name} = {condition} ? {a} : {b};")
        else:
            super()._branch(node, name)

    def _loops(self, node: Expr, name: str) -> None:
        (_, axes, extents), body, outer = node.value, node.args[0], self._extents
        self._extents = outer | dict(zip(axes, extents, strict=True))
        loads = expression.loads(node)
        gapless = {axis: sum(stride_along(x, sizes.symbol(axis), self._operands) == 1 for x in loads) for axis in axes}
        inner = max(reversed(axes), key=gapless.__getitem__)
        length, is_nested = self._extents[inner], any(part.op == "reduce" for part in expression.walk(body))
        if is_nested or (sizes.is_static(length) and length < _SUMS):
            super()._loops(node, name)
        else:
            self._in_lanes(node, {name: body}, inner, _SUMS)
        self._extents = outer

    def _in_lanes(self, node: Expr, bodies: Mapping[str, Expr], inner: str, lanes: int) -> None:
        """Gives each name the fold of its body over the axes of ``node``, in ``lanes`` sums along ``inner``."""
        (op, axes, extents), dtype, at = node.value, accumulator(node), self.new_name()
        ctype, start = dtypes.to_cpp(dtype), self.emit(expression.identity(op, dtype))
        stop = sizes.to_cpp(extents[axes.index(inner)])

        def each(*texts: str) -> None:
            self.lines += [text.replace("@", name) for name in bodies for text in texts]

        def add_to(place: str) -> None:
            self._known = self._known.new_child()
            for name, body in bodies.items():
                self.lines.append(f"{name}{place} = shoal::op::{op}<{ctype}>({name}{place}, {self.emit(body)});")
            self._known = self._known.parents

        each(f"{ctype} @_total = {start};")
        self.lines += [head for head, axis in zip(self.loop_heads(node), axes, strict=True) if axis != inner]
        self.lines += [f"int64_t {at} = 0;", f"if ({stop} >= {lanes}) {{"]
        each(f"{ctype} @_sums[{lanes}];", f"for (auto& _sum : @_sums) _sum = {start};")
        self.lines += [f"for (; {at} + {lanes} <= {stop}; {at} += {lanes}) {{", "#pragma omp simd"]
        self.lines += [f"for (int _lane = 0; _lane < {lanes}; ++_lane) {{", f"const int64_t {inner} = {at} + _lane;"]
        add_to("_sums[_lane]")
        self.lines += ["}", "}"]
        fold = f"[]({ctype} a, {ctype} b) {{ return shoal::op::{op}(a, b); }}"
        each(f"@_total = shoal::op::{op}(@_total, shoal::fold_halves(@_sums, {fold}));")
        self.lines += ["}", f"for (int64_t {inner} = {at}; {inner} < {stop}; ++{inner}) {{"]
        add_to("_total")
        self.lines += ["}"] * len(axes)
        each(f"const {dtypes.to_cpp(node.dtype)} @ = @_total;")


def lookups_in(formula: Expr) -> dict[Expr, Expr]:
    """Its loads from a vector at a place that it works out in 32 bits, with that place. Inner ones come first."""
    places = {x: x.args[0].args[0] for x in expression.loads(formula) if len(x.args) == 1 and x.args[0].op == "cast"}
    found = {x: at for x, at in places.items() if at.op == "cast" and at.dtype == "int32"}
    return {x: at for x, at in found.items() if x in certain_loads(formula)}


def is_matrix_times_vector(reduction: Expr, axis: Size, operands: Operands) -> bool:
    """Whether the results along ``axis`` each sum a long row of a matrix, weighted by the same vector."""
    (op, axes, extents), body = reduction.value, reduction.args[0]
    if op != "add" or len(axes) > 1 or str(axis) in sizes.names(*extents) or body.op not in ("mul", "rounded_mul"):
        return False
    is_long = not sizes.is_static(*extents) or extents[0] >= 4 * _SUMS
    are_rows = all(x.op == "load" and stride_along(x, sizes.symbol(axes[0]), operands) == 1 for x in body.args)
    return is_long and are_rows and sum(str(axis) in expression.symbols(x) for x in body.args) == 1


def _without_wraps(formula: Expr, axis: Size) -> tuple[Expr, dict[Size, Size]]:
    """``formula`` with a symbol for each ``(axis + c) % n`` and ``(axis + c) // n``, and those symbols."""
    wraps, plain = dict[Size, Size](), dict[Expr, Expr]()
    for part in (part for part in expression.walk(formula) if part.op == "index" and not sizes.is_static(part.value)):
        for wrap in sorted(part.value.atoms(sympy.Mod, symbolic.int_floor), key=str):
            shift, length = sizes.substitute(wrap.args[0], {str(axis): axis}) - axis, wrap.args[1]
            if str(axis) not in sizes.names(shift, length) and not (sizes.is_static(length) and length < _SHORTEST_RUN):
                name = wraps.setdefault(wrap, dace.symbol(f"_wrap{len(wraps)}", dace.int64))
                plain[part] = expression.index(plain.get(part, part).value.xreplace({wrap: name}))
    return expression.replaced(formula, plain), wraps
