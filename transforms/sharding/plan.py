"""A plan: where each operator runs, and what that asks of each rank."""

import dataclasses
import json
import math
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from libnodes.build import cache, files
from libnodes.errors import InputError
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size

_FORMAT, _VERSION = "shoal-plan", 1
_LONGEST_LIST = 8
_KINDS = {int: "a whole number from 0", float: "a finite number from 0", str: "text", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class Split:
    """The ranks share out ``axis`` of an operator's iteration space, in ``count`` equal blocks."""

    axis: str
    count: Size


@dataclass(frozen=True)
class Placement:
    """How an operator is split over the rows and over the columns of the mesh. None repeats it on each of them.

    With a ``column``, it runs only in the ``width`` columns that start there. If those are several, they share it out
    by ``columns``.
    """

    rows: Split | None = None
    columns: Split | None = None
    column: int | None = None
    width: int = 1

    @property
    def stages(self) -> range | None:
        """The columns in which it runs, if it is tied to some."""
        return None if self.column is None else range(self.column, self.column + self.width)


@dataclass(frozen=True)
class Load:
    """What one call asks of a rank, as estimated. Sizes are in bytes."""

    flops: int
    weight_bytes: int
    peak_memory: int
    bytes_sent: int


@dataclass(frozen=True)
class Plan:
    """How a model is sharded over a mesh of ranks. ``print`` it, or give it to :func:`shoal.compile` as ``parallel``.

    Rank *g* is in row ``g // columns`` and column ``g % columns``. Rows share the batch, and columns the model.
    """

    strategy: str
    #: The numbers of rows and of columns.
    mesh: tuple[int, int]
    #: The most parts in which the batch flows through a pipeline.
    micro_batches: int
    #: The name and the placement of each operator, in the order in which they run.
    operators: tuple[tuple[str, Placement], ...]
    #: Identifies the graph that the plan was made for.
    graph: str
    ranks: tuple[Load, ...] = ()
    #: The cost model's time for one call on ``hardware``. It is not a measurement.
    predicted_seconds: float = 0.0
    hardware: str = ""
    #: The values that the estimates assume for open sizes.
    assumed: dict[str, int] = dataclasses.field(default_factory=dict)
    #: The names of the nodes that have no placement, since no strategy can split them, such as sorts and running sums.
    _unplaced: tuple[str, ...] = ()
    #: The version of Shoal that made it. Another may make a different graph of the same model.
    _compiler: str = dataclasses.field(default_factory=lambda: cache.own_code()[:16], compare=False)

    @property
    def _is_foreign(self) -> bool:
        return self._compiler != cache.own_code()[:16]

    @property
    def whole(self) -> list[str]:
        """The operators that are not split, so that every rank runs all of them."""
        return [name for name, placement in self.operators if placement == Placement()] + list(self._unplaced)

    def __str__(self) -> str:
        rows, columns = self.mesh
        parts = f", in up to {self.micro_batches} micro-batches" if self.micro_batches > 1 else ""
        lines = [f"{self.strategy} on {rows} x {columns} ranks{parts}"]
        lines.append(f"{'ranks':>9} {'GFLOP':>10} {'weights MB':>11} {'peak MB':>10} {'sent MB':>10}")
        alike: dict[Load, list[int]] = {}
        for rank, load in enumerate(self.ranks):
            alike.setdefault(load, []).append(rank)
        for load, (first, *others) in alike.items():
            megabytes = (f"{count / 1e6:10.2f}" for count in dataclasses.astuple(load)[1:])
            label = f"{first} +{len(others)}" if others else str(first)
            lines.append(f"{label:>9} {load.flops / 1e9:10.3f}  {' '.join(megabytes)}")
        if whole := Counter(self.whole):
            more = f" and {len(whole) - _LONGEST_LIST} more" if len(whole) > _LONGEST_LIST else ""
            lines.append(f"Run whole on every rank: {', '.join(list(whole)[:_LONGEST_LIST])}{more}")
        for name, at in self.operators:
            if at.stages and at.width > 1:
                lines.append(f"Shared by stages {at.stages[0]} to {at.stages[-1]}: {name}")
        assumed = "".join(f", {name} = {value}" for name, value in self.assumed.items())
        lines.append(f"Predicted, not measured: {self.predicted_seconds * 1e3:.3g} ms on {self.hardware}{assumed}")
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        def stored(split: Split | None) -> list | None:
            return None if split is None else [split.axis, sizes.to_json(split.count)]

        operators = [
            {"name": name, **vars(at), "rows": stored(at.rows), "columns": stored(at.columns)}
            for name, at in self.operators
        ]
        ranks = list(map(dataclasses.asdict, self.ranks))
        fields = {name.lstrip("_"): value for name, value in vars(self).items()}
        return {"format": _FORMAT, "version": _VERSION, **fields, "operators": operators, "ranks": ranks}

    @classmethod
    def from_json(cls, stored: Any) -> "Plan":
        """Raises InputError if ``stored`` is not a plan of a version that this Shoal reads."""
        if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
            raise InputError("This is not a plan. Make one with shoal.plan, and write it with its method `save`.")
        if (version := _field(stored, "version", int)) != _VERSION:
            raise InputError(f"The plan has version {version}, not {_VERSION}. Make it again.")
        if unknown := stored.keys() - {"format", "version", *(f.name.lstrip("_") for f in dataclasses.fields(cls))}:
            raise InputError(f"A plan has no field {min(unknown)!r}. Remove it, or make the plan again.")
        if len(mesh := _items(stored, "mesh", int)) != 2 or 0 in mesh:
            raise _damaged("mesh", "the numbers of rows and of columns", mesh)
        loads = (
            Load(*(_field(load, field.name, int, f"ranks[{n}].") for field in dataclasses.fields(Load)))
            for n, load in enumerate(_items(stored, "ranks", dict))
        )
        stored = {"predicted_seconds": 0.0, "hardware": "", "assumed": {}, "unplaced": [], "compiler": ""} | stored
        assumed = _field(stored, "assumed", dict)
        return cls(
            _field(stored, "strategy", str),
            (mesh[0], mesh[1]),
            _field(stored, "micro_batches", int),
            tuple(_operator(entry, f"operators[{n}].") for n, entry in enumerate(_items(stored, "operators", dict))),
            _field(stored, "graph", str),
            tuple(loads),
            _field(stored, "predicted_seconds", float),
            _field(stored, "hardware", str),
            {name: _field(assumed, name, int, "assumed.") for name in assumed},
            tuple(_items(stored, "unplaced", str)),
            _field(stored, "compiler", str),
        )

    def save(self, path: str | os.PathLike) -> None:
        """Writes the plan as JSON."""
        files.write_text(Path(path), json.dumps(self.to_json(), indent=1))

    @classmethod
    def load(cls, path: str | os.PathLike) -> "Plan":
        """Reads what :meth:`save` wrote. Raises InputError if it cannot."""
        return cls.from_json(files.read_json(path, "plan", "Give a file that Plan.save wrote."))


def _operator(entry: dict[str, Any], where: str) -> tuple[str, Placement]:
    def split(name: str) -> Split | None:
        if entry.get(name, []) is None:
            return None
        try:
            axis, count = entry[name]
            return Split(
                _checked(axis, str, name), sizes.from_json(_checked(count, str if type(count) is str else int, name))
            )
        except (KeyError, SyntaxError, TypeError, ValueError):
            raise _damaged(where + name, "null, or an axis and its number of blocks", entry.get(name)) from None

    name, width = _field(entry, "name", str, where), _field({"width": 1} | entry, "width", int, where)
    column = None if entry.get("column", 0) is None else _field(entry, "column", int, where)
    return name, Placement(split("rows"), split("columns"), column, width)


def _field(stored: dict[str, Any], name: str, kind: type, where: str = "") -> Any:
    if name not in stored:
        raise InputError(f"The plan is damaged: its field {where + name!r} is missing. Make it again.")
    return _checked(stored[name], kind, where + name)


def _items(stored: dict[str, Any], name: str, kind: type) -> list:
    return [_checked(item, kind, f"{name}[{n}]") for n, item in enumerate(_field(stored, name, list))]


def _checked(value: Any, kind: type, name: str) -> Any:
    """JSON does not tell 2 from 2.0, and Python's reader takes Infinity and NaN for numbers."""
    if kind in (int, float):
        if type(value) in (int, float) and 0 <= value < math.inf and (kind is float or value == int(value)):
            return kind(value)
    elif isinstance(value, list | tuple if kind is list else kind):
        return value
    raise _damaged(name, _KINDS[kind], value)


def _damaged(name: str, wanted: str, value: Any) -> InputError:
    return InputError(
        f"The plan is damaged: its field {name!r} must be {wanted}, but is {json.dumps(value, default=str)[:80]}. "
        "Correct it, or make the plan again."
    )
