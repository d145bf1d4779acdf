"""Draws the statements of a NumPy-style program, as source text."""

import contextlib
import random
import textwrap

from tests.fuzz.programs_expressions import Array, Expressions, Extent

#: The share of programs with fixed sizes whose statements crowd on two arrays.
CROWDED = 0.3


def block(head, *body):
    return "\n".join([head, *(textwrap.indent(statement, "    ") for statement in body)])


class Statements(Expressions):
    def __init__(self, draw, fixed):
        super().__init__(draw, fixed)
        self.subroutines: list[str] = []
        self.depth, self._variables = 0, 0

    def body(self):
        """The statements of a whole program."""
        if self.chance(CROWDED if self.fixed else CROWDED / 4):
            return self.crowded()
        found = [self.statement() for _ in range(self.draw.choice([1, 2, 2, 2, 3]))]
        ending = self.one_of({"none": 8, "return": 2, "round": 1})
        if ending == "return":
            found.append(f"return {self.value(self.shape() if self.chance(0.7) else (), self.kind, 1)}")
        elif ending == "round":
            shape = self.shape()[: self.draw.randint(0, 2)]
            found.append(f"{self.target(shape, 'f')} = {self.rounded(shape)}")
        return found

    def crowded(self):
        """Short statements on the same two arrays. DaCe fuses them into few states, where their order is at stake."""
        a, b = (self.argument(self.types["i"], "NM") for _ in range(2))
        lines = ["0", "1", "2", "-2", "-1"]
        parts = self.draw.choice([[f":, {n}" for n in lines], [f"{n}, :" for n in lines]])
        blocks = [":2, :", "1:3, :", "-2:, :"]

        def one():
            first, second, third = (self.draw.choice([a, a, a, b]) for _ in range(3))
            other, line = b if first == a else a, self.draw.choice(lines)
            kind = self.draw.choice([[":"], parts, parts, parts, blocks, [f"{m}, {n}" for m in lines for n in lines]])
            x, y, z = (f"{name}[{self.draw.choice(kind)}]" for name in (first, second, third))
            into = self.draw.choice([f"i, {line}", f"i, {line}", f"{line}, {line}"])
            update = self.draw.choice(["+=", "+=", "*=", "^=", "="][: 5 if "i" in into else 4])
            in_map = block("for i in dace.map[1:N]:", f"{first}[{into}] {update} {other}[i, {self.draw.choice(lines)}]")
            copy = f"{x} = {y}"
            return self.draw.choice([copy, copy, f"{x} = {y} - 1", f"{x} = {y} + {z}", f"{x} += {y}", *[in_map] * 2])

        return [one() for _ in range(self.draw.randint(3, 6))]

    def statement(self):
        ways = {self.assignment: 10, self.augmented: 10, self.boundary: 5, self.shifted: 2, self.masked: 1.5}
        ways |= {self.scattered: 1.5, self.variable: 6, self.subroutine: 2, self.map: 8}
        if self.depth < 2:
            ways |= {self.loop: 5 / (1 + self.depth), self.branch: 3 / (1 + self.depth)}
        return self.one_of(ways)()

    def some_kind(self):
        return self.kind if self.chance(0.85) else self.draw.choice("bif")

    def new_name(self, prefix):
        self._variables += 1
        return f"{prefix}{self._variables}"

    def target(self, shape, kind):
        return self.part(self.array(shape, kind), shape, bare=False)

    def assignment(self):
        shape, kind = self.shape() if self.chance(0.85) else (), self.some_kind()
        target = self.target(shape, kind)
        if self.chance(0.01) and len(shape) == 1:
            return f"{self.array(shape, kind).name}[{self.draw.choice(['::-1', '-1:0:-2'])}] = {self.scalar(kind)}"
        return f"{target} = {(self.value if self.chance(0.7) else self.operand)(shape, kind, self.draw.randint(0, 2))}"

    def augmented(self):
        shape, kind = self.shape() if self.chance(0.9) else (), self.some_kind()
        target, operator = self.part(self.array(shape, kind), shape), self.operator(kind)
        return f"{target} {operator}= {self.right_side(operator, shape, kind, self.draw.choice([0, 0, 1]))}"

    def _within_one_array(self, array, shape):
        return f"{self.part(array, shape, bare=False)} = {self.part(array, shape)}"

    def boundary(self):
        """An update of an array, and then a copy from one of its rows or columns to another."""
        inside = tuple(Extent(base, self.draw.choice([0, 2])) for base in self.bases)
        array, kind = self.array(inside, self.kind), self.kind
        update = f"{self.part(array, inside, bare=False)} = {self.arithmetic(inside, kind, 0)}"
        if self.chance(0.4):
            return f"{update}\n{self._within_one_array(array, (self.draw.choice(array.shape),))}"
        before, ends = ":, " * self.draw.randrange(len(array.shape)), self.draw.choice([(0, 1), (-1, -2)])
        return f"{update}\n{array.name}[{before}{ends[0]}] = {array.name}[{before}{ends[1]}]"

    def shifted(self):
        shape = self.shape()
        return self._within_one_array(self.array(shape, self.kind), shape)

    def masked(self):
        kind = self.draw.choice("if")
        array = self.array(tuple(map(Extent, self.bases[: self.draw.randint(1, 2)])), kind)
        operator = self.draw.choice(["=", "=", "+=", "*="])
        return f"{array.name}[{self.read(array.shape, kind)} > {self.number(kind)}] {operator} {self.scalar(kind)}"

    def scattered(self):
        base, kind = self.draw.choice(self.bases), self.draw.choice("if")
        array = self.array((Extent(base),), kind)
        items = [":" if extent != Extent(base) else self.permutation(base) for extent in array.shape]
        items = [item if item not in items[:at] else ":" for at, item in enumerate(items)]
        value = self.value(array.shape, kind, 0) if self.chance(0.7) else self.scalar(kind)
        value += "[:]" * (value == array.name and self.chance(0.9))
        return f"{array.name}[{', '.join(items)}] {self.draw.choice(['=', '+='])} {value}"

    def variable(self):
        """A view, a temporary or a scalar, and a statement that may use it."""
        shape, kind, name = self.shape(), self.kind, self.new_name("t")
        way = self.one_of({"view": 5, "value": 4, "zeros": 1, "scalar": 2 * (kind in "if")})
        if way == "scalar":
            lines = [f"{name} = {self.scalar(kind) if self.chance(0.3) else self.value((), kind, 1)}"]
            self.scalars[name] = kind
            if self.chance(0.4):
                operator = self.operator(kind)
                lines.append(f"{name} {operator}= {self.right_side(operator, (), kind, 0)}")
        else:
            value = self.value(shape, kind, way == "value")
            lines = [f"{name} = np.zeros_like({value})" if way == "zeros" else f"{name} = {value}"]
            self.arrays.append(Array(name, kind, shape))
            if self.chance(0.5):
                operator = self.operator(kind)
                lines.append(f"{name} {operator}= {self.right_side(operator, shape, kind, 0)}")
        self.hidden, hidden = self.hidden | {name}, self.hidden
        target, self.hidden = self.target(shape, kind), hidden
        return "\n".join([*lines, f"{target} {self.draw.choice(['=', '|=' if kind == 'b' else '+='])} {name}"])

    @contextlib.contextmanager
    def _scope(self):
        arrays, scalars, indices, hidden = list(self.arrays), dict(self.scalars), list(self.indices), self.hidden
        self.depth += 1
        yield
        self.depth -= 1
        self.arrays = [array for array in self.arrays if array in arrays or array.name in self.arguments]
        self.scalars = {name: kind for name, kind in self.scalars.items() if name in scalars or name in self.arguments}
        self.indices, self.hidden = indices, hidden

    def _run_over(self, name, base, is_parallel):
        """The bounds of a loop or a map over a dimension. Its statements can then use it as an index."""
        start, stop = self.draw.choice([0, 0, 1]), self.draw.choice([0, 0, 1])
        indices = [name, name, f"({name} + 1) % {base}", f"({name} - 1) % {base}", f"{base} - 1 - {name}"]
        indices += [f"{name} - 1"] * 2 * (start or self.chance(0.02)) + [f"{name} + 1"] * 2 * stop + [f"{name} // 2"]
        if self.chance(0.3):
            indices.append(f"{self.permutation(base)}[{name}]")
        self.indices.append((base, indices))
        self.scalars[name] = "i"
        step = self.draw.choice([1, 1, 1, 2, 3])
        if self.chance(0.002 if is_parallel else 0.2):
            return f"{base} - {stop + 1}", start - 1, -step
        return start, Extent(base, stop), step

    def loop(self):
        name = f"k{self.depth}"
        with self._scope():
            way = self.one_of({"steps": 3, "rows": 5, "while": 1})
            if way == "while":
                counter = self.new_name("t")
                return f"{counter} = 0\n" + block(f"while {counter} < 2:", self.statement(), f"{counter} += 1")
            bounds = (2,) if way == "steps" else self._run_over(name, self.draw.choice(self.bases), False)
            body = [self.statement() if way == "steps" or self.chance(0.3) else self._row()]
            if self.chance(0.15):
                leave = block(f"if {self._condition()}:", self.draw.choice(["break", "continue"]))
                body.insert(self.draw.randint(0, 1), leave)
            return block(f"for {name} in range({', '.join(map(str, bounds))}):", *body)

    def _row(self):
        base, kind = self.indices[-1][0], self.kind
        shape = () if self.chance(0.4) else (self.extent(self.bases[base == self.bases[0]]),)
        operator = self.draw.choice(["=", "=", "|=" if kind == "b" else "+=", "^=" if kind == "b" else "-="])
        return f"{self.target(shape, kind)} {operator} {self.value(shape, kind, self.draw.randint(0, 1))}"

    def _condition(self):
        if self.chance(0.3):
            return f"{self.draw.choice([*self.bases, *(n for n, k in self.scalars.items() if k == 'i')])} % 2 == 1"
        value = self.value((), self.draw.choice("if"), self.chance(0.3))
        tests = [f"> {self.draw.choice([0, 1])}"] * 3 + ["<= 0.5", "== 0.5", "!= -1.5", f"!= {value}"]
        test = f"{value} {random.Random(value).choice(tests)}"
        return f"{test} {self.draw.choice(['and', 'or'])} {self._condition()}" if self.chance(0.15) else test

    def branch(self):
        found = []
        for head in [f"if {self._condition()}:", "else:"][: self.draw.randint(1, 2)]:
            with self._scope():
                found.append(block(head, self.statement()))
        return "\n".join(found)

    def subroutine(self):
        """A call of a function that changes its first argument, or that returns a value."""
        shape, kind, name = self.shape(), self.draw.choice([self.kind, "f"]).replace("b", "i"), self.new_name("sub")
        target = self.array(shape, kind)
        first = self.part(target, shape)
        with self._scope():
            # Arguments of a subroutine, like those of a program, must not overlap.
            self.hidden = self.hidden | {array.name for array in self.arrays if array.name not in self.arguments}
            self.hidden |= {target.name} if target.name in self.arguments else {array.name for array in self.arrays}
            second = self.read(shape, kind)
        part = tuple(Extent(e.base, e.cut + 1, self.draw.choice([1, 2])) if e.step == 1 else e for e in shape[:1])
        part = (*(new if isinstance(new.base, str) else shape[0] for new in part), *shape[1:])
        x, y = (self.part(Array(formal, kind, shape), part, bare=False) for formal in ("first", "second"))
        if self.chance(0.4):
            body, call = "return first * 2 - second", f"{self.target(shape, kind)} = {name}({first}, {second})"
        else:
            body = self.draw.choice([f"{x} = {y} + 1", f"{x} += {y}", f"{x} = {y}", "first *= second"])
            call = f"{name}({first}, {second})"
        self.subroutines.append(block(f"@dace.program\ndef {name}(first, second):", body))
        return call

    def map(self):
        """A ``dace.map``. Its iterations write apart or with a resolution, and read no other's result."""
        kind, bases = self.kind.replace("b", "i"), self.bases[: self.draw.randint(1, 2)]
        with self._scope():
            self.hidden = self.hidden | {array.name for array in self.arrays if array.name not in self.arguments}
            array = self.array(tuple(map(Extent, bases)), kind)
            self.hidden |= {array.name}
            outer = len(self.indices)
            spans = [self._run_over(name, base, True) for name, base in zip("ij", bases, strict=False)]
            free = [(base, [index for index in found if "//" not in index]) for base, found in self.indices[outer:]]
            accumulates, items = self.chance(0.35), []
            for extent in array.shape:
                if free and Extent(free[0][0]) == extent and not (accumulates and self.chance(0.5)):
                    found = free.pop(0)[1]
                    items.append(found[0] if self.chance(0.6) else self.draw.choice(found))
                else:
                    items.append(self.index(extent) if accumulates else self.draw.choice(["0", "-1", ":"]))
            shape = tuple(extent for extent, item in zip(array.shape, items, strict=True) if item == ":")
            target = f"{array.name}[{', '.join(items)}]"
            body = self._in_map(target, shape, kind, accumulates)
            ranges = ", ".join(":".join(map(str, span)).removesuffix(":1") for span in spans)
            return block(f"for {', '.join('ij'[: len(bases)])} in dace.map[{ranges}]:", body)

    def _in_map(self, target, shape, kind, accumulates):
        if not shape and self.chance(0.12):
            name, base = self.new_name("t"), self.draw.choice(self.bases)
            first = f"{name} = {self.read((), kind)}"
            bounds = ", ".join(map(str, self._run_over("inner", base, False)))
            loop = block(f"for inner in range({bounds}):", f"{name} += {self.read((), kind)}")
            return "\n".join([first, loop, f"{target} {'+=' if accumulates else '='} {name}"])
        value = self.one_of({self.arithmetic: 6, self.value: 2})(shape, kind, self.chance(0.3))
        if accumulates or self.chance(0.15):
            statement = f"{target} {self.one_of({'+': 6, '-': 2, '*': 1, '^': kind == 'i'})}= {value}"
        else:
            statement = f"{target} = {f'{target} + ' * self.chance(0.2)}{value}"
        return block(f"if {self._condition()}:", statement) if self.chance(0.15) else statement
