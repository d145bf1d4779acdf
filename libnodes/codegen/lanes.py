"""Writes a formula for a thread of a GPU, which computes a few elements at once, its *lanes*."""

import functools

import sympy

from libnodes import expression
from libnodes.codegen.alignment import LEAD
from libnodes.codegen.emit import Emitter, accumulator
from libnodes.codegen.pieces import is_comparison
from libnodes.expression import Expr
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operands, axes_in

#: A thread reads this many terms of a reduction of open length with no branch between them, so that the reads overlap.
_TERMS_AT_ONCE = 4


def digits(extents: dict[Size, Size], flat: str, steps: dict[Size, int]) -> list[str]:
    """Defines each axis from the row-major position ``flat``."""
    return [
        f"const int64_t {axis} = {f'shoal::take({flat}, {sizes.to_cpp(n)})' if depth else flat} * {steps.get(axis, 1)};"
        for depth, (axis, n) in reversed(list(enumerate(extents.items())))
    ]


def stride_along(load: Expr, axis: Size, operands: Operands) -> Size | None:
    """How far ``load`` moves in memory with each step of ``axis``. None if that varies."""
    total: Size = 0
    for position, stride in zip(load.args, operands[load.value].strides, strict=True):
        if str(axis) in expression.symbols(position):
            named = sizes.substitute(position.value, {str(axis): axis}) if position.op == "index" else None
            if named is None or not named.is_polynomial(axis):
                return None
            total += sympy.diff(named, axis) * stride
    return None if axes_in(total) else sizes.plain(total)


class LaneEmitter(Emitter):
    """An expression that depends on ``axis`` has a value for each lane. Lanes past the end repeat the last one.

    ``team`` threads share each outermost reduction. It is a number, or C++ that gives one.
    """

    def __init__(self, operands: Operands, axis: Size | None, extent: Size, lanes: int, team: int | str = 1) -> None:
        super().__init__(operands, {name: {0: 0} for name, operand in operands.items() if operand.by_value})
        self._axis, self._lanes, self._team = axis, lanes, team
        self._member = f"(threadIdx.x & ({team} - 1))"
        self._is_in_lane = self._is_shared = False
        self._varies = functools.cache(lambda node: axis is not None and str(axis) in expression.symbols(node))
        self._each = f"SHOAL_EACH_LANE({lanes})"
        if axis is not None:
            is_whole = sizes.is_static(extent) and extent % lanes == 0
            valid = lanes if is_whole else f"shoal::op::min<int64_t>({lanes}, {sizes.to_cpp(extent)} - {axis})"
            self.lines += [f"const int _valid = {valid};", f"const int64_t {LEAD} = {axis};"]

    def load_early(self, formula: Expr, loops: dict[Size, Size]) -> None:
        """Reads what is in range whichever branch is taken, since a branch would read it lane by lane."""
        for load in expression.loads(formula):
            places = zip(load.args, self._operands[load.value].shape, strict=True)
            if self._varies(load) and all(
                i.op == "index" and ((i.value == 0 and n == 1) or (i.value in loops and sizes.same(loops[i.value], n)))
                for i, n in places
            ):
                self.emit(load)

    def store(self, target: Expr, formula: Expr, by_all: bool = False) -> None:
        """The first thread of the team stores, unless each has a result of its own."""
        ctype = dtypes.to_cpp(self._operands[RESULT].dtype)
        value, first = f"shoal::op::cast<{ctype}>({self.emit(formula)})", self._first(target)
        leader = f"if ({self._member} == 0) " * (self._team != 1 and not by_all)
        if self._axis is None:
            self.lines.append(f"{leader}{first} = {value};")
        elif (stride := stride_along(target, self._axis, self._operands)) != 1:
            place = f"(&{first})[int64_t(_lane) * {sizes.to_cpp(stride)}]"
            self.lines.append(f"{self._each} if (_lane < _valid) {leader}{place} = {value};")
        else:
            self.lines += [
                f"shoal::Lanes<{ctype}, {self._lanes}> _result;",
                f"{self._each} _result[_lane] = {value};",
                f"{leader}shoal::store_lanes(&{first}, _result, _valid);",
            ]

    def _first(self, load: Expr) -> str:
        """The element that ``load`` names in the first lane."""
        return self.element(load.value, [self._index(i) if i.op == "index" else self.emit(i) for i in load.args])

    def _gapless_type(self, node: Expr) -> str | None:
        """The stored type, if the lanes of ``node`` lie side by side, in an array that their position may choose."""
        if node.op == "load":
            return self._operands[node.value].dtype if stride_along(node, self._axis, self._operands) == 1 else None
        if node.op != "select" or not is_comparison(node.args[0]) or self._varies(node.args[0]):
            return None
        if any(i.op != "index" for side in node.args[1:] if side.op == "load" for i in side.args):
            return None
        first, second = map(self._gapless_type, node.args[1:])
        return first if first == second else None

    def _address(self, node: Expr) -> str:
        """Threads that choose different arrays then wait for memory together, and not one after the other."""
        if node.op == "load":
            return f"&{self._first(node)}"
        condition, *sides = node.args
        compared = ", ".join(map(self._index, condition.args))
        return f"(shoal::op::{condition.op}({compared}) ? {' : '.join(map(self._address, sides))})"

    def _index(self, node: Expr) -> str:
        """``node`` in the first lane."""
        return super().emit(node)

    def emit(self, node: Expr) -> str:
        if not self._varies(node):
            return super().emit(node)
        if node.op == "index":
            moved = sizes.to_cpp(sizes.substitute(node.value, {str(self._axis): sizes.symbol("_position")}))
            return f"int64_t({moved.replace('_position', f'({self._axis} + shoal::op::min(_lane, _valid - 1))')})"
        if self._is_in_lane or node in self._known:
            return super().emit(node)
        name, ctype = self.new_name(), dtypes.to_cpp(node.dtype)
        if self._gapless_type(node):
            address = self._address(node)
            self.lines.append(f"const auto {name} = shoal::load_lanes<{ctype}, {self._lanes}>({address}, _valid);")
        elif node.op == "reduce" and str(self._axis) not in sizes.names(*node.value[2]):
            self._loops(node, name)
        elif node.op == "select" and not self._varies(node.args[0]):
            self.lines += [f"{ctype} {name}[{self._lanes}];", f"if ({self.emit(node.args[0])}) {{"]
            for branch, end in zip(node.args[1:], ("} else {", "}"), strict=True):
                self._in_block(branch, f"{self._each} {name}[_lane] = {{}};")
                self.lines.append(end)
        else:
            for arg in node.args[:1] if node.op in ("select", "check") else () if node.op == "reduce" else node.args:
                self.emit(arg)
            self.lines += [f"{ctype} {name}[{self._lanes}];", f"{self._each} {{"]
            self._is_in_lane = True
            self._in_block(node, name + "[_lane] = {};")
            self._is_in_lane = False
            self.lines.append("}")
        self._known[node] = f"{name}[_lane]"
        return self._known[node]

    def _loops(self, node: Expr, name: str) -> None:
        op, axes, _ = node.value
        has_lanes, shares = self._varies(node) and not self._is_in_lane, self._team != 1 and not self._is_shared
        wide, ctype = dtypes.to_cpp(accumulator(node)), dtypes.to_cpp(node.dtype)
        each, size, lane = (self._each, f"[{self._lanes}]", "[_lane]") if has_lanes else ("", "", "")
        total, identity = f"{name}_total{lane}", self.emit(expression.identity(op, accumulator(node)))
        self.lines += [f"{wide} {name}_total{size};", f"{each} {total} = {identity};"]
        if shares:
            self.lines += self._share_of(node, name)
        else:
            self.lines += self.loop_heads(node)
        was_shared, self._is_shared = self._is_shared, True
        term = f"{name}_is_past ? {identity} : {wide}({{}})" if shares else "{}"
        self._in_block(node.args[0], f"{each} {total} = shoal::op::{op}<{wide}>({total}, {term});")
        self._is_shared = was_shared
        self.lines += ["}"] * (1 if shares else len(axes))
        if shares:
            fold = f"[]({wide} a, {wide} b) {{ return shoal::op::{op}(a, b); }}"
            self.lines.append(f"{each} {total} = shoal::fold_team({self._team}, {total}, {fold});")
        self.lines += [f"{ctype} {name}{size};", f"{each} {name}{lane} = {total};"]

    def _share_of(self, reduction: Expr, name: str) -> list[str]:
        """Opens a block that runs for each term of this thread. A term past the end repeats an earlier one."""
        (_, axes, extents), loads, team = reduction.value, expression.loads(reduction), self._team
        order = sorted(
            zip(map(sizes.symbol, axes), extents, strict=True),
            key=lambda pair: any(stride_along(load, pair[0], self._operands) == 1 for load in loads),
        )
        first, length = f"{name}_first", sizes.to_cpp(sizes.product(sizes.maximum(n, 0) for n in extents))
        is_open = isinstance(team, str)
        terms = _TERMS_AT_ONCE if is_open else 1
        return [
            *["#pragma unroll 1"] * is_open,  # for which the compiler would divide the length by the team
            f"for (int64_t {first} = {self._member}; {first} < {length}; {first} += {terms} * {team})",
            "#pragma unroll",
            f"for (int {name}_n = 0; {name}_n < {terms}; ++{name}_n) {{",
            f"const bool {name}_is_past = {name}_n > 0 && {first} + {name}_n * {team} >= {length};",
            f"uint64_t {name}_rest = {first} + ({name}_is_past ? 0 : {name}_n * {team});",
            *digits(dict(order), f"{name}_rest", {}),
        ]
