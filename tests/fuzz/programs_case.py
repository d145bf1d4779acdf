"""A drawn program, with its inputs and what NumPy makes of them."""

import __future__

import ast
import itertools
import re
import textwrap
import types
import warnings
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Case:
    #: The name, type and shape of each argument. The type "index" stands for a permutation of its dimension.
    arguments: tuple[tuple[str, str, tuple[str, ...]], ...]
    subroutines: tuple[str, ...]
    body: str
    #: The values of N and M in each call.
    sizes: tuple[tuple[int, int], ...]
    #: Whether N and M are numbers in the program. There is then one call.
    is_fixed: bool
    #: Who parses it: "shoal", or the user with to_sdfg, "simplified" or "unsimplified".
    parser: str
    #: The options of GPUMultiTransformMap, or None if it is not split.
    options: tuple[tuple[str, object], ...] | None
    #: Whether DaCe's library nodes are expanded, so that they are split too.
    expands: bool
    #: Seeds the inputs.
    seed: int
    #: Whether some inputs are NaN or infinite.
    has_specials: bool

    def source(self):
        """A module that defines ``program``."""
        sizes = self.sizes[0] if self.is_fixed else [f'dace.symbol("{name}")' for name in "NM"]
        head = f"import dace\nimport numpy as np\n\nN, M = {sizes[0]}, {sizes[1]}"
        return "\n\n".join([head, *self._functions()]) + "\n"

    def _functions(self):
        def annotation(dtype, shape):
            return f"dace.{ {'index': 'int64', 'bool': 'bool_'}.get(dtype, dtype) }" + f"[{', '.join(shape)}]" * bool(
                shape
            )

        arguments = ", ".join(f"{name}: {annotation(dtype, shape)}" for name, dtype, shape in self.arguments)
        return [*self.subroutines, f"@dace.program\ndef program({arguments}):\n{textwrap.indent(self.body, '    ')}"]

    def __str__(self):
        split = "not split" if self.options is None else f"split with {dict(self.options)}"
        notes = [f"parsed: {self.parser}", *["expanded"] * self.expands, split, f"(N, M) in {list(self.sizes)}"]
        notes += [f"inputs from seed {self.seed}", *["with NaN and inf"] * self.has_specials]
        return f"{self.source()}# {'; '.join(notes)}"

    def inputs(self, sizes):
        found = {}
        for name, dtype, shape in self.arguments:
            random = np.random.default_rng([self.seed, ord(name), *sizes])
            shape = [dict(zip("NM", sizes, strict=True))[extent] for extent in shape]
            if dtype == "index":
                found[name] = random.permutation(shape[0])
                continue
            low, high = {"b": (0, 2), "u": (0, 9)}.get(kind := np.dtype(dtype).kind, (-6, 7))
            values = random.integers(low, high, [2, *shape]) * (19 if dtype.endswith("int8") else 1)
            value = {"f": values[0] / 2, "c": values[0] / 2 + 1j * values[1]}.get(kind, values[0])
            if kind == "f" and self.has_specials:
                value = np.where(random.random(shape) < 0.2, random.choice([np.nan, np.inf, -np.inf], shape), value)
            found[name] = np.array(value).astype(dtype)[()]
        return found

    def expected(self, sizes, wide=False):
        """The arguments after a call in plain Python, and what it returns as "return".

        With ``wide``, floats have 64 bits, and symbols and variables have types of their own as they do in DaCe.
        """
        values = self.inputs(sizes)
        if wide:
            wider = {"float32": "float64", "complex64": "complex128"}
            values = {name: value.astype(wider.get(value.dtype.name, value.dtype)) for name, value in values.items()}
        text, number = "\n".join(self._functions()), np.int64 if wide else int
        # NumPy copies a row to a column that crosses it without the temporary that it takes for all other overlaps.
        text = re.sub(r"\] = (\w+\[.*\]|t\d+)$", r"] = copied(\1)", text, flags=re.MULTILINE)
        if wide:
            text = re.sub(r"^( +t\d+ = )(-?[\d.]+)$", r"\1np.array(\2)[()]", text, flags=re.MULTILINE)
        plain_dace = types.SimpleNamespace(program=lambda function: function, map=_Map(number))
        scope = {
            "np": np,
            "copied": lambda x: x.copy() if isinstance(x, np.ndarray) else x,
            "dace": plain_dace,
            "range": _Map(number).range,
            "N": number(sizes[0]),
            "M": number(sizes[1]),
        }
        exec(compile(text, "<case>", "exec", __future__.annotations.compiler_flag), scope)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", ".*(in cast|imaginary part|overflow)")
            returned = scope["program"](**values)
        return values | ({} if returned is None else {"return": np.atleast_1d(returned)})

    @property
    def tolerance(self):
        """Allows for the one operation that may round."""
        return 1e-6 if "float32" in self.source() or "complex64" in self.source() else 1e-13

    def is_sound(self):
        """Whether NumPy runs it, to results that depend neither on the order of sums nor on ``wide``."""
        try:
            results = [(self.expected(sizes), self.expected(sizes, wide=True)) for sizes in self.sizes]
        except (ArithmeticError, LookupError, NameError, SyntaxError, TypeError, ValueError, AttributeError, Warning):
            return False
        for narrow, wide in results:
            for name, value in narrow.items():
                if value.dtype == object:  # as of a variant that returns `np`
                    return False
                if value.dtype.kind in "fc" and (np.abs(value[np.isfinite(value)]) > 2**12).any():
                    return False
                if not np.allclose(value, wide[name], 1e-7, 0, equal_nan=True):
                    return False
        return True

    def names(self):
        return {node.id for node in ast.walk(ast.parse(self.body)) if isinstance(node, ast.Name)}


@dataclass
class _Map:
    number: type

    def range(self, *bounds):
        return map(self.number, range(*bounds))

    def __getitem__(self, spans):
        ranges = [self.range(span.start, span.stop, span.step or 1) for span in np.index_exp[spans]]
        return itertools.product(*ranges) if isinstance(spans, tuple) else ranges[0]
