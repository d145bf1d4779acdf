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
from libnodes.collectives.node import Communication
from libnodes.errors import InputError
from libnodes.formulas import dtypes
from libnodes.formulas.space import RESULT
from sdfg_frontend.model import Signature
from shoal._compiler.build import Build
from shoal._compiler.builder import Builder, transforming
from shoal._compiler.progress import Report
from shoal._compiler.sources import Source
from shoal._runtime.parameters import Parameters
from shoal._runtime.program_plan import plan_of
from transforms.dace_faults import views
from transforms.graph import in_dependency_order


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


@dataclass
class Inspection:
    devices: list[str]
    inputs: dict[str, str]
    outputs: dict[str, str]
    passes: list[PassRun]
    steps: list[NodeRow]
    plan: str | None
    code: list[str]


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
    log, ranks = _Log(after), builder.devices
    build = dataclasses.replace(builder, watch=log.note).build(source, report)
    if after not in (None, *log.runs):
        raise InputError(f"There is no pass {after!r} here. Name one of: {', '.join(log.runs)}.")
    folder, sdfg, (inputs, outputs, plan) = build.folder, build.sdfg, _interface(build)
    with dace_settings(ranks[0].architecture()):
        steps = list(_steps(sdfg, {}, []))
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


def _steps(sdfg: dace.SDFG, writers: dict[str, int], done: list[NodeRow]) -> Iterator[NodeRow]:
    """``writers`` holds the last step that wrote each array, and ``done`` the steps so far."""
    for state in dace.sdfg.analysis.cfg.blockorder_topological_sort(sdfg, recursive=True, ignore_nonstate_blocks=True):
        for node in in_dependency_order(state):
            if isinstance(node, nodes.NestedSDFG):
                yield from _steps(node.sdfg, writers, done)
            elif isinstance(node, nodes.LibraryNode):
                read = {_array(state, state.memlet_path(edge)[0].src) for edge in state.in_edges(node) if edge.dst_conn}
                done.append(_step(state, node, sorted({writers[name] for name in read & writers.keys()})))
                for edge in state.out_edges(node):
                    if edge.src_conn:
                        writers[_array(state, state.memlet_path(edge)[-1].dst)] = len(done) - 1
                yield done[-1]


def _array(state: dace.SDFGState, end: nodes.Node) -> str:
    return views.root(state, end)[1] if isinstance(end, nodes.AccessNode) else ""


def _step(state: dace.SDFGState, node: nodes.LibraryNode, reads: list[int]) -> NodeRow:
    kind, chosen = type(node).__name__, node.implementation or ""
    if not isinstance(node, Operator):
        written = [state.sdfg.arrays[edge.data.data] for edge in state.out_edges(node) if edge.src_conn]
        result = ", ".join(dtypes.from_dace(desc.dtype) for desc in written)
        return NodeRow(node.label, kind, result, chosen, "", isinstance(node, Communication), reads)
    names = list(node.implementations)
    earlier = {name: node.objection(state, name) for name in names[: names.index(chosen)]}
    reasons = [f"not {name}: {why}" for name, why in earlier.items() if why and "needs its operands on" not in why]
    if None in earlier.values():
        reasons = ["chosen by the recipe"]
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
