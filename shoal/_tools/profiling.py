"""``shoal profile``: the time of each node, from a build that marks where its steps start."""

import itertools
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dace
from dace.sdfg import nodes
from dace.transformation.pass_pipeline import Pass

import shoal
import transforms
from libnodes import Operator
from libnodes.build.settings import variables_set
from libnodes.collectives import RANKS
from sdfg_frontend import sample
from shoal._devices import Device
from shoal._tools import inputs, latency, work
from shoal._tools.subjects import Subject
from transforms.multidevice.schedule import RANK
from transforms.placement.mark_steps import MARK, MarkSteps


@dataclass(frozen=True)
class NodeTime:
    """Of one call on rank 0. Bytes count each operand once, so a node that runs from cache can beat the peak."""

    name: str
    kind: str
    milliseconds: float
    gflops: float
    gigabytes_per_second: float
    #: Why it got plain loops, if its kind has faster kernels.
    missed: str


@dataclass(frozen=True)
class Profile:
    nodes: list[NodeTime]
    peak_gflops: float
    peak_gigabytes_per_second: float
    inputs: dict[str, str]


@dataclass(frozen=True)
class _Work:
    name: str
    kind: str
    flops: int
    bytes: int


def profile(subject: Subject, calls: int, recipe: Path | None) -> tuple[Profile, dict[str, Any]]:
    """Also gives a timeline of the last call, in the Trace Event Format."""
    misses = work.NoteMisses()
    with tempfile.TemporaryDirectory() as folder, variables_set({"SHOAL_TRACE_FOLDER": folder}):
        with subject.compile(recipe=recipe, passes=lambda passes: _marking(misses.among(passes))) as program:
            call = subject.caller(program)
            for _ in range(1 + calls):
                call()
            steps = _steps(program.sdfg, {**subject.symbols(program), RANK.name: 0, RANKS.name: len(subject.ranks)})
        runs = _runs(Path(folder))

    times: dict[int, list[list[float]]] = defaultdict(lambda: [[] for _ in range(calls)])
    for number, run in enumerate(runs[0][-calls:]):
        for step, _, duration in run:
            times[step][number].append(duration)
    found = []
    for step, by_call in times.items():
        micros, repeats = statistics.median(map(sum, by_call)), statistics.median(map(len, by_call))
        flops, size = (amount * repeats / max(micros, 1e-3) / 1e3 for amount in (steps[step].flops, steps[step].bytes))
        found.append(
            NodeTime(
                steps[step].name, steps[step].kind, micros / 1e3, flops, size, misses.reasons.get(steps[step].name, "")
            )
        )
    gflops, bandwidth = _peaks(subject.ranks[0], subject.precision)
    return Profile(found, gflops, bandwidth, subject.forms()), _timeline(runs, steps, subject.ranks)


def _marking(passes: list[Pass]) -> list[Pass]:
    at = next((n for n, step in enumerate(passes) if isinstance(step, transforms.PlanMemory)), len(passes))
    return [
        *(p for p in passes[:at] if not isinstance(p, transforms.Sequence)),
        transforms.Sequence(1),
        MarkSteps(),
        *passes[at:],
    ]


def _runs(folder: Path) -> dict[int, list[list[tuple[int, float, float]]]]:
    """For each rank and each of its calls, the number, the start and the duration of each step."""
    runs = defaultdict(list)
    for line in (line for file in folder.iterdir() for line in file.read_text().splitlines()):
        rank, *numbers = line.split()
        marks = zip(map(int, numbers[::2]), map(float, numbers[1::2]), strict=True)
        runs[int(rank)].append([(step, start, end - start) for (step, start), (_, end) in itertools.pairwise(marks)])
    return runs


def _steps(sdfg: dace.SDFG, symbols: Mapping[str, int]) -> dict[int, _Work]:
    steps = {}
    for mark in (state for state in sdfg.states() if state.label.startswith(MARK)):
        (state,) = mark.parent_graph.successors(mark)
        own = [(node, home) for node, home in state.all_nodes_recursive() if isinstance(node, nodes.LibraryNode)]
        costs = [work.cost(node, home, symbols) for node, home in own if isinstance(node, Operator)]
        steps[int(mark.label.removeprefix(MARK))] = _Work(
            ", ".join((isinstance(node, Operator) and node.origin) or node.label for node, _ in own) or state.label,
            ", ".join(f"{type(node).__name__} ({node.implementation})" for node, _ in own),
            sum(flops for flops, _ in costs),
            sum(size for _, size in costs),
        )
    return steps


def _peaks(device: Device, precision: str | None) -> Iterator[float]:
    """The GFLOP/s of a large matrix product and the GB/s of a large copy, as Shoal compiles them for ``device``."""
    width = 8192 if device.is_gpu else 1024
    for model, amount in (sample.product(width), sample.copy(width * 32768)):
        with shoal.compile(model, devices=str(device), precision=precision) as program:
            given = inputs.on_device(inputs.completed({}, program.inputs, None, 0), device)
            yield amount / latency.measure(lambda: program.run(given), 0.2).milliseconds["min"] / 1e6  # noqa: B023


def _timeline(runs: Mapping[int, list], steps: Mapping[int, _Work], ranks: list[Device]) -> dict[str, Any]:
    origin = min((start for calls in runs.values() for _, start, _ in calls[-1]), default=0)
    events: list[dict[str, Any]] = []
    for rank, calls in sorted(runs.items()):
        where = {"pid": rank, "tid": 0}
        events.append({"ph": "M", "name": "process_name", "args": {"name": f"rank {rank}: {ranks[rank]}"}, **where})
        for number, start, duration in calls[-1]:
            step = steps.get(number, _Work(f"step {number}", "", 0, 0))
            events.append(
                {"ph": "X", "name": step.name, "cat": step.kind, "ts": start - origin, "dur": duration, **where}
            )
    return {"traceEvents": events, "displayTimeUnit": "ms"}
