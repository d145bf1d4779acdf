"""An imported model: its SDFG, its weights, and how to call it."""

from dataclasses import dataclass, field
from typing import Any

import dace
import numpy as np

from libnodes import expression
from libnodes.errors import InputError
from libnodes.expression import Expr
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Shape


@dataclass(frozen=True)
class Port:
    """An input or an output. ``array`` is its name in the SDFG, where a scalar has the shape [1].

    An output whose shape depends on data lies at the start of a vector of ``capacity`` elements.
    """

    array: str
    dtype: str
    shape: Shape
    capacity: str | None = None

    def to_json(self) -> list:
        return [self.array, self.dtype, list(map(sizes.to_json, self.shape)), self.capacity]

    @classmethod
    def from_json(cls, stored: list) -> "Port":
        return cls(stored[0], stored[1], tuple(map(sizes.from_json, stored[2])), stored[3])


@dataclass(frozen=True)
class Requirement:
    """A condition on the sizes that were left open, to be checked before a run."""

    condition: Expr
    message: str

    def to_json(self) -> list:
        return [expression.to_json(self.condition), self.message]

    @classmethod
    def from_json(cls, stored: list) -> "Requirement":
        return cls(expression.from_json(stored[0]), stored[1])


@dataclass(frozen=True)
class Signature:
    """Inputs and outputs by their ONNX names. ``defaults`` names the inputs for which an initializer stands in."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]
    requirements: tuple[Requirement, ...] = ()
    defaults: tuple[str, ...] = ()
    #: The symbols that follow from the inputs' sizes, and from earlier ones of these, by more than SymPy can say.
    derived: dict[str, Expr] = field(default_factory=dict)
    #: The symbols that size the arrays which must hold however much the data call for. The caller picks their values.
    capacities: tuple[str, ...] = ()
    #: For a symbol, the int64 argument in which the program leaves its value. That of a capacity stays zero, unless
    #: the program stopped because it needs that much.
    reports: dict[str, str] = field(default_factory=dict)
    #: The uint64 argument from which random operators draw, if there are any.
    seed: str | None = None
    #: For a symbol in the inputs' shapes, the model's own name for that dimension.
    dimensions: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {
            "inputs": {name: port.to_json() for name, port in self.inputs.items()},
            "outputs": {name: port.to_json() for name, port in self.outputs.items()},
            "requirements": [requirement.to_json() for requirement in self.requirements],
            "defaults": list(self.defaults),
            "derived": [[name, expression.to_json(value)] for name, value in self.derived.items()],
            "capacities": list(self.capacities),
            "reports": self.reports,
            "seed": self.seed,
            "dimensions": self.dimensions,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Signature":
        inputs, outputs = (
            {name: Port.from_json(p) for name, p in stored[key].items()} for key in ("inputs", "outputs")
        )
        return cls(
            inputs,
            outputs,
            tuple(map(Requirement.from_json, stored["requirements"])),
            tuple(stored["defaults"]),
            {name: expression.from_json(value) for name, value in stored["derived"]},
            tuple(stored["capacities"]),
            stored["reports"],
            stored["seed"],
            stored.get("dimensions", {}),  # the first release kept none
        )


@dataclass
class Model:
    """What :func:`import_onnx` gives, and ``shoal.compile`` takes.

    ``weights`` holds the value of each constant argument of ``sdfg``, and ``arrays`` the SDFG's name for each tensor
    of the ONNX graph. Transform ``sdfg`` as you like, so long as its arguments keep their meaning.
    """

    sdfg: dace.SDFG
    weights: dict[str, np.ndarray]
    signature: Signature
    arrays: dict[str, str] = field(default_factory=dict)

    @property
    def inputs(self) -> dict[str, Port]:
        return self.signature.inputs

    @property
    def outputs(self) -> dict[str, Port]:
        return self.signature.outputs


class ValuesNeededError(InputError):
    """The program's shapes or structure depend on the values of the inputs or open sizes ``names``."""

    def __init__(self, names: frozenset[str], signature: Signature | None = None) -> None:
        super().__init__(
            f"The program depends on the value of {', '.join(map(repr, sorted(names)))}. Give it to "
            "import_onnx as values={name: array}, or give the file to shoal.compile, which builds for each value."
        )
        self.names, self.signature = names, signature
