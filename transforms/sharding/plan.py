"""A plan: where each operator runs, and what that asks of each rank."""

import dataclasses
import json
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from libnodes import sizes
from libnodes.errors import InputError
from libnodes.sizes import Size

_FORMAT, _VERSION = "shoal-plan", 1
_LONGEST_LIST = 8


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
    """How a model is spread over a mesh of ranks. ``print`` it, or give it to :func:`shoal.compile` as ``parallel``.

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

    @property
    def whole(self) -> list[str]:
        """The operators that are not split, so that every rank runs all of them."""
        return [name for name, placement in self.operators if placement == Placement()]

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
        return {"format": _FORMAT, "version": _VERSION, **vars(self), "operators": operators, "ranks": ranks}

    @classmethod
    def from_json(cls, stored: Any) -> "Plan":
        """Raises InputError if ``stored`` is not a plan of a version that this Shoal reads."""
        if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
            raise InputError("This is not a plan. Make one with shoal.plan, and write it with its method `save`.")
        if stored.get("version") != _VERSION:
            raise InputError(f"The plan has version {stored.get('version')}, not {_VERSION}. Make it again.")

        def split(entry: list | None) -> Split | None:
            return None if entry is None else Split(str(entry[0]), sizes.from_json(entry[1]))

        def placement(entry: dict[str, Any]) -> Placement:
            return Placement(split(entry["rows"]), split(entry["columns"]), entry["column"], int(entry.get("width", 1)))

        try:
            fields: dict[str, Any] = {key: value for key, value in stored.items() if key not in ("format", "version")}
            fields["operators"] = tuple((entry["name"], placement(entry)) for entry in stored["operators"])
            rows, columns = map(int, stored["mesh"])
            fields |= {"mesh": (rows, columns), "ranks": tuple(Load(**load) for load in stored["ranks"])}
            return cls(**fields)
        except (IndexError, KeyError, SyntaxError, TypeError, ValueError) as error:
            raise InputError(f"The plan is damaged ({error!r}). Make it again.") from error

    def save(self, path: str | os.PathLike) -> None:
        """Writes the plan as JSON."""
        try:
            Path(path).write_text(json.dumps(self.to_json(), indent=1))
        except OSError as error:
            raise InputError(f"Cannot write the plan: {error}. Name a file in a folder that exists.") from error

    @classmethod
    def load(cls, path: str | os.PathLike) -> "Plan":
        """Reads what :meth:`save` wrote. Raises InputError if it cannot."""
        try:
            stored = json.loads(Path(path).read_text())
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the plan {path}: {error}. Give a file that Plan.save wrote.") from error
        return cls.from_json(stored)
