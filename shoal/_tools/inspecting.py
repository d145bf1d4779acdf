"""``shoal inspect``: watches a model or a program go through the passes, and describes what comes out."""

import copy
import dataclasses
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import dace
from dace.sdfg import nodes

from libnodes import Operator
from libnodes.build.settings import dace_settings
from libnodes.collectives import RANKS
from libnodes.collectives.node import Communication
from libnodes.errors import InputError
from libnodes.formulas import dtypes, sizes
from libnodes.formulas.space import RESULT
from sdfg_frontend.model import Signature
from shoal._compiler.build import Build
from shoal._compiler.builder import Builder, transforming
from shoal._compiler.progress import Report
from shoal._compiler.sources import Source
from shoal._runtime.parameters import Parameters
from shoal._runtime.program_plan import plan_of
from shoal._runtime.shapes import with_derived
from shoal._tools import guesses, work
from transforms.dace_faults import views
from transforms.graph import in_dependency_order

#: What each open size of a DaCe program is taken to be.
_PROGRAM_SIZE = 1024
#: A node, and the positions of the steps whose results it reads.
_Step = tuple[nodes.LibraryNode, dace.SDFGState, list[int]]


@dataclass(frozen=True)
class PassRun:
    name: str
    changes: int
    operators: int
    seconds: float


@dataclass(frozen=True)
class NodeRow:
    """A node of the final graph. ``reads`` are the positions of the steps whose results it reads."""

    name: str
    kind: str
    result: str
    expansion: str
    reason: str
    is_transfer: bool
    reads: list[int]
    #: At the assumed sizes. The bytes of a transfer are the most that a rank gives to it, or lacks at it.
    flops: int = 0
    bytes: int = 0
    #: Why it got plain loops, if its kind has faster kernels.
    missed: str = ""


@dataclass
class Inspection:
    devices: list[str]
    inputs: dict[str, str]
    outputs: dict[str, str]
    passes: list[PassRun]
    steps: list[NodeRow]
    plan: str | None
    code: list[str]
    #: What the open sizes are taken to be.
    assumed: dict[str, int]


class _Log:
    def __init__(self, keep_after: str | None) -> None:
        self.keep_after, self.kept = keep_after, None
        self.runs: dict[str, PassRun] = {}
        self._before: dict[Any, Any] = {}
        self._start = time.perf_counter()

    def note(self, name: str, sdfg: dace.SDFG) -> None:
        seconds, now = time.perf_counter() - self._start, _fingerprints(sdfg)
        changed = {key for key, _ in now.items() ^ self._before.items()}
        count = sum(isinstance(node, Operator) for node, _ in sdfg.all_nodes_recursive())
        self.runs.setdefault(name, PassRun(name, len(changed), count, seconds))
        if name == self.keep_after and self.kept is None:
            self.kept = copy.deepcopy(sdfg)
        self._before, self._start = now, time.perf_counter()


def _fingerprints(sdfg: dace.SDFG) -> dict[Any, Any]:
    """For each operator, state and array, something that differs once a pass has changed it."""
    found: dict[Any, Any] = {state.label: None for state in sdfg.states()}
    for name, desc in sdfg.arrays.items():
        found[name,] = (type(desc), desc.dtype, tuple(desc.strides), desc.storage, desc.lifetime, desc.transient)
    for node, _ in sdfg.all_nodes_recursive():
        if isinstance(node, Operator):
            found[node] = (node.implementation, getattr(node, "activation", None), getattr(node, "tf32", None))
    return found


def inspect(source: Source, builder: Builder, after: str | None, report: Report) -> tuple[Inspection, dace.SDFG]:
    """Also gives the graph after the pass ``after``, or the final one."""
    log, ranks, misses = _Log(after), builder.devices, work.NoteMisses()
    build = dataclasses.replace(builder, watch=log.note, passes=misses.among).build(source, report)
    del log.runs[type(misses).__name__]
    if after not in (None, *log.runs):
        raise InputError(f"There is no pass {after!r} here. Name one of: {', '.join(log.runs)}.")
    folder, sdfg, (inputs, outputs, plan) = build.folder, build.sdfg, _interface(build)
    with dace_settings(ranks[0].architecture()):
        assumed, symbols = _assumed(build, inputs)
        steps = list(_rows(list(_steps(sdfg, {}, [])), symbols, misses.reasons))
    code = sorted(
        str(path) for path in folder.rglob("*.c*") if path.suffix in (".cpp", ".cu") and "stub" not in path.name
    )
    found = Inspection(
        list(map(str, ranks)),
        {name: f"{port.dtype}{list(port.shape)}" for name, port in inputs.items()},
        {name: f"{port.dtype}{list(port.shape)}" for name, port in outputs.items()},
        list(log.runs.values()),
        steps,
        str(plan) if plan else None,
        code,
        assumed,
    )
    return found, log.kept or sdfg


def _interface(build: Build) -> tuple[Mapping[str, Any], Mapping[str, Any], object]:
    """The inputs and the outputs, each with a type and a shape, and the plan if there is one."""
    if build.interface["kind"] == "model":
        signature = Signature.from_json(build.interface["signature"])
        return signature.inputs, signature.outputs, build.plan
    with transforming():
        sdfg, ranks = dace.SDFG.from_json(build.interface["sdfg"]), len(build.parts)
    parameters = Parameters(sdfg, ranks)
    inputs, outputs = (
        {
            name: SimpleNamespace(dtype=dtypes.from_dace(desc.dtype), shape=desc.shape)
            for name, desc in sdfg.arrays.items()
            if name in names
        }
        for names in ({*parameters.arrays, *parameters.scalars}, parameters.written)
    )
    return inputs, outputs, ranks > 1 and plan_of(build, None, [[]] * ranks)


def _assumed(build: Build, inputs: Mapping[str, Any]) -> tuple[dict[str, int], list[dict[str, int]]]:
    """Values for the open sizes, and each rank's symbols with them."""
    if build.interface["kind"] == "model":
        signature = Signature.from_json(build.interface["signature"])
        assumed = guesses.useful_sizes(signature, {}, batch=len(build.parts))
        known = with_derived(signature, assumed)
    else:
        names = sizes.names(*(extent for port in inputs.values() for extent in port.shape)) - {RANKS.name}
        known = assumed = dict.fromkeys(sorted(names), _PROGRAM_SIZE)
    count = len(build.parts)
    return assumed, [build.lowered.symbols_of(rank, count, known, as_far_as_known=True) for rank in range(count)]


def _steps(sdfg: dace.SDFG, writers: dict[str, int], done: list[_Step]) -> Iterator[_Step]:
    """``writers`` holds the last step that wrote each array, and ``done`` the steps so far."""
    for state in dace.sdfg.analysis.cfg.blockorder_topological_sort(sdfg, recursive=True, ignore_nonstate_blocks=True):
        for node in in_dependency_order(state):
            if isinstance(node, nodes.NestedSDFG):
                yield from _steps(node.sdfg, writers, done)
            elif isinstance(node, nodes.LibraryNode):
                read = {_array(state, state.memlet_path(edge)[0].src) for edge in state.in_edges(node) if edge.dst_conn}
                done.append((node, state, sorted({writers[name] for name in read & writers.keys()})))
                for edge in state.out_edges(node):
                    if edge.src_conn:
                        writers[_array(state, state.memlet_path(edge)[-1].dst)] = len(done) - 1
                yield done[-1]


def _rows(steps: list[_Step], ranks: list[dict[str, int]], misses: Mapping[str, str]) -> Iterator[NodeRow]:
    places = [(node, state) for node, state, _ in steps]
    for at, (node, state, reads) in enumerate(steps):
        row = _step(state, node, reads)
        if isinstance(node, Operator):
            flops, size = work.cost(node, state, ranks[-1])
            missed = misses.get(row.name, "") if row.expansion == "pure" else ""
            row = dataclasses.replace(row, flops=flops, bytes=size, missed=missed)
        yield dataclasses.replace(row, bytes=work.transferred(places, at, ranks)) if row.is_transfer else row


def _array(state: dace.SDFGState, end: nodes.Node) -> str:
    return views.root(state, end)[1] if isinstance(end, nodes.AccessNode) else ""


def _step(state: dace.SDFGState, node: nodes.LibraryNode, reads: list[int]) -> NodeRow:
    kind, chosen = type(node).__name__, node.implementation or ""
    if not isinstance(node, Operator):
        written = [state.sdfg.arrays[edge.data.data] for edge in state.out_edges(node) if edge.src_conn]
        result = ", ".join(dtypes.from_dace(desc.dtype) for desc in written)
        return NodeRow(node.label, kind, result, chosen, "", isinstance(node, Communication), reads)
    names = list(node.implementations)
    reasons = work.objections(node, state, names[: names.index(chosen)])
    fused = [
        *(name[1:] for name in ("_bias", "_residual") if name in node.in_connectors),
        getattr(node, "activation", "none"),
    ]
    kind = " + ".join([kind, *(part for part in fused if part != "none")]) if hasattr(node, "activation") else kind
    operand = node.operands(state)[RESULT]
    reason = "; ".join(reasons) or ("the first that applies" if len(names) > 1 else "the only one")
    return NodeRow(
        node.origin or node.label, kind, f"{operand.dtype}{list(operand.shape)}", chosen, reason, False, reads
    )
