"""``shoal check``: compares a compiled model with a reference, and narrows a mismatch down to a node and a pass."""

import bisect
import dataclasses
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import dace
import numpy as np
from dace.transformation.pass_pipeline import Pass as DacePass

import shoal
import transforms
from libnodes import Operator
from libnodes.build import files
from libnodes.errors import InputError, MachineError
from sdfg_frontend.reading import excerpts
from sdfg_frontend.reading.survey import survey
from shoal import _devices
from shoal._compiler.progress import Report
from shoal._runtime.arrays import as_array, on_host
from shoal._tools import references, tolerance
from shoal._tools.inputs import forms
from transforms.base import GraphPass, Pass


@dataclasses.dataclass(frozen=True)
class Comparison:
    """``error`` is a share of the output's largest value."""

    output: str
    error: float
    tolerance: float
    matches: bool


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Where it could be found: the first ``node`` that diverges, its ``cause``, and a small model that shows it."""

    comparisons: list[Comparison]
    node: str | None = None
    cause: str | None = None
    reproducer: str | None = None
    #: The type and shape of each input.
    inputs: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def matches(self) -> bool:
        return all(comparison.matches for comparison in self.comparisons)

    def __str__(self) -> str:
        lines = [
            f"{c.output}: {'matches' if c.matches else 'DIFFERS'} (error {c.error:.1e}, tolerance {c.tolerance:.0e})"
            for c in self.comparisons
        ]
        findings = {"First node that diverges": self.node, "Cause": self.cause, "Reproducer": self.reproducer}
        return "\n".join([*lines, *(f"{title}: {text}" for title, text in findings.items() if text)])


@dataclasses.dataclass
class Check:
    """``reference`` is the name of one, or the expected outputs. ``options`` are those of ``shoal.compile``."""

    source: Any
    reference: str | Mapping[str, np.ndarray]
    limit: float | None
    options: dict[str, Any]
    report: Report
    #: Whether to look for the cause of a mismatch.
    searches: bool = True

    def run(self, inputs_for: Callable[[shoal.Program], Mapping[str, Any]], reproducer: Path | None) -> Verdict:
        if isinstance(self.reference, str) and self.reference not in references.NAMES:
            raise InputError(
                f"There is no reference {self.reference!r}. Use {' or '.join(references.NAMES)}, or saved outputs."
            )
        self.report("Compiling")
        with shoal.compile(self.source, progress=False, **self.options) as program:
            given, ports = inputs_for(program), program.inputs
            results = {name: on_host(array) for name, array in program.run(given).items()}
        inputs = {n: on_host(as_array(n, v, ports[n].dtype)) if n in ports else v for n, v in given.items()}
        self.report("Running the reference")
        self._survey = survey(self.source)
        return dataclasses.replace(self._judged(inputs, results, reproducer), inputs=forms(inputs))

    def _judged(self, inputs: Mapping[str, Any], results: Mapping[str, Any], reproducer: Path | None) -> Verdict:
        if isinstance(self.reference, str):
            values = self._reference(self.reference, inputs)
            verdict = Verdict(self._compared(results, values))
        else:
            if unknown := [name for name in self.reference if name not in results] or not self.reference:
                raise InputError(f"The expected outputs {unknown or []} are not among the model's: {list(results)}.")
            verdict = Verdict(self._compared({name: results[name] for name in self.reference}, self.reference))
        if not verdict.matches and (node := self._survey.random_node):
            return dataclasses.replace(
                verdict, cause=f"the model is random: each runtime draws its own numbers in {node}"
            )
        if verdict.matches or not self.searches:
            return verdict
        if not isinstance(self.reference, str):
            try:
                values = self._reference("numpy", inputs)
            except InputError:
                return verdict
            if all(comparison.matches for comparison in self._compared(results, values)):
                return dataclasses.replace(
                    verdict, cause="the expected outputs, since the NumPy reference agrees with Shoal"
                )
        return self._narrowed(verdict, values, reproducer)

    def _reference(self, name: str, inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
        self._model = excerpts.whole(self.source)
        return references.values(name, self._model, inputs)

    def _compared(self, results: Mapping[str, np.ndarray], expected: Mapping[str, Any]) -> list[Comparison]:
        found = []
        for name, result in results.items():
            limit, right = (
                tolerance.default(result.dtype.name, self.options.get("precision")),
                np.asarray(expected[name]),
            )
            if self._survey.quantizes_activations and (limit or result.dtype.name in ("int8", "uint8")):
                limit, result, right = tolerance.QUANTIZED, result.astype(float), right.astype(float)
            limit, error = limit if self.limit is None else self.limit, tolerance.error(result, right)
            found.append(Comparison(name, error, limit, error <= limit))
        return found

    def _diverges(self, part: tuple[Any, dict], values: Mapping[str, Any], **changes: Any) -> bool:
        """A part that cannot be built, as with a strategy that does not apply to it, counts as right."""
        options: dict[str, Any] = self.options | {"shapes": None, "recipe": None} | changes
        try:
            with shoal.compile(part[0], progress=False, **options) as program:
                return not all(comparison.matches for comparison in self._compared(program.run(part[1]), values))
        except (InputError, MachineError):
            return False

    def _narrowed(self, verdict: Verdict, values: Mapping[str, Any], reproducer: Path | None) -> Verdict:
        """Cuts the model short after ever fewer nodes. Exposing all tensors at once would undo the fusions."""
        nodes = self._model.graph.node

        def diverges(first: int, stop: int) -> bool:
            self.report(f"Trying nodes {first + 1} to {stop} of {len(nodes)}")
            return self._diverges(excerpts.excerpt(self._model, first, stop, values), values)

        last = bisect.bisect_left(range(len(nodes)), True, key=lambda n: diverges(0, n + 1))
        if last == len(nodes):
            return dataclasses.replace(
                verdict, cause="the fixed shapes or the recipe, since the model is right without them"
            )
        starts = (max(last + 1 - 2**n, 0) for n in range(last.bit_length() + 1))
        part = excerpts.excerpt(self._model, next((n for n in starts if diverges(n, last + 1)), 0), last + 1, values)
        if reproducer is not None:
            with files.replacing(reproducer) as partial:
                partial.write_bytes(part[0].SerializeToString())
            files.write_arrays(reproducer.with_suffix(".npz"), part[1])
        self.report("Trying it without some passes")
        node = f"{nodes[last].name or nodes[last].output[0]} ({nodes[last].op_type})"
        return Verdict(verdict.comparisons, node, self._cause(part, values), str(reproducer) if reproducer else None)

    def _cause(self, part: tuple[Any, dict], values: Mapping[str, Any]) -> str:
        names: list[str] = []
        replaced: set[tuple[str, str]] = set()

        def diverges(count: int | None, kinds: Collection[str] | None = None, **changes: Any) -> bool:
            """With only the first ``count`` optional passes, and ``pure`` for ``kinds`` or else for all nodes."""

            def passes(default: list[DacePass]) -> list[DacePass]:
                given = list((self.options.get("passes") or list)(default))
                optional = [step for step in given if isinstance(step, GraphPass) or step not in default]
                names[:] = [type(step).__name__ for step in optional]
                kept = [step for step in given if count is None or step not in optional[count:]]
                chooses = (transforms.ExpandStages, transforms.SelectExpansions)
                return [one for step in kept for one in (*[_Plain(kinds, replaced)] * isinstance(step, chooses), step)]

            return self._diverges(part, values, passes=passes, **changes)

        if not diverges(None):
            suspects = sorted(replaced)
            culprits = [pair for pair in suspects if len(suspects) == 1 or not diverges(None, [pair[0]])] or suspects
            return (
                " or ".join(f"the expansion {name!r} of {kind}" for kind, name in culprits) + ", from SelectExpansions"
            )
        count = bisect.bisect_left(range(len(names)), True, key=diverges)
        if count > 0:
            return f"the pass {names[count - 1]}"
        first, *others = _devices.parse_devices(self.options.get("devices"))
        if others and not diverges(0, devices=str(first), parallel="auto"):
            return "the passes Shard and LowerMultidevice"
        return "no optional pass: the node's lowering, its generated code, or the reference"


class _Plain(Pass):
    """Gives nodes the expansion ``pure``, and notes which ones they would have had."""

    def __init__(self, kinds: Collection[str] | None, replaced: set[tuple[str, str]]) -> None:
        self._kinds, self._replaced = kinds, replaced

    def transform(self, sdfg: dace.SDFG) -> int:
        for node, state in sdfg.all_nodes_recursive():
            if isinstance(node, Operator) and (self._kinds is None or type(node).__name__ in self._kinds):
                self._replaced |= {(type(node).__name__, name) for name in {node.choose_expansion(state)} - {"pure"}}
                node.implementation = "pure"
        return 1
