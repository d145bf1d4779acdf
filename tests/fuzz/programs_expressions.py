"""Draws the arrays of a NumPy-style program, and expressions over them, as source text.

Floats are small multiples of a half, and only the last statement may round, so results do not depend on the order
of sums.
"""

import random
from dataclasses import dataclass

#: The types of each kind, from the narrowest kind to the widest.
TYPES = {
    "b": ["bool"],
    "i": ["int64", "int64", "int64", "int32", "int32", "int16", "int8", "uint8", "uint32"],
    "f": ["float64", "float64", "float64", "float32"],
    "c": ["complex128", "complex64"],
}
KINDS = "".join(TYPES)


@dataclass(frozen=True)
class Extent:
    """The length of a dimension of size ``base`` with ``cut`` elements left out, taking each ``step``-th."""

    base: str | int
    cut: int = 0
    step: int = 1

    def __str__(self):
        return f"{self.base} - {self.cut}" if self.cut else str(self.base)

    def holds(self, part):
        if isinstance(part.base, int) and part.base <= 2:
            return True
        return part == self or (part.base == self.base and self.step == 1 and part.cut >= self.cut)


@dataclass(frozen=True)
class Array:
    name: str
    kind: str
    shape: tuple[Extent, ...]


class Expressions:
    """``fixed`` has the values of N and M if the program is written for these alone."""

    def __init__(self, draw: random.Random, fixed: dict[str, int] | None):
        self.draw, self.fixed = draw, fixed
        self.bases = ["N", "M"] if draw.random() < 0.8 else ["N", "N"]
        self.kind = draw.choices(KINDS, [1, 7, 12, 1])[0]
        self.types = {kind: draw.choice(names) for kind, names in TYPES.items()}
        #: The type and shape of each argument. The type "index" stands for a permutation of its dimension.
        self.arguments: dict[str, tuple[str, tuple[str, ...]]] = {}
        self.arrays: list[Array] = []
        #: Scalars and loop variables, with their kinds.
        self.scalars: dict[str, str] = {}
        #: For each loop around the statement, indices that it keeps within a dimension, by that dimension's size.
        self.indices: list[tuple[str, list[str]]] = []
        #: Arrays that must not be read here.
        self.hidden: set[str] = set()

    def chance(self, probability):
        return self.draw.random() < probability

    def one_of(self, weights):
        return self.draw.choices(list(weights), list(weights.values()))[0]

    def argument(self, dtype, bases):
        name = "abcdefghlmnopqrsuvwxyz"[len(self.arguments)]
        self.arguments[name] = (dtype, tuple(map(str, bases)))
        return name

    def extent(self, base):
        if self.chance(0.02):
            return Extent(self.draw.choice([1, 1, 2]))
        return Extent(base, self.draw.choice([0, 0, 0, 1, 1, 2]), self.draw.choice([1, 1, 1, 1, 2, 2, 3]))

    def shape(self):
        bases = self.draw.choice([self.bases, self.bases, self.bases[:1], self.bases[1:]])
        if self.chance(0.06):
            bases = [*self.bases, self.draw.choice(self.bases)]
        return tuple(Extent(base) if self.chance(0.3) else self.extent(base) for base in bases)

    def slice(self, whole, part):
        if whole == part and self.chance(0.9):
            return ":"
        if self.fixed and self.chance(0.5) and (found := self._any_slice(self._length(whole), self._length(part))):
            return found
        if isinstance(part.base, int):
            return self.draw.choice([f":{part.base}", f"1:{part.base + 1}", f"-{part.base}:"])
        if whole == part:
            return "0:"
        start = self.draw.randint(0, cut := part.cut - whole.cut)
        stop = start - cut or ""
        if stop and self.chance(0.15):
            stop = f"{whole} - {-stop}"
        return f"{start or ''}:{stop}" + f":{part.step}" * (part.step != 1)

    def _length(self, extent):
        return len(range(extent.cut, self.fixed.get(extent.base, extent.base), extent.step))

    def _any_slice(self, whole, wanted):
        ends = [None, None, *range(-whole, whole + 1)] + [whole + 2] * self.chance(0.05)
        for _ in range(50):
            parts = self.draw.choice(ends), self.draw.choice(ends), self.draw.choice([None, None, 2, 3])
            if self.chance(0.005):
                parts = *parts[:2], self.draw.choice([-1, -2])
            if len(range(whole)[slice(*parts)]) == wanted:
                return ":".join("" if part is None else str(part) for part in parts).removesuffix(":") or ":"
        return None

    def index(self, extent):
        running = [found for base, found in self.indices if Extent(base) == extent]
        if running and self.chance(0.9):
            return self.draw.choice(self.draw.choice(running))
        if self.chance(0.15) and extent.step == 1:
            return f"({extent}) // 2"
        return self.draw.choice(["0", "0", "-1", "-1", "1", "-2"])

    def _placings(self, array, shape):
        """The ways to take ``shape`` from ``array``: for each of its dimensions, a part or None for an index."""
        found = [((), shape)]
        for whole in array.shape:
            sliced = [((*done, left[0]), left[1:]) for done, left in found if left and whole.holds(left[0])]
            found = sliced + [((*done, None), left) for done, left in found]
        return [done for done, left in found if not left]

    def array(self, shape, kind):
        """An array of that kind that holds ``shape``. It may be a new argument."""
        known = [a for a in self.arrays if a.kind == kind and a.name not in self.hidden and self._placings(a, shape)]
        if known and self.chance(0.8 if len(self.arguments) < 4 else 1):
            return self.draw.choice(known + known[-1:])
        bases = [self.draw.choice(self.bases) if isinstance(part.base, int) else part.base for part in shape]
        if len(bases) < 2 and (not bases or self.chance(0.5)):
            bases = self.bases
        dtype = self.types[kind] if self.chance(0.85) else self.draw.choice(TYPES[kind])
        self.arrays.append(Array(self.argument(dtype, bases), kind, tuple(map(Extent, bases))))
        return self.arrays[-1]

    def part(self, array, shape, bare=True):
        placing = zip(array.shape, self.draw.choice(self._placings(array, shape)), strict=True)
        items = [self.index(whole) if part is None else self.slice(whole, part) for whole, part in placing]
        while items and items[-1] == ":" and self.chance(0.6):
            items.pop()
        if not items:
            return array.name if bare else f"{array.name}[:]"
        return f"{array.name}[{', '.join(items)}]"

    def read(self, shape, kind):
        return self.part(self.array(shape, kind), shape)

    def permutation(self, base):
        known = [name for name, found in self.arguments.items() if found == ("index", (base,))]
        return known[0] if known else self.argument("index", [base])

    def number(self, kind):
        choices = {"b": ["True", "False"], "i": ["2", "3", "1", "5"], "f": ["0.5", "2.0", "(-1.5)", "3"]}
        return self.draw.choice(choices.get(kind, ["2.0", "1j"]))

    def scalar(self, kind):
        known = [name for name, found in self.scalars.items() if found == kind]
        if known and self.chance(0.5):
            return self.draw.choice(known)
        if kind == "f" and self.chance(0.15):
            self.scalars[name := self.argument("float64", [])] = kind
            return name
        return self.draw.choice(self.bases) if kind in "if" and self.chance(0.15) else self.number(kind)

    def operand(self, shape, kind, depth):
        """A value that broadcasts to ``shape``."""
        way = self.one_of({"same": 12, "scalar": 5, "row": 3, "element": 1, "column": 1.5, "narrower": 1})
        if way == "scalar":
            return self.scalar(kind)
        if way == "column" and len(shape) == 2:
            if self.chance(0.9):
                return f"{self.read(shape[:1], kind)}[:, None]"
            return self.read((shape[0], Extent(1)), kind)
        if way == "narrower" and kind in "fc":
            kind = KINDS[KINDS.index(kind) - 1]
        return self.value({"row": shape[1:] or shape, "element": ()}.get(way, shape), kind, depth)

    def value(self, shape, kind, depth):
        """An expression of exactly ``shape``."""
        if depth <= 0:
            return self.read(shape, kind)
        ways = {self.arithmetic: 10, self.function: 4, self.reduction: 4 * (len(shape) < 3)}
        ways |= {self.product: 1.5 * (kind != "b" and len(shape) < 3), self.rearranged: 3 * bool(shape)}
        return self.one_of(ways)(shape, kind, depth - self.draw.choice([1, 1, 2]))

    def arithmetic(self, shape, kind, depth):
        if kind == "b" and self.chance(0.7):
            other = self.draw.choice("if")
            operator = self.draw.choice(["<", ">", ">=", "==", "!="])
            return f"({self.value(shape, other, depth)} {operator} {self.operand(shape, other, depth - 1)})"
        first, operator = self.value(shape, kind, depth), self.operator(kind)
        second = self.right_side(operator, shape, kind, depth - 1)
        if operator in "+-*" and self.chance(0.3):
            first, second = second, first
        return f"({first} {operator} {second})"

    def operator(self, kind):
        common = {"+": 6, "-": 5, "*": 4}
        own = {"i": {"//": 1, "%": 1.5, "**": 0.5, "&": 0.5, "^": 0.5}, "f": {"/": 1, "//": 0.5, "%": 0.7, "**": 0.5}}
        return self.draw.choice("&|^") if kind == "b" else self.one_of(common | own.get(kind, {}))

    def right_side(self, operator, shape, kind, depth):
        if operator in ("/", "**"):
            return self.draw.choice(["2", "4" if operator == "/" else "3"])
        if operator in ("//", "%") and self.chance(0.6):
            return self.draw.choice(["2", "3", "(-3)"])
        return self.operand(shape, kind, depth)

    def function(self, shape, kind, depth):
        x = self.value(shape, kind, depth)
        if kind == "b":
            return self.draw.choice([f"np.logical_not({x})", f"(~{x})"])
        way = self.one_of({"sign": 2, "where": 2, "cast": 1, "extreme": 4 * (kind != "c"), "abs": 1 * (kind != "c")})
        if way == "extreme":
            name = self.draw.choice(["np.maximum", "np.minimum"] if shape else ["max", "min", "np.maximum"])
            return f"{name}({x}, {self.operand(shape, kind, 0)})"
        if way == "where" and shape:
            return f"np.where({self.arithmetic(shape, 'b', 0)}, {x}, {self.operand(shape, kind, 0)})"
        if way == "cast" and shape:
            return f"{x}.astype(np.{self.draw.choice(TYPES[kind])})"
        return f"np.abs({x})" if way == "abs" else f"(-{x})"

    def _with_axis(self, shape):
        """A shape that a reduction turns into ``shape``, and the argument that says so."""
        if not shape and self.chance(0.8):
            return self.shape(), ""
        axis, extent = self.draw.randint(0, len(shape)), self.extent(self.draw.choice(self.bases))
        return (*shape[:axis], extent, *shape[axis:]), f", axis={axis - (len(shape) + 1) * self.chance(0.2)}"

    def reduction(self, shape, kind, depth):
        source, axis = self._with_axis(shape)
        if kind == "b":
            name, kind = self.draw.choice(["np.any", "np.all"]), self.draw.choice("bbbif")
        elif kind == "i" and self.chance(0.25) and "-" not in axis:
            name, kind = self.draw.choice(["np.argmax", "np.argmin"]), self.draw.choice("if")
        else:
            order = 2 * (kind != "c")
            name = self.one_of({"np.sum": 5, "np.max": order, "np.min": order, "np.multiply.reduce": 1})
            kind = "b" if kind == "i" and name == "np.sum" and self.chance(0.3) else kind
        x = self.value(source, kind, depth)
        if not axis and name in ("np.sum", "np.max", "np.min", "np.any", "np.all") and self.chance(0.25):
            return f"{x}.{name[3:]}()"
        return f"{name}({x}{axis or ', axis=None' * name.endswith('reduce')})"

    def product(self, shape, kind, depth):
        inner = self.extent(self.draw.choice(self.bases))
        if len(shape) == 2 and self.chance(0.25):
            return f"np.multiply.outer({self.value(shape[:1], kind, depth)}, {self.read(shape[1:], kind)})"
        rows = len(shape) == 2 or (len(shape) == 1 and self.chance(0.6))
        left, right = self.value((*shape[:rows], inner), kind, depth), self.read((inner, *shape[rows:]), kind)
        return f"np.dot({left}, {right})" if not shape and self.chance(0.6) else f"({left} @ {right})"

    def rearranged(self, shape, kind, depth):
        whole = shape[0] == Extent(shape[0].base) and isinstance(shape[0].base, str)
        way = self.one_of({"roll": 3, "flip": 3, "copy": 1, "turn": 3 * (len(shape) == 2), "gather": 6 * whole})
        if way == "gather":
            array = self.array(shape, kind)
            name = array.name if array.shape == shape else self.part(array, shape)
            return f"{name}[{self.permutation(shape[0].base)}{', :' * (len(shape) > 1 and self.chance(0.5))}]"
        x, axis = self.value(shape[::-1] if way == "turn" else shape, kind, depth), self.draw.randrange(len(shape))
        if way == "roll":
            return f"np.roll({x}, {self.draw.choice([1, -1, 2])}, axis={axis})"
        if way == "flip":
            x = f"np.copy({x})" if self.chance(0.6) else x  # a flipped slice is refused once DaCe has simplified it
            return f"{x}[::-1]" if self.chance(0.03) else f"np.flip({x}, axis={axis})"
        return f"np.copy({x})" if way == "copy" else self.draw.choice([f"{x}.T", f"np.transpose({x})"])

    def rounded(self, shape):
        """An expression whose last operation may round."""
        kind = self.draw.choice("iff")
        if len(shape) < 3 and self.chance(0.6):
            source, axis = self._with_axis(shape)
            return f"np.mean({self.value(source, kind, 0)}{axis})"
        return f"({self.value(shape, kind, 1)} / {self.operand(shape, kind, 0)})"
